"""What a report says of a recipe: what became of its keys, and our advice in them."""

from contextlib import suppress
from dataclasses import replace

from audiobench.findings.recipe import dali_drops
from audiobench.findings.units import count
from audiobench.report.document import Document, Labels, Part, Table
from audiobench.result.recipe import NEMO_ALIASES, RecipeReading
from audiobench.result.records import Record
from audiobench.schema import parse

NAMED_KEYS = 8


def reading_of(result: Record) -> RecipeReading | None:
    with suppress(KeyError, TypeError):
        return parse(RecipeReading, (result.config or {})["recipe_reading"], "recipe_reading")
    return None


def recipe_section(result: Record) -> list[Part]:
    if (reading := reading_of(result)) is None:
        return []
    advice = [*getattr(result, "recommended", ()), *(word for finding in result.findings for word in finding.overrides)]
    pairs = [f"{word} is {theirs}" for word in dict.fromkeys(advice) if (theirs := in_its_keys(word, reading))]
    said = [f"In the recipe's keys, {'; '.join(pairs)}."] if pairs else []
    if any("use_dali=true" in text.lower() for text in (*pairs, *(key.key for key in reading.keys))):
        said.append(f"{NEMO_ALIASES}.")
    if reading.in_workers and any("use_dali=true" in pair for pair in pairs):
        said.append(f"{dali_drops(reading)}.")
    for outcome in ("approximated", "left out"):
        if names := [key.key.partition("=")[0].rpartition(".")[2] for key in reading.keys if key.outcome == outcome]:
            more = f" and {len(names) - NAMED_KEYS} more" if len(names) > NAMED_KEYS else ""
            said.append(
                f"{count(len(names), 'setting')} of the recipe {'was' if len(names) == 1 else 'were'} {outcome}: "
                f"{', '.join(names[:NAMED_KEYS])}{more}."
            )
    rows = sorted(((key.outcome, key.key, key.how) for key in reading.keys), key=lambda row: row[0] == "mapped")
    return [*([Labels(said)] if said else []), Table(["Outcome", "In the recipe", "Here"], rows)]


def with_recipes_doubts(document: Document, result: Record) -> Document:
    """Say beside the verdict what NeMo's own loader does that was not timed."""
    reading = reading_of(result)
    if not (reading and reading.doubts):
        return document
    doubt = f"NeMo's own loader may be slower than this: {'; '.join(reading.doubts)}. To time it, profile its script."
    return replace(document, lead=f"{document.lead} {doubt}".strip())


def in_its_keys(word: str, reading: RecipeReading) -> str | None:
    key, _, value = word.partition("=")
    both = {"loader.workers": f"num_workers={value}", "loader.batch_size": f"batch_size={value}"}
    lhotse = {
        "loader.batch_seconds": f"batch_duration={value}",
        "loader.buckets": f"use_bucketing=true num_buckets={value}",
    }
    classic = {
        "backend=dali": "use_dali=true",
        "data=tarred": "" if reading.is_tarred else "is_tarred=true",
        "data=local": "is_tarred=false" if reading.is_tarred else "",
    }
    known = both | (lhotse if reading.is_lhotse else classic)
    if any(key.key.endswith("use_dali=true") for key in reading.keys):  # which takes no num_workers
        del known["loader.workers"]
    return (
        " ".join(f"{reading.loader}.{setting}" for setting in (known.get(key) or known.get(word) or "").split()) or None
    )
