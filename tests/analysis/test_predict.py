"""Predictions, against the same simulated world under other settings."""

from dataclasses import replace
from pathlib import Path

import pytest

import audiobench
from audiobench.analysis.storage import Reads
from audiobench.cli.main import main
from audiobench.distributed.group import RankGroup
from audiobench.experiments.what_if import WhatIf, with_prediction
from audiobench.report.results import conclude
from audiobench.result.answer import Traits
from audiobench.result.timings import ReadAhead
from audiobench.timing.turns import time_trial
from tests.support.results import CORPUS, SETUP
from tests.support.simulation import ENVIRONMENT, Simulation, World


def result_of(world, cores=64, **setup):
    timings = Simulation(world).measure(describe=lambda batch: (["a"], [100])).timings
    timings = replace(timings, ranks=[replace(timings.ranks[0], cores=cores)])
    return conclude(timings, ENVIRONMENT, replace(SETUP, workers=world.workers, batch_bytes=2e6, **setup))


def predicted(result, **what_if):
    return with_prediction(result, WhatIf(**{"workers": result.timings.ranks[0].read_ahead.burst} | what_if)).prediction


@pytest.mark.parametrize("fitted", [World(100, 70, 2), World(100, 10, 2), World(100, 70, 1)])
@pytest.mark.parametrize(("step_ms", "workers"), [(10, 2), (45, 4), (300, 1), (5, 8), (20, 0)])
def test_another_step_and_other_workers(fitted, step_ms, workers):
    fitted = replace(fitted, handover_ms=2, cpu_share=1)
    truth = result_of(replace(fitted, step_ms=step_ms, workers=workers)).summary
    prediction = predicted(result_of(fitted), step_ms=step_ms, workers=workers)
    assert prediction.end_to_end_ms == pytest.approx(truth.end_to_end_ms, rel=0.03)
    assert prediction.audio_seconds_per_second == pytest.approx(truth.audio_seconds_per_second, rel=0.03)


@pytest.mark.parametrize("world", [World(100, 70, 2, jitter=0.1), World(100, 10, 2), World(100, 50, 2), World(9, 70)])
def test_no_change_gives_what_was_measured(world):
    result = result_of(world)
    prediction = predicted(result)
    assert prediction.end_to_end_ms == pytest.approx(result.summary.end_to_end_ms, rel=0.05)
    assert prediction.beyond_measured == []


def test_ranks_share_the_cores_and_the_reach_is_stated():
    prediction = predicted(
        result_of(World(200, 50, 2, cpu_share=1), cores=4), step_ms=10, workers=16, ranks=8, cores=32
    )
    assert (prediction.end_to_end_ms, prediction.limit) == (pytest.approx(50 / 0.95, rel=0.02), "cpu")
    said = " ".join(prediction.beyond_measured)
    assert all(words in said for words in ("step took 50", "2 workers", "4 cores", "1 rank", "MB/s"))


def test_contention_does_not_follow_to_a_larger_host():
    simulation, loaded_at = Simulation(World(60, 100, 1, cpu_share=1)), []
    timings = simulation.measure(
        step=lambda batch: simulation.clock.sleep(150 if loaded_at[-1] == simulation.clock.time_ms else 100),
        to_device=lambda batch: loaded_at.append(simulation.clock.time_ms),
    ).timings
    result = conclude(replace(timings, ranks=[replace(timings.ranks[0], cores=1)]), ENVIRONMENT)
    assert predicted(result).end_to_end_ms == pytest.approx(150)
    assert predicted(result, step_ms=40, workers=8, cores=96).end_to_end_ms == pytest.approx(40, rel=0.02)


def test_more_workers_do_not_lift_a_limit_of_the_shards():
    result = result_of(World(200, 10, 2, cpu_share=1), corpus=replace(CORPUS, shards=1, gzipped=True))
    assert (predicted(result, workers=8).end_to_end_ms, "workers" in result.summary.needs) == (
        pytest.approx(100),
        False,
    )


def test_dalis_unfinished_batches_are_no_hand_over_and_its_threads_cannot_outnumber_clips():
    result = result_of(World(40, 5, 1, cpu_share=1), traits=Traits(native_threads=True))
    (rank,) = result.timings.ranks
    result = replace(result, timings=replace(result.timings, ranks=[replace(rank, read_ahead=ReadAhead(1, 4))]))
    assert predicted(result, step_ms=100).end_to_end_ms == pytest.approx(100)
    assert predicted(result, workers=32).end_to_end_ms == pytest.approx(40 / SETUP.batch_size)


def test_what_a_gpu_needs():
    needs = result_of(World(200, 50, 2, cpu_share=1)).summary.needs
    assert needs == pytest.approx({"workers": 4, "cores": 5, "megabytes_per_second": 40}, rel=0.02)


@pytest.mark.slow
def test_report_writes_a_what_if(capsys):
    before = result_of(World(200, 50, 2, cpu_share=1)).save("run").read_bytes()
    assert main(["report", "run", "what_if.step_ms=40", "what_if.workers=4", "output_dir=out"]) == 0
    assert audiobench.load_result("out").prediction.end_to_end_ms == pytest.approx(50, rel=0.01)
    assert "Predicted, not measured" in capsys.readouterr().out
    assert "reaches past what was measured" in Path("out/report.md").read_text()
    assert Path("run/result.json").read_bytes() == before


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("what_if.worker=2", "Did you mean what_if.workers?"),
        ("what_if.cores=0", "what_if.cores"),
        ("what_if.step_ms=nan", "finite"),
    ],
)
def test_a_bad_what_if(word, message, capsys):
    assert main(["report", "run", word]) == 2
    assert message in capsys.readouterr().err


def test_workers_are_chosen_and_the_prediction_takes_the_title():
    result = with_prediction(result_of(World(200, 50, 1, cpu_share=1), cores=2), WhatIf(ranks=8, cores=64, hours=900))
    prediction = result.prediction
    assert (prediction.workers, prediction.stall_share) == (5, pytest.approx(0, abs=0.01))
    assert prediction.epoch_hours == pytest.approx(900 / (8 * 100 / 0.05), rel=0.01)
    assert result.document().title.startswith("Predicted: with a 50 ms step, 8 ranks and 64 cores")


def test_other_storage_takes_the_place_of_the_measured_wait():
    result = result_of(
        World(200, 10, 1, cpu_share=0.25), cache="cold", batch_opens=4, stage_ms={"read": 150, "decode": 50}
    )
    slow, quick = (predicted(result, latency_ms=ms, storage_mb_per_second=100).end_to_end_ms for ms in (100, 1))
    assert (slow, quick) == pytest.approx((50 + 400 + 20 + 8, 50 + 4 + 20 + 8), rel=0.02)  # 8 is the client's


def test_a_comparison_gets_a_prediction_for_each_row():
    stored = Path(__file__).parents[1] / "stored/format-1/compare.json"
    assert main(["report", str(stored), "what_if.cores=64", "what_if.step_ms=1", "output_dir=out"]) == 0
    result = audiobench.load_result("out")
    assert [one.name for one in result.options] == [row.name for row in result.rows if row.summary]
    assert Path("out/report.md").read_text().startswith("# Predicted")


def test_ranks_with_no_workers_still_share_the_cores():
    result = result_of(World(200, 50, 1, cpu_share=1), cores=2)
    assert predicted(result, workers=0).end_to_end_ms == pytest.approx(250, rel=0.02)
    crowded = predicted(result, workers=0, ranks=8)
    assert (crowded.end_to_end_ms, crowded.limit) == (pytest.approx(800, rel=0.02), "cpu")


def test_more_readers_than_gzipped_shards_are_said():
    result = result_of(World(200, 10, 1, cpu_share=1), corpus=replace(CORPUS, shards=2, gzipped=True))
    said = [" ".join(predicted(result, workers=workers).beyond_measured) for workers in (2, 3)]
    assert ["2 gzipped shards" in words for words in said] == [False, True]


def test_a_fit_to_one_short_trial_is_said():
    result = result_of(World(100, 50, 2))
    simulation = Simulation(World(100, 50, 2))
    trial = time_trial(simulation.feed(), simulation.step, 3, lambda: simulation.clock, RankGroup())
    trial = replace(trial, elapsed_seconds=3.0)
    assert "short trials, 3.0 s in all" in predicted(replace(result, timings=trial)).beyond_measured[0]


def test_workers_that_ask_for_their_blocks_at_once_lose_what_the_queue_does_not_cover():
    """Six blocks of 280 ms, against a queue of 630 ms, once in 6 x 7 steps."""
    losses = [Reads(1 / 7, 30, 40, 1, False, bunching=side).late_ms(6, 58, 630) for side in (-1, 1)]
    assert losses == [0, pytest.approx((30 + 6 * 280 - 630) / 42, rel=0.01)]
