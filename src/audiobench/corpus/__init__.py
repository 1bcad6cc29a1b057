"""What the user has, as one catalog of clips."""
