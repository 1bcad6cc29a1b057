"""Keeping the files that a script changes, and putting them back."""
