"""The saved format, `result.json`. A released field keeps its name and meaning; a new one needs a default."""
