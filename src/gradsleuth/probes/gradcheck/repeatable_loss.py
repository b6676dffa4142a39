"""Make the loss a repeatable function of copies of the parameters. The user's own parameters are never written."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradsleuth.capture.core.isolation import prepare_given_gradients
from gradsleuth.probes.gradcheck.stops import Stop, Stops
from gradsleuth.probes.gradcheck.widening import Widening
from gradsleuth.probes.sandbox.sandbox import Sandbox
from gradsleuth.probes.sandbox.snapshot import StateSnapshot

JITTER = 1e-3  # This relative shift moves weights off exact kinks, zeros and minima, and far exceeds a float64 step.
ZERO_SCALE = 0.1  # A parameter that is all zeros is taken to be this large, which is typical of an initialised weight.
CHUNK_SIZE = 1 << 18  # This many elements are processed at a time, so that temporary tensors stay in the cache.


@dataclass(eq=False)
class ParameterCopy:
    """The copy that stands in for one trainable parameter."""

    name: str
    original: Tensor
    tensor: Tensor
    centre: Tensor
    """The real numbers at which the gradient is taken."""
    scale: float
    """The root mean square of the elements."""
    overwritten: Tensor | None = None
    """The elements that the forward pass itself writes to, as an embedding with `max_norm` does."""


Gradients = dict[ParameterCopy, Tensor]
Move = Mapping[ParameterCopy, tuple[Tensor, float]]
"""For each parameter to move, a direction and the distance along it."""


class RepeatableLoss:
    def __init__(self, sandbox: Sandbox, dtype: torch.dtype, jitter: float) -> None:
        self.sandbox, self.dtype = sandbox, dtype
        self.stops = Stops()
        self.mode = Widening(dtype, self._on_call)
        self.held: Collection[Stop] = ()
        """The stops whose values `evaluate` holds constant by default."""
        self.generator = torch.Generator().manual_seed(0)
        self.copies: list[ParameterCopy] = []
        """After `begin`, the parameters whose first use is nearest the loss come first."""
        self._use_order: dict[int, int] = {}  # This ranks the parameters, keyed by `id`, by their first use.
        self._displaced: set[ParameterCopy] = set()
        for name, tensor in (*sandbox.model.named_parameters(), *sandbox.model.named_buffers()):
            stand_in = tensor.detach().to(self.mode.wider(tensor.dtype), copy=True)
            if isinstance(tensor, nn.Parameter):
                stand_in = nn.Parameter(stand_in, tensor.requires_grad)
                vars(stand_in).update(vars(tensor))
                if tensor.requires_grad and tensor.numel():
                    self.copies.append(self._copy(name, tensor, stand_in, jitter))
            self.mode.stand_ins[id(tensor)] = stand_in

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Put the copies into the model's modules for the duration of the block."""
        with contextlib.ExitStack() as stack:
            for module in self.sandbox.model.modules():
                tables: tuple[Any, ...] = (module._parameters, module._buffers)
                for table in tables:
                    for name, tensor in list(table.items()):
                        if id(tensor) in self.mode.stand_ins:
                            stack.callback(table.__setitem__, name, tensor)
                            table[name] = self.mode.stand_ins[id(tensor)]
            self._start = StateSnapshot(*self.sandbox.modules.values(), *self.sandbox.referred, parameters=False)
            yield

    def begin(self) -> float:
        """Return the loss at the centre, and record where gradients stop and what the forward pass overwrites."""
        self.stops.begin(record=True)
        value = self._run({}).item()
        self.copies = sorted(self.copies, key=lambda copy: self._use_order.get(id(copy.tensor), -1))[::-1]
        for copy in self.copies:
            numbers = real(copy.tensor.detach())
            copy.overwritten = None if torch.equal(numbers, copy.centre) else numbers != copy.centre
        return value

    def evaluate(self, move: Move, held: Collection[Stop] | None = None) -> float:
        self.stops.begin(held=self.held if held is None else held)
        return self._run(move).item()

    def gradients(self) -> Gradients:
        """Return the gradients at the centre, as they are before any hook on the parameter itself."""
        self.stops.begin()
        result = self._run({})
        self.sandbox.clear_gradients()
        prepare_given_gradients()
        edge, seed = torch.autograd.graph.get_gradient_edge(result), torch.ones_like(result)
        with self.mode:  # Checkpointing runs the forward pass again in here, and `Tensor.backward` would drop the mode.
            torch.autograd.backward([edge], [seed], retain_graph=self.sandbox.shares_graph)
        found = {}
        for copy in self.copies:
            # The original gets a part of the gradient if the loss passes it directly to an autograd Function.
            parts = [
                t.grad.to_dense().to(copy.tensor.dtype) for t in (copy.tensor, copy.original) if t.grad is not None
            ]
            found[copy] = sum(parts[1:], parts[0]) if parts else torch.zeros_like(copy.tensor)
            copy.tensor.grad = None
        return found

    def _run(self, move: Move) -> Tensor:
        self._start.restore()
        for copy in self.copies:
            if copy in move:
                numbers, (direction, distance) = real(copy.tensor.data), move[copy]
                torch.add(copy.centre, numbers.copy_(direction), alpha=distance, out=numbers)
            elif copy in self._displaced or copy.overwritten is not None:
                real(copy.tensor.data).copy_(copy.centre)
        self._displaced = set(move)
        with self.mode:
            return self.sandbox.evaluate()

    def _on_call(self, name: str, tensors: list[Tensor], keywords: dict[str, Any], result: Any) -> Any:
        for tensor in tensors if isinstance(result, Tensor | tuple) else ():
            if isinstance(tensor, nn.Parameter):
                self._use_order.setdefault(id(tensor), len(self._use_order))
        return self.stops.on_call(name, tensors, keywords, result)

    def _copy(self, name: str, original: Tensor, stand_in: Tensor, jitter: float) -> ParameterCopy:
        centre = real(stand_in.detach()).clone(memory_format=torch.contiguous_format)
        scale = float(torch.linalg.vector_norm(centre)) / math.sqrt(centre.numel())
        scale = scale if 0 < scale < math.inf else ZERO_SCALE
        if jitter:
            for chunk in chunks(centre):
                shift = torch.empty(chunk.shape, device="cpu").uniform_(-jitter, jitter, generator=self.generator)
                chunk.addcmul_(chunk.masked_fill(chunk == 0, scale), shift.to(chunk))
            real(stand_in.data).copy_(centre)
        return ParameterCopy(name, original, stand_in, centre, scale)


def chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    """Split a tensor into flat chunks, which are views if the tensor is contiguous."""
    return tuple(tensor.reshape(-1).split(CHUNK_SIZE))


def real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
