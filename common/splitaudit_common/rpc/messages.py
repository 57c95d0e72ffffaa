"""Questions as protobuf messages and back. The two have the same field names."""

from typing import TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message

from splitaudit_common.documents import D, Document, parse

M = TypeVar("M", bound=Message)


def to_message(document: Document, kind: type[M]) -> M:
    return json_format.ParseDict(document.model_dump(mode="json", exclude={"kind"}), kind())


def from_message(message: Message, kind: type[D]) -> D:
    content = json_format.MessageToJson(message, preserving_proto_field_name=True)
    return parse(kind, content.encode(), f"the question ({kind.__name__})")
