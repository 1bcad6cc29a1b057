"""What `plan` says beside its table."""

from collections.abc import Iterator

from audiobench.analysis.plan import MOST_CORES_RATIO, Plan
from audiobench.analysis.stall import STALL_LIMIT
from audiobench.findings.units import percent
from audiobench.result.answer import Finding

_LASTING_LIMITS = {
    "latency": " A larger loader.prefetch may cover the wait for storage.",
    "model": " The loader keeps up, but each step still pays for taking its batch from a worker, for the copy to the "
    "device, and for any work that loading does in the training process. Fewer or smaller tensors cost less.",
}


def plan_findings(plan: Plan) -> Iterator[Finding]:
    yield from _needs(plan)
    unmeasured: dict[str, list[str]] = {}
    for cost in plan.evidence.costs:
        if cost.reason and cost.backend == plan.evidence.costs[0].backend and cost.is_packed:
            unmeasured.setdefault(cost.reason, []).append(f"data.store={cost.store}")
        elif cost.reason and not cost.is_packed:
            unmeasured.setdefault(cost.reason, []).append(f"backend={cost.backend}")
    for reason, names in unmeasured.items():
        yield Finding("option_left_out", f"Left out {' and '.join(names)}: {reason}")
    for option in plan.options:
        if option.other_work:
            lost = " and ".join(option.other_work)
            yield Finding("other_work", f"With {option.name}, {lost} cannot run, so it is never recommended.")


def _needs(plan: Plan) -> Iterator[Finding]:
    """Where nothing on this machine feeds the GPUs, say what would."""
    best = plan.recommended
    if best.stall_share <= STALL_LIMIT:
        return
    way = next((choice.way for choice in plan.choices if choice.name == best.name), plan.choices[0].way)
    if (cores := plan.cores_needed(way)) and cores > plan.machine.cores:
        left = percent(plan.on_cores(way, cores).stall_share)
        yield Finding(
            "needs_cores",
            (
                f"With {cores:g} cores a host, that loader would surely keep up, and the "
                f"GPUs would wait {left} of the time."
            ),
        )
    elif best.limit == "storage" and best.megabytes_per_second:
        rate = best.megabytes_per_second / (1 - best.stall_share)
        yield Finding("needs_storage", f"More cores would not help. The storage has to deliver over {rate:,.0f} MB/s.")
    else:
        ample = plan.on_cores(way, MOST_CORES_RATIO * plan.machine.cores)
        why = _LASTING_LIMITS.get(ample.limit, "")
        yield Finding(
            "needs_loader",
            f"With any number of cores, the GPUs would still wait {percent(ample.stall_share)} of the time.{why}",
        )
