"""Defines the base class of everything that is stored, signed or named by its content."""

import hashlib
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import rfc8785
import tomli
import tomli_w
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    computed_field,
)

from splitaudit_common.errors import InputError, SplitAuditError
from splitaudit_common.files import read_text, write_atomically

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
NodeName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?$")]


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    return Path(info.context or "") / path.expanduser()


# A relative path in a TOML file starts at that file's folder, so that the folder can be moved.
LocalPath = Annotated[Path, AfterValidator(_beside_the_file)]


D = TypeVar("D", bound="Document")


class Document(BaseModel):
    """A document is an immutable, validated value that refuses unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def digest(self) -> str:
        """Returns the SHA-256 of its canonical JSON.

        Defaults are left out, so that a new field changes no existing id.
        """
        return digest_of(self.model_dump(mode="json", exclude_defaults=True))

    def to_json(self) -> bytes:
        return self.model_dump_json().encode()

    def replacing(self: D, **changes: Any) -> D:
        """Returns a copy with these fields changed. Unlike `model_copy`, it checks their names and values."""
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        return type(self)(**fields | changes)


# `computed` marks a property that appears in a document's JSON, but is neither stored nor signed.
if TYPE_CHECKING:
    computed = property
else:
    computed = computed_field


def added(default: Any, **limits: Any) -> Any:
    """Returns a field that is written only when set, so that older signed documents keep their bytes."""
    return Field(default, exclude_if=lambda value: value == default, **limits)


def digest_of(value: Any) -> str:
    return hashlib.sha256(rfc8785.dumps(value)).hexdigest()


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def problems(error: ValidationError) -> str:
    lines = []
    for problem in error.errors()[:4]:
        place = ".".join(map(str, problem["loc"]))
        text = problem["msg"].removeprefix("Value error, ")
        if isinstance(problem["input"], str | int | float) and problem["type"] != "json_invalid":
            text += f" (got {problem['input']!r:.60})"
        lines.append(f"{place}: {text}" if place else text)
    return "; ".join(lines)


def parse(kind: type[D], content: bytes | str, what: object, fault: type[SplitAuditError] = InputError) -> D:
    try:
        return kind.model_validate_json(content)
    except ValidationError as error:
        raise fault(f"{what} is not valid: {problems(error)}") from error


def checked(kind: type[D], /, **fields: Any) -> D:
    """Builds a document from what a user gave, and raises an InputError if that is not valid."""
    try:
        return kind(**fields)
    except ValidationError as error:
        raise InputError(problems(error)) from error


def read_toml(kind: type[D], path: Path) -> D:
    try:
        return kind.model_validate(tomli.loads(read_text(path)), context=path.absolute().parent)
    except tomli.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    except ValidationError as error:
        raise InputError(f"{path}: {problems(error)}") from error


def write_toml(document: Document, path: Path) -> None:
    write_atomically(path, tomli_w.dumps(document.model_dump(mode="json", exclude_none=True)))
