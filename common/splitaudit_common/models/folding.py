"""Says so when a side has no running statistics for an audit to move."""

from torch import nn

from splitaudit_common.models.half import Half
from splitaudit_common.user_code import is_onnx

ABOUT_AN_ONNX_FILE = (
    "An ONNX file has no running statistics and takes no gradients. So these tests could not apply: "
    "recalibrating, restoring the normalisation's own scale and shift, aligning channels, and fine-tuning. "
    "Each filter's length and bias, and each int8 range, count as buffers in their place."
)


def notes_on(half: Half) -> tuple[str, ...]:
    if is_onnx(half.config.source):
        return (ABOUT_AN_ONNX_FILE,) if half.side == "server" else ()
    if half.statistics.keys:
        return ()
    note = f"The {half.side} has no running statistics, so recalibrating it changes nothing."
    modules = [half.module_at(number) for number in range(len(half.graph.steps))]
    convolutions = [module for module in modules if isinstance(module, nn.modules.conv._ConvNd)]
    others = any(isinstance(module, nn.GroupNorm | nn.LayerNorm) for module in modules)
    if convolutions and not others and all(each.bias is not None for each in convolutions):
        note += (
            " All its convolutions have a bias, as they do once BatchNorm has been folded into them."
            " Folded statistics count as weights: audit the model before folding, or verify it as ONNX."
        )
    return (note,)
