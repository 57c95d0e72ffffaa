"""Sites of text, of sound and of numbers, from the first training to a receipt."""

import csv

import numpy as np
import pytest
import soundfile
import torch

import splitaudit
from in_process import ANY_FALL
from rig import Rig
from splitaudit import InputError, Records, Setup, Subject
from splitaudit.cluster.local import classify_files
from splitaudit.provision.inventory import free_addresses
from splitaudit.provision.resolving import resolve
from support import long, slow

WORDS = {"card": "card lost stolen pin", "loan": "loan rate interest borrow", "app": "app login phone crash"}
SMALL = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}


def message(number):
    random, label = np.random.RandomState(number), list(WORDS)[number % 3]
    words = random.choice([*WORDS[label].split(), "my", "is"], random.randint(3, 12))
    return f"{' '.join(words)} ref{number}x", label


def write_table(path, header, rows):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def messages(folder):
    for split, numbers in (("train", range(150)), ("test", range(500, 620))):
        write_table(
            folder / f"{split}.csv", ["text", "label", "customer"], [(*message(n), n // 2) for n in numbers]
        )
    return folder


def text_model(folder, family="Bert", kind="ForSequenceClassification", **sizes):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "my", "is", *" ".join(WORDS.values()).split()]
    tokeniser = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    settings = {"vocab_size": len(words), "pad_token_id": 0, "id2label": dict(enumerate(WORDS))}
    config = getattr(transformers, f"{family}Config")(**settings, **sizes or SMALL)
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}{kind}")(config).eval()
    model.save_pretrained(folder), tokeniser.save_pretrained(folder)
    return model, tokeniser


def holders_of(folder, content):
    return [path for path in folder.rglob("*") if path.is_file() and content in path.read_bytes()]


@slow
@pytest.mark.parametrize(
    ("family", "sizes", "blocks_on_the_edge"),
    [
        ("Roberta", SMALL, True),
        ("DistilBert", {"dim": 16, "n_layers": 3, "n_heads": 2, "hidden_dim": 16}, True),
        ("MPNet", SMALL, False),
        ("GPT2", {"n_embd": 16, "n_layer": 2, "n_head": 2}, False),
    ],
)
def test_each_family_of_text_models_is_cut_where_it_can_be(family, sizes, blocks_on_the_edge, tmp_path):
    model, _ = text_model(tmp_path, family, **sizes)
    resolved = resolve(setup := Setup(model=str(tmp_path), checkpoint=tmp_path), None)
    (edge, server), _ = resolved.load(resolved.halves(), setup)  # This compares the halves with the library.
    assert {*edge, *server} == set(model.state_dict()) and (len(edge) > 8) == blocks_on_the_edge


@slow
def test_a_text_classifier_is_served_trained_unlearnt_from_and_verified(tmp_path):
    model, tokeniser = text_model(tmp_path / "model")
    setup = Setup(model=str(tmp_path / "model"), data=messages(tmp_path / "data"), subject_column="customer")
    folder, lines = (
        splitaudit.init(tmp_path / "site", setup).site.parent,
        [message(n)[0] for n in range(700, 705)],
    )
    for number, line in enumerate(lines):
        (tmp_path / f"{number}.txt").write_text(line)
    with Rig(folder) as rig:
        trained = rig.site.train(epochs=8, batch_size=16, learning_rate=0.01, tag="first", activate=True)
        assert trained.test_accuracy > 0.9
        rig.site.export(tmp_path / "trained.pt")
        model.load_state_dict(torch.load(tmp_path / "trained.pt"))
        expected = torch.cat(
            [model(**tokeniser(line, return_tensors="pt")).logits for line in lines]
        ).softmax(1)
        served = classify_files(
            folder / "edge-1/node.toml", [tmp_path / f"{n}.txt" for n in range(5)]
        ).predictions
        assert [each.label for each in served] == [list(WORDS)[label] for label in expected.argmax(1)]
        assert [each.confidence for each in served] == pytest.approx(expected.amax(1).tolist(), abs=1e-5)

        assert rig.site.audit(forget=["card"], locations=["joint"]).rows[0].delta_b_edge == 0
        options = {"forget": ["loan"], "batch_size": 16, "learning_rate": 0.01}
        assert rig.site.unlearn(method="retrain", epochs=8, **options).verification.exit_code == 0
        assert rig.site.verify(before="first", after="first", forget=["loan"]).exit_code == 4
        assert holders_of(folder, b"ref14x")
        done = rig.site.erase("one", Subject("7"), out=tmp_path, **ANY_FALL)
    assert done.exact and splitaudit.check(tmp_path / "one/receipt.json", folder / "ca.pem").intact
    assert not holders_of(folder, b"ref14x") and holders_of(folder, b"ref16x")


@long
def test_an_encoder_of_sound_is_given_a_head_and_forgets_a_speaker(tmp_path, in_process):
    import transformers

    sizes = {
        "conv_dim": (8, 8),
        "conv_stride": (5, 8),
        "conv_kernel": (10, 8),
        "num_conv_pos_embedding_groups": 2,
    }
    torch.manual_seed(0)
    transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**SMALL, **sizes)).save_pretrained(
        tmp_path / "model"
    )
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path / "model")
    for number in range(36):
        rate, (name, pitch) = (8000, 22050, 16000)[number % 3], (("low", 200), ("high", 2500))[number % 2]
        tone = np.sin(2 * np.pi * (pitch + number) * np.arange(900 + 50 * number) / rate) / 2
        path = tmp_path / "data" / ("train" if number < 24 else "test") / name
        path.mkdir(parents=True, exist_ok=True)
        soundfile.write(path / f"speaker{number % 5}_{number}.{'wav' if number % 4 else 'flac'}", tone, rate)

    def solved_site(name):
        setup = Setup(model=str(tmp_path / "model"), data=tmp_path / "data", subject_pattern=r"speaker(\d)_")
        site = in_process(splitaudit.init(tmp_path / name, setup).site.parent).site
        return site, site.train(solve=True, base=tmp_path / "model", activate=True)

    site, made = solved_site("site")
    [heard] = classify_files(tmp_path / "site/edge-1/node.toml", [next(path.iterdir())]).predictions
    assert made.test_accuracy == 1 and heard.label == name
    done = site.erase("one", Subject("3"), delete_originals=True)
    assert done.complete and not list((tmp_path / "data").rglob("speaker3*"))
    assert solved_site("twin")[1].version == done.version != made.version


def test_rows_of_numbers_are_trained_on_audited_served_and_erased(tmp_path, in_process):
    rows = [(n, 1000 + 50 * (n % 3) + n % 7, n % 5 / 100, "abc"[n % 3]) for n in range(105)]
    write_table(tmp_path / "all.csv", ["patient_id", "weight", "dose", "class"], rows)
    options = {"data": tmp_path / "all.csv", "holdout": 0.3, "subject_column": "patient_id"}
    with pytest.raises(InputError, match=r"rows of numbers\. Give --model mlp"):
        splitaudit.init(tmp_path / "site", Setup(**options))
    site = in_process(splitaudit.init(tmp_path / "site", Setup(model="mlp", **options)).site.parent).site
    assert site.train(epochs=10, batch_size=16, activate=True).test_accuracy == 1
    (tmp_path / "row.csv").write_text("1103,0.02\n")
    assert (
        classify_files(tmp_path / "site/edge-1/node.toml", [tmp_path / "row.csv"]).predictions[0].label == "c"
    )
    assert site.audit(forget=["a"], estimator="pooled").worst.forget_accuracy < 1
    assert site.erase("one", Subject("8"), **ANY_FALL).closed == ("one",)


def test_rows_are_known_by_their_columns_names_and_other_peoples_equal_rows_can_be_kept(tmp_path, in_process):
    header = ["customer", "a", "b", "c", "label"]
    rows = [[f"p{n}", n % 2 + n / 99, n, 1, "xy"[n % 2]] for n in range(30)]
    rows[10][1:4] = rows[12][1:4] = [3, 3, 3]
    elsewhere = [[f"q{n}", 1, n % 2 - n / 99, n, "xy"[n % 2]] for n in range(30)] + [
        ["p5", 1, *rows[5][1:3], "y"]
    ]
    write_table(tmp_path / "gate.csv", header, rows)
    write_table(tmp_path / "yard.csv", ["customer", "c", "a", "b", "label"], elsewhere)
    addresses = iter(free_addresses(3))
    edges = (
        f'[[edges]]\nname = "{e}"\ndata = "{tmp_path / e}.csv"\naddress = "{next(addresses)}"'
        for e in ("gate", "yard")
    )
    (tmp_path / "hosts.toml").write_text("\n".join([f'[server]\naddress = "{next(addresses)}"', *edges]))
    setup = Setup(model="mlp", holdout=0.2, subject_column="customer")
    site = in_process(splitaudit.init(tmp_path / "site", setup, tmp_path / "hosts.toml").site.parent).site
    site.train("initial", solve=True, activate=True, **ANY_FALL)
    site.erasure.open("five", Records(["gate:5"]))
    assert {(found.edge, found.id) for found in site.find(erasure="five").records} == {
        ("gate", "5"),
        ("yard", "30"),
    }

    site.erase("ten", Records(["gate:10"]), **ANY_FALL)
    assert {found.id: found.how for found in site.find(erasure="ten").records} == {
        "10": "named",
        "12": "look-alike",
    }
    write_table(tmp_path / "gate.csv", header, rows[:2] + rows[3:])
    assert not site.erase("ten", look_alikes="keep").complete  # Its own row has only moved up.
    write_table(tmp_path / "gate.csv", header, rows[:2] + rows[3:10] + rows[11:])
    assert site.erase("ten").complete


def test_text_needs_a_model_for_text(tmp_path):
    with pytest.raises(InputError, match="the data is text, which needs a model for it"):
        splitaudit.init(tmp_path / "site", Setup(data=messages(tmp_path / "data")))


@long
def test_a_model_on_the_hub_is_its_own_base(tmp_path, in_process):
    import huggingface_hub

    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except Exception as error:
        pytest.skip(f"no hub answers: {type(error).__name__}")
    folder = splitaudit.init(
        tmp_path / "site", Setup(model=f"hf:{name}", data=messages(tmp_path / "data"))
    ).site.parent
    assert in_process(folder).site.train(solve=True, activate=True).test_accuracy > 0.95
