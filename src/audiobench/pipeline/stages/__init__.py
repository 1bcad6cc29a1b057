"""The built-in stages, each with all its forms. A config can name any stage that a file in this folder defines."""
