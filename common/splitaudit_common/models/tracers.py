"""Defines a plain torch.fx tracer, and one that follows examples through code that inspects its tensors."""

import copy
import dis
import functools
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx, nn

from splitaudit_common.errors import InputError
from splitaudit_common.models.norms import normalises
from splitaudit_common.user_code import place_in_code

Site = tuple[CodeType, int]  # One instruction of the user's code, given as its code object and its offset.
_TRACING = threading.Lock()  # Two traces at once would undo each other's patches in the wrong order.
_CONSTANT = (bool, int, float, str, torch.dtype)


class Untraced(nn.Module):
    """A layer of ours that is one step of a graph, since its code cannot be traced."""


class Tracer(fx.Tracer):
    """Traces a model, keeps normalisation layers whole, and notes the modules inside which each node runs."""

    # Otherwise arithmetic on a buffer is done once, while tracing, and no state could change it.
    proxy_buffer_attributes = True

    def __init__(self, whole: Collection[str]) -> None:
        """`whole` names more layers that are not to be traced into."""
        super().__init__()
        self._whole, self._thread = whole, threading.get_ident()
        self.scopes: dict[fx.Node, tuple[str, ...]] = {}
        self._inside: list[str] = []

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        is_whole = module_qualified_name.partition(".")[2] in self._whole
        is_whole |= isinstance(m, Untraced)
        return is_whole or normalises(m) or super().is_leaf_module(m, module_qualified_name)

    @property
    def _stands_aside(self) -> bool:
        """fx patches every module in the process while it traces, and other threads may be serving."""
        return threading.get_ident() != self._thread

    def trace(self, root: Any, concrete_args: Any = None) -> fx.Graph:
        with _TRACING:
            return super().trace(root, concrete_args)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        return attr_val if self._stands_aside else super().getattr(attr, attr_val, parameter_proxy_cache)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._stands_aside:
            return forward(*args, **kwargs)
        try:
            self._inside.append(self.path_of_module(m))
        except NameError:  # The module was made on the spot, as in nn.ReLU()(x).
            if m.state_dict():
                raise
            return m.forward(*args, **kwargs)
        try:
            return super().call_module(m, forward, args, kwargs)
        finally:
            self._inside.pop()

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        self.scopes[node] = tuple(self._inside)
        return node


class _Value(fx.Proxy):
    """Stands for a value while the GuidedTracer traces."""

    def __getattr__(self, name: str) -> Any:
        """Traces the reading of an attribute at once. Plain fx puts that off, in case it is a method."""
        if name.startswith("__"):
            raise AttributeError(name)
        tracer: Any = self.tracer
        if callable(getattr(tracer.examples[self.node][0], name)):
            return super().__getattr__(name)
        return tracer.create_proxy("call_function", getattr, (self, name), {})


def _length(value: Any) -> Any:
    """Stands in for `len` while tracing. Python's own must give an int, which would fix the batch's size."""
    if isinstance(value, fx.Proxy):
        return value.tracer.create_proxy("call_function", len, (value,), {})
    return len(value)


class GuidedTracer(Tracer):
    """Traces a model by running each step on two example batches of different sizes.

    A size or other property that is the same for both batches is taken as a constant. So the only branches
    left to decide are those that test the data or the batch's size. Each goes the way that it does for the
    first batch, and is noted in `decisions`. The branch at `flipped` goes the other way.
    """

    def __init__(
        self, root: nn.Module, whole: Collection[str], sample: Tensor, flipped: Site | None = None
    ) -> None:
        super().__init__(whole)
        self._twin, self._batches = copy.deepcopy(root).eval(), (sample.clone(), sample[:1].clone())
        self.examples: dict[fx.Node, tuple[Any, Any]] = {}
        self.decisions: dict[Site, int] = {}  # Each branch that was decided, with its line number.
        self._outcomes: dict[fx.Node, bool] = {}
        self._flipped, self._computing = flipped, False

    def proxy(self, node: fx.Node) -> fx.Proxy:
        value = _Value(node, self)
        weakref.finalize(value, self.examples.pop, node, None)  # Otherwise every activation would be kept.
        return value

    @property
    def _stands_aside(self) -> bool:
        return self._computing or super()._stands_aside

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._stands_aside:
            return forward(*args, **kwargs)
        with _lengths_traced(m):
            return super().call_module(m, forward, args, kwargs)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        if node.op != "output":
            self._computing = True
            try:
                self.examples[node] = (self._compute(node, 0), self._compute(node, 1))
            finally:
                self._computing = False
        return node

    def _compute(self, node: fx.Node, batch: int) -> Any:
        if node.op == "placeholder":
            return self._batches[batch]
        found: Any = fx.node.map_arg((node.args, node.kwargs), lambda each: self.examples[each][batch])
        arguments, options = found
        if callable(node.target):
            return node.target(*arguments, **options)
        if node.op == "call_method":
            return getattr(arguments[0], node.target)(*arguments[1:], **options)
        # The constants that fx makes are kept on the root.
        owner = self._twin if "." in node.target else self.root
        found = functools.reduce(getattr, node.target.split("."), owner)
        return found if node.op == "get_attr" else found(*arguments, **options)

    def create_proxy(self, kind: str, target: Any, *args: Any, **kwargs: Any) -> Any:
        proxy: Any = super().create_proxy(kind, target, *args, **kwargs)
        node = proxy.node
        first, second = self.examples.get(node, (None, None))
        if node.op == "placeholder" or not self._reads_no_data(node):
            return proxy
        if isinstance(first, torch.Size) and len(first) == len(second):
            return tuple(
                a if a == b else proxy[n] for n, (a, b) in enumerate(zip(first, second, strict=True))
            )
        return first if isinstance(first, _CONSTANT) and first == second else proxy

    def _reads_no_data(self, node: fx.Node) -> bool:
        inputs = [self.examples[each][0] for each in node.all_input_nodes]
        if inputs and all(isinstance(each, torch.device) for each in inputs):
            return True
        name = getattr(node.target, "__name__", node.target)
        asks = name in ("getattr", "len", "size", "dim", "ndimension", "numel", "is_floating_point")
        return asks and all(isinstance(each, Tensor | tuple | list) for each in inputs)

    def to_bool(self, obj: fx.Proxy) -> bool:
        frame: Any = sys._getframe(2)  # This skips the frame of Proxy.__bool__.
        site = (frame.f_code, frame.f_lasti)
        if obj.node not in self._outcomes:
            self.decisions[site] = frame.f_lineno
        outcome = bool(self.examples[obj.node][0]) != (site == self._flipped)
        # The first outcome is kept, since `ok = a and b` tests a value that `if ok` then tests again.
        return self._outcomes.setdefault(obj.node, outcome)

    def iter(self, obj: Any) -> Iterator[Any]:
        first, second = self.examples[obj.node]
        if len(first) != len(second):
            raise fx.proxy.TraceError("it loops over the samples of a batch")
        return (obj[number] for number in range(len(first)))


@contextmanager
def _lengths_traced(module: nn.Module) -> Iterator[None]:
    names = getattr(type(module).forward, "__globals__", {})
    with ExitStack() as stack:
        if "len" not in names:
            names["len"] = _length
            stack.callback(names.pop, "len")
        yield


def _only_checks(root: nn.Module, whole: Collection[str], sample: Tensor, site: Site) -> bool:
    """Returns whether the branch's other way leads to a `raise` in the same function, as in an assertion."""
    try:
        GuidedTracer(root, whole, sample, site).trace(root)
    except Exception as error:
        frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
        return frame.f_code is site[0] and dis.opname[site[0].co_code[frame.f_lasti]] == "RAISE_VARARGS"
    return False


def trace_by_example(
    fresh_root: Callable[[], nn.Module], whole: Collection[str], sample: Tensor
) -> tuple[Tracer, fx.Graph]:
    """Traces the model with an example input, and leaves its checks out of the graph.

    Any other branch on the data is an error, since the graph would fix its outcome for ever.
    """
    tracer = GuidedTracer(root := fresh_root(), whole, sample)
    graph = tracer.trace(root)
    tracer.examples.clear()
    for site, line in tracer.decisions.items():
        if not _only_checks(fresh_root(), whole, sample, site):
            where = place_in_code(site[0].co_filename, line)
            raise InputError(f"{where}: what it computes depends on the data, or on the size of the batch")
    return tracer, graph
