"""Offers the last round of `watch` to Prometheus."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from splitaudit.reports.outcomes import Round, Status
from splitaudit_common.config import SERVER, Address
from splitaudit_common.documents import Document, checked
from splitaudit_common.errors import InputError

Samples = dict[tuple[str, ...], float]


class _Listening(Document):
    """Validates the address on which the metrics are served."""

    metrics: Address


def _gauge(name: str, meaning: str, labels: tuple[str, ...], samples: Samples) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"splitaudit_{name}", meaning, labels=labels)
    for values, value in samples.items():
        family.add_metric(values, value)
    return family


def _gauges_of(status: Status) -> Iterator[GaugeMetricFamily]:
    up: Samples = {(name,): name not in status.away for name in (*status.everyone, *status.away)}
    yield _gauge("node_up", "1 if the node answered.", ("node",), up)
    behind: Samples = {(name,): name in status.behind() for name in status.nodes if name != SERVER}
    yield _gauge("edge_behind", "1 if the server refuses the edge's version.", ("node",), behind)
    drifted: Samples = {(name,): name in status.drifted() for name in status.everyone}
    yield _gauge("node_drifted", "1 if its memory is not what its version names.", ("node",), drifted)
    versions: Samples = {(name, served.version.digest()): 1 for name, served in status.served}
    yield _gauge("version_info", "What the node serves.", ("node", "version"), versions)
    drift: Samples = {}
    for name, served in status.served:
        for layer in served.drift.layers if served.drift else ():
            for part in ("theta", "mean", "variance"):
                key = (name, "server" if name in (SERVER, *status.replicas) else "edge", layer.layer, part)
                drift[key] = max(drift.get(key, 0), getattr(layer, part))
    yield _gauge("drift", "L2 distance from the version's state.", ("node", "side", "layer", "part"), drift)
    expiry: Samples = {(name,): date.timestamp() for name, date in status.certificates.items()}
    yield _gauge("certificate_expiry_timestamp_seconds", "When it expires.", ("node",), expiry)
    if status.registry:
        requests = status.registry.erasures.values()
        deadlines = [request.due.timestamp() for request in requests if request.is_outstanding]
        meaning = "Requests that are open, or of whose data something remains."
        yield _gauge("erasures_open", meaning, (), {(): len(deadlines)})
        overdue = sum(deadline < time.time() for deadline in deadlines)
        yield _gauge("erasures_overdue", "Those past their date.", (), {(): overdue})


class Metrics(Collector):
    """Turns the round in `last` into gauges, and serves them over HTTP if it is given an address."""

    def __init__(self, address: str | None = None) -> None:
        self.last: Round | None = None
        self._registry = CollectorRegistry()
        self._registry.register(self)
        if address is not None:
            host, _, port = checked(_Listening, metrics=address).metrics.rpartition(":")
            try:
                start_http_server(int(port), host.strip("[]"), self._registry)
            except OSError as error:
                raise InputError(f"cannot serve metrics on {address}: {error.strerror}") from error

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        last = self.last
        status = last.status if last else None
        coherent = bool(status and status.coherent)
        yield _gauge("coherent", "1 if every node answered and matches.", (), {(): coherent})
        problems = len(status.problems) if status else 1
        if last:
            yield _gauge("problems", "Findings, not counting nodes that are away.", (), {(): problems})
            yield _gauge("last_round_timestamp_seconds", "When the last round ended.", (), {(): last.time})
        if status:
            yield from _gauges_of(status)
