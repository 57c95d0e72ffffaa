"""Takes the tensors out of a file that torch's safe loader refuses, and imports nothing that it names.

Every class and function in the pickle becomes a stand-in that only notes its arguments. The tensors are then
made from those notes and the file's raw bytes.
"""

import pickle
import zipfile
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

_TYPES = {
    "Float": torch.float32, "Double": torch.float64, "Half": torch.float16, "BFloat16": torch.bfloat16,
    "Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8,
    "Bool": torch.bool,
}  # fmt: skip
_DTYPES = {f"torch.{name}Storage": dtype for name, dtype in _TYPES.items()}
_PLAIN = ("torch._utils.", "torch._tensor.", "torch.serialization.", "torch.Size", "torch.Tensor", "_codecs.")
_PLAIN += ("collections.", "numpy.", "builtins.", "__builtin__.", *_DTYPES)  # type: ignore[assignment]
_MOST_DEPTH = 12
Storage = Callable[[str], bytes]


class _StandIn(dict[Any, Any]):
    """Takes the place of any class or function that a pickle names, and runs none of its code."""

    name = ""
    arguments: tuple[Any, ...] = ()
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, *arguments: Any, **_: Any) -> "_StandIn":
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    __init__ = __setstate__ = __call__ = append = extend = add = _ignore


class _Skimmer(pickle.Unpickler):
    """Unpickles with stand-ins, and notes the names and the storages that the pickle asks for."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.names: dict[str, None] = {}
        self.storages: dict[str, str] = {}  # This gives the type of each storage, by its key.

    def find_class(self, module: str, name: str) -> Any:
        self.names[f"{module}.{name}"] = None
        return type("StandIn", (_StandIn,), {"name": f"{module}.{name}"})

    def persistent_load(self, pid: Any) -> Any:
        kind, key = pid[1].name.replace("torch.cuda.", "torch."), pid[2]
        self.storages[key] = kind
        return kind, key


class _Builder:
    """Makes tensors and plain containers from what `_Skimmer` has read."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._flat: dict[str, Tensor] = {}
        self._built: dict[int, Any] = {}

    def _tensor(
        self, stored: tuple[str, str], offset: int, shape: Any, stride: Any, *_: Any
    ) -> Tensor | None:
        kind, key = stored
        if kind not in _DTYPES:
            return None
        if key not in self._flat:
            content, dtype = bytearray(self._storage(key)), _DTYPES[kind]
            flat = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
            self._flat[key] = flat.clone()
        return self._flat[key].as_strided(shape, stride, offset)  # This call checks the bounds.

    def _called(self, name: str, arguments: tuple[Any, ...], depth: int) -> Any:
        function = name.rpartition(".")[2]
        if name in ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"):
            return self._tensor(*arguments)
        if name.startswith("torch._utils._rebuild_parameter"):
            return self.build(arguments[0], depth)
        if name == "torch._tensor._rebuild_from_type_v2":  # This is a tensor with attributes.
            return self._called(arguments[0].name, arguments[2], depth)
        if name == "torch._utils._rebuild_sparse_tensor" and arguments[0].arguments == ("torch.sparse_coo",):
            indices, values = self.build(arguments[1][:2], depth)
            return torch.sparse_coo_tensor(indices, values, *arguments[1][2].arguments, check_invariants=True)
        if name == "_codecs.encode":
            return arguments[0].encode("latin1")
        if name.startswith("numpy.") and function == "scalar" and arguments[0].arguments[0].startswith("U"):
            return np.frombuffer(self.build(arguments[1], depth), arguments[0].arguments[0]).item()
        return None

    def build(self, value: Any, depth: int = 0) -> Any:
        """Returns `value` with its tensors rebuilt. Of any other object, only its items are kept."""
        if not isinstance(value, dict | list | tuple):
            return value
        if id(value) not in self._built and depth < _MOST_DEPTH:
            self._built[id(value)] = None  # This ends the recursion if the value holds itself.
            if not isinstance(value, dict):
                made: Any = [self.build(item, depth + 1) for item in value]
            elif isinstance(value, _StandIn) and not value:
                made = self._called(value.name, value.arguments, depth + 1)
            else:
                keys = [self.build(key, depth + 1) if isinstance(key, _StandIn) else key for key in value]
                made = {
                    key: self.build(item, depth + 1) for key, item in zip(keys, value.values(), strict=True)
                }
            self._built[id(value)] = made
        return self._built.get(id(value))


def _from_zip(file: IO[bytes]) -> tuple[Any, _Skimmer]:
    with zipfile.ZipFile(file) as archive:
        root = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{root}/data.pkl") as pickled:
            skimmer = _Skimmer(pickled)
            content = skimmer.load()
        return _Builder(lambda key: archive.read(f"{root}/data/{key}")).build(content), skimmer


def _from_stream(file: IO[bytes]) -> tuple[Any, _Skimmer]:
    """Reads the format before torch 1.6, which is five pickles and then each storage behind its length."""
    if [_Skimmer(file).load() for _ in range(3)][0] != torch.serialization.MAGIC_NUMBER:  # noqa: RUF015
        raise pickle.UnpicklingError("torch.save did not write it")
    skimmer = _Skimmer(file)
    content = skimmer.load()
    stored = {}
    for key in _Skimmer(file).load():
        size = int.from_bytes(file.read(8), "little") * _DTYPES[skimmer.storages[key]].itemsize
        stored[key] = file.read(size)
    return _Builder(stored.__getitem__).build(content), skimmer


def skim(file: IO[bytes]) -> tuple[Any, tuple[str, ...]]:
    """Returns the file's content, and the names of the objects that were skipped."""
    zipped = file.read(2) == b"PK"
    file.seek(0)
    content, skimmer = _from_zip(file) if zipped else _from_stream(file)
    return content, tuple(name for name in skimmer.names if not name.startswith(_PLAIN))
