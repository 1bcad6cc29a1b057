"""The measurements behind docs/benchmarks.md. They run from a checkout, whether or not audiobench is installed."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

if not find_spec("audiobench"):
    _source = str(Path(__file__).parents[1] / "src")
    sys.path.append(_source)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _source]))
