"""A NeMo training config, as our own settings."""

from typing import Any

from audiobench.config.nemo_loader import Loading
from audiobench.config.nemo_pipeline import Stages
from audiobench.config.recipe import Recipe
from audiobench.errors import InputError
from audiobench.result.recipe import RecipeReading

_OWN_MODEL_KEYS = ("name", "step_ms", "ms_per_audio_second", "host_share", "_target_")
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
        return name not in _OWN_MODEL_KEYS and recipe.has(f"model.{name}")
    return recipe.has(top) and top not in ("data", "loader", "pipeline", "backend", "seed", "device", "output_dir")


def read_nemo(recipe: Recipe, given: dict[str, Any]) -> tuple[dict[str, Any], RecipeReading]:
    """Give our settings, by key, and the account of them. `given` are the user's own, which they make way for."""
    model = next((prefix for prefix in ("model.", "") if recipe.names(f"{prefix}train_ds")), None)
    if model is None:
        composed = (
            " It is composed of other files: save the whole of it with --cfg job." if recipe.has("defaults") else ""
        )
        raise InputError(f"{recipe.path} has no model.train_ds, so it is not a NeMo training config.{composed}")
    section = f"{model}train_ds"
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
        stages.read(is_lhotse=loading.is_lhotse)
        recipe.settings["pipeline.name"] = "recipe"
    recipe.leave_rest(section, _HARMLESS)
    for key, why in (
        (f"{model}tokenizer", "NeMo also tokenises each transcript"),
        ("trainer.devices", "to time several GPUs, use ranks or torchrun"),
        ("defaults", "the files that it names are not read"),
    ):
        if recipe.has(key):
            recipe.say(key, "left out", why)
    return recipe.settings, RecipeReading(recipe.keys, section, loading.is_lhotse, loading.is_tarred, stages.on_gpu)
