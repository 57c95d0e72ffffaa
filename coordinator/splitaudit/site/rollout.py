"""Moving a site to another version so that no request meets halves of two."""

from splitaudit.judging.coherence import Attestation
from splitaudit.judging.verdicts import PASS
from splitaudit.site.attesting import attest, require_present
from splitaudit.site.workbench import Workbench
from splitaudit_common.config import SERVER
from splitaudit_common.documents import short
from splitaudit_common.errors import IntegrityError
from splitaudit_common.states.version import Version


def roll_out(bench: Workbench, version: Version, unverified: bool = False) -> Attestation:
    """Each step leaves a site that serves, and running it again carries on from any of them."""
    fleet, name = bench.fleet, version.digest()
    claim = fleet.server.read_registry().versions[name].claim
    note = ""
    if claim and claim.verdict != PASS:
        note = f"its claim of a deletion is {claim.verdict or 'not verified'}"
        if not unverified:
            raise IntegrityError(
                f"version {short(name)} was not activated: {note}. "
                f"Verify it, or override with: splitaudit rollout {short(name)} --unverified"
            )
    attestation = require_present(fleet, list(bench.nodes))
    serving = {n: [each.version for each in node.measurement.served] for n, node in attestation.nodes.items()}

    def switch(node: str, versions: list[Version]) -> None:
        bench.nodes[node].activate(versions, serving[node], note)
        serving[node] = versions

    for node, client in bench.nodes.items():
        bench.keep(node, version.state_of(node))
        client.activate([version], serving[node], dry_run=True)
    # The server answers the old and the new version for as long as any edge may ask for either.
    if version not in serving[SERVER]:
        in_use = [old for old in serving[SERVER] if any(old in serving[edge] for edge in bench.edges)]
        switch(SERVER, [*in_use, version])
    for edge in bench.edges:
        switch(edge, [version])
    switch(SERVER, [version])
    return attest(fleet, list(bench.nodes))
