"""Loads the models of the transformers library, by their name on the hub or from a saved folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from splitaudit_common.config import SequenceKind
from splitaudit_common.errors import InputError
from splitaudit_common.files import read_text
from splitaudit_common.models import encoders

_SAFELY = {"trust_remote_code": False}
_CLASSIFIERS = ("ForSequenceClassification", "ForAudioClassification")


def is_saved_model(folder: Path) -> bool:
    with suppress(InputError, ValueError, TypeError):
        return "model_type" in json.loads(read_text(folder / "config.json"))
    return False


@contextmanager
def _library(name: str) -> Iterator[Any]:
    try:
        import transformers
    except ImportError as error:
        raise InputError('Hugging Face models need the hf extra: pip install ".[hf]"') from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"cannot load {name} as a Hugging Face model: {cause}") from error


def _sequence_of(library: Any, config: Any) -> SequenceKind | None:
    """Returns what a model reads, or None if that is images."""
    if type(config) in library.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        return None
    if type(config) in library.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING:
        return "sound"
    if type(config) in library.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return "text"
    raise InputError(f"transformers has no classifier of images, text or sound for {config.model_type}")


def _has_a_head(config: Any) -> bool:
    return any(name.endswith(_CLASSIFIERS) for name in config.architectures or ())


def _plan(library: Any, name: str) -> tuple[Any, Any, SequenceKind | None]:
    """Returns a model's configuration, the library's class that builds it, and what it reads."""
    config = library.AutoConfig.from_pretrained(name, **_SAFELY)
    if (sequence := _sequence_of(library, config)) is None:
        return config, library.AutoModelForImageClassification, None
    if sequence == "sound":
        # The library draws these masks from NumPy's generator, so no training could be repeated.
        config.update({"mask_time_prob": 0.0, "mask_feature_prob": 0.0, "layerdrop": 0.0})
    if _has_a_head(config):
        is_text = sequence == "text"
        return (
            config,
            library.AutoModelForSequenceClassification
            if is_text
            else library.AutoModelForAudioClassification,
            sequence,
        )
    if sequence == "sound":  # The later layers of a speech model keep little but the letters.
        config.num_hidden_layers = max(1, config.num_hidden_layers // 2)
    return config, library.AutoModel, sequence


def _without_pooler(encoder: Any) -> Any:
    if hasattr(encoder, "pooler"):  # Nothing reads it, and many checkpoints lack it.
        encoder.pooler = None
    return encoder


def _preparer(library: Any, name: str, sequence: SequenceKind) -> Any:
    if sequence == "sound":
        return library.AutoFeatureExtractor.from_pretrained(name, **_SAFELY)
    tokeniser = library.AutoTokenizer.from_pretrained(name, **_SAFELY)
    if len(tokeniser) <= len(tokeniser.all_special_tokens):  # The library makes one up if there is none.
        raise InputError("it has no tokeniser. Save that in the same folder")
    tokeniser.pad_token, tokeniser.padding_side = tokeniser.pad_token or tokeniser.eos_token, "right"
    return tokeniser


def untrained(name: str, /, **settings: Any) -> nn.Module:
    """Builds the model from its configuration alone, so that training from a seed starts clean."""
    with _library(name) as library:
        config, builder, sequence = _plan(library, name)
        config.update(settings)
        model = builder.from_config(config, **_SAFELY)
        if sequence is None:
            return model  # type: ignore[no-any-return]
        whole = model if _has_a_head(config) else encoders.WithHead(_without_pooler(model), config.num_labels)
        halve = encoders.of_text if sequence == "text" else encoders.of_sound
        return halve(whole.float(), _preparer(library, name, sequence))


def save_configuration(name: str, folder: Path) -> None:
    with _library(name) as library:
        (config := library.AutoConfig.from_pretrained(name, **_SAFELY)).save_pretrained(folder)
        if sequence := _sequence_of(library, config):
            _preparer(library, name, sequence).save_pretrained(folder)


def read_weights(name: str) -> dict[str, Tensor]:
    """Returns the model's saved weights, without any that the library had to make up.

    The library does the loading, since it renames keys between its releases.
    """
    with _library(name) as library:
        config, builder, sequence = _plan(library, name)
        is_an_encoder = sequence and not _has_a_head(config)
        model, found = builder.from_pretrained(name, config=config, output_loading_info=True, **_SAFELY)
    weights, prefix = (
        (_without_pooler(model).state_dict(), "encoder.") if is_an_encoder else (model.state_dict(), "")
    )
    return {prefix + key: tensor for key, tensor in weights.items() if key not in found["missing_keys"]}


@dataclass(frozen=True)
class Published:
    """Holds what a model's files say of its classes and inputs."""

    classes: tuple[str, ...]
    size: tuple[int, ...]  # The model was built for images of this size, if its configuration names one.
    processor: Any  # This is the library's own object, or None if the files have no image processor.
    sequence: SequenceKind | None = None


def read_published(name: str) -> Published:
    with _library(name) as library:
        config, processor = library.AutoConfig.from_pretrained(name, **_SAFELY), None
        sequence = _sequence_of(library, config)
        with suppress(OSError):  # A folder need not have an image processor.
            processor = None if sequence else library.AutoImageProcessor.from_pretrained(name, **_SAFELY)
    size = getattr(config, "image_size", None) or ()
    names = [str(config.id2label[index]) for index in sorted(config.id2label)]
    # A repeated name gets its index added, since ImageNet has two classes called "crane".
    classes = tuple(
        f"{each} {n}" if each.lower() in map(str.lower, names[:n]) else each for n, each in enumerate(names)
    )
    return Published(classes, (size,) if isinstance(size, int) else tuple(size), processor, sequence)
