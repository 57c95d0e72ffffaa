"""Joins a version's halves into one ONNX file, in floats or in int8, and checks it against the nodes."""

import hashlib
import json
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, compose, helper
from torch import Tensor

from splitaudit.cluster.session import Cluster
from splitaudit.versions.quantising import in_int8
from splitaudit_common.config import SERVER
from splitaudit_common.errors import InputError
from splitaudit_common.evidence.answers import Ranges
from splitaudit_common.evidence.blueprint import Blueprint, input_name, output_name
from splitaudit_common.evidence.questions import FindRanges
from splitaudit_common.evidence.requests import FileComparison
from splitaudit_common.evidence.version import Calibrated, Export, Version
from splitaudit_common.runtimes.graphs import with_tensors
from splitaudit_common.runtimes.sessions import open_session
from splitaudit_common.states.tensors import as_torch, close, sample_array

INPUT, SCORES = "input", "scores"
CALIBRATION_SAMPLES = 512
MOST_INT8_LOSS = 0.05  # An int8 file may be this much less accurate than the one in floats.


def digest_of_graph(model: ModelProto) -> str:
    """Leaves the labels out, since tools that pass a file on may drop those or add their own."""
    computed = ModelProto(graph=model.graph, opset_import=model.opset_import)
    for tensor in computed.graph.initializer:
        tensor.ClearField("data_location")  # The weights may have been saved in a file of their own.
    return hashlib.sha256(computed.SerializeToString(deterministic=True)).hexdigest()


def digest_of_usage(labels: Mapping[str, str]) -> str:
    """Covers the labels that a program needs to use the file. It is empty if they were dropped."""
    usage = [labels[key] for key in ("classes", "preprocessing") if key in labels]
    return hashlib.sha256(json.dumps(usage).encode()).hexdigest() if usage else ""


def _joined(blueprints: Sequence[Blueprint], halves: Sequence[Mapping[str, Tensor]]) -> ModelProto:
    edge, server = (
        compose.add_prefix(with_tensors(onnx.load_from_string(half.serving), tensors), f"{half.layout.side}/")
        for half, tensors in zip(blueprints, halves, strict=True)
    )

    def link(source: str, target: str) -> onnx.NodeProto:
        return helper.make_node("Identity", [source], [target])

    crossing = [
        link(f"edge/{output_name(n)}", f"server/{input_name(n)}") for n in range(blueprints[0].outputs)
    ]
    first, last = link(INPUT, f"edge/{input_name(0)}"), link(f"server/{output_name(0)}", SCORES)
    layout = blueprints[1].layout
    graph = helper.make_graph(
        [first, *edge.graph.node, *crossing, *server.graph.node, last],
        "splitaudit",
        [helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, ["batch", *layout.preprocessing.shape])],
        [helper.make_tensor_value_info(SCORES, TensorProto.FLOAT, ["batch", len(layout.classes)])],
        [*edge.graph.initializer, *server.graph.initializer],
    )
    versions = {"opset_imports": server.opset_import, "ir_version": server.ir_version}
    return helper.make_model(graph, producer_name="splitaudit", **versions)


def _require_same_scores(
    cluster: Cluster, version: Version, model: ModelProto, shape: tuple[int, ...]
) -> None:
    """Runs the file beside the nodes' own halves, on batches of other sizes than the exporter saw."""
    edge = cluster.edges[0]
    for size in (1, 3):
        inputs = np.abs(sample_array((size, *shape)))
        activations = cluster.states.run(edge, version.state_of(edge), [as_torch(inputs.copy())])
        [expected] = cluster.states.run(SERVER, version.server, activations)
        try:
            [scores] = open_session(model.SerializeToString()).run(None, {INPUT: inputs})
        except Exception as error:
            raise InputError(f"the model does not run once exported to ONNX: {str(error)[:300]}") from error
        if scores.shape != expected.shape:
            raise InputError(
                f"once exported, the model gives scores of shape {list(scores.shape)} for a batch of {size}, "
                "so no file was written. Use flatten(1) in place of squeeze()."
            )
        # The softmax is compared too, since a class that is switched off has a score that dwarfs the rest.
        if not (close(scores, expected) and close(as_torch(scores).softmax(-1), expected.softmax(-1))):
            raise InputError("the model gives other scores once exported to ONNX, so no file was written")


def _quantised(
    cluster: Cluster, version: Version, model: ModelProto
) -> tuple[ModelProto, Calibrated, FileComparison]:
    edge = cluster.edges[0]
    question = FindRanges(edge=edge, pair=version.pair(edge), limit=CALIBRATION_SAMPLES)
    on_edge, on_server = cluster.evidence.ask([(edge, question), (SERVER, question)], Ranges)
    ranges = {f"edge/{name}": ends for name, ends in on_edge.ranges.items()}
    ranges |= {f"server/{name}": ends for name, ends in on_server.ranges.items()}
    ranges[INPUT] = ranges[f"edge/{input_name(0)}"]
    small = in_int8(model, ranges)
    files = [model.SerializeToString(), small.SerializeToString()]
    tested = cluster.evidence.compare_files(edge, version.state_of(edge), files)
    in_floats, in_integers = (right / tested.samples for right in tested.right)
    if in_floats - in_integers > MOST_INT8_LOSS:
        raise InputError(
            f"in int8 the model is {in_integers:.1%} accurate on {edge}, against {in_floats:.1%}. "
            "No file was written. Export it without --int8."
        )
    return small, Calibrated(edge=edge, samples=on_edge.samples, data=on_edge.data), tested


def onnx_file(
    cluster: Cluster, version: Version, halves: Sequence[Mapping[str, Tensor]], export: Export, int8: bool
) -> tuple[bytes, Export, FileComparison | None]:
    """Returns the file, its entry for the registry and, for int8, how it did beside the file in floats."""
    blueprints = [
        cluster.fleet.nodes[node].read_blueprint(cluster.leases.nonce, version.state_of(node))
        for node in (cluster.edges[0], SERVER)
    ]
    model, layout, tested = _joined(blueprints, halves), blueprints[1].layout, None
    _require_same_scores(cluster, version, model, layout.preprocessing.shape)
    labels = {
        "splitaudit.format": "1",
        "splitaudit.version": export.version,
        "splitaudit.export": export.id,
        "classes": json.dumps(layout.classes),
        "preprocessing": layout.preprocessing.model_dump_json(),
    }
    if int8:
        model, calibrated, tested = _quantised(cluster, version, model)
        export = export.replacing(calibrated=calibrated)
        labels["splitaudit.calibrated"] = calibrated.model_dump_json()
    helper.set_model_props(model, labels)
    export = export.replacing(content=digest_of_graph(model), usage=digest_of_usage(labels))
    return model.SerializeToString(), export, tested
