import pytest

from audiobench.findings.cause import Cause, ranked_findings
from tests.support.simulation import Simulation, World

CONTENTION = Cause("contention", "It competes.", "Add cores.", ["loader.workers=1"], lost="contention", cost_ms=10)
TOO_FEW = Cause("too_few_workers", "They are busy.", "Add some.", ["loader.workers=4"], cost_ms=30)


def test_causes_are_ranked_by_their_share_of_the_time():
    findings = ranked_findings([CONTENTION, TOO_FEW], end_to_end_ms=100)
    assert [(finding.code, finding.share) for finding in findings] == [("too_few_workers", 0.3), ("contention", 0.1)]
    assert findings[0].message == "Each step waits 30 ms for its batch. They are busy. Add some."


def test_no_cause_denies_the_cure_of_another():
    (alone,) = ranked_findings([CONTENTION], 100)
    assert (alone.message, alone.overrides) == (
        "It competes. More workers will not help. Add cores.",
        ["loader.workers=1"],
    )
    _, beside = ranked_findings([CONTENTION, TOO_FEW], 100)
    assert (beside.message, beside.overrides) == (
        "It competes. That part would remain with more workers. Add cores.",
        [],
    )


@pytest.mark.parametrize(("restart_ms", "first"), [(300, "waiting_for_io"), (3000, "epoch_restart")])
def test_the_shares_of_a_stalls_causes_add_up_to_it(restart_ms, first):
    result = Simulation(World(80, 20, 2, epoch=40, restart_ms=restart_ms)).measure()
    assert result.findings[0].code == first
    assert sum(finding.share or 0 for finding in result.findings) == pytest.approx(
        result.summary.headline[0], abs=0.005
    )
