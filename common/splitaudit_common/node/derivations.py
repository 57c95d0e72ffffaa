"""The questions that a node answers from its states alone."""

from splitaudit_common.evidence.answers import Aligned, Derived, Fact
from splitaudit_common.evidence.questions import Align, Compare, Initialise, Mix
from splitaudit_common.models.alignment import align
from splitaudit_common.node.lease import Lease, Scratch
from splitaudit_common.node.node import Node
from splitaudit_common.states.state import compare


def derive(node: Node, lease: Lease, question: Mix | Align | Initialise | Compare) -> Fact:
    if isinstance(question, Compare):
        drift = compare(node.state(question.before, lease), node.state(question.after, lease))
        return Fact(question=question, answer=drift)
    answer: Derived | Aligned
    if isinstance(question, Initialise):
        state = node.half.initialise(question.seed)
        answer = Derived(state=state.id)
    elif isinstance(question, Mix):
        donor = node.state(question.donor, lease)
        keys = [key for part in question.parts for key in node.half.keys_of(part)]
        state = node.state(question.base, lease).replacing({key: donor.tensors[key] for key in keys})
        answer = Derived(state=state.id)
    else:
        base, target = node.state(question.base, lease), node.state(question.target, lease)
        state, answer = align(node.half, base, target, question)
    fact = Fact(question=question, answer=answer)
    lease.add(Scratch(state, "derive", parent=getattr(question, "base", ""), fact=fact))
    return fact
