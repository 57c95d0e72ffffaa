"""Maps the class names in an edge's data to the places of their scores among the model's outputs."""

from pathlib import Path
from typing import Literal

import numpy as np

from splitaudit_common.documents import Document, parse
from splitaudit_common.errors import IntegrityError
from splitaudit_common.files import write_atomically
from splitaudit_common.names import find_name
from splitaudit_edge.data.source import Array

UNKNOWN = -1  # This is the label of a class that the site has not added yet.


def model_labels(names: tuple[str, ...], first: tuple[str, ...], added: tuple[str, ...]) -> Array:
    """Returns a label for each name. `first` are the classes of node.toml, and `added` those that follow."""
    # Data that has numbers where the model has names gives the positions of the outputs.
    by_position = all(name.isdecimal() and find_name(name, first) is None for name in names)

    def label_of(name: str) -> int:
        if by_position and int(name) < len(first):
            return int(name)
        place = find_name(name, (*first, *added))
        return UNKNOWN if place is None else place

    return np.array([label_of(name) for name in names], np.int32)


class _File(Document):
    format: Literal[1]
    added: tuple[str, ...]


def read_added_classes(path: Path) -> tuple[str, ...]:
    return parse(_File, path.read_bytes(), path, IntegrityError).added if path.exists() else ()


def write_added_classes(added: tuple[str, ...], path: Path) -> None:
    write_atomically(path, _File(format=1, added=added).to_json())
