"""audiobench's commands on the scripts in tests/scripts, or on one that a test writes."""

from pathlib import Path

import audiobench

SCRIPTS = Path(__file__).parents[1] / "scripts"


def run_command(jobs, command, *words, status=0, ranks=1, **variables):
    """The result and the output."""
    words = ["-m", "audiobench", command, "output_dir=out", *map(str, words)]
    variables = {name: str(value) for name, value in variables.items()}
    started = jobs.torchrun(*words, variables=variables) if ranks > 1 else [jobs.python(*words, variables=variables)]
    (found,), (output,) = jobs.finish(started)
    assert found == status, output
    return audiobench.load_result("out"), output


def profile(jobs, script, *keys, **options):
    """`script` is its name and its arguments."""
    name, *arguments = script.split()
    path = SCRIPTS / name if (SCRIPTS / name).exists() else name
    return run_command(jobs, "profile", "measure.seconds=2", *keys, path, *arguments, **options)


def codes(result):
    return [finding.code for finding in result.findings]


def is_starved(result):
    """How narrow an interval gets in two real seconds is up to the host. The simulated clock tests the verdict."""
    return result.summary.verdict != "compute_bound" and result.summary.epoch_stall_share > 0.1
