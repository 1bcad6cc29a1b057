"""Searches over settings. They are handed a function that tries one, and know nothing of how it does."""
