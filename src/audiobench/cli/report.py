"""`audiobench report result.json [what_if.KEY=...] [output_dir=...]`."""

from dataclasses import replace

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from audiobench.analysis.compare import pooled
from audiobench.analysis.predict import predict
from audiobench.analysis.trials import setup_with
from audiobench.cli.arguments import Arguments
from audiobench.cli.output import check_output_dir, publish
from audiobench.errors import InputError, suggestion
from audiobench.result.saved import AnyResult, Result, TuneResult, load_result
from audiobench.schema import Section, parse


class WhatIf(Section):
    step_ms: PositiveFloat | None = None
    workers: NonNegativeInt | None = None
    ranks: PositiveInt | None = None
    cores: PositiveFloat | None = None


def main(arguments: Arguments) -> int:
    keys = dict(word.partition("=")[::2] for word in arguments.words if word.startswith(("output_dir=", "what_if.")))
    files = [word for word in arguments.words if word.partition("=")[0] not in keys]
    if len(files) != 1:
        raise InputError(
            "report takes one saved result, and what_if keys or output_dir if you like: "
            "report outputs/x/result.json what_if.step_ms=40"
        )
    output_dir, known = keys.pop("output_dir", None), [f"what_if.{name}" for name in WhatIf.model_fields]
    for key in keys:
        if key not in known:
            raise InputError(f"{key} is not a key of report. {suggestion(key, known)}")
    what_if = parse(WhatIf, {key.removeprefix("what_if."): value for key, value in keys.items()}, "what_if")
    result = load_result(files[0])
    check_output_dir(output_dir)
    publish(_with_prediction(result, what_if) if keys else result, output_dir)
    return 0


def _with_prediction(result: AnyResult, what_if: WhatIf) -> AnyResult:
    if isinstance(result, Result):
        timings, setup, summary = result.timings, result.setup, result.summary
    elif isinstance(result, TuneResult) and result.chosen and result.summary:
        timings, setup = pooled(result.chosen.repeats), setup_with(result.setup, result.chosen.setting)
        summary = result.summary
    else:
        raise InputError(
            f"what_if needs one measured setup, from run, tune or measure(). This is a {result.kind} result."
        )
    if what_if.workers == 0 and setup and setup.is_dali:
        raise InputError("what_if.workers must be 1 or more for DALI: they are its CPU threads.")
    return replace(result, prediction=predict(timings, setup, summary, **what_if.model_dump()))
