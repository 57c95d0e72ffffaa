"""This is the edge's end of a recalibration job."""

from contextlib import nullcontext

from splitaudit_common.errors import IntegrityError
from splitaudit_common.evidence.answers import Derived, Fact
from splitaudit_common.evidence.questions import SIDES, Recalibration
from splitaudit_common.node import heap
from splitaudit_common.node.jobs import calibration_feeds, feed_of
from splitaudit_common.node.lease import Scratch
from splitaudit_common.node.service import Work, progress
from splitaudit_common.rpc.channels import is_on_this_machine
from splitaudit_common.rpc.v1.node_pb2 import Packet
from splitaudit_edge.batching import calibration_batches
from splitaudit_edge.driving import Driver, declare


def recalibrate(driver: Driver, questions: list[Recalibration]) -> Work:
    node, data, lease = driver.node, driver.data, driver.job.lease
    calibration, feeds = questions[0].calibration, calibration_feeds(questions)
    samples = data.select(calibration.forget, lease, calibration.roster, unlearning=False)
    batches = calibration_batches(samples.rows(calibration.part), calibration)
    declared, platform = declare(samples, batches), node.platform if calibration.roster else ""
    lanes = [(node.state(feed.edge, lease), feed.updating) for feed in feeds]
    is_read = any(feed.servers for feed in feeds)
    run = node.runtime.calibration(lanes, calibration.estimator, is_read)
    # A pass with a roster may be replayed, which takes the same number of threads.
    shares_cores = is_read and is_on_this_machine(node.config.server or "") and not calibration.roster
    # A batch cannot be taken in chunks here, and an edge with no torch is likely to be short of memory.
    is_small = node.runtime.library != "torch"
    with heap.sparing() if is_small else nullcontext(), driver.driving(**declared) as drive:
        for number, batch in enumerate(batches):
            for feed, outputs in run.feed([data.inputs(samples, batch)], shares_cores):
                if feeds[feed].servers:
                    drive.send(Packet.Batch(number=number, feed=feed), outputs)
            if is_small:  # What is still on its way would add to the next batch's peak.
                drive.exchange.drain()
            yield progress(number + 1, len(batches))
    for number, lane in enumerate(feeds):
        if not lane.updating and run.result(number)[0].id != lane.edge:
            raise IntegrityError("the edge's state changed during a pass in evaluation mode")
    facts = []
    for question in questions:
        if "edge" not in SIDES[question.location]:
            continue
        state, layers = run.result(feed_of(question, feeds))
        answer = Derived(state=state.id, layers=layers, platform=platform, **declared)
        facts.append(Fact(question=question, answer=answer))
        lease.add(Scratch(state, "derive", question.pair.edge, facts[-1]))
    return facts
