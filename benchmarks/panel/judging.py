"""Has a real edge and server answer for one setting's claims, and judges each by rules 3."""

import inspect
import pickle
from pathlib import Path

import numpy as np

import splitaudit
from panel import claims, nets
from panel.settings import arrays
from rig import Rig
from splitaudit.judging.evidence import Evidence
from splitaudit.judging.questions import Claimed
from splitaudit.judging.rules import RULES
from splitaudit.provision.provisioning import write_site
from splitaudit.requests.forget_sets import resolve
from splitaudit.workflows.coordinator import work_on
from splitaudit.workflows.verify import question_for


def _gather(setting, files, cifar_path, folder):
    """The question, and the answers that it needs. Every claim is a bare checkpoint, with no log."""
    np.savez(data := folder / "data.npz", **arrays(setting.source, cifar_path))
    (key := folder / "marks.key").write_bytes(setting.key.to_json())
    model = f"{inspect.getfile(nets)}:{setting.architecture}"
    setup = splitaudit.Setup(model=model, arguments=setting.arguments, cut="first", data=data, marks=key)

    def work(cluster, find):
        claims = [
            Claimed(name=name, version=find(file))
            for name, (nature, file) in files.items()
            if nature != "original"
        ]
        before, forget = find(files["original"][1]), resolve(cluster, setting.forget)
        RULES[3].verify(
            cluster.evidence, question := question_for(cluster, 3, forget, before, claims, []), {}
        )
        return question, cluster.evidence._answers

    with Rig(write_site(folder / "site", setup, portable=False, testbed=True).site.parent) as rig:
        return work_on(rig.site, work)


def judge(setting, cifar_path, cache: Path, scratch: Path):
    """The answers are kept, so that a change to the rules is judged again without the nodes."""
    files, kept = claims.make(setting, cifar_path, cache), cache / setting.name / "answers.pickle"
    if not kept.exists():
        kept.write_bytes(pickle.dumps(_gather(setting, files, cifar_path, scratch)))
    evidence = Evidence(None, "")
    question, evidence._answers = pickle.loads(kept.read_bytes())
    for claim in RULES[3].verify(evidence, question, {}).claims:
        yield {
            "setting": setting,
            "kind": "from the original's seed"
            if claim.name == "retrained-0"
            else claim.name.rstrip("-0123456789"),
            "nature": files[claim.name][0],
            "result": claim.judgements[0],
        }
