"""Which row of the account a stack of the training thread belongs to."""

import linecache
import re

from audiobench.result.account import TimeCategory
from audiobench.script.account.landmarks import Landmarks
from audiobench.script.account.looks import Place, Trail
from audiobench.timing.frames import category_of, is_own, library_path


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({pattern})(?![a-z])")


# By the start of a library's path. These hold inside a model too.
_LIBRARIES: dict[TimeCategory, re.Pattern[str]] = {
    "ranks": re.compile(r"torch/distributed/(distributed_c10d|c10d_logger)"),
    "host": re.compile(
        r"torchmetrics|evaluate/|jiwer|pesq|pystoi|mir_eval|sklearn|matplotlib|tqdm|rich/|logging/|traceback|wandb"
        r"|tensorboard|torch/utils/tensorboard|mlflow|comet_ml|neptune|.*lightning.*/(loggers|.*logger_connector)"
    ),
}
_TRAINING_LIBRARIES = re.compile(
    r"torch/(optim|autograd|amp|cuda/amp|nn/utils/clip_grad|_dynamo|_inductor)|deepspeed|apex"
)
_NUMERIC_LIBRARIES = re.compile(r"numpy|scipy|librosa")  # whose results autograd cannot follow
# By the names of the user's own functions. Between the model and its backward pass, only a metric is believed.
_METRICS = r"metrics?|accuracy|wer|cer|pesq|stoi|levenshtein|edit_distance|plot|logging|logger"
_METRIC_NAMES: dict[TimeCategory, re.Pattern[str]] = {"host": _words(_METRICS)}
_NAMES: dict[TimeCategory, re.Pattern[str]] = {
    "validation": _words(r"val|valid|validate|validation|eval|evaluate|evaluation|test|infer|inference"),
    "saving": _words(r"save|saving|ckpt"),
    "host": _words(rf"{_METRICS}|report|log(?!_?(mel|spec|mag|fbank|power|feat|stft))"),
}
_LOSS = re.compile(r"loss|criterion")
_COPY = re.compile(r"\.cuda\(|\.to\([^)]*(device|cuda|rank)|to_device")  # which the engine times by itself
_WEIGHTS = _words(r"grad|grads|param|params|parameters|ema|optim|optimizer|scheduler|scaler")
_DEVICES = _words(r"gpu|device|accelerator|step|train|model|forward")
_DATA = re.compile(r"shuffl|sampler|dataset|loader|bucket|set_epoch|set_input|feed_data|cuts|manifest|shard")
_BETWEEN_EPOCHS = re.compile(r"batch|sort")


def category_in_step(trail: Trail, landmarks: Landmarks) -> TimeCategory:
    """Judge by what the code is, where that is known, and otherwise by where it lies in the loop."""
    part = landmarks.own_part(trail)
    is_before = landmarks.is_before_the_model(trail)
    is_wrapper = landmarks.wraps_the_loader(trail)
    is_forward = landmarks.is_before_a_backward(trail) and not (is_before or is_wrapper)
    if known := _known(part, _METRIC_NAMES if is_forward else _NAMES):
        return known
    if any(place.is_model or place.code.co_name == "backward" for place in trail) or _COPY.search(_text(part[-1])):
        return "model"
    # A sleep stands for a device that cannot be seen, if it lies in the loop itself or is named so.
    is_sleep = "sleep(" in _source(part[-1])
    if is_sleep and _DEVICES.search(_name(part[-1])):
        return "model"
    if is_wrapper or (is_before and landmarks.gives_a_value(trail) and landmarks.was_traced(trail)):
        return "preparing"
    if is_sleep and len(part) == 1:
        return "model"
    if _is_in(_TRAINING_LIBRARIES, part) or any(_WEIGHTS.search(_text(place)) for place in part):
        return "model"
    is_numeric = _is_in(_NUMERIC_LIBRARIES, part)
    if not is_before:
        return "model" if is_forward and not is_numeric else "host"
    if _names_data(part) and not any(_LOSS.search(_text(place)) for place in part):
        return "preparing"
    if not landmarks.gives_a_value(trail):
        return "host"
    return "preparing" if is_numeric else "model"


def category_between_epochs(trail: Trail, landmarks: Landmarks, *, has_new_loader: bool) -> TimeCategory:
    """It is work on the data if it ends in a new loader, or if its names say so."""
    part = landmarks.own_part(trail)
    if known := _known(part, _NAMES):
        return "validation" if known == "model" else known
    is_named = _names_data(part) or any(_BETWEEN_EPOCHS.search(_text(place)) for place in part)
    return "preparing" if has_new_loader or is_named else "host"


def _known(part: Trail, names: dict[TimeCategory, re.Pattern[str]]) -> TimeCategory | None:
    """The outermost frame that says what it does decides, since it is the reason for those beneath."""
    found: TimeCategory | None = None
    for depth, place in enumerate(part):
        category: TimeCategory | None = None
        if place.is_model:
            category = "model"
        elif not is_own(place.frame.file):
            path = library_path(place.frame.file)
            category = next((name for name, pattern in _LIBRARIES.items() if pattern.match(path)), None)
        elif depth and not (found or _LOSS.search(_name(place))):  # the first is the loop's own function
            category = next((name for name, pattern in names.items() if pattern.search(_name(place))), None)
        if category and category != "model":
            return category
        found = found or category
    return found


def _is_in(libraries: re.Pattern[str], part: Trail) -> bool:
    return any(libraries.match(library_path(place.frame.file)) for place in part)


def _names_data(part: Trail) -> bool:
    kinds = (category_of(place.frame.function) for place in part[1:])
    return any(kind != "other" for kind in kinds) or any(_DATA.search(_text(place)) for place in part)


def _name(place: Place) -> str:
    return place.code.co_name.lower()


def _source(place: Place) -> str:
    file, _, line = place.frame
    return linecache.getline(file, line).partition("#")[0].lower() if is_own(file) else ""


def _text(place: Place) -> str:
    return _source(place) or _name(place)
