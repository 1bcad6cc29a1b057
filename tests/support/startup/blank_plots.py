"""What stands for matplotlib's `savefig` in the tests that are not marked `plots`."""

from pathlib import Path


def save_blank(figure, path):
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n")
