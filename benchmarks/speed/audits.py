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

RESNET_CUT, TURNS = "layer2.0.bn1", 3


def _time_yardstick(build, checkpoint, last_on_edge, train, test):
    keep_large_blocks()  # as the nodes do; otherwise its page faults depend on what was freed before
    arguments = loaded(build, checkpoint), last_on_edge, train.tensors(), test.tensors()
    started = time.perf_counter()
    return yardstick.audit(*arguments), time.perf_counter() - started


def _both(materials, data, build, checkpoint, last_on_edge, *options):
    """The seconds of the audit and of the yardstick, whose rows must agree."""
    train, test = materials.train, materials.test
    # A fresh process, so that neither the yardstick nor a later baseline inherits the other's heap.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        rows, seconds = pool.submit(_time_yardstick, build, checkpoint, last_on_edge, train, test).result()
    ours = result_of(
        "-m", "splitaudit", "audit", "--checkpoint", checkpoint, "--data", data, "--json", *options
    )
    accuracy, drift = yardstick.differences(rows, ours["rows"])
    print(
        f"The model is {ours['rows'][0]['baseline_test_accuracy']:.1%} accurate. "
        f"{len(rows)} rows differ by at most {accuracy:.4f} in an accuracy, {drift:.4%} in a drift. "
        f"It took {ours['seconds']:.1f} s, and the yardstick {seconds:.1f} s",
        file=sys.stderr,
    )
    assert accuracy <= 0.002 and drift <= 0.001
    return ours["seconds"], seconds


def _matrix_multiply_flops():
    square = torch.rand(2048, 2048)
    return 2 * 2048**3 / min(seconds_of(lambda: square @ square, 10))


def _flops(materials, build, last_on_edge):
    """Of the audit's convolutions, counting a multiply and an add as two."""
    model, sides = build().eval(), [[]]
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(
                lambda own, _, output: sides[-1].append(2 * own.weight[0].numel() * output.numel())
            )
        if name == last_on_edge:
            layer.register_forward_hook(lambda *_: sides.append([]))
    model(torch.zeros(1, 3, 32, 32))
    (first, *edge), (entry, *server) = sides
    # Each side's first convolution is shared. Calibration has 2 feeds; testing has 11, and 31 pairs.
    calibration = first + 2 * (sum(edge) + entry + sum(server))
    testing = first + 11 * (sum(edge) + entry) + 31 * sum(server)
    return len(materials.train) * calibration + len(materials.test) * testing


def _beside_the_yardstick(name, materials, build, checkpoint, last_on_edge, *options):
    data = materials.cifar()
    turns = [
        (*_both(materials, data, build, checkpoint, last_on_edge, *options), _matrix_multiply_flops())
        for _ in range(TURNS)
    ]
    ours, theirs, rate = map(statistics.median, zip(*turns, strict=True))
    yield f"Audit, {name}, 30 rows", ours, theirs, "s"
    flops = _flops(materials, build, last_on_edge)
    yield (
        f"Its {flops / 1e12:.2f} TFLOP, beside a large matrix multiply",
        flops / ours / 1e9,
        rate / 1e9,
        "GFLOP/s",
    )


def compact(materials):
    before, options = materials.checkpoints.compact(), ["--model", "compact-cnn"]
    return _beside_the_yardstick("compact model", materials, compact_cnn, before, "block2.bn", *options)


def resnet(materials):
    before = materials.checkpoints.resnet()
    options = ["--model", f"{inspect.getfile(resnet20)}:resnet20", "--cut", RESNET_CUT]
    options += ["--mean", ",".join(map(str, MEAN)), "--std", ",".join(map(str, STD))]
    return _beside_the_yardstick("ResNet-20", materials, resnet20, before, RESNET_CUT, *options)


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
