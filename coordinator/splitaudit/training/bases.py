"""A base is a set of weights from elsewhere, which the operator declares free of the site's data."""

import logging
from pathlib import Path

from splitaudit.judging.excerpts import traced
from splitaudit.versions.finder import Finder
from splitaudit.versions.registration import register
from splitaudit_common.config import SERVER
from splitaudit_common.evidence.answers import Derived
from splitaudit_common.evidence.questions import Declare, Initialise, Pair
from splitaudit_common.evidence.version import Recipe, Version
from splitaudit_common.files import printable_name

logger = logging.getLogger("splitaudit.notes")


def base_version(find: Finder, path: Path, seed: int) -> Version:
    """Registers a checkpoint as a base. A head that it lacks, or has in another size, comes from the seed."""
    from splitaudit.inputs.checkpoints.matching import Reading, load_checkpoint

    cluster, name = find.cluster, printable_name(path)
    edge, head = cluster.edges[0], cluster.descriptions[SERVER].head
    [seeded] = cluster.evidence.ask([(SERVER, Initialise(seed=seed))], Derived)
    tensors = cluster.states.download(SERVER, seeded.state)
    fresh = {key: tensor for key, tensor in tensors.items() if key.rpartition(".")[0] == head}
    layouts = [cluster.first_layout(node) for node in (edge, SERVER)]
    halves = load_checkpoint(path, layouts, Reading(find.checkpoint_key, head, fresh_head=fresh))
    pair = Pair(
        edge=cluster.states.upload(edge, halves[0], name),
        server=cluster.states.upload(SERVER, halves[1], name),
    )
    version, logs = Version.of(pair), traced(cluster.evidence, cluster.edges, [pair.edge], [pair.server])
    if any(entry.parent for log in logs.values() for entry in log):
        logger.warning(
            f"{name} was trained on this site's data, so it is no clean base, and no erasure can rest on it."
        )
        register(cluster, version, f"import {name}", None)
        return version
    asked = [(edge, Declare(state=pair.edge, source=name)), (SERVER, Declare(state=pair.server, source=name))]
    cluster.evidence.ask(asked, Derived)
    recipe = Recipe(format=1, kind="base", settings={"file": name, "seed": seed})
    register(cluster, version, f"base {name}", None, *find.heritage(None), recipe)
    return version
