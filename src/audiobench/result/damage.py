"""What makes a saved result damaged, beyond the types and ranges of its fields, which pydantic checks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from audiobench.errors import InputError
from audiobench.result.answer import Summary
from audiobench.result.checks import Contents, Parity
from audiobench.result.plans import Cost, Evidence
from audiobench.result.records import (
    CompareRecord,
    CompareScriptsRecord,
    DiffRecord,
    PlanRecord,
    Record,
    TuneScriptRecord,
)
from audiobench.result.rows import Row
from audiobench.result.script import ScriptFacts
from audiobench.result.timings import Block, Series
from audiobench.schema import parse

MAX_DEPTH = 64
MAX_NUMBER = 1e30


@dataclass
class _Environment:
    time: str
    system: str
    cpu: str
    cores: float
    memory_bytes: int
    gpu: str | None
    python: str
    packages: dict[str, str]
    warnings: tuple[str, ...] = ()


def require_plain(data: Any, path: tuple[Any, ...] = ()) -> None:
    """Python's JSON reader takes NaN, and numbers and nesting of any size."""
    if len(path) > MAX_DEPTH:
        raise InputError(f"{_named(path[:3])} is nested more than {MAX_DEPTH} deep.")
    for key, part in data.items() if isinstance(data, dict) else enumerate(data):
        if isinstance(part, dict | list):
            require_plain(part, (*path, key))
        elif isinstance(part, int | float) and not abs(part) < MAX_NUMBER and path[:1] != ("config",):
            raise InputError(f"{_named((*path, key))} is not a finite number of a usual size.")
        elif isinstance(part, float) and not abs(part) < float("inf"):
            raise InputError(f"{_named((*path, key))} is not a finite number.")


def require_consistent(record: Record) -> None:
    parse(_Environment, record.environment, "environment")
    for path, part in _records_in(record, ()):
        for name, is_sound in _conditions(part).items():
            if not is_sound:
                value = getattr(part, name, None)
                raise InputError(f"{_named((*path, name))} {'is empty' if value == [] else 'does not fit the rest'}.")


@contextmanager
def blaming_damage(*paths: str) -> Iterator[None]:
    """Blame an error on saved results, whose fields may each be possible, and still contradict one another."""
    try:
        yield
    except InputError:
        raise
    except (
        ArithmeticError,
        AssertionError,
        AttributeError,
        LookupError,
        RuntimeError,
        StopIteration,
        TypeError,
        ValueError,
    ) as error:
        cause = f"{type(error).__name__}: {error}"[:200]
        raise InputError(f"{' or '.join(paths)} is damaged: its fields do not fit one another ({cause}).") from error


def _conditions(part: Any) -> dict[str, bool]:
    """Tell whether each field fits the others."""
    match part:
        case CompareRecord():
            return {
                f"rows.{at}.baseline": row.baseline is None or 0 <= row.baseline < len(part.rows)
                for at, row in enumerate(part.rows)
            }
        case TuneScriptRecord():
            return {"chosen": 0 <= part.chosen < len(part.trials)}
        case CompareScriptsRecord():
            return {"rows": len(part.rows) > 1 and all(row.preprocessing and row.training for row in part.rows[1:])}
        case Row():
            return {"repeats": bool(part.repeats) or part.status != "measured"}
        case DiffRecord():
            return {"changes": bool(part.changes and part.changes[0].ratio and part.changes[0].interval)}
        case Evidence():
            stores = {kept_store.store for kept_store in part.survey.kept} if part.survey else set()
            return {f"costs.{at}.store": cost.store in stores or not cost.laps for at, cost in enumerate(part.costs)}
        case PlanRecord():
            return {"recommended": any(option.overrides == part.recommended for option in part.options)}
        case Cost():
            return {"setup": bool(part.setup or not part.laps)}
        case ScriptFacts():
            return {"picked": part.picked is None or 1 <= part.picked <= len(part.loaders)}
        case Parity():
            return {"errors": bool(part.errors) or not part.passed}
        case Contents():
            return {"percentiles": list(part.percentiles) == ["0", "5", "50", "95", "100"]}
        case Summary():
            return {
                "step_ms": part.step_ms != 0,
                "end_to_end_ms": part.end_to_end_ms != 0,
                "stall_ms": part.stall_ms.keys() >= {"waiting", "device", "contention", "unexplained"},
            }
        case Block():
            loading = {"together": part.together} | ({"unbroken": part.unbroken} if part.unbroken else {})
            return {
                "batches": bool(part.batches or not part.model.period_ms),
                "model": bool(part.model.timed_ms or not part.batches or not part.is_replayed),
                "together": bool(part.together.period_ms or not part.batches),
            } | {
                f"{name}.{key}": len(getattr(series, key)) == len(series.period_ms)
                for name, series in loading.items()
                for key in ("wait_ms", "copy_ms")
            }
        case Series():
            return {"wait_ms": len(part.wait_ms) in (0, len(part.period_ms))}
    return {}


def _records_in(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if is_dataclass(value):
        yield path, value
        for field in fields(value):
            yield from _records_in(getattr(value, field.name), (*path, field.name))
    elif isinstance(value, list) and value and is_dataclass(value[0]):
        for at, part in enumerate(value):
            yield from _records_in(part, (*path, at))


def _named(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))[:200]
