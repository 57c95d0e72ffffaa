"""An edge says of the rosters in a lineage whether they list any of the data that a claim is about."""

import numpy as np

from splitaudit_common.errors import InputError
from splitaudit_common.evidence.answers import Vouched
from splitaudit_common.evidence.questions import Forget, Vouch
from splitaudit_common.node.lease import Lease
from splitaudit_edge.contents import to_hex
from splitaudit_edge.data.source import Array
from splitaudit_edge.dataset import EdgeDataset, new_exclusion
from splitaudit_edge.exclusions import Exclusion


def _as_if_requested(data: EdgeDataset, forget: Forget, lease: Lease) -> Exclusion:
    """Returns an exclusion for data that no open request names. It is never stored."""
    exclusion = new_exclusion(forget)
    if forget.classes:
        return exclusion.replacing(altered=to_hex(data.former_members(exclusion)))
    if forget.digest() not in lease.named_samples:
        raise InputError("what is to be forgotten was not sent under this lease")
    own = [roster["hash"] for _, roster in data.all_rosters()] if forget.edge == data.config.name else []
    return exclusion.replacing(contents=to_hex(np.concatenate([lease.named_samples[forget.digest()], *own])))


def vouch(data: EdgeDataset, question: Vouch, lease: Lease) -> Vouched:
    forget = question.forget
    requested = [each for each in data.exclusions.values() if each.forget == forget and not each.closed]
    exclusions = requested or [_as_if_requested(data, forget, lease)]
    rosters = {name: roster for name in question.rosters if (roster := data.roster(name)) is not None}

    def is_free(roster: Array) -> bool:
        # Unless it has been told which samples a request means, it cannot say that a roster is free of them.
        informed = forget.classes or all(exclusion.given is not None for exclusion in requested)
        return bool(informed) and all(data.is_free_of(exclusion, roster) for exclusion in exclusions)

    def holds_some(roster: Array) -> bool:
        return bool(data.covered(exclusions, roster["hash"], roster["label"]).any())

    return Vouched(
        about="classes" if forget.classes else "".join(exclusion.given_digest for exclusion in requested),
        free=tuple(name for name, roster in rosters.items() if is_free(roster)),
        holding=tuple(name for name, roster in rosters.items() if holds_some(roster)),
    )
