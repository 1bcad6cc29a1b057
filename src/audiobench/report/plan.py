"""The report of `plan`. What is predicted, what was measured and what is not known each have their own section."""

import math
import shlex
from collections.abc import Iterator, Sequence
from functools import partial

from audiobench.analysis.plan import Plan
from audiobench.analysis.stall import STALL_LIMIT
from audiobench.findings.caveats import STORAGE_MODEL
from audiobench.findings.labels import reading_labels
from audiobench.findings.units import amount, count, ms, percent, size, times
from audiobench.report import shared
from audiobench.report.document import Code, Document, Findings, Labels, Part, Plot, Table
from audiobench.report.plots import plot_cores
from audiobench.report.prediction import LEAST_SHOWN, describe_epoch, describe_limit, describe_waiting, options_table
from audiobench.result.plans import Cost, Option
from audiobench.result.records import PlanRecord

SHARDS_FOLDER = "shards/"
KEY = (
    '"Timed here" is the ms a step of one rank of the option, on this machine\'s cores and its share of the storage. '
    "The other figures are predicted from that, or from the costs alone where it is blank. Workers are for each GPU. "
    "The range of the waiting is for cores like those that were measured. Losses are for one epoch."
)


def plan_document(result: PlanRecord) -> Document:
    plan = Plan(result.evidence, result.conditions)
    best = next(option for option in result.options if option.overrides == result.recommended)
    commands = _commands(result, best)
    sections: dict[str, Sequence[Part]] = {
        "Predicted: each option": [
            options_table(result.options, best),
            KEY,
            *([Findings(result.findings)] if result.findings else []),
            Plot("Waiting against cores, for each option", "report-cores.png", partial(plot_cores, plan)),
        ],
        "Assumed": [Labels([_describe_machine(plan), *_assumed(plan)], "Assumed")],
        "Not known here": [Labels(list(_unknown(plan)), "Not known here")],
        "Measured": _measured(plan),
        **shared.closing_sections(result),
    }
    summary: list[Part] = [Code(commands, "sh", in_terminal=True)] if commands else []
    return Document(_title(plan, best), _lead(plan, result.options[0], best), summary, sections)


def _title(plan: Plan, best: Option) -> str:
    first = plan.options[0]
    waits = f"the GPUs are predicted to wait {describe_waiting(best)}"
    if best.overrides == first.overrides:
        change = "change nothing"
    elif best.overrides[:-1] == first.overrides[:-1]:
        change = f"use {count(best.workers, 'worker')} a GPU, and change nothing else"
    else:
        change = f"use {best.name}, with {count(best.workers, 'worker')} a GPU"
    if best.stall_share <= STALL_LIMIT or plan.unproved:
        return f"{change[0].upper()}{change[1:]}: {waits}."
    return f"No option keeps these GPUs fed. At best, {change}: {waits}."


def _lead(plan: Plan, first: Option, best: Option) -> str:
    """Say in a sentence or two what the change gains, and what it costs or what may gain more."""
    said = []
    if best.overrides != first.overrides:
        said.append(
            f"That is {times(first.end_to_end_ms / best.end_to_end_ms)} as fast as today's loader, with which they "
            f"wait {describe_waiting(first)}, held back by {describe_limit(first)}."
        )
    if other := plan.unproved:
        gain = times(best.end_to_end_ms / other.end_to_end_ms)
        said.append(f"{other.name} may be {gain} as fast as that, but not surely: try it on that machine first.")
    elif (best.convert_core_hours or 0.0) >= LEAST_SHOWN:
        room = f", and {amount(best.terabytes)} TB" if best.terabytes and best.terabytes >= LEAST_SHOWN else ""
        said.append(f"Converting takes {amount(best.convert_core_hours or 0.0)} core-hours once{room}.")
    else:
        said.append(describe_epoch(best))
    return " ".join(said).strip()


def _describe_machine(plan: Plan) -> str:
    machine = plan.machine
    hosts = "" if machine.hosts == 1 else f" on each of {machine.hosts} hosts"
    corpus = f", over {amount(machine.hours)} hours of audio" if machine.hours else ""
    figures = []
    if machine.megabytes_per_second:
        figures.append(f"{ms(machine.megabytes_per_second)} MB/s")
    if machine.latency_ms is not None:
        figures.append(f"{ms(machine.latency_ms)} ms a request")
    storage = f" on storage of {' and '.join(figures)}" if figures else ""
    return (
        f"This is for {count(machine.ranks, 'GPU')} with a {ms(plan.recommended.step_ms)} ms step, and "
        f"{count(round(machine.cores, 1), 'core')}{hosts}{corpus}{storage}."
    )


def _commands(result: PlanRecord, best: Option) -> str:
    """Write the commands to make the change, and to prove it on the machine itself."""
    changes = {key: value for key, _, value in (word.partition("=") for word in best.overrides)}
    store = changes.pop("data.store")
    recorded = result.evidence.recorded
    if recorded and recorded.gives_loader and not recorded.setup and list(changes) == ["loader.workers"]:
        edit = f"# In your DataLoader: num_workers={best.workers}"
        return f"{edit}\n# Then, on that machine:\naudiobench profile <your script>"
    lines = []
    words = result.words
    if changes.pop("data", None):
        written = [f"pack.to={SHARDS_FOLDER}"]
        if store != "auto":
            written.append(f"pack.format={store}")
        lines += ["# Once:", shlex.join(["audiobench", "pack", *words, *written])]
        kept = ("data.on_error=", "data.cache")
        words = [word for word in words if not word.lstrip("+").startswith("data") or word.startswith(kept)]
        changes = {"data.path": SHARDS_FOLDER} | changes
    replaced = tuple(f"{key}=" for key in changes)
    if "backend" in changes:
        replaced += ("backend.",)
    words = [word for word in words if not word.lstrip("+~").startswith(replaced)]
    words += [f"{key}={value}" for key, value in changes.items()]
    hosts = result.conditions.hosts or 1
    step = ["model=emulated", f"model.step_ms={best.step_ms:.4g}"]
    if best.ranks > hosts:
        step.append(f"ranks={math.ceil(best.ranks / hosts)}")
    return "\n".join([*lines, "# On that machine, to prove it:", shlex.join(["audiobench", *words, *step])])


def _assumed(plan: Plan) -> Iterator[str]:
    evidence = plan.evidence
    given = plan.given
    machine = plan.machine
    recorded = plan.evidence.recorded
    if recorded and not given.step_ms:
        where = f"on {recorded.gpu}" if recorded.gpu else "on a CPU, and not a GPU"
        source = f'the result "{recorded.path}"' if recorded.path else "the config's model, timed for this plan"
        yield f"The step is that of {source}, {where}. For another: what_if.step_ms."
    if evidence.step_cpu_share is None:
        yield "Each GPU's training process keeps one core busy while it steps."
    yield "A step lasts as long however many GPUs there are. Epoch restarts and rare pauses are left out."
    if not given.cores:
        yield f"A host has {count(round(machine.cores, 1), 'core')}, as measured. For another: what_if.cores."
    if recorded and recorded.path and not recorded.gives_loader:
        yield (
            f"The loader is not that of {recorded.path}, since its keys or its data differ. "
            "Only the step is taken from there."
        )
    if (survey := evidence.survey) is None:
        yield (
            "Only the recorded loader is planned for. For shards, stores and backends, "
            f"give data.path too. {evidence.unread}"
        ).strip()
        return
    if recorded and recorded.gives_loader and not recorded.setup:
        knows_audio = plan.recorded and plan.recorded.padding is not None
        batch = "as much audio as yours" if knows_audio else shared.describe_batches(survey.setup)
        yield (
            "The other options put audiobench's loader in the place of yours, with "
            f"pipeline={survey.setup.pipeline} and "
            f"{batch}. Nothing checks that it does the same work."
        )
    if not (recorded and recorded.gives_loader):
        yield (
            f"The step is taken to be for {shared.describe_batches(survey.setup)}, or {ms(survey.batch_seconds)} s of "
            "audio. If your batches differ, give loader.batch_size or loader.batch_seconds."
        )
    if survey.setup.corpus.path is None:
        yield "The corpus is the built-in, synthetic one. For yours: data.path=<folder, manifest or shards>."
    cached = [choice.name for choice in plan.choices if not choice.is_combined and machine.caches(choice.way)]
    if machine.has_storage:
        yield STORAGE_MODEL
        if cached:
            yield f"These fit in memory, so after the first epoch they do not touch the storage: {', '.join(cached)}."
        elif not given.memory_gb and survey.setup.cache != "remote":
            yield "Every epoch reads the corpus from storage. If a host's memory can hold it, give what_if.memory_gb."


def _unknown(plan: Plan) -> Iterator[str]:
    evidence = plan.evidence
    machine = plan.machine
    recorded = plan.evidence.recorded
    whose = "that were recorded" if plan.host_ratio or not evidence.survey else "of this machine"
    yield (
        f"How fast that machine's cores are. Each is taken to be as fast as those {whose}. A core's second hardware "
        "thread adds much less than another core, so give physical cores, or run the plan there."
    )
    if plan.choices[0].way.model.shares_gil:
        yield "How far the GIL lets more threads help. The bad end of their range takes it that they cannot."
    if not (survey := evidence.survey):
        return
    if recorded and recorded.gives_loader and not plan.host_ratio:
        yield (
            f"How this machine compares with the recorded one ({recorded.cpu}), on which the loader as it is was timed."
        )
    shard = survey.setup.corpus.sequential_shards
    readers = plan.options[1].workers * machine.ranks
    if shard and not plan.given.hours and readers > survey.setup.corpus.shards:
        yield (
            f"What it costs that {readers} readers share {count(survey.setup.corpus.shards, shard)}, which cannot "
            "be split. As it is, expect it to be slower."
        )
    setups = {cost.backend: cost.setup for cost, _ in plan.measured if cost.setup}
    for name, setup in setups.items():
        if setup.traits.native_threads and setup.features_on == "cpu" and not setup.left_to_gpu:
            yield (
                f"What DALI's GPU operators would save. There is no GPU here, so {name.split()[0]} is "
                "predicted with its features on "
                "the CPU. On a GPU it would need fewer cores, and would take some of the GPU's time."
            )
        elif setup.traits.native_threads and setup.features_on == "cuda":
            yield f"How much of the GPU's time the operators of {name} take from the step. Only a run shows that."
    if left := dict.fromkeys(stage for setup in setups.values() for stage in setup.left_to_gpu):
        yield f"What the recipe's work on the GPU costs ({', '.join(left)}). It is taken to be part of the step."
    missing = {"bandwidth": machine.megabytes_per_second, "latency": machine.latency_ms}
    names = [name for name, value in missing.items() if value is None]
    if names and not machine.caches(plan.choices[0].way):
        rate = plan.recommended.megabytes_per_second
        yield (
            f"The storage's {' and '.join(names)}, which {'are' if len(names) > 1 else 'is'} taken to be no limit. The "
            f"recommended option reads {ms(rate or 0)} MB/s. Give what_if.storage_mb_per_second and what_if.latency_ms."
        )
    if any(kept_store.store == "opus" and kept_store.feature_error for kept_store in survey.kept):
        yield "What Opus, which is lossy, does to a model's accuracy."


def _measured(plan: Plan) -> list[Part]:
    parts = list[Part]()
    survey = plan.evidence.survey
    recorded = plan.evidence.recorded
    if recorded and plan.recorded:
        summary = plan.recorded.summary
        load = plan.recorded.load
        parts.append(f"{recorded.path or 'This machine'} ({recorded.cpu}): a step took {ms(summary.step_ms)} ms.")
        if recorded.gives_loader:
            parts[-1] = (
                f"{parts[-1]} With {count(load.workers, 'worker')}, the loader took "
                f"{ms(summary.loader_ms)} ms a batch and "
                f"{ms(load.cpu_ms)} ms of CPU time, and training waited {percent(summary.headline[0])} of the time."
            )
    if plan.host_ratio:
        parts.append(
            f"That loader took {plan.host_ratio:.2f}x the CPU time there that it takes here. "
            "The costs below are scaled by that."
        )
    if survey is None:
        return parts
    corpus = survey.setup.corpus
    errors = {kept_store.store: kept_store.feature_error for kept_store in survey.kept}
    parts.append(
        f"Each cost was timed here with one worker and its data in memory, for {shared.describe_batches(survey.setup)} "
        f"({ms(survey.batch_seconds)} s of audio) and pipeline={survey.setup.pipeline}. The corpus is "
        f"{corpus.path or 'built in'}: {shared.describe_corpus(corpus)}. The stores hold "
        f"a sample of {survey.clips} of its "
        "clips. Each backend passed the parity gate on its clips."
    )
    rows = [
        (
            cost.backend,
            _describe_store(cost),
            f"{ms(way.model.worker_ms)} ± {ms(way.noise * way.model.worker_ms)}",
            ms(way.model.load.cpu_ms),
            size(way.size_bytes),
            f"{error:.2g}" if cost.is_packed and (error := errors[cost.store]) else "",
        )
        for cost, way in plan.measured
    ]
    parts.append(Table(["Backend", "Data", "ms a batch", "ms of CPU", "Read for a batch", "Features move by"], rows))
    parts.append("Features move by their mean absolute change on 12 clips, over their standard deviation.")
    if storage := survey.storage:
        rate = f"{'' if storage.is_saturated else 'at least '}{ms(storage.megabytes_per_second)} MB/s"
        parts.append(f"Today's storage answered in {ms(storage.latency_ms)} ms, and gave {rate} to 32 readers.")
    return [*parts, *reading_labels(corpus.reading)]


def _describe_store(cost: Cost) -> str:
    if not cost.is_packed:
        return "as it is"
    return "its own codec in shards" if cost.store == "auto" else f"{cost.store} in shards"
