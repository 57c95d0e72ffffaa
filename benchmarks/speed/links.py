"""An audit of one class, through a relay between the edge and the server."""

import splitaudit
from relay import reroute
from rig import Rig
from speed.cifar import FORGET

BYTES_PER_SECOND, DELAY = 20e6 / 8, 0.05
# An image goes through two edge states, as 64×8×8 float32.
BYTES_PER_IMAGE = 2 * 4096 * 4


def slow_and_fast(materials):
    raw = BYTES_PER_IMAGE * ((materials.train.labels == FORGET).sum() + len(materials.test))
    folder = materials.site("site")
    with splitaudit.Site(folder) as site:
        addresses = {name: node.address for name, node in site.fleet.nodes.items()}
    with Rig(folder) as rig:
        direct = rig.site.audit(forget=FORGET)
    relay = reroute(folder / "edge-1" / "node.toml", addresses["server"])
    control = reroute(folder / "site.toml", addresses["edge-1"])  # the coordinator is on the server's side
    with Rig(folder) as rig:
        rig.site.audit(forget=FORGET)
    yield "Bytes sent on a fast link, beside raw float32", relay.sent / 1e6, raw / 1e6, "MB"
    relay.sent = 0
    for each in (relay, control):
        each.bytes_per_second, each.delay = BYTES_PER_SECOND, DELAY
    with Rig(folder) as rig:
        shaped = rig.site.audit(forget=FORGET)
    assert shaped.rows == direct.rows
    yield "Bytes sent on a slow link, beside raw float32", relay.sent / 1e6, raw / 1e6, "MB"
    floor = max(direct.seconds, relay.sent / BYTES_PER_SECOND)
    yield "Audit at 20 Mbit/s and 50 ms, beside its floor", shaped.seconds, floor, "s"
    relay.close()
    control.close()
