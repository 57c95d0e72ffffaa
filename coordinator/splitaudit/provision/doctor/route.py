"""Whether the server answers this edge, asked as the edge asks: the same resolver, TLS and service."""

from contextlib import closing

from splitaudit.cluster.client import NodeClient
from splitaudit.cluster.routes import Direct
from splitaudit.provision.doctor.checks import Check, failed, ok
from splitaudit_common.config import SERVER
from splitaudit_common.errors import OutageError, SilenceError, SplitAuditError
from splitaudit_common.identity.keyring import Keyring

_NETWORK = "Check `server` in node.toml, the network, and that no firewall drops that port."
# gRPC has one status for all of these, and tells them apart only in words.
_UNREACHABLE = (
    (
        ("resolving", "dns resolution"),
        "the name in {} was not resolved",
        "Correct `server` in node.toml, give an IP address there, or add the name to /etc/hosts.",
    ),
    (
        ("connection refused",),
        "{} refused the connection",
        "Start the server, and check that its `listen` covers this address and port.",
    ),
    (("timed out", "timeout"), "{} timed out", _NETWORK),
    (
        ("handshake", "socket closed", "connection reset"),
        "{} was reached, but TLS failed",
        "Check that this is the address of this site's server, and run `splitaudit doctor` there.",
    ),
)


def check_route(address: str, keyring: Keyring, seconds: float = 6) -> Check:
    with closing(NodeClient(SERVER, Direct(address), keyring)) as server:
        try:
            server.probe_as_edge(seconds)
        except SilenceError:
            return failed("route", f"{address} timed out", _NETWORK)
        except OutageError as error:
            # The message repeats the address, and a host's name may hold any of the words.
            said = str(error).replace(address.rpartition(":")[0], "").lower()
            for words, found, fix in _UNREACHABLE:
                if any(word in said for word in words):
                    return failed("route", found.format(address), fix)
            return failed("route", str(error), _NETWORK)
        except SplitAuditError as error:
            fix = "Read the server's log. An edge that was revoked must be enrolled again, with a new key."
            why = str(error).partition(": ")[2]
            return failed("route", f"the server at {address} does not accept this edge: {why}", fix)
    return ok("route", f"the server at {address} accepts {keyring.holder.name} over mutual TLS")
