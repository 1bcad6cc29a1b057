import os
import subprocess
import sys

import numpy as np
import pytest
import soundfile

PROGRAM = """
import logging, sys
logging.basicConfig(level=logging.DEBUG)
from audiobench.corpus.discover import discover
discover(sys.argv[1])
"""


@pytest.mark.slow
@pytest.mark.parametrize("switch", ["1", "0"])
def test_only_the_switch_shows_which_layout_was_taken(tmp_path, switch):
    soundfile.write(tmp_path / "a.wav", np.zeros(1600), 16_000)
    variables = os.environ | {"AUDIOBENCH_DEBUG": switch}
    done = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], env=variables, capture_output=True, text=True)
    assert done.returncode == 0
    assert done.stderr.count("is read as folder, in the layout local") == int(switch)
