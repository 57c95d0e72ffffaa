"""Says which layers normalise, and which of a model's tensors are weights (θ) and which are buffers (B)."""

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from splitaudit_common.evidence.manifest import Kind

STATISTICS: dict[str, Kind] = {
    "running_mean": "mean",
    "running_var": "variance",
    "num_batches_tracked": "counter",
}


def has_statistics(module: nn.Module) -> bool:
    """Returns whether the layer keeps running statistics, as a BatchNorm does even if it is frozen.

    An InstanceNorm may track them too.
    """
    return all(isinstance(module._buffers.get(name), Tensor) for name in ("running_mean", "running_var"))


def normalises(module: nn.Module) -> bool:
    return has_statistics(module) or isinstance(module, _NormBase | nn.GroupNorm | nn.LayerNorm)


def statistics_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if has_statistics(module)}


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Returns the live tensors that a checkpoint would hold, with tied ones under each of their names."""
    return {name: t for name, t in model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}


def kind_of(model: nn.Module, key: str) -> Kind:
    path, _, name = key.rpartition(".")
    module = model.get_submodule(path)
    # A frozen BatchNorm keeps γ and β as buffers, but they are θ all the same.
    if name in module._parameters or (has_statistics(module) and name in ("weight", "bias")):
        return "parameter"
    return STATISTICS.get(name, "buffer") if has_statistics(module) else "buffer"
