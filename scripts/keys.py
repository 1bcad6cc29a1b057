"""python scripts/keys.py: write docs/keys.md from the settings' ranges, and the defaults and comments in configs/."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter

from audiobench.config.settings import Settings
from audiobench.experiments.diff import DiffSettings
from audiobench.experiments.what_if import WhatIf
from audiobench.pipeline.pipeline import STAGES

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/keys.md"
CONFIGS = {
    "config.yaml": "",
    "backend/torch.yaml": "backend.",
    "backend/torch_fast.yaml": "backend.",
    "backend/dali.yaml": "backend.",
    "model/emulated.yaml": "model.",
}
OWN_KEYS: dict[str, type[BaseModel]] = {"what_if.": WhatIf, "diff.": DiffSettings}
LINE = re.compile(r"(?P<indent> *)(?P<name>\w+): *(?P<default>\S*) *(?:# (?P<meaning>.*))?")
TEMPLATE = """\
# Keys

<!-- Written by scripts/keys.py. -->

Keys follow [Hydra's](https://hydra.cc) syntax, except that a path needs no inner quotes.
`--cfg job` prints the whole config. [Loaders](loaders.md) has the choices of `backend`, `pipeline` and `model`.
`data` chooses [the layout](storage.md#timing-another-layout-or-codec).

| Key | Default | Range | Meaning |
| --- | --- | --- | --- |
{keys}

## Stages

These go under `pipeline`. [configs/pipeline](../configs/pipeline) has their defaults.

| Keys | Range |
| --- | --- |
{stages}
"""


def spans_in(schema: Mapping[str, Any]) -> Iterator[str]:
    """Word the range of each number in a field's schema."""
    if schema["type"] in ("int", "float"):
        low = f"{schema['ge']:,.15g}" if "ge" in schema else f"over {schema['gt']:,.15g}"
        high = f"{schema['le']:,.15g}" if "le" in schema else f"under {schema['lt']:,.15g}"
        yield f"{low} to {high}"
    for name in ("schema", "choices", "items_schema"):
        parts = schema.get(name, [])
        for part in parts if isinstance(parts, list) else [parts]:
            if part["type"] != "model":
                yield from spans_in(part)


def ranges_of(model: type[BaseModel], prefix: str) -> dict[str, str]:
    """Give the range of each number. One that has none is an error."""
    ranges: dict[str, str] = {}
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            ranges |= ranges_of(field.annotation, f"{prefix}{name}.")
        elif name != "recipe_reading":
            for span in spans_in(TypeAdapter(field.rebuild_annotation()).core_schema):
                ranges[prefix + name] = span
    return ranges


def described_keys() -> dict[str, tuple[str, str]]:
    """Give each key's default and meaning."""
    keys: dict[str, tuple[str, str]] = {}
    for file, prefix in CONFIGS.items():
        path: list[str] = []
        for line in filter(None, map(LINE.fullmatch, (ROOT / "configs" / file).read_text().splitlines())):
            path[len(line["indent"]) // 2 :] = [line["name"]]
            if line["default"] and line["name"] != "name":
                keys.setdefault(prefix + ".".join(path), (line["default"], line["meaning"]))
    for prefix, model in OWN_KEYS.items():
        keys |= {prefix + name: ("null", field.description or "") for name, field in model.model_fields.items()}
    return keys


def page() -> str:
    ranges = ranges_of(Settings, "")
    for prefix, model in OWN_KEYS.items():
        ranges |= ranges_of(model, prefix)
    keys = described_keys()
    if undescribed := [key for key in (*ranges, *keys) if not keys.get(key, ("", ""))[1]]:
        raise ValueError(f"These keys need a default and a comment in configs/: {undescribed}")
    rows = [f"| `{key}` | {default} | {ranges.get(key, '')} | {meaning} |" for key, (default, meaning) in keys.items()]
    by_span = defaultdict(list)
    for name, stage in STAGES.items():
        for key, span in ranges_of(stage, f"{name}.").items():
            by_span[span].append(f"`{key}`")
    stage_rows = [f"| {', '.join(names)} | {span} |" for span, names in by_span.items()]
    return TEMPLATE.format(keys="\n".join(rows), stages="\n".join(stage_rows))


if __name__ == "__main__":
    PAGE.write_text(page())
