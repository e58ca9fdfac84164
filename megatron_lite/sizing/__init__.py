"""Finds out what a job needs by running the engine: calibration, the dry run and automatic layout."""
