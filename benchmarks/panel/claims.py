"""Makes one setting's checkpoints, in plain PyTorch. Each is kept, and is not made again."""

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import plain
from panel.settings import BATCH, EPOCHS, RATE

RETRAINS = 4  # each is judged alone, and beside the other three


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
    with torch.no_grad():
        scores = torch.cat([model(batch) for batch in data.inputs.split(512)])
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


def recipes(setting, data, made):
    """By name: each claim's nature, and how to make it. `made` gives a copy of an earlier checkpoint."""
    label, seed = setting.forget, setting.seed
    half = max(1, EPOCHS[setting.source, setting.trained] // 2)
    short, how = max(1, half // 2), {"size": BATCH, "seed": seed}

    def unlearnt(method, *schedule):
        return lambda: _recalibrated(method(made("original"), data, *schedule, **how), data, "retain")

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
