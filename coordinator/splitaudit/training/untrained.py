"""Makes the untrained halves from which a run starts."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from splitaudit.cluster.session import Cluster
from splitaudit_common.config import SERVER
from splitaudit_common.errors import InputError, listing
from splitaudit_common.evidence.answers import Derived, TensorNames
from splitaudit_common.evidence.questions import Initialise, Pair, Unseeded


def untrained(cluster: Cluster, edge: str, seed: int, declared: Sequence[str], must_be_clean: bool) -> Pair:
    """Returns the halves that a seed gives.

    `declared` has patterns of tensors that ignore the seed, and that the user vouches for.
    """
    unseeded = {
        node: cluster.evidence.ask([(node, Unseeded())], TensorNames)[0].names for node in (edge, SERVER)
    }
    names = [name for on_node in unseeded.values() for name in on_node]
    loaded = [name for name in names if not any(fnmatchcase(name, pattern) for pattern in declared)]
    if loaded and must_be_clean:
        raise InputError(
            f"a retrain must start untrained, but the seed does not decide {listing(loaded, 12)}. "
            "The model's code may load them, fix its own seed, or lack a reset_parameters() for them. Build "
            "them afresh or, if they hold nothing of this site's data, name them with --declare-clean."
        )
    asked = [
        (node, Initialise(seed=seed, declared=tuple(name for name in own if name not in loaded)))
        for node, own in unseeded.items()
    ]
    on_edge, on_server = cluster.evidence.ask(asked, Derived)
    return Pair(edge=on_edge.state, server=on_server.state)
