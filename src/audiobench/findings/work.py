"""Which part of a built-in loader's work costs most, and a cheaper way to do it."""

from audiobench.findings.units import percent
from audiobench.result.answer import Finding, Setup
from audiobench.result.timings import Timings

OTHER_THAN_FEATURES = ("read", "decode", "downmix", "resample", "speed", "reverb", "mix_noise", "collate", "copy")
TUNED_STAGES = (
    "resample",
    "speed",
    "preemphasis",
    "spectrogram",
    "kaldi_spectrogram",
    "mel",
    "log",
    "normalise",
    "dynamic_range",
)
COMPRESSED_FORMATS = {"flac", "mp3", "ogg", "oga", "opus", "m4a", "aac", "webm", "wma"}
TUNABLE_SHARE = 0.3  # of preprocessing: with less in the tuned stages, another backend is not worth the change


def cheaper_work(setup: Setup, timings: Timings) -> list[Finding]:
    """Advise on the work of a loader that training waits for."""
    return _costliest_work(setup, timings) + _faster_backend(setup)


def _costliest_work(setup: Setup, timings: Timings) -> list[Finding]:
    costs = {name: cost for name, cost in setup.stage_ms.items() if name in OTHER_THAN_FEATURES}
    costs["features"] = sum(cost for name, cost in setup.stage_ms.items() if name not in OTHER_THAN_FEATURES)
    name = max(costs, key=costs.__getitem__)
    lead = f"{percent(costs[name] / sum(costs.values()))} of preprocessing is"
    codecs = sorted(COMPRESSED_FORMATS.intersection(setup.corpus.formats))
    if name == "decode" and (quicker := setup.traits.quicker_decoder):
        advice = "soundfile is often quicker than torchcodec, most of all on WAV."
        return [Finding("costly_decode", f"{lead} decoding. {advice}", [quicker])]
    if name == "decode" and codecs:
        names = " and ".join(codecs).upper()
        what = f"decoding, and some clips are {names}" if "wav" in setup.corpus.formats else f"decoding {names}"
        advice = "16-bit WAV, as from audiobench pack pack.format=wav, costs far less to decode, and takes more space."
        return [Finding("costly_decode", f"{lead} {what}. {advice}")]
    if name == "resample":
        advice = "Store the audio at the rate that you train on, as audiobench pack does with pack.rate_hz."
        return [Finding("costly_resample", f"{lead} resampling. {advice}")]
    if name == "read" and setup.corpus.layout == "local":
        return [Finding("costly_read", f"{lead} reading files. Shards need far fewer opens.", ["data=tarred"])]
    if name == "features" and setup.features_on == "cpu":
        has_gpu = timings.ranks[0].device != "cpu"
        advice = (
            "The GPU can do that." if has_gpu else "With a GPU, torch_fast's backend.features=device does that there."
        )
        to_gpu = setup.traits.features_on_gpu.split() if has_gpu and setup.traits.features_on_gpu else []
        return [Finding("costly_features", f"{lead} computing features. {advice}", to_gpu)]
    return []


def _faster_backend(setup: Setup) -> list[Finding]:
    tunable_ms = sum(setup.stage_ms.get(name, 0.0) for name in TUNED_STAGES)
    share = tunable_ms / max(1e-9, sum(setup.stage_ms.values()))
    if not setup.traits.tuned_stages or setup.features_on != "cpu" or share < TUNABLE_SHARE:
        return []
    where = "stages for which torch_fast has tuned forms of the same features"
    message = f"{percent(share)} of preprocessing is in {where}."
    return [Finding("faster_backend", message, [setup.traits.tuned_stages])]
