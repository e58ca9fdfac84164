"""One rank's step: its batch, passes, state and result, for a job that is already resolved."""
