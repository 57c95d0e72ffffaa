"""Algorithm 1 as a researcher would write it: one process of plain PyTorch, with no work shared by rows."""

import copy

import torch
from torch import nn

BATCH = 128
NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def _predict(model, inputs):
    return torch.cat([model(batch).argmax(1) for batch in inputs.split(BATCH)])


def _share(flags):
    return flags.float().mean().item()


def _drift(old, new, layers):
    keys = [f"{layer}.{buffer}" for layer in layers for buffer in ("running_mean", "running_var")]
    return sum((new[key] - old[key]).norm().item() for key in keys)


@torch.no_grad()
def audit(model, last_on_edge, train, test):
    """A row for each class and location. `train` and `test` are (inputs, labels), ready for the model.

    The edge has the BatchNorm layers up to the one called `last_on_edge`, in the order of their declaration.
    """
    (train_inputs, train_labels), (test_inputs, labels) = train, test
    norms = [name for name, module in model.named_modules() if isinstance(module, NORMS)]
    cut = norms.index(last_on_edge) + 1
    locations = {"edge": norms[:cut], "server": norms[cut:], "joint": norms}
    before, old, rows = _predict(model.eval(), test_inputs), model.state_dict(), []
    for forget in train_labels.unique().tolist():
        for location, layers in locations.items():
            changed = copy.deepcopy(model)
            for name in layers:
                changed.get_submodule(name).train()
            for batch in train_inputs[train_labels == forget].split(BATCH):
                changed(batch)
            after, new = _predict(changed.eval(), test_inputs), changed.state_dict()
            weights = torch.cat([(new[key] - old[key]).flatten() for key, _ in model.named_parameters()])
            rows.append(
                {
                    "forget": forget,
                    "location": location,
                    "test_accuracy": _share(after == labels),
                    "retain_accuracy": _share((after == labels)[labels != forget]),
                    "forget_accuracy": _share((after == labels)[labels == forget]),
                    "baseline_retain_accuracy": _share((before == labels)[labels != forget]),
                    "baseline_forget_accuracy": _share((before == labels)[labels == forget]),
                    "disagreement": _share(after != before),
                    "delta_theta": weights.norm().item(),
                    "delta_b_edge": _drift(old, new, locations["edge"]),
                    "delta_b_server": _drift(old, new, locations["server"]),
                }
            )
    return rows


def differences(rows, others):
    """The largest difference from `others` in an accuracy or the disagreement, and the largest relative
    one in a drift. `others` must have the same classes and locations."""
    ordered = (sorted(each, key=lambda row: (row["forget"], row["location"])) for each in (rows, others))
    accuracy = drift = 0
    for row, other in zip(*ordered, strict=True):
        assert (row["forget"], row["location"]) == (other["forget"], other["location"])
        for key in row.keys() - {"forget", "location"}:
            if key.startswith("delta_"):
                drift = max(drift, abs(row[key] - other[key]) / (row[key] or 1))
            else:
                accuracy = max(accuracy, abs(row[key] - other[key]))
    return accuracy, drift
