"""The two questions that a NeMo user brings to a comparison."""

from collections.abc import Iterator

from audiobench.findings.units import times
from audiobench.result.answer import Finding
from audiobench.result.recipe import RecipeReading
from audiobench.result.rows import NARROW_RATIO, Row

_CACHE_DOUBTS = {
    "cold": ", read cold from the cache folder's storage",
    "cold, unconfirmed": ", but the reads may have come from memory",
}
_WARM_DOUBT = ", but the page cache was warm, which hides what shards are for: add data.cache=cold"


def recipe_answers(rows: list[Row], reading: RecipeReading | None) -> Iterator[Finding]:
    """Answer each in a sentence, from the rows that differ from the first in that alone."""
    first = rows[0]
    if not (reading and first.setup and first.summary):
        return
    others = {tuple(set(row.overrides) - set(first.overrides)): row for row in rows[1:]}
    has_dali = "backend=dali" in first.overrides
    in_shards = first.setup.corpus.layout != "local"
    if row := others.get(("backend=torch_device" if has_dali else "backend=dali",)):
        doubt = ""
        if first.setup.left_to_gpu:
            doubt += ", in reading and decoding alone, since there is no GPU for the features"
        if reading.is_lhotse:
            doubt += ", though NeMo's Lhotse loader cannot use DALI"
        elif reading.in_workers:
            doubt += f". {dali_drops(reading)}"
        yield Finding("does_dali_help", f"Does DALI help? {_answer(row, 'with it', is_inverse=has_dali)}{doubt}.")
    if row := others.get(("data=local" if in_shards else "data=tarred",)):
        doubt = _CACHE_DOUBTS.get(first.setup.cache, _WARM_DOUBT)
        yield Finding("do_shards_help", f"Do shards help? {_answer(row, 'with them', is_inverse=in_shards)}{doubt}.")


def dali_drops(reading: RecipeReading) -> str:
    """Say what turning `use_dali` on would cost a recipe that augments."""
    return f"NeMo's use_dali takes no augmentor, so it would remove your {', '.join(reading.in_workers)}"


def _answer(row: Row, what: str, *, is_inverse: bool) -> str:
    if not (row.training and row.preprocessing and row.baseline == 0):
        return f"That is not known, since {row.name} {'was not ranked' if row.summary else 'did not run'}"
    training, loading = (1 / ratio.value if is_inverse else ratio.value for ratio in (row.training, row.preprocessing))
    loads = f"loading is {times(loading)} as fast" if row.preprocessing.differs else "loading is not measurably changed"
    if row.training.differs:
        return f"{'Yes' if training > 1 else 'No'}: {what}, training is {times(training)} as fast, and {loads}"
    low, high = sorted(1 / end if is_inverse else end for end in row.training.interval)
    if high > NARROW_RATIO:
        return f"Too noisy to say: {what}, training is {times(low)} to {times(high)} as fast, and {loads}"
    return f"Not measurably with this model: {what}, training is no faster, and {loads}"
