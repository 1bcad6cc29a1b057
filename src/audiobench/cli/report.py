"""`audiobench report result.json [output_dir=...]`."""

from audiobench.cli.arguments import Arguments
from audiobench.cli.output import check_output_dir, publish
from audiobench.errors import InputError
from audiobench.result.saved import load_result


def main(arguments: Arguments) -> int:
    folders = [word.partition("=")[2] for word in arguments.words if word.startswith("output_dir=")]
    files = [word for word in arguments.words if not word.startswith("output_dir=")]
    if len(files) != 1:
        raise InputError("report takes one saved result, and output_dir if you like: report outputs/x/result.json")
    result, output_dir = load_result(files[0]), folders[-1] if folders else None
    check_output_dir(output_dir)
    publish(result, output_dir)
    return 0
