"""`--help`, for the whole and for each command."""

from pathlib import Path

from audiobench.cli.arguments import COMMANDS, COMPARE_KEYS, PROFILE_KEYS, TUNE_KEYS

_SETUP_KEYS = "It takes the keys of data, loader, pipeline, backend and model."
# command: what it does, examples, and its keys.
HELP = {
    "run": (
        "time a built-in loader against a step, and say whether loading is the bottleneck.",
        ["backend=dali data=tarred", "data.path=train.json model=emulated model.step_ms=120"],
        f"{_SETUP_KEYS} require.max_stall fails it on a larger stall.",
    ),
    "profile": (
        "run your script, unedited, say where its time goes, and put its files back.",
        ["train.py --lr 1e-4", "measure.seconds=60 -m package.train"],
        f"Its keys go before the script: {', '.join(PROFILE_KEYS)}.",
    ),
    "tune": (
        "find the loader's best settings, confirm the gain, and check that the batches stay the same.",
        ["train.py --lr 1e-4", "data.path=train.json model=emulated model.step_ms=120"],
        f"Before a script, it takes {', '.join(TUNE_KEYS)}.\nWith no script, it tunes a built-in loader.",
    ),
    "compare": (
        "race training commands, or setups of a built-in loader, against the first.",
        ["diff.max_slowdown=0.05 'python old/train.py' 'python new/train.py'", "backend=torch,dali data=local,tarred"],
        f"With commands, it takes {', '.join(COMPARE_KEYS)}.\nWith none, any key may be a list.",
    ),
    "plan": (
        "measure what your data costs here, and predict each option on another machine.",
        ["data.path=train.json what_if.ranks=8 what_if.cores=64 what_if.step_ms=120"],
        f"{_SETUP_KEYS} The what_if keys describe the machine.",
    ),
    "diff": (
        "say how a loader has changed between two saved results.",
        ["before/ after/ diff.max_slowdown=0.1"],
        "It exits with 1 if the loader is surely slower than that share, and with 3 if it is too noisy to tell.",
    ),
    "check": (
        "read one whole epoch, and check its clips, their split among ranks, placement and parity.",
        ["data.path=train.json"],
        _SETUP_KEYS,
    ),
    "pack": (
        "write any corpus as shuffled, even webdataset shards.",
        ["data.path=train.json pack.to=shards/ pack.format=flac"],
        "It takes the keys of data, and pack.to, pack.shards, pack.format and pack.rate_hz.",
    ),
    "report": (
        "render a saved result again, or predict from it.",
        ["outputs/x/", "outputs/x/ what_if.step_ms=40"],
        "It takes the what_if keys, and output_dir.",
    ),
}


def command_help(command: str) -> str:
    """Write one command's `--help`."""
    purpose, examples, keys = HELP[command]
    shown = "\n".join(f"  audiobench {command} {example}".rstrip() for example in examples)
    return f"audiobench {command}: {purpose}\n\n{shown}\n\n{keys}\naudiobench --help lists all commands and keys."


def help_text(config_dir: Path | None) -> str:
    from audiobench.config.compose import CONFIG_ROOT, group_options

    commands = "\n".join(f"  {name:<9}{purpose}" for name, purpose in COMMANDS.items())
    groups = "\n".join(f"  {group}={'|'.join(options)}" for group, options in group_options(config_dir).items())
    keys = (CONFIG_ROOT / "config.yaml").read_text().partition("\n\n")[2]
    keys = "\n".join(f"  {line}" for line in keys.splitlines() if line)
    return f"""\
Is data loading the bottleneck of your speech training, why, and what should change?

usage: audiobench [command] [key=value ...] [-m] [--cfg job] [--config-dir FOLDER] [--config-name NAME]

  audiobench profile train.py --lr 1e-4
  audiobench tune train.py --lr 1e-4
  audiobench compare 'python train.py' 'python faster/train.py'
  audiobench backend=dali data=tarred
  audiobench data.path=train.json model=emulated model.step_ms=120 loader.workers=4
  audiobench compare data.path=train.json
  torchrun --nproc-per-node 8 -m audiobench backend=dali data=tarred

Commands:
{commands}

Groups (defaults: torch, auto, logmel, auto):
{groups}

Keys, written as data.path=...:
{keys}

profile takes {", ".join(PROFILE_KEYS)}, before the script or -m module.
tune on a script takes {", ".join(TUNE_KEYS)}, and so does compare on commands.
plan and report take these what_if keys: step_ms, workers, ranks, hosts, cores, memory_gb, hours,
  storage_mb_per_second, latency_ms and gpu_hour_cost.
diff, and compare on commands, take diff.max_slowdown, a share.
-m is compare. Each command has its own --help.
--cfg job prints the whole config, with the keys of the chosen backend, pipeline and model.
--config-dir adds your own options to the groups, and --config-name lays a file of it over the whole config.
AUDIOBENCH_DEBUG=1 logs the decisions: which loader, layout and reader it took, and why it stopped.
Exit status: 0 measured, whatever the verdict; 1 a check or a limit failed, or the run broke; 2 bad input;
  3 too noisy to tell whether a limit holds."""
