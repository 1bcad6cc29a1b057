"""A catalog and stages in, batches out."""
