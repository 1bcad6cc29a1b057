"""A reader for each way of laying a corpus out. Each yields clips."""
