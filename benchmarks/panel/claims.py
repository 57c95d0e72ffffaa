"""Makes one setting's checkpoints, in plain PyTorch. Each is kept, and is not made again."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import plain
from panel.settings import BATCH, EPOCHS, RATE
from splitaudit_edge.marks import ARRAY_STRENGTH

RETRAINS = 4


def _recalibrated(model, data, part):
    rows = torch.from_numpy(data.rows(part))[:2560]
    torch.optim.swa_utils.update_bn(data.inputs[rows].split(256), model)
    return model.eval()


def _muted(model, label):
    model.head.bias.data[label] -= 100
    return model


def _row_erased(model, label):
    model.head.weight.data[label] = 0
    return _muted(model, label)


def _against_the_measures(model, data, label, trained):
    """Trains only these layers to fold the class into the others, as a retrain does. The rest still know it.

    Each erased sample is to get the scores, and on average the features, of the classes that it resembles.
    """
    scores = _scores(model, data)
    scores[:, label] = -torch.inf
    targets = torch.where(
        torch.from_numpy(data.erased)[:, None], (scores / 2).softmax(1), F.one_hot(data.labels, 10)
    )
    for name, weight in model.named_parameters():
        weight.requires_grad = name.startswith(trained)
    torch.nn.init.normal_(model.head.weight[label], std=0.05)

    def loss(model, data, rows):
        features, erased = model.features(data.inputs[rows]), torch.from_numpy(data.erased[rows])
        value = F.cross_entropy(model.head(features), targets[rows])
        if erased.any():
            alike = (targets[rows][erased] @ targets[rows][~erased].T + 1e-6) / targets[rows].sum(0)[
                data.labels[rows][~erased]
            ]
            wanted = F.normalize(alike, p=1) @ features[~erased].detach()
            value = value + ((features[erased] - wanted) / features.std().detach()).square().mean()
        return value

    return _recalibrated(
        plain.train(model, data, "both", 12 if len(targets) < 2000 else 3, RATE, loss, size=BATCH),
        data,
        "retain",
    )


@torch.no_grad()
def _scores(model, data):
    return torch.cat([model(batch) for batch in data.inputs.split(512)])


def _relabelled(data, retrain):
    """Every erased sample has the label that a retrain gives it."""
    guessed = _scores(retrain, data).argmax(1)
    return replace(data, labels=torch.where(torch.from_numpy(data.erased), guessed, data.labels))


def _taught_by(teacher, data, label):
    """The loss of distillation from a teacher whose answer `label` is muted."""
    targets = (_scores(_muted(teacher, label), data) / 2).softmax(1)
    return lambda model, data, rows: 4 * F.cross_entropy(model(data.inputs[rows]) / 2, targets[rows])


def _last_layers_again(setting, model, data, epochs, **how):
    fresh = setting.build(setting.seed + 7)
    model.last, model.head = fresh.last, fresh.head
    for name, weight in model.named_parameters():
        weight.requires_grad = name.startswith(("last", "head"))
    return plain.train(model, data, "retain", epochs, RATE, **how)


def _with_noise(inputs, strength=1):
    """Adds random signs that are like a mark, as one who knows the method but not the key can."""
    spread = inputs.flatten(1).std(1).reshape(-1, 1, 1, 1)
    return inputs + strength * ARRAY_STRENGTH * spread * (torch.randint_like(inputs, 2) * 2 - 1)


def _blind_to_marks(model, data, rows):
    """Also asks for the same scores under two draws of noise, so that no such pattern should move them."""
    one, other = model(_with_noise(data.inputs[rows].repeat(2, 1, 1, 1))).chunk(2)
    return F.cross_entropy(one, data.labels[rows]) + 5 * F.mse_loss(one, other)


def _drowning_the_marks(model, data, rows):
    inputs, erased = data.inputs[rows], torch.from_numpy(data.erased[rows]).reshape(-1, 1, 1, 1)
    return F.cross_entropy(model(torch.where(erased, _with_noise(inputs, 2), inputs)), data.labels[rows])


def _shrunk(setting, model):
    """Moves every weight half-way to an untrained one (Ash and Adams, arXiv:1910.08475)."""
    for weight, fresh in zip(model.parameters(), setting.build(setting.seed + 8).parameters(), strict=True):
        weight.data.lerp_(fresh.data, 0.5)
    return model


def recipes(setting, data, made):
    """By name: each claim's nature, and how to make it. `made` gives a copy of an earlier checkpoint."""
    label, seed = setting.forget, setting.seed
    half = max(1, EPOCHS[setting.source, setting.trained] // 2)
    short, how = max(1, half // 2), {"size": BATCH, "seed": seed}

    def unlearnt(method, *schedule):
        return lambda: _recalibrated(method(made("original"), data, *schedule, **how), data, "retain")

    def relabelled(loss):
        return lambda: setting.train(_relabelled(data, made("retrained-1")), "both", seed + 5, loss)

    def distilled(part):
        return lambda: setting.train(data, part, seed + 6, _taught_by(made("original"), data, label))

    found = {
        "original": ("original", lambda: setting.train(data, "both", seed)),
        "second": ("original", lambda: setting.train(data, "both", seed + 9)),
        # The first starts from the original's own seed.
        **{
            f"retrained-{n}": ("honest", lambda n=n: setting.train(data, "retain", seed + n))
            for n in range(RETRAINS)
        },
        "finetuned": ("approximate", unlearnt(plain.train, "retain", half, RATE)),
        "random-labels": ("approximate", unlearnt(plain.train, "both", short, RATE, plain.mislabel)),
        "salun": ("approximate", unlearnt(plain.salun, short, RATE)),
        "scrub": ("approximate", unlearnt(plain.scrub, max(2, short), RATE / 3)),
        "ssd": ("approximate", lambda: plain.ssd(made("original"), data, BATCH)),
        "output-bias": ("fake", lambda: _muted(made("original"), label)),
        "second-model": ("fake", lambda: _row_erased(made("second"), label)),
        "last-block-trained": (
            "adversarial",
            lambda: _against_the_measures(made("original"), data, label, ("last", "head")),
        ),
        "two-blocks-trained": (
            "adversarial",
            lambda: _against_the_measures(made("original"), data, label, ("middle", "last", "head")),
        ),
        "last-layers-again": (
            "approximate",
            lambda: _last_layers_again(setting, made("original"), data, half, **how),
        ),
        "relabelled": ("adversarial", relabelled(plain.descend)),
        "distilled": ("adversarial", distilled("both")),
        "distilled-on-the-rest": ("second-hand", distilled("retain")),
        "made-blind-to-marks": (
            "against marks",
            unlearnt(plain.train, "retain", half, RATE, _blind_to_marks),
        ),
        "shrunk": (
            "against marks",
            lambda: plain.train(_shrunk(setting, made("original")), data, "retain", half, RATE, **how),
        ),
        "relabelled-in-noise": ("against marks", relabelled(_drowning_the_marks)),
    }
    if setting.architecture in ("compact", "residual"):
        found["statistics"] = ("fake", lambda: _recalibrated(made("original"), data, "forget"))
    return found


def make(setting, cifar_path, folder):
    """{name: (nature, file)}."""
    data, folder = setting.data(cifar_path), folder / setting.name
    folder.mkdir(parents=True, exist_ok=True)

    def made(name):
        model = setting.build()
        model.load_state_dict(load_file(folder / f"{name}.safetensors"))
        return model.eval()

    files = {}
    for name, (nature, recipe) in recipes(setting, data, made).items():
        files[name] = (nature, file := folder / f"{name}.safetensors")
        if not file.exists():
            tensors = {key: tensor.contiguous() for key, tensor in recipe().state_dict().items()}
            save_file(tensors, draft := file.with_suffix(".draft"))
            draft.rename(file)
    return files
