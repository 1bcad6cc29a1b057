"""Training steps to time a loader against."""
