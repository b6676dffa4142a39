"""Run one training step again and again with the user's own statements, on any batch, with the weights held still."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import itertools
import math
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradsleuth.capture.core import values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.frames import Author, authors, outward, user_site
from gradsleuth.capture.core.patches import FAILED, Leave, Patches
from gradsleuth.facts.subjects import Site
from gradsleuth.interventions import loss_terms, nesting, neutral
from gradsleuth.interventions.batch import CannotRun as CannotRun
from gradsleuth.interventions.batch import StepBatch
from gradsleuth.interventions.clock import Clock
from gradsleuth.interventions.finder import AutocastState, autocast_state
from gradsleuth.interventions.operators import OperatorTracer, TracedOperator, TracedValue, leading_to
from gradsleuth.probes.sandbox.snapshot import StateSnapshot

GRADIENT_SAMPLE = 4096  # Numbers that are kept of each gradient.
MAX_FEATURES = 1024  # An output with a longer last axis, such as a vocabulary, keeps about this many of its columns.
MAX_OUTPUT_DEPTH = 4  # If a model returns only its loss, the outputs are taken from modules down to this depth.
HEAVY_SECONDS = 0.5  # After a longer pass, freeing memory is worth its own fraction of a second.
EXPERIMENT_SECONDS = 30.0  # An experiment is ended after this long,
MIN_PASSES = 20  # but not before this many passes, which all but those that train or differentiate can do with.
MAX_REASON = 160  # Characters of an exception's text that a reason quotes.

Function = Callable[[dict[str, Any]], object]
"""A function that runs the step's statements with the given variables."""


class _BackwardReached(BaseException):
    """This leaves the user's statements at their backward call, past any `except Exception`."""


class _OutOfTime(BaseException):
    """This leaves an experiment, past the places at which it tries something else after `CannotRun`."""


@dataclass
class ModelOutput:
    tensor: Tensor
    traced: TracedValue | None


@dataclass
class StepResult:
    loss: float | None = None
    outputs: list[ModelOutput] = field(default_factory=list)
    """The floating-point results of the models' calls, apart from single numbers."""
    gradients: dict[str, Tensor] = field(default_factory=dict)
    """A short projection of each gradient, which keeps its norm and its distances to other gradients."""
    operators: list[TracedOperator] = field(default_factory=list)
    targets: list[Tensor] = field(default_factory=list)
    terms: list[tuple[TracedOperator, float]] = field(default_factory=list)
    """Each operator that reduces a tensor to a number of the loss, with that number times its weight in the loss."""
    loss_value: TracedValue | None = None
    parameters: dict[str, TracedValue] = field(default_factory=dict)
    arguments: list[TracedValue | None] | None = None
    """The tensors that the model is given at the step's `call_site`, with None for an array."""
    reached: frozenset[str] = frozenset()
    """The parameters that the backward pass reached, even if with a gradient of zero."""
    reads_old_graph: bool = False
    uncontrolled: str = ""
    """A source of randomness that could not be made constant, in words."""

    @property
    def model_inputs(self) -> set[int]:
        """The tensors of the batch from which the outputs of a traced pass are computed."""
        return {index for output in self.outputs if output.traced is not None for index in output.traced.batch}

    def parameters_of(self, operators: Iterable[TracedOperator]) -> list[str]:
        """Return the trainable parameters that these operators of a traced pass are given."""
        given = {value for each in operators for value in each.inputs}
        return [name for name, value in self.parameters.items() if value in given]

    def gradient(self, names: Sequence[str] | None = None) -> Tensor:
        """Return the samples of the gradients as one vector."""
        chosen = [self.gradients[name] for name in (self.gradients if names is None else names)]
        return torch.cat(chosen) if chosen else torch.zeros(1, dtype=torch.float64)


@dataclass(eq=False)
class RepeatableStep:
    function: Function
    batch: StepBatch
    modules: list[nn.Module]
    """The modules that the step calls from outside any module."""
    autocast: AutocastState
    """The autocast blocks that are open where the step begins."""
    call_site: Site | None
    backward_site: Site | None
    boundary: ErrorBoundary
    has_loss: bool = True
    """This is false if only the model's call can be repeated."""
    backward_stack: tuple[Site, ...] = ()
    """The user's lines on the way to the backward call, innermost first."""
    place: Callable[[TracedOperator], Site | None] = lambda operator: operator.site
    """This gives the line to show for an operator."""
    seconds: float = 0.0
    """How long the latest plain pass took."""
    _statistics: neutral.Statistics = field(default_factory=dict)
    _is_heavy: bool = False
    _before_pass: Callable[[], None] = lambda: None
    _scale: float = 1.0
    """The factor by which a GradScaler would have multiplied the latest loss."""

    def __post_init__(self) -> None:
        inner = {id(child) for module in self.modules for child in module.modules() if child is not module}
        tops = [module for module in self.modules if id(module) not in inner]
        self.module_names: dict[int, str] = {}
        self.parameters: dict[str, nn.Parameter] = {}
        for number, top in enumerate(tops):
            kind = type(top).__name__
            alike = [each for each in tops[:number] if type(each) is type(top)]
            prefix = "" if len(tops) == 1 else f"{kind}#{len(alike) + 1}" if alike else kind
            for name, module in top.named_modules(prefix=prefix):
                self.module_names.setdefault(id(module), _as_written(name) or kind)
            known = set(map(id, self.parameters.values()))
            named = top.named_parameters(prefix=prefix)
            self.parameters |= {_as_written(name): p for name, p in named if p.requires_grad and id(p) not in known}
        generators = [
            each for each in self.batch.variables.values() if isinstance(each, torch.Generator | random.Random)
        ]
        self._clear_gradients()
        # A model whose own method is called, such as `model.loss(x)`, is not among the modules, and has buffers too.
        owners = (each for each in self.batch.variables.values() if isinstance(each, nn.Module))
        buffers = [module._buffers for owner in owners for module in owner.modules()]
        self._state = StateSnapshot(*self.modules, *buffers, *generators, parameters=False)
        self.random_streams = StateSnapshot(*generators)

    @functools.cached_property
    def model(self) -> nn.Module:
        """All of the step's modules as one."""
        return self.modules[0] if len(self.modules) == 1 else nn.ModuleList(self.modules)

    @contextlib.contextmanager
    def time_limit(self) -> Iterator[None]:
        """Bound the time of one experiment."""
        clock, passes = Clock(), itertools.count()

        def before_pass() -> None:
            if next(passes) >= MIN_PASSES and clock.seconds > EXPERIMENT_SECONDS:
                raise _OutOfTime

        self._before_pass = before_pass
        try:
            yield
        except _OutOfTime:
            raise CannotRun(f"it was ended after {clock.seconds:.0f} s, since the step is slow") from None
        finally:
            self._before_pass = lambda: None

    def name_of(self, operator: TracedOperator) -> str:
        """Return the name of the innermost module around an operator, or "" if there is none."""
        return next((self.module_names[id(m)] for m in reversed(operator.modules) if id(m) in self.module_names), "")

    def run(
        self,
        batch: StepBatch | None = None,
        *,
        gradients: bool = False,
        trace: bool = False,
        constant_draws: bool = False,
        as_written: bool = False,
        keep_gradients: bool = False,
        of_terms: Sequence[int] = (),
    ) -> StepResult:
        """Run the step from the same state and the same random streams as every other time.

        Batch normalisation uses fixed statistics, unless the step is to run `as_written`. With `constant_draws`,
        random operators give constants, for comparing batches whose shapes or orders differ. In a traced pass,
        `of_terms` chooses the terms of the loss whose gradient is taken.
        """
        if self._is_heavy:
            _free_memory()
        self.reset()
        clock, streams, result = Clock(), _host_streams(), StepResult()
        batch = batch or self.batch
        tensors = batch.copies()
        running: list[nn.Module] = []
        state = [each for module in self.modules for each in (*module.parameters(), *module.buffers())]
        state += [each for pair in self._statistics.values() for each in pair]
        tracer = OperatorTracer(tensors, state, running) if trace else None
        draws = neutral.ConstantDraws() if constant_draws else None
        statistics = None if as_written else neutral.FixedBatchStatistics(self._statistics)
        others_end = [0, 0]

        def on_other_loss() -> None:
            others_end[:] = len(result.outputs), len(tracer.operators) if tracer else 0

        with statistics or contextlib.nullcontext(), draws or contextlib.nullcontext(), as_cannot_run():
            with tracer or contextlib.nullcontext(), self._outputs_kept(result, running, tracer, as_written):
                loss = self._forward(batch.bind(tensors), on_other_loss)
            result.outputs = result.outputs[others_end[0] :] or result.outputs
            if tracer is not None:
                result.operators, result.targets = tracer.operators, tracer.targets
                result.loss_value = None if loss is None else tracer.value_of(loss)
                result.terms = [] if loss is None else loss_terms.of(loss, tracer.operators)
                result.parameters = {name: tracer.value_of(each) for name, each in self.parameters.items()}
                result.reads_old_graph = tracer.reads_old_graph
                if of_terms:
                    loss = loss_terms.sum_of(result.terms, of_terms)
                self._tidy(result, others_end[1])
            if loss is not None:
                result.loss = float(loss.detach().sum())
                if gradients and loss.requires_grad:
                    self._backward(loss)
        if gradients:
            result.gradients = {name: _sampled(parameter) for name, parameter in self.parameters.items()}
            result.reached = frozenset(name for name, each in self.parameters.items() if each.grad is not None)
        if not keep_gradients:
            self._clear_gradients()
        if draws is not None and (draws.unchanged or streams != _host_streams()):
            result.uncontrolled = next(iter(draws.unchanged), "Python's or NumPy's random numbers")
        self._is_heavy = clock.seconds > HEAVY_SECONDS
        if not trace:
            self.seconds = clock.seconds
        return result

    def loss(self, batch: StepBatch | None = None) -> Tensor:
        """Run the user's statements as they are, from the present state, and return the loss with its graph."""
        with as_cannot_run():
            batch = batch or self.batch
            loss = self._forward(batch.bind(batch.copies()))
        if loss is None:
            raise CannotRun("the statements that compute the loss cannot be run again")
        return loss

    def reset(self) -> None:
        """Put back the buffers and the random streams that every pass of `run` starts from."""
        self._state.restore()
        self._clear_gradients()

    def differentiate(self, batch: StepBatch) -> float:
        """Return the loss from the present state, and leave its gradient in `.grad`."""
        self._clear_gradients()
        loss = self.loss(batch)
        with as_cannot_run():
            if loss.requires_grad:
                self._backward(loss)
        return float(loss.detach())

    def _backward(self, loss: Tensor) -> None:
        """A GradScaler's factor keeps small gradients from vanishing in 16 bits, and is taken out again."""
        (loss.sum() * self._scale).backward()
        for parameter in self.parameters.values() if self._scale != 1 else ():
            if parameter.grad is not None:
                parameter.grad.div_(self._scale)

    def _tidy(self, result: StepResult, others_end: int) -> None:
        """Leave out the operators that only serve an earlier loss, and let go of the graph."""
        if others_end:
            needed = leading_to(result.loss_value, *(each.traced for each in result.outputs))
            result.operators = [each for each in result.operators if each.index >= others_end or each in needed]
        for index, operator in enumerate(result.operators):
            operator.index, operator.site = index, self.place(operator)
            for value in operator.outputs:
                value.scalar = None if value.scalar is None else value.scalar.detach()

    def _is_own_backward(self) -> bool:
        """Compare the user's lines on the way here, as far as they lie within the step, with those of the loop."""
        inside = itertools.takewhile(lambda frame: frame.f_code is not _FORWARD, outward(sys._getframe()))
        lines = [Site(f.f_code.co_filename, f.f_lineno) for f in inside if authors[f.f_code.co_filename] is Author.USER]
        return all(now == then for now, then in zip(lines, self.backward_stack, strict=False))

    def _forward(self, variables: dict[str, Any], on_other_loss: Callable[[], None] = lambda: None) -> Tensor | None:
        self._before_pass()
        roots: list[Any] = []
        thread = threading.get_ident()

        def unscaled(scaler: torch.amp.GradScaler, outputs: object) -> object:
            self._scale = scaler.get_scale()
            return outputs

        def backward(tensors: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
            if not kwargs.get("accumulate_grad") or values.in_backward() or threading.get_ident() != thread:
                return engine(tensors, *args, **kwargs)
            if not self._is_own_backward():
                on_other_loss()
                return ()  # The backward pass of another loss is left out, so its optimizer has nothing to apply.
            roots.extend(tensors)
            raise _BackwardReached

        engine, patches = torch.autograd._engine_run_backward, Patches(self.boundary)  # type: ignore[attr-defined]
        patches.replace(torch.autograd, "_engine_run_backward", backward)
        patches.replace(torch.amp.GradScaler, "scale", unscaled)
        patches.replace(torch.amp.GradScaler, "step", lambda *_, **__: None)  # Another loss's has no gradients.
        patches.replace(torch.amp.GradScaler, "unscale_", lambda *_: None)
        patches.replace(torch.amp.GradScaler, "update", lambda *_, **__: None)
        try:
            with _autocast_as(self.autocast), torch.enable_grad(), contextlib.suppress(_BackwardReached):
                returned = self.function(variables)
                roots += [each for each, *_ in nesting.tensors_in(returned) if each.requires_grad and not each.ndim][:1]
        finally:
            patches.undo()
        if self.has_loss and (len(roots) != 1 or not isinstance(roots[0], Tensor) or roots[0].numel() != 1):
            raise CannotRun("the step's statements did not lead to a backward pass from one number")
        return roots.pop() if self.has_loss else None

    @contextlib.contextmanager
    def _outputs_kept(
        self, result: StepResult, running: list[nn.Module], tracer: OperatorTracer | None, as_written: bool
    ) -> Iterator[None]:
        """Keep what the outermost modules return. Of a module that returns no tensor but a loss, a child's is kept."""
        latest: list[list[ModelOutput]] = []
        thread = threading.get_ident()

        def enter(args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
            if threading.get_ident() != thread:
                return None
            is_trained = not running and torch.is_grad_enabled() and next(args[0].parameters(), None) is not None
            if tracer and is_trained and result.arguments is None and user_site() == self.call_site:
                with values.unobserved():
                    given = [each for group in (args[1:], kwargs) for each in nesting.tensors_in(group)]
                result.arguments = [tracer.value_of(t) if t is source else None for t, _, source in given]
            running.append(args[0])
            latest.append([])
            return leave

        def leave(returned: object) -> None:
            module, from_children = running.pop(), latest.pop()
            if returned is FAILED or len(running) >= MAX_OUTPUT_DEPTH or next(module.parameters(), None) is None:
                return
            tensors = [t for t, *_ in nesting.tensors_in(returned) if t.is_floating_point() and t.numel() > 1]
            outputs = [ModelOutput(t, tracer.value_of(t) if tracer else None) for t in tensors] or from_children
            if latest:
                latest[-1] = outputs or latest[-1]
            elif not values.in_backward():
                with values.unobserved():
                    result.outputs += [ModelOutput(_narrowed(each.tensor), each.traced) for each in outputs]

        patches = Patches(self.boundary)
        if not as_written:  # Compiled code would be compiled again for a patched `nn.Module`.
            patches.observe(nn.Module, "_call_impl", enter)
        try:
            yield
        finally:
            patches.undo()

    def _clear_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None
            (parameter._post_accumulate_grad_hooks or {}).clear()  # Such a hook may step an optimizer.


_FORWARD = RepeatableStep._forward.__code__


def _free_memory() -> None:
    """The summaries of a traced pass lie scattered in the heap, so glibc would keep the activations' pages."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        trim(0)


@contextlib.contextmanager
def as_cannot_run() -> Iterator[None]:
    """The user's code may refuse an altered batch in any way. The reason is recorded in the experiment's status."""
    try:
        yield
    except CannotRun:
        raise
    except (Exception, SystemExit) as error:
        text = (str(error).strip().splitlines() or [""])[0][:MAX_REASON]
        raise CannotRun(f"the step cannot be run in that way ({type(error).__name__}: {text})") from error


@contextlib.contextmanager
def _autocast_as(state: AutocastState) -> Iterator[None]:
    torch.clear_autocast_cache()
    with contextlib.ExitStack() as blocks:
        for device in {*state, *autocast_state()}:
            blocks.enter_context(torch.autocast(device, state.get(device), enabled=device in state))
        yield


def _host_streams() -> object:
    numpy = sys.modules.get("numpy")
    state = numpy and numpy.random.get_state(legacy=False)["state"]
    return random.getstate(), repr(state)


def _as_written(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in ("_orig_mod", "_checkpoint_wrapped_module"))


def _narrowed(output: Tensor) -> Tensor:
    stride = math.ceil(output.shape[-1] / MAX_FEATURES) if output.ndim > 1 and output.numel() > 1 << 20 else 1
    return output.detach()[..., ::stride].to("cpu", torch.float32, copy=True)


def _sampled(parameter: Tensor) -> Tensor:
    """A sparse gradient, such as an embedding's, would be missed by a sample, so elements are summed in groups."""
    length = min(parameter.numel(), GRADIENT_SAMPLE)
    if parameter.grad is None or not length:
        return torch.zeros(length, dtype=torch.float64)
    gradient = parameter.grad.to_dense() if parameter.grad.is_sparse else parameter.grad
    flat = (gradient.abs() if gradient.is_complex() else gradient).reshape(-1)
    rows = len(flat) // length
    signs = torch.randint(2, (rows, 1), generator=torch.Generator().manual_seed(0)).to(flat.device) * 2.0 - 1
    return (signs.float().T @ flat[: rows * length].view(rows, length).float())[0].cpu().double()
