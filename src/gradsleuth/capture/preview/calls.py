"""Follow each call of a model until it is known whether it was a part of training or of an evaluation.

A call trains if its result reaches a backward pass with a graph. It is an evaluation if its result reaches none. So a
teacher or a target network, whose result reaches the loss without a graph, is neither.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Subset, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter

from gradsleuth.capture.core import module_inspection, values
from gradsleuth.capture.core.frames import user_site, user_stack
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import FAILED, Leave, Patches, observed
from gradsleuth.capture.preview import arguments
from gradsleuth.capture.preview.targets import LookedUp, LossSum, TokenTargets
from gradsleuth.capture.tape import exactness, interceptor
from gradsleuth.facts.subjects import Site

MAX_FOLLOWED = 8  # At most this many calls are followed at once.
MAX_WAITING_STEPS = 4  # A GAN may call backward this often between a call with a graph and the use of its result.
MAX_TARGETS = 4  # At most this many targets are kept for one call.
LOADED_BATCHES = 2  # Accelerate fetches one batch ahead, so the model's batch may be the one before the latest.

_COLLECTING = {"cat", "stack", "copy_", "index_put_", "index_select", "_to_copy", "to", "type_as", "view_as"}
_COMPARISONS = {"eq", "ne", "logical_and", "bitwise_and"}


@dataclass(eq=False)
class FollowedCall:
    """An outermost call of a model, along with the later calls of other modules on its result."""

    model: nn.Module
    site: Site | None
    step: int
    train_mode: bool
    dataset: object
    inputs: dict[str, Tensor] = field(default_factory=dict)
    """Copies on the CPU, as all tensors here are."""
    targets: list[tuple[str, Tensor]] = field(default_factory=list)
    """What a built-in loss has compared the result with, under that loss's name."""
    operands: list[tuple[str, Tensor]] = field(default_factory=list)
    """What any other operator has combined the result with, outside the model."""
    also_loaded: dict[str, Tensor] = field(default_factory=dict)
    """The tensors of the dataloader's batch that the model was not given."""
    tokens: list[LookedUp] = field(default_factory=list)
    sums: list[LossSum] = field(default_factory=list)
    lines: set[object] = field(default_factory=set)
    """What tells each of its calls from those in another part of the program."""
    has_graph: bool = False
    trains: bool = False
    is_generating: bool = False
    """Whether its first input comes from the same model's output, as in every step of generation but the first."""

    @property
    def may_yet_train(self) -> bool:
        return self.has_graph and self.train_mode

    @property
    def has_targets(self) -> bool:
        return bool(self.targets or self.operands) or any(each.is_scored for each in self.tokens)

    @property
    def class_names(self) -> dict[int, str]:
        """The names that a dataset has in `classes`, as torchvision's do, or that the model's config has."""
        dataset = self.dataset
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        if type(classes := inspect.getattr_static(dataset, "classes", None)) in (list, tuple):
            return {number: name for number, name in enumerate(classes) if type(name) is str}
        names = getattr(vars(arguments.unwrapped(self.model)).get("config"), "id2label", None)
        return {n: str(name) for n, name in names.items() if name != f"LABEL_{n}"} if type(names) is dict else {}


def _reading(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(*args: Any) -> Any:
        with values.unobserved():
            return method(*args)

    return wrapper


class CallFollower:
    def __init__(self, on_calls: Callable[[list[FollowedCall]], None]) -> None:
        """`on_calls` gets the calls that have trained or evaluated, after each backward pass and as they are known."""
        self.steps, self.wants_training, self.wants_evaluation = 0, True, True
        self._on_calls = on_calls
        self._followed: list[FollowedCall] = []
        self._current: FollowedCall | None = None
        self._depth, self._thread = 0, threading.get_ident()
        self._training_lines: set[object] = set()
        self._sources: IdentityMap[object, frozenset[FollowedCall | LossSum]] = IdentityMap()
        """For each storage, the calls and the sums that its values come from."""
        self._targets = TokenTargets()
        self._loaded: deque[tuple[object, object]] = deque(maxlen=LOADED_BATCHES)

    def install(self, patches: Patches) -> None:
        self._interceptor = interceptor.Interceptor(self, patches.boundary)
        exactness.install()
        interceptor.install(patches)
        exactness.protect_constructors(patches)
        patches.on_undo(self._stop_intercepting)
        patches.observe(nn.Module, "_call_impl", self._on_module_call)
        patches.observe(torch.autograd, "_engine_run_backward", self._before_backward)
        patches.observe(_BaseDataLoaderIter, "__next__", self._on_next_batch)
        apply = inspect.getattr_static(torch.autograd.Function, "apply")
        wrapper = observed(
            lambda cls, /, *a, **k: apply.__get__(None, cls)(*a, **k), self._on_function, patches.boundary
        )
        patches.replace(torch.autograd.Function, "apply", classmethod(wrapper))

    def finish(self) -> None:
        """Take the calls that no backward pass has followed for evaluations."""
        self._close(self._followed, self._followed)

    def _stop_intercepting(self) -> None:
        """The program may have a watcher of its own, whose interceptor stays."""
        if (found := interceptor.stop()) is not None and found is not self._interceptor:
            interceptor.start(found)

    def _is_ours(self) -> bool:
        return threading.get_ident() == self._thread and not values.in_backward()

    def _on_next_batch(self, args: list[Any], _: dict[str, Any]) -> Leave | None:
        if self._is_ours() and not self._depth:
            ended = [each for each in self._followed if not each.may_yet_train]
            self._close(ended, ended)
        return lambda batch: None if batch is FAILED else self._loaded.append((args[0]._dataset, batch))

    def _on_module_call(self, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        module = args[0]
        if not (self._depth or self._followed):
            self._thread = threading.get_ident()
        if not self._is_ours() or (self._depth and self._current is None):
            return None
        if not self._depth:
            has_parameters = next(module_inspection.named_parameters(module), None) is not None
            if not has_parameters or get_worker_info() or not (values.is_real_run() and interceptor.is_untraced()):
                return None
            self._current = self._begin(module, args[1:], kwargs, torch.is_grad_enabled())
            if self._current is not None:
                self._stop_intercepting()
                interceptor.start(self._interceptor)
        given = arguments.plain(args[1:], kwargs) if self._current else []
        if given and type(batch_first := vars(module).get("batch_first")) is bool:
            with values.unobserved():
                self._targets.on_sequence_layer(given[0], batch_first)
        self._depth += 1
        return functools.partial(self._on_module_result, module, given)

    @_reading
    def _begin(self, module: nn.Module, args: list[Any], kwargs: dict[str, Any], grad: bool) -> FollowedCall | None:
        train_mode = module_inspection.is_training(module)
        line = id(module), user_stack(), grad, train_mode
        if not self.wants_training and line in self._training_lines:
            return None
        if self.wants_training and not (self.wants_evaluation or grad or self.steps or self._followed):
            return None  # A long evaluation before the first step runs at its own speed.
        given = arguments.of_call(module, args, kwargs)
        earlier = {id(each.model): each for each in self._calls_behind(given.values()) if each.model is not module}
        call, *others = earlier.values() or [self._new_call(module, train_mode)]
        for other in others:
            call.inputs = other.inputs | call.inputs
            call.tokens += other.tokens
            call.lines |= other.lines
            self._followed.remove(other)
        for name, tensor in given.items():
            if len(call.inputs) < arguments.MAX_TENSORS and not (earlier and self._calls_behind([tensor])):
                call.inputs[f"{name} of {type(module).__name__}" if name in call.inputs else name] = _copy(tensor)
        if not earlier:
            call.is_generating = any(each.model is module for each in self._calls_behind([*given.values()][:1]))
            call.dataset, call.also_loaded = arguments.loaded_with(call.inputs, self._loaded) or (call.dataset, {})
        call.lines.add(line)
        call.operands.clear()  # What lay between two modules was a part of the model.
        return call

    def _new_call(self, module: nn.Module, train_mode: bool) -> FollowedCall:
        if len(self._followed) >= MAX_FOLLOWED:
            ended = [each for each in self._followed if not each.may_yet_train][:1]
            self._close(ended or self._followed[-1:], ended)
        dataset = self._loaded[-1][0] if self._loaded else None
        self._followed.append(FollowedCall(module, user_site(), self.steps, train_mode, dataset))
        return self._followed[-1]

    def _on_module_result(self, module: nn.Module, given: list[Tensor], result: object) -> None:
        self._depth -= 1
        call = self._current
        if call is not None and result is not FAILED:
            with values.unobserved():
                passed_on = {id(each.untyped_storage()) for each in given}
                for tensor in arguments.plain(result):
                    self._targets.on_layer_result(tensor, call.tokens)
                    is_computed = id(tensor.untyped_storage()) not in passed_on and not isinstance(tensor, nn.Parameter)
                    if is_computed and (module._parameters or not self._depth):
                        self._add_sources([tensor], {call})
                        call.has_graph |= tensor.requires_grad
        elif call is not None and not self._depth:
            self._close([call], [])
        if not self._depth:
            self._current = None

    def before(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Leave | None:
        """The interceptor calls this for each operator."""
        if not self._followed or not self._is_ours() or type(operator) is not torch._ops.OpOverload:
            return None
        return functools.partial(self._after_operator, operator, args, arguments.plain(args, kwargs))

    @_reading
    def _after_operator(self, operator: Any, args: tuple[Any, ...], inputs: list[Tensor], result: object) -> None:
        name, results = operator.overloadpacket.__name__, arguments.plain(result)
        if not results or not inputs or (args and isinstance(args[0], Tensor) and args[0] is not inputs[0]):
            self._add_sources(results, self._sources_of(inputs))
            return
        targets, sums = self._targets, None
        if self._current is not None and (lookup := _lookup(name, args)) is not None:
            padding_id = args[2] if name == "embedding" and len(args) > 2 and args[2] >= 0 else None
            targets.on_lookup(*lookup, padding_id, results[0], self._current.inputs, self._current.tokens)
        elif targets.tokens:
            is_pick_by_model = name in ("gather", "take_along_dim", "index") and self._is_picked_by_model(inputs)
            sums = None if is_pick_by_model else targets.on_operator(name, args, results[0])
            if operator.namespace != "aten" and (fused := targets.fused_arguments(inputs)) is not None:
                sums = (
                    targets.on_fused_result(name, *fused, results[0])
                    if results[0].numel() <= fused[1].numel()
                    else None
                )
            is_new = all(results[0].untyped_storage() is not each.untyped_storage() for each in inputs)
            if sums is None and is_new and results[0].is_floating_point():
                targets.rows.carry(operator, args, inputs, results[0])
        self._note_targets(name, inputs)
        self._add_sources(results, self._sources_of(inputs) | self._kept(sums or []))

    def _is_picked_by_model(self, inputs: list[Tensor]) -> bool:
        """Return whether the indices come from the same call as the values do, as those of a router or a sampler."""
        return any(each in self._calls_behind(inputs[1:]) for each in self._calls_behind(inputs[:1])[-1:])

    def _note_targets(self, name: str, inputs: list[Tensor]) -> None:
        if "loss" in name or "cross_entropy" in name:
            for call in self._calls_behind(inputs[:1]) if len(inputs) > 1 else ():
                _keep(call.targets, name, inputs[1])
            return
        result = None if self._depth else next((each for each in inputs if self._calls_behind([each])), None)
        if result is None or not result.ndim or name in _COLLECTING or (name == "index" and len(inputs) != 3):
            return
        if result.is_floating_point() or name in _COMPARISONS:  # Generation computes with its ids in other ways.
            for each in inputs[-1:] if name == "index" else inputs:
                if each.ndim and len(each) == len(result) and not (each.requires_grad or self._sources_of([each])):
                    _keep(self._calls_behind([result])[-1].operands, name, each)

    def _on_function(self, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        """A custom Function may run kernels that no operator shows, and may be a fused loss."""
        if not self._followed or not self._is_ours():
            return None
        targets, inputs = self._targets, arguments.plain(args[1:], kwargs)
        with values.unobserved():
            fused, losses_seen = targets.fused_arguments(inputs), targets.losses_seen
        targets.fused_depth += fused is not None

        @_reading
        def leave(result: object) -> None:
            targets.fused_depth -= fused is not None
            results, sums = arguments.plain(result), []
            if fused is not None and results and targets.losses_seen == losses_seen:
                sums = targets.on_fused_result(args[0].__name__, *fused, results[0])
            self._add_sources(results, self._sources_of(inputs) | self._kept(sums))

        return leave

    def _before_backward(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        if not kwargs.get("accumulate_grad") or not self._is_ours():
            return
        self.steps += 1
        with values.unobserved():
            sources = self._sources_of(arguments.plain(args[0]))
            reached = [each for each in self._followed if each in sources]
            if not any(each.has_graph for each in reached):  # The loss came by a way that no operator shows.
                reached += [each for each in self._followed if each.may_yet_train and self.wants_training]
            trained = [each for each in reached if each.has_graph]
            for call in trained:
                call.trains, call.sums = True, [each for each in call.sums if each in sources] or call.sums
            reached += [each for each in self._followed if any(_repeats(each, other) for other in trained)]
        self._training_lines.update(*(each.lines for each in reached))
        others = [each for each in self._followed if each not in reached]
        ended = [each for each in others if not each.may_yet_train or self.steps - each.step >= MAX_WAITING_STEPS]
        self._close(reached + ended, trained + ended)

    def _close(self, calls: list[FollowedCall], shown: list[FollowedCall]) -> None:
        self._followed = [each for each in self._followed if each not in calls]
        self._targets.tokens = [tokens for each in self._followed for tokens in each.tokens]
        if not self._followed:
            self._stop_intercepting()
        with values.unobserved():
            self._on_calls(shown)

    def _kept(self, sums: list[LossSum]) -> set[LossSum]:
        for call in self._followed:
            call.sums += [each for each in sums if each.tokens in call.tokens]
        return set(sums)

    def _sources_of(self, tensors: Iterable[Tensor]) -> frozenset[FollowedCall | LossSum]:
        return frozenset().union(*(self._sources.get(each.untyped_storage()) or () for each in tensors))

    def _add_sources(self, tensors: list[Tensor], sources: Iterable[FollowedCall | LossSum]) -> None:
        """Calls that are no longer followed are dropped, so that a running total keeps none of them alive."""
        for tensor in tensors if sources else ():
            known = self._sources_of([tensor]).union(sources)
            live = (e for e in known if e in self._followed or getattr(e, "tokens", None) in self._targets.tokens)
            self._sources.set(tensor.untyped_storage(), frozenset(live))

    def _calls_behind(self, tensors: Iterable[Tensor]) -> list[FollowedCall]:
        sources = self._sources_of(tensors)
        return [each for each in self._followed if each in sources]


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _keep(targets: list[tuple[str, Tensor]], name: str, tensor: Tensor) -> None:
    if len(targets) < MAX_TARGETS and not any(arguments.same(each, tensor) for _, each in targets):
        targets.append((name, _copy(tensor)))


def _lookup(name: str, args: tuple[Any, ...]) -> tuple[Tensor, Tensor] | None:
    """Return the table and the ids, if the operator looks up embeddings. The table may be sharded."""
    if name == "index" and isinstance(args[0], nn.Parameter) and len(args[1]) == 1:
        return args[0], args[1][0]
    return (args[0], args[1]) if name == "embedding" and values.has_plain_storage(args[1]) else None


def _repeats(call: FollowedCall, trained: FollowedCall) -> bool:
    """Return whether a call has the training batch in the same mode, as one that computes a metric of the step has."""
    pairs = zip(call.inputs.values(), trained.inputs.values(), strict=False)
    return not call.has_graph and call.train_mode == trained.train_mode and all(arguments.same(*each) for each in pairs)
