"""Writes files for a model and data that exist only in a script or a notebook."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import nn

from splitaudit.provision.options import Setup
from splitaudit.provision.scratch import scratch_folder
from splitaudit_common.documents import checked
from splitaudit_common.errors import InputError

# A class that was typed into a notebook has no file to import. So the caller's own object reaches the
# caller's own child processes as multiprocessing would send it, through a folder that only they can read.
_LOADER = """
import sys, torch
from pathlib import Path

sys.path += [each for each in {search_path!r} if each not in sys.path]


def load():
    made = torch.load(Path(__file__).with_suffix(".pickle"), map_location="cpu", weights_only=False)
    # Training from a seed must start from untrained weights.
    for layer in made.modules() if isinstance(made, torch.nn.Module) else ():
        for name in ("reset_parameters", "_reset_parameters"):  # Attention layers have only the second.
            getattr(layer, name, lambda: None)()
    return made
"""


def _handed_over(value: object, file: Path) -> str:
    try:
        torch.save(value, file.with_suffix(".pickle"), pickle_module=cloudpickle)
    except Exception as error:
        raise InputError(f"the {file.stem} cannot be handed to another process: {error}") from error
    file.write_text(_LOADER.format(search_path=[str(Path(entry).absolute()) for entry in sys.path]), "utf-8")
    return f"{file}:load"


@contextmanager
def setup_for(model: nn.Module, data: Any, options: dict[str, Any]) -> Iterator[Setup]:
    with scratch_folder() as folder:
        checkpoint = folder / "module.pt"
        torch.save(model.state_dict(), checkpoint)
        source = data if isinstance(data, str | Path) else _handed_over(data, folder / "data.py")
        code = _handed_over(model, folder / "model.py")
        yield checked(Setup, model=code, checkpoint=checkpoint, data=source, **options)
