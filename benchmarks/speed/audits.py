"""The audit across two processes with TLS, beside Algorithm 1 in one process of plain PyTorch."""

import inspect
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from rig import Rig
from speed import yardstick
from speed.checkpoints import loaded
from speed.cifar import FORGET, MEAN, STD
from speed.materials import result_of, seconds_of
from speed.resnet import resnet20
from splitaudit_common.models.compact import compact_cnn
from splitaudit_common.node.heap import keep_large_blocks

# For one image, counting a multiply and an add as two.
CONVOLUTIONS = [
    2 * 9 * inputs * outputs * side**2 for inputs, outputs, side in ((3, 32, 32), (32, 64, 16), (64, 128, 8))
]
RESNET_CUT, RESNET_SHARE = "layer2.0.bn1", 0.1


def _time_yardstick(build, checkpoint, last_on_edge, train, test):
    keep_large_blocks()  # as the nodes do; otherwise its page faults depend on what was freed before
    arguments = loaded(build, checkpoint), last_on_edge, train.tensors(), test.tensors()
    started = time.perf_counter()
    return yardstick.audit(*arguments), time.perf_counter() - started


def _both(materials, share, build, checkpoint, last_on_edge, *options):
    """The seconds of the audit and of the yardstick, whose rows must agree."""
    train, test = materials.train.first(share), materials.test.first(share)
    # A fresh process, so that neither the yardstick nor a later baseline inherits the other's heap.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        rows, seconds = pool.submit(_time_yardstick, build, checkpoint, last_on_edge, train, test).result()
    data = materials.cifar(share)
    ours = result_of(
        "-m", "splitaudit", "audit", "--checkpoint", checkpoint, "--data", data, "--json", *options
    )
    accuracy, drift = yardstick.differences(rows, ours["rows"])
    print(
        f"The model is {ours['rows'][0]['baseline_test_accuracy']:.1%} accurate. "
        f"{len(rows)} rows differ by at most {accuracy:.4f} in an accuracy, {drift:.4%} in a drift",
        file=sys.stderr,
    )
    assert accuracy <= 0.002 and drift <= 0.001
    return ours["seconds"], seconds


def _matrix_multiply_flops():
    square = torch.rand(2048, 2048)
    return 2 * 2048**3 / min(seconds_of(lambda: square @ square, 10))


def compact(materials):
    before, model = materials.checkpoints.compact(), ["--model", "compact-cnn"]
    ours, theirs = _both(materials, 1.0, compact_cnn, before, "block2.bn", *model)
    yield "Audit, compact model, 30 rows", ours, theirs, "s"
    # All share the first convolution. The others run for 2 edge states in calibration, and 11 in testing.
    first, later = CONVOLUTIONS[0], sum(CONVOLUTIONS[1:])
    flops = len(materials.train) * (first + 2 * later) + len(materials.test) * (first + 11 * later)
    name = f"Its {flops / 1e12:.2f} TFLOP, beside a large matrix multiply"
    yield name, flops / ours / 1e9, _matrix_multiply_flops() / 1e9, "GFLOP/s"


def resnet(materials):
    options = ["--model", f"{inspect.getfile(resnet20)}:resnet20", "--cut", RESNET_CUT]
    options += ["--mean", ",".join(map(str, MEAN)), "--std", ",".join(map(str, STD))]
    seconds = _both(materials, RESNET_SHARE, resnet20, materials.checkpoints.resnet(), RESNET_CUT, *options)
    yield "Audit, ResNet-20, 30 rows, a tenth of the data", *seconds, "s"


def both_rules(materials):
    """In turn, since a machine's speed drifts."""
    claim = {
        "before": materials.checkpoints.compact(),
        "after": materials.checkpoints.finetuned(),
        "forget": FORGET,
    }
    with Rig(materials.site("site")) as rig:
        turns = [[rig.site.verify(**claim, rules=rules) for rules in (2, 1)] for _ in range(3)]
    # A claim that a repair undoes takes more of them, to find the side at fault.
    print(f"The verdicts are {' and '.join(each.verdict for each in turns[0])}", file=sys.stderr)
    seconds = (statistics.median(each.seconds for each in reports) for reports in zip(*turns, strict=True))
    yield "`verify` of a fine-tuned claim, beside `--rules 1`", *seconds, "s"
