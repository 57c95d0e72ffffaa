"""Gives an edge on ONNX Runtime its half, and refuses a model that such an edge could not audit truly."""

from pathlib import Path

from splitaudit_common.errors import InputError, listing
from splitaudit_common.evidence.blueprint import BLUEPRINT_FILE, Blueprint
from splitaudit_common.files import write_atomically

_ADVICE = "Choose another --cut, or let this edge have torch."


def require_fit_for_an_edge(blueprint: Blueprint) -> None:
    if blueprint.layout.preprocessing.processor:
        raise InputError(
            "the model's own image processor needs torch, which an edge on ONNX Runtime lacks. "
            "Make the site with --resize and --crop in its place."
        )
    if not blueprint.calibrating:
        layers = listing(
            [layer for layer in blueprint.statistics if layer not in blueprint.observed] or ["a layer"]
        )
        raise InputError(f"ONNX Runtime cannot recalibrate {layers}, which is no usual BatchNorm. {_ADVICE}")
    if blueprint.fault:
        raise InputError(f"the edge's half {blueprint.fault}. {_ADVICE}")


def write_blueprint(blueprint: Blueprint, folder: Path) -> None:
    write_atomically(folder / BLUEPRINT_FILE, blueprint.to_json())
