"""Says so when a side has no running statistics for an audit to move."""

from torch import nn

from splitaudit_common.models.half import Half


def notes_on(half: Half) -> tuple[str, ...]:
    if half.statistics.keys:
        return ()
    note = f"The {half.side} has no running statistics, so recalibrating it changes nothing."
    modules = [half.module_at(number) for number in range(len(half.graph.steps))]
    convolutions = [module for module in modules if isinstance(module, nn.modules.conv._ConvNd)]
    others = any(isinstance(module, nn.GroupNorm | nn.LayerNorm) for module in modules)
    if convolutions and not others and all(each.bias is not None for each in convolutions):
        note += (
            " All its convolutions have a bias, as they do once BatchNorm has been folded into them."
            " Folded statistics count as weights and cannot be repaired: audit the model before folding."
        )
    return (note,)
