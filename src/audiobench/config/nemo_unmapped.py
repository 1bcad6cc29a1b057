"""The keys of a NeMo recipe that have no equivalent here, by what leaving them out would do to the answer."""

from audiobench.config.recipe import Recipe
from audiobench.errors import InputError

# With one of these on, NeMo's loader does other work, or makes other batches.
OTHER_WORKLOADS = {
    "dataloader_params": "its dataset is one of its own, as in TTS",
    "dataset": "its dataset is one of its own, as in TTS",
    "hf_data_cfg": "it loads through Hugging Face's datasets",
    "multi_config": "it joins several samplers",
    "use_multimodal_sampling": "it batches by tokens, with text-only examples",
    "is_code_switched": "it joins clips of several languages",
    "concatenate_samples": "it joins short clips",
    "batch_augmentor": "it mixes the clips of each batch",
    "compression_enabled": "it encodes clips with a codec",
    "lowpass_enabled": "it resamples clips twice",
    "clipping_enabled": "it oversamples and clips the audio",
    "session_len_sec": "it makes diarisation targets",
    "target_key": "it loads a second recording for each clip",
    "audio_duration": "it cuts a random segment from each clip",
    "metadata_only": "it loads no audio",
}
CHEAP_AUGMENTORS = ("shift", "silence")  # any other that is not mapped is another workload
# These cost next to nothing, whatever their values. Any other key that is left out is named beside the verdict.
CHEAP = frozenset(
    ("labels", "normalize_transcripts", "parser", "blank_index", "unk_index", "use_start_end_token", "drop_last",
     "return_sample_id", "int_values", "seed", "shard_seed", "shard_manifests", "lang_field", "text_field",
     "skip_missing_manifest_entries", "max_open_streams", "num_cuts_for_bins_estimate", "concurrent_bucketing",
     "cuda_expandable_segments", "defer_setup", "tarred_audio_index_filepaths", "keep_excessive_supervisions",
     "channel_selector", "pretokenize", "tarred_audio_filepaths", "shuffle_n", "bucketing_strategy", "is_tarred",
     "concat_sampling_technique", "concat_sampling_temperature", "concat_shuffle", "concat_sampling_seed")
)  # fmt: skip


def refuse(recipe: Recipe, key: str, why: str) -> InputError:
    """Make the error for a key that audiobench cannot stand in for."""
    return InputError(
        f"{recipe.path} has {key}, so {why}. audiobench has nothing like that, and would time another workload.\n"
        f"Run audiobench profile on NeMo's own script. To time the recipe without it, add '~{key}'."
    )


def refuse_other_workloads(recipe: Recipe, section: str) -> None:
    """Raise InputError if a `train_ds` has such a key on."""
    for name, why in OTHER_WORKLOADS.items():
        if recipe.is_on(f"{section}.{name}"):
            raise refuse(recipe, f"{section}.{name}", why)
