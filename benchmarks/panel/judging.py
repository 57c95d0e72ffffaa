"""Has a real edge and server answer for one setting's claims, and judges each with 0, 1 and 3 references."""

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

REFERENCES = (3, 1, 0)


def _gather(setting, files, cifar_path, folder):
    """The questions, and the answers that they need. Every claim is a bare checkpoint, with no log."""
    np.savez(data := folder / "data.npz", **arrays(setting.source, cifar_path))
    model = f"{inspect.getfile(nets)}:{setting.architecture}"
    setup = splitaudit.Setup(model=model, arguments=setting.arguments, cut="first", data=data)

    def work(cluster, find):
        forget, versions = (
            resolve(cluster, setting.forget),
            {name: find(file) for name, (_, file) in files.items()},
        )
        retrains = [name for name, (nature, _) in files.items() if nature == "honest"]
        others = [name for name, (nature, _) in files.items() if nature not in ("honest", "original")]
        groups = [(others, retrains[1:])] + [
            ([one], [r for r in retrains[::-1] if r != one]) for one in retrains
        ]
        questions = []
        for count in REFERENCES:
            for names, references in groups:
                after = [Claimed(name=name, version=versions[name]) for name in names]
                against = [versions[name] for name in references[:count]]
                questions.append(question_for(cluster, 2, forget, versions["original"], after, against))
                RULES[2].verify(cluster.evidence, questions[-1], {})
        return questions, cluster.evidence._answers

    with Rig(write_site(folder / "site", setup, portable=False, testbed=True).site.parent) as rig:
        return work_on(rig.site, work)


def judge(setting, cifar_path, cache: Path, scratch: Path):
    """The answers are kept, so that a change to the rules is judged again without the nodes."""
    files, kept = claims.make(setting, cifar_path, cache), cache / setting.name / "answers.pickle"
    if not kept.exists():
        kept.write_bytes(pickle.dumps(_gather(setting, files, cifar_path, scratch)))
    evidence = Evidence(None, "")
    questions, evidence._answers = pickle.loads(kept.read_bytes())
    for question in questions:
        for claim in RULES[2].verify(evidence, question, {}).claims:
            yield {
                "setting": setting,
                "kind": claim.name.rstrip("-0123456789"),
                "nature": files[claim.name][0],
                "references": len(question.references),
                "result": claim.judgements[0],
            }
