"""A NeMo recipe's augmentors, `preprocessor` and `spec_augment`, as our stages. The defaults are NeMo 3.0's."""

import math
from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from audiobench.config.nemo_unmapped import CHEAP_AUGMENTORS, refuse
from audiobench.config.recipe import Recipe
from audiobench.errors import InputError
from audiobench.result.recipe import RecipeKey

SPEECH_DBFS = -26  # the usual level of speech, against which a level of noise becomes a ratio
BARE_RATE_HZ = 16_000  # FilterbankFeatures' default window is in samples, as at this rate
UNIFORM_SPEEDS = 9  # that stand for a continuous range
_WINDOWS = {"hann": "hann_symmetric", "hamming": "hamming", "blackman": "blackman", "bartlett": "bartlett"}
_GUARDS = {"tiny": 2.0**-122, "eps": 2.0**-23}
_PREPROCESSOR_DEFAULTS = {"frame_splicing": 1, "mag_power": 2.0, "mel_norm": "slaney", "nb_max_freq": 4000}


class Stages:
    def __init__(self, recipe: Recipe, model: str, loader: str) -> None:
        """`model` is the prefix of its model's keys, and `loader` the path of its train_ds."""
        self._recipe = recipe
        self._model = model
        self._loader = loader
        self.on_gpu: list[str] = []
        self.in_workers: list[str] = []

    def read(self, *, is_lhotse: bool, uses_dali: bool) -> None:
        keys = [f"{self._loader}.sample_rate", f"{self._model}preprocessor.sample_rate"]
        rate_hz = next(filter(None, [self._recipe.get(key, PositiveInt) for key in keys]), 16_000)
        self._recipe.take(keys, {"pipeline.resample.rate_hz": rate_hz})
        earlier = set(self._recipe.settings)
        augmentor = f"{self._loader}.augmentor"
        if is_lhotse:
            self._lhotse_augmentation()
        if not (is_lhotse or uses_dali):
            self._augmentors(augmentor)
        elif self._recipe.is_on(augmentor):
            self._recipe.say(augmentor, "mapped", f"NeMo's {'Lhotse' if is_lhotse else 'DALI'} loader ignores it")
        self.in_workers = self._stages_since(earlier)
        earlier = set(self._recipe.settings)
        section = f"{self._model}preprocessor"
        if self._recipe.names(section):
            multiple = self._preprocessor(section, rate_hz)
            self._spec_augment(f"{self._model}spec_augment")
            if multiple:
                self._stage(section, ["pad_to"], "pad_to", {"multiple": multiple})
            self._recipe.leave_rest(section, _PREPROCESSOR_DEFAULTS)
        else:
            how = "there is no preprocessor, as when a checkpoint brings its own, so batches are waveforms"
            self._recipe.keys.append(RecipeKey(section, "approximated", how))
            if self._recipe.is_on(f"{self._model}spec_augment"):
                self._recipe.say(f"{self._model}spec_augment", "left out", "there are no features for it")
            self._recipe.doubts.append("the recipe has no preprocessor, so no features were computed")
        self.on_gpu = self._stages_since(earlier)

    def _stages_since(self, earlier: set[str]) -> list[str]:
        return list(dict.fromkeys(key.split(".")[1] for key in self._recipe.settings if key not in earlier))

    def _lhotse_augmentation(self) -> None:
        get = self._getter(self._loader)
        loader = self._loader
        if get("perturb_speed", bool):
            how = "each clip takes one speed, after it is bucketed, where NeMo has it at all three"
            self._stage(loader, ["perturb_speed"], "speed", {"factors": [0.9, 1.0, 1.1]}, how)
        if get("rir_enabled", bool):
            keys = {"path": get("rir_path", str), "probability": get("rir_prob", float, 0.5)}
            how = "it comes before any noise, and in NeMo after"
            if not keys["path"]:
                how += "; stored responses stand for made ones"
            self._stage(loader, ["rir_enabled", "rir_path", "rir_prob"], "reverb", keys, how)
        if path := get("noise_path", str | dict[str, Any]):
            if not isinstance(path, str):
                path_keys = ("tarred_audio_filepaths", "shar_path", "cuts_path", "manifest_filepath")
                path = next(filter(None, map(path.get, path_keys)), None)
            if not isinstance(path, str):
                raise InputError(f"{loader}.noise_path names no one corpus. Give {loader}.noise_path=<its path>.")
            low, high = get("noise_snr", tuple[float, float], (10, 20))
            keys = {"path": path, "probability": get("noise_mix_prob", float, 0.5), "min_db": low, "max_db": high}
            self._stage(loader, ["noise_path", "noise_snr", "noise_mix_prob"], "mix_noise", keys)

    def _augmentors(self, parent: str) -> None:
        if names := self._recipe.names(parent):
            self._recipe.say(parent, "mapped", "see its parts")
        for name in names:
            section = f"{parent}.{name}"
            get = self._getter(section)
            if not (self._recipe.is_on(section) and get("prob", float, 1.0)):
                self._recipe.say(section, "mapped", "it is off")
                continue
            if name in CHEAP_AUGMENTORS:
                self._recipe.say(section, "left out", "audiobench has no such stage")
                continue
            if name not in ("speed", "gain", "white_noise", "noise", "noise_norm", "impulse"):
                raise refuse(self._recipe, section, "its workers run that augmentor")
            keys: dict[str, Any] = {"probability": get("prob", float, 1.0)}
            how = ""
            if name == "speed":  # its rate is that of the length
                low = get("min_speed_rate", PositiveFloat, 0.9)
                high = get("max_speed_rate", PositiveFloat, 1.1)
                count = get("num_rates", int, 5)
                count = count if count > 0 else UNIFORM_SPEEDS
                keys["factors"] = [round(1 / (low + (high - low) * at / max(1, count - 1)), 2) for at in range(count)]
                how = "factors are rounded, and NeMo resamples with librosa, which may cost far more"
                self._recipe.doubts.append("its speed augmentor resamples with librosa, which may cost far more")
            elif name == "gain":
                keys |= {"min_db": get("min_gain_dbfs", float, -10), "max_db": get("max_gain_dbfs", float, 10)}
            elif name == "white_noise":
                keys |= {
                    "min_db": SPEECH_DBFS - get("max_level", float, -46),
                    "max_db": SPEECH_DBFS - get("min_level", float, -90),
                }
                how = f"its level becomes a ratio to speech at {SPEECH_DBFS} dBFS"
            else:
                paths = get("audio_tar_filepaths", str | list[str]) or get("manifest_path", str | list[str])
                keys["path"] = ",".join(paths) if isinstance(paths, list) else paths
                if not keys["path"]:
                    raise InputError(f"{section} names no recordings. Fill {section}.manifest_path=...")
                if name == "impulse":
                    how = "the result keeps the clip's power and timing, and comes before any noise"
                else:
                    keys |= {"min_db": get("min_snr_db", float, 10), "max_db": get("max_snr_db", float, 50)}
                    how = "noise that is shorter than a clip is followed by more"
            ours = {"white_noise": "noise", "noise": "mix_noise", "noise_norm": "mix_noise", "impulse": "reverb"}
            self._recipe.take(section, _settings(ours.get(name, name), keys), how)

    def _preprocessor(self, section: str, rate_hz: int) -> int:
        """Map the preprocessor's keys, and return the multiple that it pads to."""
        get = self._getter(section)
        target = get("_target_", str) or "AudioToMelSpectrogramPreprocessor"
        is_bare = target.endswith(".FilterbankFeatures")  # which the preprocessor wraps, under other names for its keys
        if not (is_bare or target.endswith("MelSpectrogramPreprocessor")):
            raise InputError(
                f"{section} is {target}, and only the mel spectrogram is mapped. Choose a pipeline=..., which wins."
            )
        if dither := get("dither", NonNegativeFloat, 1e-5):
            self._stage(section, ["dither"], "dither", {"amplitude": dither})
        if emphasis := get("preemph", float, 0.97):
            self._stage(section, ["preemph"], "preemphasis", {"coefficient": emphasis})
        width, hop = (
            get(f"n_window_{name}", PositiveInt)
            or int((get(f"window_{name}", PositiveFloat, default) or default) * (BARE_RATE_HZ if is_bare else rate_hz))
            for name, default in (("size", 0.02), ("stride", 0.01))
        )
        n_fft = get("n_fft", PositiveInt) or 2 ** math.ceil(math.log2(max(2, width)))
        window = get("window", str, "hann")
        frames = {
            "n_fft": n_fft,
            "win_length": width,
            "hop_length": hop,
            "window": _WINDOWS.get(window, "hann_symmetric"),
        }
        names = ["window_size", "window_stride", "n_window_size", "n_window_stride", "n_fft", "window"]
        self._stage(
            section,
            names,
            "spectrogram",
            frames | {"padding": "zero"},
            "the window is Hann's" if window not in _WINDOWS else "",
        )
        bands_name = "nfilt" if is_bare else "features"
        bands = {
            "n_mels": get(bands_name, PositiveInt, 64),
            "min_hz": get("lowfreq", float, 0),
            "max_hz": get("highfreq", float),
        }
        self._stage(section, [bands_name, "lowfreq", "highfreq"], "mel", bands | {"scale": "slaney"})
        if get("log", bool, True):
            guard = get("log_zero_guard_value", float | str, 2.0**-24)
            key = "floor" if get("log_zero_guard_type", str, "add") == "clamp" else "offset"
            self._stage(
                section, ["log", "log_zero_guard_type", "log_zero_guard_value"], "log", {key: _GUARDS.get(guard, guard)}
            )
        if (kind := get("normalize", Any, "per_feature")) in ("per_feature", "all_features") or isinstance(kind, dict):
            how = "each bin is normalised by itself" if kind != "per_feature" else ""
            self._stage(section, ["normalize"], "normalise", {"epsilon": 1e-5}, how)
        if (multiple := get("pad_to", NonNegativeInt | str, 16)) and isinstance(multiple, str):
            self._recipe.say(f"{section}.pad_to", "left out", "a batch is padded to its longest clip")
            return 0
        return int(multiple or 0)

    def _spec_augment(self, section: str) -> None:
        if not self._recipe.names(section):
            return
        get = self._getter(section)
        if not (get("_target_", str) or "SpectrogramAugmentation").endswith("SpectrogramAugmentation"):
            self._recipe.say(section, "left out", "audiobench has no such stage")
            return
        # NeMo draws a width below the one that it is given.
        bins = get("freq_width", NonNegativeInt, 10)
        width = get("time_width", NonNegativeInt | float, 10)
        keys = {"frequency_masks": get("freq_masks", NonNegativeInt, 0), "frequency_bins": max(0, bins - 1)}
        keys |= {"time_masks": get("time_masks", NonNegativeInt, 0)}
        keys |= {"time_share": width} if isinstance(width, float) else {"time_frames": max(1, width - 1)}
        self._stage(section, ["freq_masks", "freq_width", "time_masks", "time_width"], "spec_augment", keys)
        self._recipe.leave_rest(section, {"use_vectorized_spec_augment": True})

    def _getter(self, section: str) -> Any:
        def get(name: str, kind: Any, default: Any = None) -> Any:
            value = self._recipe.get(f"{section}.{name}", kind, default)
            return default if value is None and name not in ("preemph", "normalize", "pad_to", "dither") else value

        return get

    def _stage(self, section: str, names: list[str], stage: str, keys: dict[str, Any], but: str = "") -> None:
        self._recipe.take([f"{section}.{name}" for name in names], _settings(stage, keys), but)


def _settings(stage: str, keys: dict[str, Any]) -> dict[str, Any]:
    return {f"pipeline.{stage}.{key}": value for key, value in keys.items()}
