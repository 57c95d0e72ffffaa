"""Reads the subject, the photo or the ids of a form as the command line does, so that both mean the same."""

import base64
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from starlette.datastructures import FormData, UploadFile

from splitaudit.inputs.records import Photo, Records, Subject
from splitaudit_common.errors import InputError


class Listed(NamedTuple):
    """Holds a list of ids as it was sent. A form that is shown again carries it, since no browser would."""

    name: str
    content: bytes

    @property
    def sealed(self) -> str:
        return base64.b64encode(self.content).decode()


def _upload(form: FormData, field: str) -> UploadFile | None:
    file = form.get(field)
    return file if isinstance(file, UploadFile) and file.filename else None


def list_in(form: FormData) -> Listed | None:
    """Returns the file that was chosen, or else the one that the form has kept from its last try."""
    if file := _upload(form, "file"):
        return Listed(str(file.filename), file.file.read())
    if "kept" not in form:
        return None
    try:
        return Listed(str(form.get("kept_name")), base64.b64decode(str(form["kept"])))
    except ValueError as error:
        raise InputError("the form is damaged. Choose the file again.") from error


def records_in(form: FormData, file: Listed | None) -> Records:
    subject, pasted = (str(form.get(field, "")) for field in ("subject", "ids"))
    photo = _upload(form, "photo")
    if sum(map(bool, (subject.strip(), photo, pasted.strip(), file))) != 1:
        raise InputError("give one of these: a person's id, a photo, pasted ids, or a file that lists them")
    if subject.strip():
        return Subject(subject)
    if photo:
        return Photo(photo.file.read())
    label, content = file or ("the pasted list", pasted.encode(errors="replace"))
    with tempfile.TemporaryDirectory() as folder:
        suffix = re.search(r"\.\w{1,12}$", label, re.ASCII)
        (path := Path(folder, f"ids{suffix[0] if suffix else ''}")).write_bytes(content)
        try:
            return Records.read(path, str(form.get("column", "")).strip())
        except InputError as error:
            said = str(error).replace(str(path), label).replace("--id-column", "the column")
            raise InputError(said) from error
