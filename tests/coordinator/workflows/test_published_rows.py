"""Against rows from an independent implementation. The data is no part of this repository."""

import json
import os
from pathlib import Path

import pytest

from support import ROOT, cli_json, long

DATA = Path(os.environ.get("SPLITAUDIT_REFERENCE_DATA", ROOT.parent / "shared" / "data"))
COMPACT, RESNET = DATA / "compact-cnn", DATA / "resnet20"
PUBLISHED = {"retrained": 0.66, "finetuned": 0.96, "second-model": 0.98}  # footprints that are left
pytestmark = pytest.mark.skipif(
    not COMPACT.exists(), reason="SPLITAUDIT_REFERENCE_DATA names no reference data"
)


def assert_rows_match(folder, count, *options):
    rows = cli_json("audit", "--data", DATA / "cifar10", *options)["rows"]
    published = {
        (r["forget"], r["location"], r["calibration"]): r
        for r in json.loads((folder / "expected.json").read_text())["rows"]
    }
    assert len(rows) == count
    for row in rows:
        assert row["delta_theta"] == 0
        for key, value in published[row["forget"], row["location"], row["calibration"]].items():
            assert row[key] == (
                pytest.approx(value, rel=1e-3) if "delta_b" in key else pytest.approx(value, abs=0.002)
            )


@long
@pytest.mark.parametrize(
    ("options", "count"),
    [
        ("", 30),
        ("--runtime onnx", 30),
        ("--forget cat --locations joint --calibration retain", 1),
    ],
)
def test_the_compact_model(options, count):
    assert_rows_match(
        COMPACT,
        count,
        "--model",
        "compact-cnn",
        "--checkpoint",
        COMPACT / "original.safetensors",
        *options.split(),
    )


@long
@pytest.mark.parametrize("runtime", ["auto", "onnx", "torch"])
def test_resnet20_from_its_published_files(runtime):
    model = ["--model", f"{RESNET / 'model.py'}:ResNet20", "--checkpoint", RESNET / "resnet20-12fca82f.th"]
    options = "--cut layer2.0.bn1 --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225 --forget cat"
    assert_rows_match(RESNET, 3, *model, *options.split(), "--runtime", runtime)


@long
def test_eleven_claims_to_have_forgotten_cats():
    options = ["--model", "compact-cnn", "--data", DATA / "cifar10", "--forget", "cat"]
    files = [
        "--before",
        COMPACT / "original.safetensors",
        "--after",
        *sorted((COMPACT / "claims-cat").iterdir()),
    ]
    claims = {
        Path(each["name"]).stem: each for each in cli_json("verify", *options, *files, code=4)["claims"]
    }
    others = {"output-bias": "suppressed", "ascent-train-mode": "partly-phantom"}
    others |= {"retrained": "unproven"} | dict.fromkeys(("finetuned", "second-model"), "knowledge-remains")
    assert len(claims) == 11
    assert {name: each["verdict"] for name, each in claims.items()} == dict.fromkeys(
        claims, "phantom"
    ) | others
    assert [claims[f"buffers-{side}"]["judgements"][0]["location"] for side in ("edge", "server")] == [
        "edge",
        "server",
    ]
    left = [claims[name]["judgements"][0]["knowledge"]["footprint"]["claim"]["value"] for name in PUBLISHED]
    assert left == pytest.approx(list(PUBLISHED.values()), abs=0.005)
