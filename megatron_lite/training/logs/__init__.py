"""Where a run's reports go. A log that cannot be written costs a warning, never the run."""
