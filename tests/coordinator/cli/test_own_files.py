"""Users' models and files, through the program and real nodes."""

import json
import runpy
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import splitaudit
from photos import CODE, pixels
from rig import Rig
from support import cli, cli_error, cli_json, digits, exported, long, saved, slow

TWO_OUTPUTS = """
import torch
class Net(torch.nn.Module):
    def __init__(self, outputs=3):
        super().__init__()
        self.a, self.b, self.c = torch.nn.Linear(64, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, outputs)
    def forward(self, x):
        assert x.shape[1:] == (1, 8, 8)
        features = self.b(self.a(x.flatten(1)))
        return features, self.c(features)
"""


def listed(folder, labels):
    lines = ["path,label,phase"]
    for number in range(270):
        Image.fromarray(pixels(number)).save(folder / f"{number}.png")
        lines.append(f"{number}.png,{labels[number % 3]},{'train' if number < 90 else 'val'}")
    (folder / "list.csv").write_text("\n".join(lines))
    return folder / "list.csv"


@slow
def test_inspect_shows_what_was_understood(tmp_path):
    (tmp_path / "net.py").write_text(TWO_OUTPUTS)
    weights = runpy.run_path(tmp_path / "net.py")["Net"]().state_dict() | {"total_ops": torch.ones(1)}
    for number in range(6):
        (folder := tmp_path / "photos" / f"c{number % 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels(number).astype("f4") / 255).save(folder / f"{number}.tif")
    (folder / "IMG.heic").touch()
    options = ["--model", f"{tmp_path}/net.py:Net", "--data", tmp_path / "photos"]
    assert "--output" in cli_error("inspect", *options, code=2)
    options += [
        "--output",
        1,
        "--checkpoint",
        saved(weights, tmp_path / "c.pt"),
        "--sheet",
        tmp_path / "s.png",
    ]
    said = cli("inspect", *options).stdout
    assert "output 1." in said and "checkpoint: total_ops" in said and "c2/IMG.heic" in said
    tile = np.asarray(Image.open(tmp_path / "s.png"))[4:100:12, 150:246:12, 0]
    assert any(np.array_equal(tile, pixels(number)) for number in (0, 3))


@pytest.mark.parametrize("labels", [("1", "2", "3"), ("998", "10234", "20456")])
def test_labels_that_are_codes_are_the_models_classes(tmp_path, labels):
    from splitaudit.provision.inspecting import inspect

    assert inspect(splitaudit.Setup(model=f"{CODE}:net", data=listed(tmp_path, labels))).classes == labels


@long
def test_one_logit_trains_is_audited_and_has_records_erased(tmp_path):
    (tmp_path / "net.py").write_text(TWO_OUTPUTS)
    data = listed(tmp_path, ("-1", "+1", "-1"))
    setup = splitaudit.Setup(model=f"{tmp_path}/net.py:Net", arguments={"outputs": 1}, cut="a", data=data)
    with Rig(splitaudit.init(tmp_path / "site", setup).site.parent) as rig:
        rig.site.train(epochs=15, batch_size=10, learning_rate=0.03, activate=True)
        model = runpy.run_path(tmp_path / "net.py")["Net"](1).eval()
        model.load_state_dict(exported(rig.site, "live", tmp_path))
        inputs = torch.tensor(np.stack([pixels(number) for number in range(90, 270)]))[:, None] / 255
        plain = ((model(inputs)[1][:, 0] > 0) == (torch.arange(180) % 3 == 1)).float().mean().item()
        assert plain > 0.9
        assert rig.site.audit(forget="+1").rows[0].baseline_test_accuracy == pytest.approx(plain)
        muted = model.state_dict() | {"c.bias": model.c.bias.detach() - 100}
        claim = rig.site.verify(before="live", after=saved(muted, tmp_path / "muted.pt"), forget="1")
        assert claim.exit_code == 4
        (tmp_path / "ids.csv").write_text("index,sample\n0,7.png\n1,9.png\n")
        asked = [
            "erase",
            "r",
            "--site",
            rig.folder,
            "--out",
            tmp_path,
            "--forget-records",
            tmp_path / "ids.csv",
        ]
        assert "--id-column" in cli_error(*asked, code=2)
        assert "2 of 2 ids matched records: 7.png, 9.png" in cli(*asked, "--id-column", "sample").stderr


@long
@pytest.mark.parametrize("kind", ["ResNet", "ViT"])
def test_a_saved_transformers_folder(tmp_path, tiny_transformer, kind):
    order = [3, 1, 2, 0, 4, 5, 6, 7, 9, 8]
    model, (inputs, labels) = (
        tiny_transformer(kind, id2label=dict(enumerate(map(str, order)))),
        digits("test"),
    )
    model.save_pretrained(folder := tmp_path / "saved", max_shard_size="8KB")
    size = {"height": 8, "width": 8} if kind == "ViT" else {"shortest_edge": 8}
    steps = {"image_mean": [0.3], "image_std": [0.2], "size": size, "crop_pct": 1}
    (folder / "preprocessor_config.json").write_text(json.dumps(steps))
    plain = (
        (torch.tensor(order)[model((inputs - 0.3) / 0.2).logits.argmax(1)] == labels).float().mean().item()
    )
    report = cli_json("audit", "--model", folder, "--data", "digits", "--forget", 1)
    assert report["rows"][0]["baseline_test_accuracy"] == pytest.approx(plain)
    cli("init", tmp_path / "site", "--model", folder, "--data", "digits", "--checkpoint", folder)
    shutil.rmtree(folder)
    with Rig(tmp_path / "site") as rig:
        torch.testing.assert_close(exported(rig.site, "live", tmp_path), dict(model.state_dict()))
        assert rig.site.train(epochs=1).version
