"""Runs many states on one batch, and computes once whatever they have in common."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from splitaudit_common.models.graph import Step, Values
from splitaudit_common.models.half import Half
from splitaudit_common.models.sizes import multiplications_in
from splitaudit_common.states.state import State


@dataclass(frozen=True, eq=False)
class Lane:
    """Pairs a state with the module that runs it. Steps that read a `private` tensor are never shared."""

    state: State
    module: nn.Module
    private: frozenset[str] = frozenset()

    def signature(self, step: Step) -> Hashable:
        if step.keys & self.private:
            return self
        manifest = self.state.manifest
        settings = [manifest.norms.get(key.removesuffix(".running_mean")) for key in step.keys]
        return (*(manifest.tensors[key].sha256 for key in step.keys), *settings)


@dataclass(frozen=True)
class _Branch:
    """Groups the lanes that agree on the steps from `start` to `stop`, and then part ways."""

    lanes: tuple[int, ...]
    start: int
    stop: int
    forks: tuple["_Branch", ...]


class SharedForward:
    """Runs a batch through many lanes, and runs each step only once for the lanes that agree up to it."""

    def __init__(self, half: Half, lanes: Sequence[Lane], stop: int | None = None) -> None:
        """Plans the pass. With `stop`, it ends before that step, and gives no outputs."""
        self._half, self._lanes = half, lanes
        self._complete = stop is None
        self._stop = len(half.measuring.steps) if stop is None else stop
        self._root = self._plan(tuple(range(len(lanes))), 0)

    def _plan(self, lanes: tuple[int, ...], start: int) -> _Branch:
        for number in range(start, self._stop if len(lanes) > 1 else 0):
            groups: dict[Hashable, list[int]] = {}
            for lane in lanes:
                groups.setdefault(self._lanes[lane].signature(self._half.measuring.steps[number]), []).append(
                    lane
                )
            if len(groups) > 1:
                forks = tuple(self._plan(tuple(group), number) for group in groups.values())
                return _Branch(lanes, start, number, forks)
        return _Branch(lanes, start, self._stop, ())

    def multiplications(self, branch: _Branch | None = None) -> int:
        """Returns about how many multiplications one sample takes, through all the lanes."""
        branch = branch or self._root
        steps = self._half.measuring.steps[branch.start : branch.stop]
        return multiplications_in(self._half, steps) + sum(map(self.multiplications, branch.forks))

    def __call__(self, inputs: Sequence[Any]) -> Iterator[tuple[int, list[Any]]]:
        """Yields each lane's number and outputs, depth first, so that few activations are alive at once."""
        return self._walk(self._root, dict(zip(self._half.measuring.inputs, inputs, strict=True)))

    def _walk(self, branch: _Branch, values: Values) -> Iterator[tuple[int, list[Any]]]:
        graph = self._half.measuring
        graph.advance(self._lanes[branch.lanes[0]].module, values, branch.start, branch.stop)
        for fork in branch.forks:
            # An in-place step of one fork would corrupt what the others have yet to read.
            endangered = self._half.overwritten if fork is not branch.forks[-1] else ()
            own = {
                node: value.clone() if node in endangered and isinstance(value, Tensor) else value
                for node, value in values.items()
            }
            yield from self._walk(fork, own)
        if not branch.forks:
            for lane in branch.lanes:
                yield lane, [values[node] for node in graph.outputs] if self._complete else []
