"""Answers the questions that need only a node's states, and no data."""

from typing import TYPE_CHECKING

from splitaudit_common.errors import InputError, listing
from splitaudit_common.evidence.answers import Aligned, Answer, Derived, Fact, FrozenPart, TensorNames
from splitaudit_common.evidence.questions import (
    Compare,
    Declare,
    Derivation,
    Freeze,
    Initialise,
    Mix,
    Unseeded,
)
from splitaudit_common.node.lease import Lease, Scratch
from splitaudit_common.node.node import Node
from splitaudit_common.states.state import State, compare

if TYPE_CHECKING:
    from splitaudit_common.models.half import Half


def initialised(half: "Half", question: Initialise) -> Scratch:
    """Makes an untrained half. It is logged as an import if some of its tensors ignore the seed."""
    state = half.initialise(question.seed)
    if loaded := [name for name in half.unseeded(state, question.seed) if name not in question.declared]:
        return Scratch(state, "import", note=f"the model's code sets {listing(loaded, 3)} whatever the seed")
    return Scratch(state, "derive", fact=Fact(question=question, answer=Derived(state=state.id)))


def _with_the_same_classes(node: Node, lease: Lease, first: str, second: str) -> tuple[State, State]:
    one, other = node.state(first, lease), node.state(second, lease)
    if differing := sorted(set(one.manifest.classes) ^ set(other.manifest.classes)):
        raise InputError(f"the models cannot be compared, since only one has the class {listing(differing)}")
    return one, other


def _about_the_seed(node: Node, lease: Lease, question: Unseeded | Initialise) -> Answer:
    """Every visit of an erasure asks these, and building a large model takes seconds."""
    known = node.seed_answers.get(question)
    if isinstance(question, Unseeded):
        answer = known or TensorNames(names=node.half.unseeded(node.half.initialise(0), 0))
    elif (
        isinstance(known, Derived)
        and known.state in node.store
        and node.log.has(known.state, Fact(question=question, answer=known))
    ):
        answer = known
    else:
        answer = Derived(state=lease.add(initialised(node.half, question)))
    if node.half.is_built_alike:
        node.seed_answers[question] = answer
    return answer


def derive(node: Node, lease: Lease, question: Derivation) -> Answer:
    """Answers the question. Any state that it makes becomes a scratch state of the lease."""
    if isinstance(question, Compare):
        return compare(*_with_the_same_classes(node, lease, question.before, question.after))
    if isinstance(question, Unseeded | Initialise):
        return _about_the_seed(node, lease, question)
    answer: Derived | Aligned
    if isinstance(question, Mix):
        base, donor = _with_the_same_classes(node, lease, question.base, question.donor)
        keys = [key for part in question.parts for key in node.runtime.keys_of(part)]
        state = base.replacing({key: donor.tensors[key] for key in keys})
        answer = Derived(state=state.id)
    else:
        base, target = _with_the_same_classes(node, lease, question.base, question.target)
        state, answer = node.runtime_of(base).align(base, target, question)
    fact = Fact(question=question, answer=answer)
    lease.add(Scratch(state, "derive", parent=question.base, fact=fact))
    return answer


def declare(node: Node, lease: Lease, question: Declare) -> Derived:
    """Notes that the operator vouches for a state, so that keeping the state logs their word."""
    answer = Derived(state=question.state)
    lease.add(
        Scratch(node.state(question.state, lease), "derive", fact=Fact(question=question, answer=answer))
    )
    return answer


def frozen_part(node: Node, lease: Lease, question: Freeze) -> FrozenPart:
    half = node.half
    from splitaudit_common.models.freezing import Freezing  # Only a node that has a half has torch.

    freezing = Freezing(half, question.layer)
    return FrozenPart(
        tensors=freezing.digest(node.state(question.state, lease)), cacheable=freezing.cacheable
    )
