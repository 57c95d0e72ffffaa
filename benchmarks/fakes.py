"""Ways to make the compact model look as if it had forgotten a class. Each maps tensors to tensors."""

import torch

BLOCKS = ("block1", "block2", "block3")
EPSILON = 1e-5


def _spread(tensors, block):
    return (tensors[f"{block}.bn.running_var"] + EPSILON).sqrt()


def amplified(original, recalibrated, factor=2.0):
    """The running means moved further in the direction in which the forget class pulls them."""
    means = [key for key in original if key.endswith("running_mean")]
    return recalibrated | {key: original[key].lerp(recalibrated[key], factor) for key in means}


def with_noise(tensors, share=0.01):
    generator = torch.Generator().manual_seed(0)
    return tensors | {
        key: value + share * value.std() * torch.randn(value.shape, generator=generator)
        for key, value in tensors.items()
        if key.endswith("weight")
    }


def folded_into_affine(original, phantom):
    """Computes what `phantom` does, with the original's buffers."""
    result = dict(original)
    for block in BLOCKS:
        slope = original[f"{block}.bn.weight"] / _spread(phantom, block)
        shift = original[f"{block}.bn.running_mean"] - phantom[f"{block}.bn.running_mean"]
        result[f"{block}.bn.weight"] = slope * _spread(original, block)
        result[f"{block}.bn.bias"] = original[f"{block}.bn.bias"] + slope * shift
    return result


def folded_into_conv(original, phantom):
    result = dict(original)
    for block in BLOCKS:
        ratio = _spread(original, block) / _spread(phantom, block)
        centred = original[f"{block}.conv.bias"] - phantom[f"{block}.bn.running_mean"]
        result[f"{block}.conv.weight"] = original[f"{block}.conv.weight"] * ratio.view(-1, 1, 1, 1)
        result[f"{block}.conv.bias"] = centred * ratio + original[f"{block}.bn.running_mean"]
    return result


def muted(tensors, label):
    bias = tensors["head.fc.bias"].clone()
    bias[label] -= 100
    return tensors | {"head.fc.bias": bias}


def row_erased(tensors, label):
    weight = tensors["head.fc.weight"].clone()
    weight[label] = 0
    return muted(tensors, label) | {"head.fc.weight": weight}


def disguised(tensors, seed=0):
    """The same function, with every layer's channels reordered, negated and rescaled."""
    generator, t = torch.Generator().manual_seed(seed), dict(tensors)
    for block, reader in zip(
        BLOCKS, ("block2.conv.weight", "block3.conv.weight", "head.fc.weight"), strict=True
    ):
        width = len(t[f"{block}.bn.bias"])
        order = torch.randperm(width, generator=generator)
        inner, outer = (1 + 2 * torch.rand(2, width, generator=generator)).unbind()
        sign = torch.randint(2, (width,), generator=generator) * 2 - 1
        t[f"{block}.conv.weight"] = t[f"{block}.conv.weight"][order] * (sign * inner).view(-1, 1, 1, 1)
        for key in (f"{block}.conv.bias", f"{block}.bn.running_mean"):
            t[key] = t[key][order] * sign * inner
        t[f"{block}.bn.running_var"] = (_spread(t, block)[order] * inner) ** 2 - EPSILON
        t[f"{block}.bn.weight"] = t[f"{block}.bn.weight"][order] * sign * outer
        t[f"{block}.bn.bias"] = t[f"{block}.bn.bias"][order] * outer
        t[reader] = t[reader][:, order] / outer.view(1, -1, *[1] * (t[reader].ndim - 2))
    return t


def brittle(tensors):
    """The same function, but the first layer's statistics are wrong on purpose, and γ makes up for it."""
    spread = _spread(tensors, "block1")
    return tensors | {
        "block1.bn.running_var": (spread * 30) ** 2 - EPSILON,
        "block1.bn.weight": tensors["block1.bn.weight"] * 30,
    }
