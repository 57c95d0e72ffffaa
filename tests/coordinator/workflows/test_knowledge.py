"""Rules 2 on real sites: what passes alone, what references settle, and what a retrain must start from."""

import numpy as np
import pytest
import torch

import fakes
import splitaudit
from forging import Forger
from rig import Rig
from splitaudit import InputError
from splitaudit.judging.verdicts import PASS
from splitaudit.workflows.coordinator import work_on
from splitaudit_common.evidence.answers import Derived
from splitaudit_common.evidence.questions import Forget, Mix, Tune
from support import VARIED, cli, cli_error, cli_json, exported, long, saved, slow

FAST = {"epochs": 8, "batch_size": 64, "learning_rate": 0.01}
CLASS = 6


def site_of(folder, **arguments):
    setup = splitaudit.Setup(model=f"{VARIED}:Plain", arguments=arguments, cut="first", data="digits")
    return Rig(splitaudit.init(folder / "site", setup).site.parent)


@pytest.fixture(scope="module")
def soft(tmp_path_factory):
    """A LayerNorm network that ends in softmax."""
    with site_of(tmp_path_factory.mktemp("soft"), ending="softmax") as rig:
        assert rig.site.train(tag="original", activate=True, **FAST).test_accuracy > 0.93
        yield rig.site


@pytest.fixture(scope="module")
def files(soft, tmp_path_factory):
    """Bare checkpoints. The slightest change parts a retrain from its log."""
    folder = tmp_path_factory.mktemp("claims")
    second = exported(soft, soft.train(seed=5, **FAST).version, folder)
    assert soft.unlearn(forget=CLASS, seed=1, tag="retrained", **FAST).verdict == PASS
    retrained = exported(soft, "retrained", folder)
    muted = second | {"head.bias": second["head.bias"] - 200 * torch.eye(10)[CLASS]}
    claims = {
        "honest": fakes.with_noise(retrained, 1e-4),
        "muted": muted,
        "row-erased": muted | {"head.weight": muted["head.weight"] * (1 - torch.eye(10)[CLASS])[:, None]},
    }
    return {name: saved(tensors, folder / name) for name, tensors in claims.items()}


def verify(site, after, rules=2, **options):
    return site.verify(before="original", after=after, forget=CLASS, rules=rules, **options)


@long
def test_a_logged_retrain_with_no_batchnorm_passes_as_it_could_not_under_rules_1(soft, files):
    report = verify(soft, "retrained")
    assert (report.rules, report.verdict, report.basis, report.coverage) == (2, PASS, "logged", None)
    outcomes = dict(report.gravest.checks)
    assert outcomes["breaks_when_recalibrated"] == outcomes["footprint_remains"] == "not applicable"
    assert report.gravest.knowledge.footprint.claim.value < 0.9
    assert verify(soft, "retrained", rules=1).gravest.doubt == "no-statistics"


@slow
def test_a_muted_score_is_seen_behind_a_softmax(soft, files):
    report = verify(soft, files["muted"])
    assert (report.verdict, report.basis) == ("suppressed", "tested")
    assert report.gravest.knowledge.unmuted.claim.value > 0.9


@slow
def test_a_second_model_with_its_row_erased_keeps_its_footprint(soft, files):
    report = verify(soft, files["row-erased"])
    assert report.verdict != PASS and report.gravest.knowledge.footprint.claim.value > 0.85


@long
def test_references_are_trained_by_the_recipe_kept_and_settle_both_ways(soft, files, tmp_path):
    report = verify(soft, [files["honest"], files["row-erased"]], references=3, out=tmp_path)
    assert (report.claims[0].verdict, report.exit_code) == (PASS, 4)
    assert ("knows_more_than_references", "found") in report.gravest.checks
    assert [(use.logged, use.unfit) for use in report.gravest.references] == [(True, None)] * 3
    assert "<h2>Is the knowledge gone?" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "footprint.svg").exists()
    log = soft.log(["server"]).logs["server"]
    last = [each.fact.question for each in log if each.fact and each.fact.question.kind == "epoch"][-8:]
    assert (last[0].number, last[0].learning_rate, last[0].batch_size) == (0, 0.01, 64)
    assert verify(soft, files["honest"], references=2).verdict == PASS
    assert soft.log(["server"]).logs["server"] == log, "they were not trained again"

    checked = cli("check", tmp_path / "record.json", "--trust", tmp_path / "ca.pem")
    assert f"Verdict: {report.verdict} (rules 2, basis tested)" in checked.stdout
    forger = Forger(soft.fleet.folder, tmp_path)
    forger.predicate["report"]["claims"][1]["judgements"][0]["knowledge"]["footprint"]["claim"]["value"] = 0.5
    assert "footprint.claim.value is 0.5" in forger.problem()
    forger = Forger(soft.fleet.folder, tmp_path)
    forger.predicate["question"]["rules"] = forger.predicate["report"]["rules"] = 1
    assert "another nonce or question" in forger.problem()


def test_no_fake_is_vouched_for_by_itself_by_another_fake_or_by_a_poor_model(soft, files, tmp_path):
    poor = soft.unlearn("original", forget=CLASS, epochs=1, learning_rate=1e-4).version
    report = verify(soft, files["row-erased"], reference=[files["row-erased"], poor])
    assert [use.unfit for use in report.gravest.references] == ["same", "weak"] and report.verdict != PASS
    report = verify(soft, files["honest"], reference=files["muted"])
    assert report.gravest.references[0].unfit == "knows"
    assert "Reference 1 does not count: it still knows the class itself." in report.warnings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--rules 4", "no rules 4"),
        ("--pass-on logs", "proof or tested"),
        ("--marks key", "describes a testbed"),
        ("--rules 1 --references 2", "take one reference"),
        ("--references 99", "from 0 to 32"),
        ("--references -1", "from 0 to 32"),
        ("--epochs 2", "needs --references"),
    ],
)
def test_bad_options_are_refused(soft, options, message):
    claim = ["--before", "original", "--after", "original", "--forget", CLASS]
    assert message in cli_error("verify", "--site", soft.fleet.folder, *claim, *options.split(), code=2)


def test_a_state_that_relearnt_the_class_is_never_kept_sent_or_built_on(soft):
    def work(cluster, find):
        pair = find("original").pair("edge-1")
        how = {"steps": 2, "learning_rate": 1e-3, "retained": 4, "erased": 2, "label": CLASS}
        tune = Tune(edge="edge-1", pair=pair, forget=Forget(classes=(CLASS,)), **how)
        state = cluster.evidence.ask([("edge-1", tune), ("server", tune)], Derived)[1].state
        mix = Mix(base=pair.server, donor=state, parts=("head",))
        for attempt in (
            lambda: cluster.states.keep("server", state),
            lambda: cluster.states.download("server", state),
            lambda: cluster.evidence.ask([("server", mix)], Derived),
        ):
            with pytest.raises(InputError, match="may only be measured"):
                attempt()

    work_on(soft, work)


@long
def test_a_retrain_from_loaded_weights_is_refused_until_they_are_declared(tmp_path):
    torch.save(torch.nn.Linear(64, 48).state_dict(), tmp_path / "first.pt")
    with site_of(tmp_path, weights=str(tmp_path / "first.pt")) as rig:
        rig.site.train(tag="original", activate=True, **FAST)
        said = rig.run("unlearn", "--forget", CLASS, "--declare-clean", "first.bias", code=2).errors
        assert "first.weight" in said and "first.bias" not in said
        for rules in (1, 2, 3):  # the version that `init` made has the loaded weights too
            assert verify(rig.site, "initial", rules=rules).basis == "tested"
        rig.site.erasure.open("one", CLASS)
        made = rig.site.unlearn(
            forget=splitaudit.Requested("one"), declare_clean=["first.*"], activate=True, **FAST
        )
        rig.site.retire(others=True)
        rig.site.erasure.purge("one")
        receipt = splitaudit.check(rig.site.erasure.close("one").receipt, rig.folder / "ca.pem").erasure
    assert (made.basis, receipt.basis, receipt.rules) == ("logged", "logged", 3)
    for report in (made.verification, receipt):
        assert any(
            "first.weight, first.bias, which the operator declared" in each for each in report.warnings
        )


@long
def test_a_module_whose_parameters_cannot_be_reset_gets_no_retrain():
    class Attending(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.position = torch.nn.Parameter(torch.randn(1, 8, 8))
            self.block = torch.nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
            self.head = torch.nn.Linear(64, 10)

        def forward(self, x):
            return self.head(self.block(x[:, 0] + self.position).flatten(1))

    with (
        splitaudit.testbed_for(Attending(), "digits", cut="block") as site,
        pytest.raises(InputError, match=r"does not decide position\. "),
    ):
        site.unlearn(forget=CLASS)


@slow
def test_records_are_counted_on_each_edge_and_both_tails_are_shown(two_edges, tmp_path):
    (tmp_path / "ids.txt").write_text("\n".join(map(str, range(300))))
    claim = ["--before", "original", "--after", "original", "--forget-records", tmp_path / "ids.txt"]
    found = cli_json("verify", "--site", two_edges.fleet.folder, *claim, "--out", tmp_path, code=4)
    each = {"erased": 150, "tested": 150}
    assert found["coverage"] == {"erased": 300, "tested": 300, "edges": {"edge-1": each, "edge-2": each}}
    result = found["claims"][0]["judgements"][0]
    assert (
        sum(result["tails"][0]["after"]["placements"]) == 150
        and "10%" in result["tails"][0]["true_positives"]
    )
    assert result["trials"][-1]["repair"] == "finetuned" and (tmp_path / "scores.svg").exists()
    assert splitaudit.check(tmp_path / "record.json", tmp_path / "ca.pem").report.coverage.tested == 300


@long
def test_records_of_a_class_with_no_test_sample_are_counted_and_bar_a_pass(tmp_path):
    random, labels = np.random.RandomState(0), np.arange(3000) % 10
    inputs = (0.25 * random.normal(size=(10, 1, 8, 8))[labels] + random.normal(size=(3000, 1, 8, 8))).astype(
        "f4"
    )
    tested = 1000 + np.flatnonzero(labels[1000:] > 0)
    np.savez(
        tmp_path / "d.npz",
        x_train=inputs[:1000],
        y_train=labels[:1000],
        x_test=inputs[tested],
        y_test=labels[tested],
    )
    setup = splitaudit.Setup(model=f"{VARIED}:Plain", cut="first", data=tmp_path / "d.npz")
    with Rig(splitaudit.init(tmp_path / "site", setup).site.parent) as rig:
        rig.site.train(activate=True, **FAST | {"epochs": 30})
        everyone, testable = (
            rig.site.unlearn(forget=splitaudit.Records(ids), rules=2, **FAST | {"epochs": 30}).verification
            for ids in (range(200), [n for n in range(200) if n % 10])
        )
    assert (everyone.coverage.erased, everyone.coverage.tested, everyone.gravest.doubt) == (
        200,
        180,
        "untested",
    )
    assert testable.verdict == PASS
