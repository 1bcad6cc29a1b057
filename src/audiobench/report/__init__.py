"""A Result as markdown, plots and terminal text."""
