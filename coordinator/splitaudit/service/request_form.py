"""Reads the form for a new request. Its data is read as the command line does, so that both mean the same."""

import base64
import re
import tempfile
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from starlette.datastructures import FormData, UploadFile

from splitaudit.inputs.records import Photo, Records, Subject
from splitaudit.requests.queue import NewRequest, refuse_if_oversized
from splitaudit_common.documents import parse
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.version import DUE_DAYS, ErasureRequest
from splitaudit_common.searches import search_in, spoken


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


def _records_in(form: FormData, file: Listed | None) -> Records:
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


def days_in(field: object) -> int:
    if not re.fullmatch(r"\d{1,4}", days := str(field).strip()):
        raise InputError("the days must be a whole number")
    return int(days)


def request_in(form: FormData, file: Listed | None) -> NewRequest:
    typed = {
        field: str(form.get(field, "")).strip() for field in ("name", "received", "reference", "corrects")
    }
    return NewRequest.of(
        typed["name"],
        _records_in(form, file),
        days_in(form.get("due_days") or DUE_DAYS),
        "delete_originals" in form,
        received=typed["received"] or None,
        reference=typed["reference"],
        corrects=typed["corrects"],
    )


def sealed_in(form: FormData) -> NewRequest:
    """Returns the request that a preview has shown, and that its form carries."""
    try:
        refuse_if_oversized(content := base64.b64decode(str(form.get("request", ""))))
        return parse(NewRequest, content, "the form")
    except ValueError as error:
        raise InputError("the form is damaged. Preview the request again.") from error


def _fields_for(records: Records) -> dict[str, object]:
    """A photo was not kept, and so must be chosen again."""
    ids, heading = [*map(str, records.ids)], records.column
    search = search_in(ids[0]) if ids else None
    if search and search.takes_all and len(ids) == 1:
        return {"subject": search.value if search.kind == "subject" else ""}
    if search and search.kind == "column":
        ids, heading = [*map(spoken, ids)], search.value.partition("/")[0]
    # The cells of a column would mean something else without its heading.
    return {"ids": "\n".join([heading, *ids] if heading else ids), "column": heading}


def fields_of(new: NewRequest) -> dict[str, object]:
    """Returns the form as it would be filled in for this request."""
    return _fields_for(Records(new.records or (), new.column)) | {
        "name": new.name,
        "corrects": new.corrects,
        "due_days": new.due_days,
        "delete_originals": "on" if new.delete_originals else "",
        "received": new.received or "",
        "reference": new.reference,
    }


def correction_of(name: str, mistaken: ErasureRequest, records: Records) -> NewRequest:
    """Returns a correction that has yet to be changed in any way."""
    return NewRequest(
        name=f"{name[:54]}.corrected",
        records=tuple(records.ids),
        column=records.column,
        due_days=mistaken.due_days,
        delete_originals=mistaken.deletion_asked,
        received=mistaken.casework.received or datetime.fromisoformat(mistaken.opened).date(),
        reference=mistaken.casework.reference,
        corrects=name,
    )
