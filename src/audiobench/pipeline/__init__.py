"""Preprocessing stages, described once for every backend."""
