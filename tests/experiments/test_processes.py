import time
from functools import partial

import pytest

from audiobench.experiments.processes import run_fresh


@pytest.mark.slow
def test_a_frozen_process_is_ended():
    outcome = run_fresh(partial(time.sleep, 600), 1, "cpu", limit_s=0.5)
    assert (outcome.status, "frozen" in outcome.reason) == (1, True)
