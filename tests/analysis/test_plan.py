"""Plans from known costs, whose right answers can be worked out by hand."""

import heapq
import math
import random
from dataclasses import replace
from pathlib import Path

import pytest

import audiobench
from audiobench.analysis.plan import Plan
from audiobench.analysis.storage import shared_pace_ms
from audiobench.cli.main import main
from audiobench.report.results import conclude_plan
from audiobench.result.answer import Traits
from audiobench.result.plans import (
    Conditions,
    Cost,
    Evidence,
    Kept,
    RankShare,
    Recorded,
    Storage,
    Stretch,
    Survey,
    TimedOption,
)
from audiobench.result.timings import Lap, Usage
from tests.support.results import SETUP, example_result
from tests.support.simulation import ENVIRONMENT

BYTES = {"auto": 20_000, "wav": 32_000, "flac": 20_000, "opus": 3000, "features": 16_000}  # for a second of audio
DECODING_MS = {"auto": 60, "wav": 5, "flac": 60, "opus": 300}
FEATURES_MS = {"torch": 120, "torch_fast": 20, "dali": 60}
SURVEY = Survey(SETUP, 50, 100, 16, 200, False, [Kept(name, size, 2.0) for name, size in BYTES.items()], None)
CLUSTER = {"ranks": 8, "cores": 64, "step_ms": 100, "hours": 20_000}


def cost(backend, store, is_packed, ruled_out=()):
    """Its laps were timed at speeds of the machine that differ from those of the others."""
    ms, rng = 10 if store == "features" else DECODING_MS[store] + FEATURES_MS[backend], random.Random(backend + store)
    speeds = [speed * rng.choice((1, 1.001)) for speed in (1.2, 1 / 1.2) * 3]
    speeds += [
        1.2 if (backend, store) == ("torch", "wav") else 1 / 1.2 if (backend, store) == ("dali", "wav") else 1
    ] * 4
    traits = Traits(native_threads=True, one_reader=True) if backend == "dali" else Traits()
    setup = replace(SETUP, backend=backend, traits=traits, ruled_out=list(ruled_out) * (store == "features"))
    return Cost(
        backend, store, is_packed, None, None, 0.5, setup, [Lap(2, ms * one, ms * one, one, 200) for one in speeds]
    )


def planned(ruled_out=(), survey=SURVEY, recorded=None, **given):
    costs = [
        cost(backend, store, is_packed, ruled_out)
        for backend in FEATURES_MS
        for store, is_packed in [("auto", False), *((store, True) for store in BYTES)]
        if (backend, store) != ("dali", "features")
    ]
    evidence = Evidence(survey, costs, recorded, 2, None, 2, 2**34)
    return conclude_plan(evidence, Conditions(**given), ["data.path=my data.json"], ENVIRONMENT)


def options(result):
    return {one.name: one for one in result.options}


def test_there_is_a_row_for_each_option_with_its_figures():
    result = planned(**CLUSTER | {"step_ms": 45, "gpu_hour_cost": 2})
    found = options(result)
    stores = [f"{store} in shards" for store in ("wav", "flac", "opus", "features")]
    assert list(found) == ["as it is", "more workers", "shards", *stores, "torch_fast", "dali", "more cores"]
    assert all(sum(word.startswith("data.store=") for word in one.overrides) == 1 for one in result.options)
    first = found["as it is"]
    assert (first.workers, first.limit, first.stall_share) == (2, "workers", pytest.approx(0.5, abs=0.005))
    hours = 20_000 / (8 * 200 / 0.09)
    figures = first.epoch_hours, first.gpu_hours_lost, first.money_lost, first.terabytes
    assert figures == pytest.approx((hours, 4 * hours, 8 * hours, 1.44), rel=0.02)
    assert (first.convert_core_hours, found["shards"].convert_core_hours) == (None, pytest.approx(40))
    assert result.recommended == ["data.store=auto", "loader.workers=5"]
    assert all(one.stall_interval[0] <= one.stall_share <= one.stall_interval[1] for one in result.options)


def test_costs_are_brought_to_one_speed_of_the_machine():
    found = options(planned(step_ms=1, cores=64, workers=1))
    assert (found["as it is"].workers, found["other workers"].workers) == (2, 1)
    assert found["wav in shards"].end_to_end_ms == pytest.approx(125, rel=0.01)


@pytest.mark.parametrize(
    ("given", "change"),
    [
        ({}, []),
        ({"cores": 16}, ["backend=torch_fast"]),
        ({"latency_ms": 250}, ["data=tarred"]),
        ({"storage_mb_per_second": 100}, ["data=tarred", "data.store=opus"]),
        ({"storage_mb_per_second": 100, "memory_gb": 2000}, []),
        ({"cores": 11}, ["backend=torch_fast", "data=tarred", "data.store=wav"]),
    ],
)
def test_the_least_change_that_feeds_the_gpus_is_recommended(given, change):
    result = planned(["mix_noise"], **CLUSTER | given)
    assert [word for word in result.recommended[:-1] if word != "data.store=auto"] == change
    assert next(one for one in result.options if one.overrides == result.recommended).stall_share < 0.05


def test_storage_sets_the_pace():
    narrow, distant = (
        options(planned(**CLUSTER, **one)) for one in ({"storage_mb_per_second": 100}, {"latency_ms": 20})
    )
    for name, megabytes in (("shards", 4), ("wav in shards", 6.4)):
        assert (narrow[name].limit, narrow[name].end_to_end_ms) == ("storage", pytest.approx(80 * megabytes, rel=0.025))
    client_ms = 16 * 1.5 + 4  # for its requests and its megabytes
    assert distant["as it is"].end_to_end_ms == pytest.approx((180 + 16 * 20 + client_ms) / 2, rel=0.03)
    assert (distant["dali"].limit, distant["dali"].end_to_end_ms) == ("reader", pytest.approx(16 * 20 + client_ms))


def test_measured_storage_stands_in_only_for_what_is_not_given_and_only_if_it_was_full():
    def pace_ms(is_saturated, **given):
        survey = replace(SURVEY, storage=Storage(0, 100, is_saturated, 0, 0))
        return planned(survey=survey, **CLUSTER, **given).options[1].end_to_end_ms

    paces = pace_ms(True), pace_ms(False), pace_ms(True, storage_mb_per_second=200)
    assert paces == pytest.approx((320, 100.5, 160), rel=0.025)


def test_features_that_rule_out_augmentation_are_never_recommended():
    given = CLUSTER | {"cores": 8}
    assert "data.store=features" in planned(["dither"], **given).recommended
    result = planned(["reverb"], **given)
    assert "data.store=features" not in result.recommended
    assert result.document().title.startswith("No option keeps these GPUs fed.")
    assert {"needs_cores", "other_work"} <= {one.code for one in result.findings}


def test_stages_that_are_ruled_out_already_bar_no_option():
    result = planned(["reverb"], replace(SURVEY, setup=replace(SETUP, ruled_out=["reverb"])), **CLUSTER | {"cores": 8})
    assert "data.store=features" in result.recommended


@pytest.mark.parametrize(("ratio", "is_rewritten"), [(0.96, False), (0.7, True)])
def test_noise_alone_does_not_recommend_shards(ratio, is_rewritten):
    loose, packed = cost("torch", "auto", False), cost("torch", "auto", True)
    packed = replace(
        packed, laps=[replace(lap, wall_ms=ratio * lap.wall_ms, cpu_ms=ratio * lap.cpu_ms) for lap in packed.laps]
    )
    result = conclude_plan(
        Evidence(SURVEY, [loose, packed], None, 2, 0, 2, 2**34), Conditions(step_ms=5), [], ENVIRONMENT
    )
    assert ("data=tarred" in result.recommended) == is_rewritten


@pytest.mark.parametrize("step_cpu_share", [None, 0])
def test_a_hand_over_that_was_timed_on_a_cpu_moves_no_gpu_to_another_backend(step_cpu_share):
    costs = [replace(cost("torch", "auto", False), handover_ms=20), cost("dali", "auto", False)]
    evidence = Evidence(SURVEY, costs, None, 8, step_cpu_share, 2, 2**34)
    result = conclude_plan(evidence, Conditions(**CLUSTER), [], ENVIRONMENT)
    assert options(result)["dali"].end_to_end_ms < 0.9 * result.options[0].end_to_end_ms
    assert "backend=dali" not in result.recommended


def test_a_gain_that_is_not_sure_is_named_and_not_recommended():
    result = planned(**CLUSTER | {"cores": 20})
    assert result.recommended[:-1] == ["data.store=auto"]
    assert "torch_fast may be 1.2x as fast as that, but not surely" in result.document().lead


def test_columns_that_tell_nothing_are_left_out():
    def header(hours):
        return planned(**CLUSTER | {"hours": hours}).document().sections["Predicted: each option"][0].header

    assert set(header(20_000)) - set(header(0.01)) == {
        "Hours an epoch",
        "GPU-hours lost",
        "TB",
        "Core-hours to convert",
    }


def timed(paces_ms, link_paces_ms=None, other_cores=0.0, **given):
    """The option `shards`, with one worker, whose stretches took so long a step under a step of 200 ms."""
    result = planned(**given | {"step_ms": 200, "workers": 1})
    evidence = replace(result.evidence, step_cpu_share=0)
    wanted = next(option for option in Plan(evidence, result.conditions).untimed_options if option.cost == 1)
    stretches = []
    for pace_ms, link_pace_ms in zip(paces_ms, link_paces_ms or [math.inf] * len(paces_ms), strict=True):
        usage = Usage(wall_ms=10 * pace_ms, host_cpu_ms=other_cores * 10 * pace_ms)
        stretches.append(Stretch(10, 200, pace_ms - 200, 0.5, 4.045e7 * pace_ms / link_pace_ms, usage))
    evidence = replace(evidence, timed=[replace(wanted, stretches=stretches)])
    assert wanted not in Plan(evidence, result.conditions).untimed_options
    return conclude_plan(evidence, result.conditions, [], ENVIRONMENT)


def interval_ms(option):
    return [option.step_ms / (1 - end) for end in option.stall_interval]


@pytest.mark.parametrize("pace_ms", [200.5, 230, 400])
@pytest.mark.parametrize("given", [{}, {"latency_ms": 20, "storage_mb_per_second": 100}])
def test_on_this_machine_an_option_takes_what_it_was_timed_at(pace_ms, given):
    quiet = replace(SURVEY, storage=Storage(0, 1e6, False, 0, 0)) if given else SURVEY  # a client that costs nothing
    option = options(timed([pace_ms] * 4, [pace_ms] * 4 if given else None, survey=quiet, **given))["shards"]
    assert (option.timed_ms, option.end_to_end_ms) == pytest.approx((pace_ms, pace_ms), rel=0.01)
    low_ms, high_ms = interval_ms(option)
    assert pace_ms / 1.3 <= low_ms <= pace_ms <= high_ms <= 1.3 * pace_ms


def test_a_few_blocks_that_happened_to_come_in_time_do_not_narrow_the_interval():
    option = options(timed([200.5] * 4, [200.5] * 4, storage_mb_per_second=40))["shards"]
    assert (option.end_to_end_ms, interval_ms(option)[1] > 220) == (pytest.approx(200.5, rel=0.02), True)


@pytest.mark.parametrize(("timed_ratio", "predicted_ratio"), [(1.1, 1.05), (1.5, 1.5)])
def test_a_timing_of_few_blocks_is_weighed_with_the_model_unless_it_contradicts_it(timed_ratio, predicted_ratio):
    given = {"survey": replace(SURVEY, storage=Storage(0, 1e6, False, 0, 0)), "storage_mb_per_second": 25}
    model_ms = options(planned(step_ms=200, workers=1, **given))["shards"].end_to_end_ms
    paces_ms = [timed_ratio * model_ms] * 4
    option = options(timed(paces_ms, paces_ms, **given))["shards"]
    ratios = option.timed_ms / model_ms, option.end_to_end_ms / model_ms
    assert ratios == pytest.approx((timed_ratio, predicted_ratio), abs=0.02)


@pytest.mark.parametrize("pace_ms", [120, 270])
def test_a_timing_of_one_worker_corrects_any_number_on_any_cores(pace_ms):
    """Its costs came to 180 ms a batch."""
    stretches = [Stretch(10, 5, pace_ms - 5, pace_ms - 5, 0, Usage(wall_ms=1000))] * 4
    timings = [TimedOption(0, 1, RankShare(5), stretches)]
    evidence = Evidence(SURVEY, [cost("torch", "auto", False)], None, 1, 0, 2, 2**34, timed=timings)
    plan = Plan(evidence, Conditions(step_ms=5))
    way = plan.choices[0].way
    paces_ms = [plan.on_cores(way, cores / 4).end_to_end_ms for cores in range(1, 40)]
    assert paces_ms == sorted(paces_ms, reverse=True)
    assert plan.on_cores(way, 8).end_to_end_ms == pytest.approx(pace_ms / 8, rel=0.06)


def test_too_few_cores_here_are_not_charged_to_a_machine_that_has_them():
    result = planned(step_ms=50, ranks=8, cores=128)
    wanted = Plan(result.evidence, result.conditions).untimed_options[1]
    crowded = [Stretch(10, 70, 40, 30, 0, Usage(wall_ms=1100))] * 4
    evidence = replace(result.evidence, timed=[replace(wanted, stretches=crowded)])
    option = conclude_plan(evidence, result.conditions, [], ENVIRONMENT).options[1]
    assert (option.timed_ms, option.limit, option.end_to_end_ms) == (110, "model", 50.5)


def test_a_full_link_is_timed_where_it_is_steady_and_never_beaten():
    bursts_ms = [210, 900, 210, 900]
    assert options(timed(bursts_ms, [420] * 4, storage_mb_per_second=10))["shards"].timed_ms == pytest.approx(420, 0.01)
    from_buffers = options(timed([300] * 4, storage_mb_per_second=10))["shards"]
    assert from_buffers.end_to_end_ms >= 404


def test_a_timing_counts_only_on_idle_cores_and_for_its_own_step_and_storage():
    assert options(timed([400] * 4, other_cores=1.0))["shards"].timed_ms is None
    result = timed([400] * 4)
    for changes, timed_ms in [({"cores": 8}, 400), ({"step_ms": 100}, None), ({"latency_ms": 5}, None)]:
        again = conclude_plan(result.evidence, replace(result.conditions, **changes), [], ENVIRONMENT)
        assert options(again)["shards"].timed_ms == timed_ms


def test_drift_between_two_timings_does_not_recommend_shards():
    costs = [cost("torch", "auto", False), cost("torch", "auto", True)]
    steady = [[Stretch(10, 5, wait_ms, wait_ms, 0, Usage(wall_ms=1000))] * 4 for wait_ms in (190, 160)]
    timings = [TimedOption(at, 1, RankShare(5), stretches) for at, stretches in enumerate(steady)]
    evidence = Evidence(SURVEY, costs, None, 1, 0, 2, 2**34, timed=timings)
    result = conclude_plan(evidence, Conditions(step_ms=5, workers=1), [], ENVIRONMENT)
    assert options(result)["shards"].end_to_end_ms == pytest.approx(165)
    assert "data=tarred" not in result.recommended


def test_a_recorded_step_and_loader_are_used():
    run = example_result()  # 194 ms a batch on each of 2 workers, which wait, under a step of 60 ms
    result = planned(recorded=Recorded("gpu/", True, run.timings, None, "Xeon", "H100"), cores=16)
    first, more, *_ = result.options
    assert (first.step_ms, first.end_to_end_ms, more.end_to_end_ms) == pytest.approx((60, 97, 60), rel=0.02)
    assert "backend=torch" in options(result)["torch"].overrides


@pytest.mark.slow
def test_the_report_keeps_its_kinds_apart_and_can_be_planned_again(capsys):
    planned(**CLUSTER, storage_mb_per_second=100).save("plan")
    report = Path("plan/report.md").read_text()
    assert all(f"## {one}" in report for one in ("Predicted: each option", "Assumed", "Not known here", "Measured"))
    assert "audiobench pack 'data.path=my data.json' pack.to=shards/ pack.format=opus" in report
    assert "DALI's GPU operators" in report
    assert main(["report", "plan", "what_if.storage_mb_per_second=5000", "output_dir=again"]) == 0
    again = audiobench.load_result("again")
    assert (again.conditions.ranks, again.recommended[0]) == (8, "data.store=auto")


@pytest.mark.parametrize(("clients", "servers", "away_ms"), [(1, 1, 30), (4, 1, 30), (6, 2, 15), (20, 3, 5)])
def test_the_queue_agrees_with_a_simulated_one(clients, servers, away_ms):
    rng, arrivals, free = random.Random(0), [0.0] * clients, [0.0] * servers
    for _ in range(40_000):
        end = max(heapq.heappop(arrivals), heapq.heappop(free)) + rng.expovariate(1 / 10)
        heapq.heappush(free, end)
        heapq.heappush(arrivals, end + rng.expovariate(1 / away_ms))
    assert shared_pace_ms(clients, servers, 10, away_ms) == pytest.approx(end / 40_000, rel=0.02)
