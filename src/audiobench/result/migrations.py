"""Results that earlier releases stored, brought up to today's fields."""

from typing import Any


def with_traits(data: Any) -> Any:
    """The first release stored a setup's backend by name only. This adds the traits and notes that the name implied."""
    rows = data.get("rows")
    for holder in [data, *(rows if isinstance(rows, list) else [])]:
        setup = holder.get("setup") if isinstance(holder, dict) else None
        if isinstance(setup, dict) and "traits" not in setup:
            name = str(setup.get("backend"))
            where = "GPU" if setup.get("features_on") == "cuda" else "CPU"
            setup["traits"] = {"native_threads": name.startswith("dali"), "stage_note": _STAGE_NOTES.get(name, "")}
            notes = (_NOTES.get(name, ""), _NOTES.get(str(setup.get("reader")), ""))
            setup["notes"] = [note.format(where) for note in notes if note]
    return data


_NOTES = dict.fromkeys(("dali", "dali_cpu"), "DALI computed the features on the {}.") | {
    "torch_device": "Features were computed by the training process, on the {}, and count as loading.",
    "external_source": "Besides DALI's threads, up to as many in Python read the clips, and decode segments to "
    "cut them.",
    "readers.nemo_asr": "Besides DALI's threads, its NeMo reader decodes in as many of its own.",
}
_STAGE_NOTES = dict.fromkeys(
    ("dali", "dali_cpu"), "DALI's are differences between longer graphs, and so are rough."
) | {"torch_fast": "torch_fast's spectrogram includes its mel bands."}
