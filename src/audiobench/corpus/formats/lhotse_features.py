"""The features that a Lhotse cut has stored, as NumPy files, lilcom files or lilcom chunks."""

import math

from audiobench.corpus.catalog import Clip, StoredFeatures
from audiobench.corpus.formats.base import Listing
from audiobench.corpus.formats.locate import Locator
from audiobench.corpus.formats.text import Row
from audiobench.corpus.storage import paths
from audiobench.corpus.storage.sources import Chunks, Source
from audiobench.errors import InputError

CHUNK_FRAMES = 500
STORES = ("numpy_files", "lilcom_files", "lilcom_chunky")
FILTER_BANKS = ("kaldi-fbank", "fbank", "kaldifeat-fbank")


def stored_clip(cut: Row, locator: Locator, listing: Listing) -> Clip | None:
    """Give None if its audio is to be read instead: it has that too, and the pipeline would not give these features."""
    told = cut["features"]
    features = StoredFeatures(int(told["num_features"]), round(1 / float(told["frame_shift"]), 6))
    is_wanted = features == listing.wanted.features and told["type"] in FILTER_BANKS
    if cut.get("recording") and not (is_wanted and told["storage_type"] in STORES):
        listing.note(
            "The cuts have stored features too, and their audio is read. Features in NumPy or lilcom files are read "
            "under a pipeline that gives the same and changes no waveform, such as pipeline=fbank."
        )
        return None
    if told["storage_type"] not in STORES:
        raise InputError(f"features stored as {told['storage_type']} are not supported, only {', '.join(STORES)}.")
    listing.found_features(features)
    unlike = (
        "" if is_wanted else " They are not known to be the pipeline's, whose stages for making features do not run."
    )
    listing.note(f"The cuts' stored features are read ({told['type']}, {told['storage_type']}), and no audio.{unlike}")
    rate_hz = features.frame_rate_hz
    seconds = float(cut["duration"])
    first, count = (
        math.floor(time_s * rate_hz + 0.5) for time_s in (float(cut["start"]) - float(told["start"]), seconds)
    )
    if first < 0:
        raise InputError("the cut starts before its features do.")
    source: Source
    if told["storage_type"] == "lilcom_chunky":  # its key is an offset, and then the size of each chunk
        offset, *sizes = map(int, told["storage_key"].split(","))
        skipped, first = divmod(first, CHUNK_FRAMES)
        own = tuple(sizes[skipped : skipped + math.ceil((first + count) / CHUNK_FRAMES)])
        path = locator.find(told["storage_path"]).path
        source = Chunks(path, sum(own), f"{cut['id']}.llc", offset + sum(sizes[:skipped]), own)
    else:
        source = locator.find(paths.join(told["storage_path"], told["storage_key"]))
    return Clip(str(cut["id"]), source, first / rate_hz, count / rate_hz, seconds, frame_rate_hz=rate_hz)
