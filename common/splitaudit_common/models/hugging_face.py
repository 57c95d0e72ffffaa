"""Loads image classifiers of the transformers library, by their name on the hub or from a saved folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from splitaudit_common.errors import InputError
from splitaudit_common.files import read_text

_SAFELY = {"trust_remote_code": False}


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
        raise InputError(f"cannot load {name} as a Hugging Face image classifier: {cause}") from error


def untrained(name: str, /, **settings: Any) -> nn.Module:
    """Builds the model from its configuration alone, so that training from a seed starts clean."""
    with _library(name) as library:
        config = library.AutoConfig.from_pretrained(name, **_SAFELY)
        config.update(settings)
        return library.AutoModelForImageClassification.from_config(config, **_SAFELY)  # type: ignore[no-any-return]


def save_configuration(name: str, folder: Path) -> None:
    with _library(name) as library:
        library.AutoConfig.from_pretrained(name, **_SAFELY).save_pretrained(folder)


def read_weights(name: str) -> dict[str, Tensor]:
    """Returns the model's saved weights, without any that the library had to make up.

    The library does the loading, since it renames keys between its releases.
    """
    with _library(name) as library:
        classifier = library.AutoModelForImageClassification
        model, found = classifier.from_pretrained(name, output_loading_info=True, **_SAFELY)
    return {key: tensor for key, tensor in model.state_dict().items() if key not in found["missing_keys"]}


@dataclass(frozen=True)
class Published:
    """Holds what a model's files say of its classes and inputs."""

    classes: tuple[str, ...]
    size: tuple[int, ...]  # The model was built for images of this size, if its configuration names one.
    processor: Any  # This is the library's own object, or None if the files have no image processor.


def read_published(name: str) -> Published:
    with _library(name) as library:
        config, processor = library.AutoConfig.from_pretrained(name, **_SAFELY), None
        with suppress(OSError):  # A folder need not have an image processor.
            processor = library.AutoImageProcessor.from_pretrained(name, **_SAFELY)
    size = getattr(config, "image_size", None) or ()
    names = [str(config.id2label[index]) for index in sorted(config.id2label)]
    # A repeated name gets its index added, since ImageNet has two classes called "crane".
    classes = tuple(
        f"{each} {n}" if each.lower() in map(str.lower, names[:n]) else each for n, each in enumerate(names)
    )
    return Published(classes, (size,) if isinstance(size, int) else tuple(size), processor)
