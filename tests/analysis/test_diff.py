"""`diff` and `require`, on a simulated machine whose speed drifts."""

import json
import random
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest

import audiobench
from audiobench.analysis.differences import Costs, accounting_changes
from audiobench.cli.main import main
from audiobench.distributed.group import RankGroup
from audiobench.experiments.diff import DiffSettings, diff
from audiobench.findings.requirements import stall_outcome
from audiobench.loader.feed import Feed
from audiobench.report.results import conclude
from audiobench.result.files import to_json
from audiobench.result.hotspots import Hotspot
from audiobench.result.rows import Ratio
from audiobench.result.timings import ReadAhead
from audiobench.timing.measurement import Measurement
from tests.support.results import SETUP
from tests.support.simulation import ENVIRONMENT, Simulation, World

STORED = Path(__file__).parents[1] / "stored/format-1"


class SimulatedReference(nullcontext):
    spent_ms = 0.0

    def __init__(self, slowness):
        super().__init__()
        self.slowness = slowness

    def others_in(self, schedule):
        return schedule

    def follow(self, *given):
        pass

    def take_ms(self):
        return self.slowness(-150)


def saved(folder, work_ms, machine=1.0, *, cpu_share=1, has_laps=True, seed=0, workers=1, **changes):
    """A run on a machine that is `machine` times as slow, and varies about that. Waiting does not follow it."""
    speeds = [machine * random.Random(f"{seed}/{second}").choice((0.9, 1.1)) for second in range(100)]

    def slowness(offset_ms=0):
        return speeds[int((simulation.clock.time_ms + offset_ms) / 1500)]

    def cost_ms(number):
        return work_ms * (slowness() if cpu_share else 1)

    simulation = Simulation(World(work_ms, 10, workers, cpu_share=cpu_share, jitter=0.03, cost_at=cost_ms), seed)
    reference = SimulatedReference(slowness) if has_laps else None
    feed = Feed(simulation, ReadAhead(workers, 2 * workers))
    timings = Measurement(feed, simulation.step, 55, lambda: simulation.clock, RankGroup()).run(reference=reference)
    timings = replace(timings, ranks=[replace(timings.ranks[0], cores=8)])
    setup = changes.pop("setup", replace(SETUP, workers=workers, stage_ms=changes.pop("stages", {"decode": work_ms})))
    Path(folder).mkdir()
    Path(folder, "result.json").write_text(to_json(replace(conclude(timings, ENVIRONMENT, setup), **changes)))
    return folder


def between(before, after):
    return diff(before, after, DiffSettings(max_slowdown=0.15))


@pytest.mark.parametrize(
    ("work_ms", "machine", "outcome"),
    [(100, 1.3, "met"), (100, 0.75, "met"), (135, 0.8, "exceeded"), (115, 1, "too_noisy")],
)
def test_the_machines_drift_is_taken_out(work_ms, machine, outcome):
    result = between(saved("a", 100), saved("b", work_ms, machine, seed=1))
    loader = result.changes[0]
    assert (loader.name, result.outcome, result.basis) == ("loader_ms", outcome, "reference"), loader
    assert loader.after / loader.before == pytest.approx(machine * work_ms / 100, rel=0.2)
    assert loader.interval[0] < work_ms / 100 < loader.interval[1]


def test_a_loader_that_waits_is_not_scaled_with_the_machine():
    result = between(saved("a", 100, cpu_share=0), saved("b", 100, 0.7, cpu_share=0, seed=1))
    assert (result.outcome, result.changes[0].ratio) == ("met", pytest.approx(1, abs=0.03))


def test_without_the_reference_drift_is_no_slowdown_but_a_doubling_is():
    before = saved("a", 100, has_laps=False)
    drifted, doubled = between(before, saved("b", 100, 1.25, seed=1)), between(before, saved("c", 200, seed=2))
    assert (drifted.basis, drifted.outcome, doubled.outcome) == ("blocks", "too_noisy", "exceeded")


def test_a_reference_that_the_loader_may_have_slowed_is_not_trusted():
    low, high = between(saved("a", 100), saved("b", 100, 1.4, workers=4)).changes[0].interval
    assert low < 1 / 4 < 1.25 / 4 < high


def test_another_kind_of_host_widens_the_interval():
    result = between(saved("a", 100), saved("b", 100, environment=ENVIRONMENT | {"cpu": "other"}))
    assert (result.basis, result.outcome) == ("other_host", "too_noisy")
    assert [(one.area, one.name, one.after) for one in result.differences] == [("machine", "cpu", "other")]


def test_the_stage_that_grew_is_named_though_all_were_timed_in_a_slow_moment():
    stages = {"read": 5, "decode": 45, "mel": 40, "collate": 10}
    later = {name: 1.3 * ms for name, ms in (stages | {"mel": 70}).items()}
    result = between(saved("a", 100, stages=stages), saved("b", 130, stages=later))
    assert [(one.name, one.ratio) for one in result.changes[1:]] == [("mel", pytest.approx(70 / 40, rel=0.06))]
    assert between("a", saved("c", 100, stages={name: 1.3 * ms for name, ms in stages.items()})).changes[1:] == []


def test_a_hotspot_is_followed_when_its_line_moves():
    def spots(line, ms):
        costs = (("load", 3, 60), ("augment", line, ms))
        return [Hotspot(name, "/x/train.py", at, "other", cost, 0, 0, 0, True) for name, at, cost in costs]

    before, after = (
        saved(f"{line}", 60 + ms, setup=None, hotspots=spots(line, ms)) for line, ms in ((10, 40), (14, 80))
    )
    assert [one.name for one in between(before, after).changes] == ["loader_ms", "augment (train.py)"]


@pytest.mark.parametrize(
    ("work_ms", "status", "words"), [(100, 0, "Passed"), (135, 1, "Failed"), (115, 3, "Too noisy")]
)
def test_the_exit_status_follows_the_limit(work_ms, status, words, capsys):
    paths = [
        saved("a", 100, config={"loader": {"prefetch": 2}}),
        saved("b", work_ms, config={"loader": {"prefetch": "<i>"}}),
    ]
    assert main(["diff", *paths, "diff.max_slowdown=0.15", "output_dir=out"]) == status
    assert words in capsys.readouterr().out
    assert "loader.prefetch | 2 | &lt;i&gt;" in Path("out/report.md").read_text()
    assert main(["diff", *paths]) == main(["report", "out"]) == 0


@pytest.mark.slow
def test_stored_results_are_compared_without_torch():
    code = "import sys; sys.modules['torch'] = None; from audiobench.cli.main import main; sys.exit(main())"
    for kind in ("run", "profile"):
        words = ["diff", *[str(STORED / f"{kind}.json")] * 2, f"output_dir={kind}"]
        subprocess.run([sys.executable, "-c", code, *words], check=True, capture_output=True)
        assert json.loads(Path(kind, "result.json").read_text())["changes"][0]["ratio"] == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["diff", "a"], "two saved results"),
        (["diff", "a", "gone"], "Cannot read gone"),
        (["diff", "a", str(STORED / "compare.json")], "is one of compare"),
        (["diff", "a", "a", "diff.max_slowdown=10"], "less than 5. It is a share"),
        (["report", "a", "what_if.gpus=8"], "Choose from: what_if.cores"),
        (["report", "a", "what_if.rank=8"], "Did you mean what_if.ranks?"),
        (["diff", "a", "a", "diff.slowdown=0.1"], "Did you mean diff.max_slowdown?"),
        (["diff.max_slowdown=0.1"], "is a key of diff"),
        (["require.max_stall=10"], "less than 1"),
        (["tune", "require.max_stall=0.1"], "tune gives none"),
    ],
)
def test_bad_input_exits_2(words, message, capsys):
    saved("a", 100)
    assert main(words) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("most", "outcome"), [(0.1, "exceeded"), (0.5, "too_noisy"), (0.8, "met")])
def test_a_stall_is_tested_by_its_interval(most, outcome):
    summary = audiobench.load_result(saved("a", 100)).summary
    assert stall_outcome(replace(summary, epoch_stall_share=0.5, epoch_stall_interval=(0.45, 0.55)), most) == outcome
    assert stall_outcome(None, most) == "too_noisy"


def test_a_script_set_against_a_built_in_loader_is_said_to_be_another():
    result = diff(str(STORED / "profile.json"), str(STORED / "run.json"), DiffSettings())
    assert ("loader", "your own", "audiobench's") in [(one.name, one.before, one.after) for one in result.differences]
    assert "The data or the batches differ" in result.document().lead


def test_the_cause_of_a_large_gain_is_named_though_the_rest_shrank_too():
    old, new = Costs(float, read_wav=128, features=62), Costs(float, read_wav=3, features=17)
    changes = accounting_changes(old, new, Ratio(0.12, (0.1, 0.14)), has_same_workers=True)
    assert [change.name for change in changes] == ["read_wav"]
