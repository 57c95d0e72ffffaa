import socket
from contextlib import closing
from dataclasses import dataclass

import grpc
import pytest

from relay import Relay
from splitaudit.cluster.client import Direct, NodeClient
from splitaudit_common.errors import LinkTimeoutError, NodeError, OutageError, SilenceError
from splitaudit_common.rpc.channels import outage


@dataclass
class Relayed:
    """A route that is no address of the node's own."""

    relay: Relay
    address: str = "the far end of a relay"

    def open(self, peer, keyring):
        return Direct(self.relay.address).open(peer, keyring)


def test_a_node_is_reached_by_any_route_and_is_still_held_to_its_name(site):
    fleet, relay = site.fleet, Relay(site.fleet.nodes["edge-1"].address)
    with closing(relay), closing(NodeClient("edge-1", Relayed(relay), fleet.keyring)) as edge:
        assert edge.describe().layout == fleet.nodes["edge-1"].describe().layout and relay.sent > 0
        with (
            closing(NodeClient("server", Relayed(relay), fleet.keyring)) as misrouted,
            pytest.raises(NodeError, match="the far end of a relay"),
        ):
            misrouted.describe()


@pytest.mark.parametrize("listening", [True, False])
def test_silence_and_refusal_are_errors_of_different_types(site, listening):
    with socket.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        if listening:
            mute.listen()
        route = Direct(f"127.0.0.1:{mute.getsockname()[1]}")
        with (
            closing(NodeClient("server", route, site.fleet.keyring)) as node,
            pytest.raises(OutageError) as caught,
        ):
            node.probe_as_edge(0.5)
    assert isinstance(caught.value, SilenceError) == listening


@pytest.mark.parametrize(
    ("code", "details", "kind"),
    [
        (grpc.StatusCode.DEADLINE_EXCEEDED, "", SilenceError),
        (grpc.StatusCode.UNAVAILABLE, "ping timeout", LinkTimeoutError),
        (grpc.StatusCode.UNAVAILABLE, "timeout.example:1: Connection refused", OutageError),
    ],
)
def test_an_outage_gets_the_type_that_decides_how_long_to_wait(code, details, kind):
    assert type(outage("edge-1", "timeout.example:1", code, details)) is kind
