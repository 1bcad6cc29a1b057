"""`audiobench run`: one setup, one verdict."""

import shlex
from dataclasses import replace

from audiobench.cli.arguments import Arguments
from audiobench.cli.output import check_output_dir, publish
from audiobench.cli.progress import Status
from audiobench.config.compose import compose
from audiobench.config.settings import settings_from


def main(arguments: Arguments) -> int:
    config = compose(arguments.words, arguments.config_dir)
    settings = settings_from(config)
    check_output_dir(settings.output_dir)
    with Status() as status:
        status.say("Loading PyTorch")
        from audiobench.cli.trial import run_trial  # only now, so that a mistyped key is answered at once

        result = run_trial(arguments, settings, status)
    publish(replace(result, command=_command(arguments), config=config), settings.output_dir)
    return 0


def _command(arguments: Arguments) -> str:
    """Without output_dir, which a second run would be refused."""
    words = [word for word in arguments.words if not word.startswith("output_dir=")]
    flags = ["--config-dir", str(arguments.config_dir)] if arguments.config_dir else []
    return shlex.join(["python", "-m", "audiobench", *words, *flags])
