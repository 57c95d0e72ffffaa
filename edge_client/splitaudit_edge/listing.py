"""Says of each record that an exclusion covers whether it was named, is a copy, or only looks alike."""

import base64
import io
from collections.abc import Iterator

import numpy as np
from PIL import Image

from splitaudit_common.config import NodeConfig
from splitaudit_common.evidence.requests import MOST_LISTED, Excluding, FoundRecord
from splitaudit_edge.contents import among, from_hex, keyed, unkeyed
from splitaudit_edge.data.columns import VALUE
from splitaudit_edge.data.source import Array
from splitaudit_edge.exclusions import Exclusion
from splitaudit_edge.recognising import of_subjects
from splitaudit_edge.record_ids import has_keyed_id, rows_named
from splitaudit_edge.splits import DecodedSplit

PREVIEW_SIDE = 96
MOST_PREVIEWS = {"look-alike": 100, "named": 4, "copy": 4}  # A few of the others are there to compare with.


def how_found(part: DecodedSplit, exclusion: Exclusion, order: Excluding, edge: str) -> Array:
    """Returns "named", "copy" or "look-alike" for each of the samples that `exclusion` covers."""
    forget = exclusion.forget
    named = np.isin(part.labels, forget.classes) | (forget.edge == edge)
    named |= of_subjects(part, unkeyed(order.key, order.subjects).view(VALUE))
    named |= has_keyed_id(part, edge, order.key, order.keyed_ids) if order.keyed_ids else False
    for rows in rows_named(order.ids, edge, part).values():
        named[rows] = True
    in_doubt = exclusion.awaiting_a_decision(part) | among(part.hashes, from_hex(exclusion.altered))
    return np.select([in_doubt, named], ["look-alike", "named"], "copy")


def _preview(picture: Image.Image | None) -> str:
    if picture is None:
        return ""
    picture.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
    picture.save(content := io.BytesIO(), "jpeg", quality=85)
    return base64.b64encode(content.getvalue()).decode()


def found_records(
    parts: list[DecodedSplit], hows: list[Array], order: Excluding, config: NodeConfig
) -> Iterator[FoundRecord]:
    """Yields the first MOST_LISTED records. Look-alikes come first, since somebody has to decide on them."""
    rows = [(how, number, row) for number, found in enumerate(hows) for row, how in enumerate(found.tolist())]
    ids, samples = [part.ids() for part in parts], [keyed(order.key, part.hashes) for part in parts]
    rows.sort(key=lambda entry: (list(MOST_PREVIEWS).index(entry[0]), ids[entry[1]][entry[2]]))
    allowed = dict(MOST_PREVIEWS) if order.previews and config.previews else dict.fromkeys(MOST_PREVIEWS, 0)
    for how, number, row in rows[:MOST_LISTED]:
        allowed[how] -= 1
        yield FoundRecord(
            edge=config.name,
            id=ids[number][row].encode(errors="replace").decode(),
            how=how,
            sample=samples[number][row] if order.previews else "",
            preview=_preview(parts[number].picture(row)) if allowed[how] >= 0 else "",
        )
