"""A NeMo training config, as our own settings."""

from typing import Any

from audiobench.config.nemo_loader import Loading
from audiobench.config.nemo_pipeline import Stages
from audiobench.config.nemo_unmapped import CHEAP, refuse_other_workloads
from audiobench.config.recipe import Recipe
from audiobench.errors import InputError
from audiobench.result.recipe import RecipeReading

_OWN_MODEL_KEYS = ("name", "step_ms", "ms_per_audio_second", "host_share", "_target_")
_READ_SECTIONS = ("preprocessor", "spec_augment")
_HARMLESS = {
    "tarred_shard_strategy": "scatter",
    "channel_selector": None,  # zero is a channel
    "text_field": "text",
    "lang_field": "lang",
    "use_start_end_token": False,
}


def is_its_key(recipe: Recipe, key: str) -> bool:
    """Tell whether an override is one of the recipe's own, as in model.train_ds.num_workers=6."""
    top, _, rest = key.partition(".")
    if top == "model":
        name = rest.partition(".")[0]
        return name in _READ_SECTIONS or (name not in _OWN_MODEL_KEYS and recipe.has(f"model.{name}"))
    return recipe.has(top) and top not in ("data", "loader", "pipeline", "backend", "seed", "device", "output_dir")


def read_nemo(recipe: Recipe, given: dict[str, Any]) -> tuple[dict[str, Any], RecipeReading]:
    """Give our settings, by key, and the account of them. `given` are the user's own, which they make way for."""
    model = next((prefix for prefix in ("model.", "") if recipe.names(f"{prefix}train_ds")), None)
    if model is None:
        raise InputError(f"{recipe.path} has no model.train_ds, so it is not a NeMo training config.")
    section = f"{model}train_ds"
    refuse_other_workloads(recipe, section)
    loading = Loading(recipe, section, given)
    stages = Stages(recipe, model, section)
    recipe.settings["backend"] = "torch_device"  # as NeMo runs it: workers decode, and the GPU makes the features
    loading.read()
    if "pipeline" in given:
        how = f"pipeline={given['pipeline']} takes the place of these, and of any augmentation"
        recipe.say(
            [f"{model}preprocessor", f"{model}spec_augment", f"{section}.augmentor", f"{section}.sample_rate"],
            "mapped",
            how,
        )
        stages.on_gpu = ["dither", "preemphasis", "spectrogram", "kaldi_spectrogram"]
    else:
        recipe.settings["pipeline"] = "waveform"
        stages.read(is_lhotse=loading.is_lhotse, uses_dali=loading.uses_dali)
        recipe.settings["pipeline.name"] = "recipe"
    if costly := [name for name in recipe.leave_rest(section, _HARMLESS) if name not in CHEAP]:
        recipe.doubts.append(f"it also does what {', '.join(costly)} {'asks' if len(costly) == 1 else 'ask'} for")
    for key, why in (
        (f"{model}tokenizer", "NeMo also tokenises each transcript"),
        ("trainer.devices", "to time several GPUs, use ranks or torchrun"),
    ):
        if recipe.has(key):
            recipe.say(key, "left out", why)
    reading = RecipeReading(
        keys=recipe.keys,
        loader=section,
        is_lhotse=loading.is_lhotse,
        is_tarred=loading.is_tarred,
        on_gpu=stages.on_gpu,
        in_workers=stages.in_workers,
        deals_whole_tars=loading.deals_whole_tars,
        doubts=recipe.doubts,
    )
    return recipe.settings, reading
