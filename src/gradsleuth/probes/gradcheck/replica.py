"""The loss as a repeatable function of copies of the parameters. The user's own are never written to."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradsleuth.probes.gradcheck.stops import Stop, Stops
from gradsleuth.probes.gradcheck.widening import Widening
from gradsleuth.probes.sandbox.sandbox import Sandbox
from gradsleuth.probes.sandbox.snapshot import StateSnapshot

JITTER = 1e-3  # Relative. It leaves exact kinks, zeros and minima behind, and is far above any step in float64.
ZERO_SCALE = 0.1  # Taken as the size of a parameter that is all zeros: about that of an initialised weight.
PIECE = 1 << 18  # Elements worked on at a time, so that temporary tensors stay in the cache.


@dataclass(eq=False)
class ParameterCopy:
    """Of one trainable parameter."""

    name: str
    original: Tensor
    tensor: Tensor
    centre: Tensor
    """The real numbers at which the gradient is taken."""
    scale: float
    overwritten: Tensor | None = None
    """The elements that the forward pass itself writes to, as an embedding with `max_norm` does."""


Move = Mapping[ParameterCopy, tuple[Tensor, float]]
"""For each parameter to move, a direction and the distance along it."""


class RepeatableLoss:
    def __init__(self, box: Sandbox, dtype: torch.dtype, jitter: float) -> None:
        self.box, self.dtype = box, dtype
        self.stops = Stops()
        self.mode = Widening(dtype, self._see)
        self.held: Collection[Stop] = ()
        self.generator = torch.Generator().manual_seed(0)
        self.copies: list[ParameterCopy] = []
        """From `begin` on, those whose first use is nearest the loss come first."""
        self._first_uses: dict[int, None] = {}
        self._displaced: set[ParameterCopy] = set()
        for name, tensor in (*box.model.named_parameters(), *box.model.named_buffers()):
            stand_in = tensor.detach().to(self.mode.wider(tensor.dtype), copy=True)
            if isinstance(tensor, nn.Parameter):
                stand_in = nn.Parameter(stand_in, tensor.requires_grad)
                vars(stand_in).update(vars(tensor))
                if tensor.requires_grad and tensor.numel():
                    self.copies.append(self._copy(name, tensor, stand_in, jitter))
            self.mode.stand_ins[id(tensor)] = stand_in

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in self.box.model.modules():
                tables: tuple[Any, ...] = (module._parameters, module._buffers)
                for table in tables:
                    for name, tensor in list(table.items()):
                        if id(tensor) in self.mode.stand_ins:
                            stack.callback(table.__setitem__, name, tensor)
                            table[name] = self.mode.stand_ins[id(tensor)]
            self._start = StateSnapshot(*self.box.modules.values(), *self.box.referred, parameters=False)
            yield

    def begin(self) -> float:
        """The loss at the centre. This pass shows where gradients stop, and what the forward pass overwrites."""
        self.stops.begin(record=True)
        value = self._run({}).item()
        order = {key: index for index, key in enumerate(self._first_uses)}
        self.copies = sorted(self.copies, key=lambda copy: order.get(id(copy.tensor), -1))[::-1]
        for copy in self.copies:
            numbers = real(copy.tensor.detach())
            copy.overwritten = None if torch.equal(numbers, copy.centre) else numbers != copy.centre
        return value

    def loss(self, move: Move, held: Collection[Stop] | None = None) -> float:
        self.stops.begin(held=self.held if held is None else held)
        return self._run(move).item()

    def gradients(self) -> dict[ParameterCopy, Tensor]:
        """At the centre, before any hook on the parameter itself."""
        self.stops.begin()
        result = self._run({})
        self.box.clear_gradients()
        edge, seed = torch.autograd.graph.get_gradient_edge(result), torch.ones_like(result)
        with self.mode:  # Checkpointing runs the forward pass again in here, and `Tensor.backward` would drop the mode.
            torch.autograd.backward([edge], [seed], retain_graph=self.box.shares_graph)
        found = {}
        for copy in self.copies:
            # The original gets a share if the loss hands it straight to an autograd Function.
            shares = [
                t.grad.to_dense().to(copy.tensor.dtype) for t in (copy.tensor, copy.original) if t.grad is not None
            ]
            found[copy] = sum(shares[1:], shares[0]) if shares else torch.zeros_like(copy.tensor)
            copy.tensor.grad = None
        return found

    def _run(self, move: Move) -> Tensor:
        self._start.restore()
        for copy in self.copies:
            if copy in move or copy in self._displaced or copy.overwritten is not None:
                numbers = real(copy.tensor.data)
                if copy in move:
                    direction, distance = move[copy]
                    torch.add(copy.centre, numbers.copy_(direction), alpha=distance, out=numbers)
                else:
                    numbers.copy_(copy.centre)
        self._displaced = set(move)
        with self.mode:
            return self.box.evaluate()

    def _see(self, name: str, tensors: list[Tensor], keywords: dict[str, Any], result: Any) -> Any:
        if isinstance(result, Tensor | tuple):
            self._first_uses.update((id(tensor), None) for tensor in tensors if isinstance(tensor, nn.Parameter))
        return self.stops.see(name, tensors, keywords, result)

    def _copy(self, name: str, original: Tensor, stand_in: Tensor, jitter: float) -> ParameterCopy:
        centre = real(stand_in.detach()).clone(memory_format=torch.contiguous_format)
        scale = float(torch.linalg.vector_norm(centre)) / math.sqrt(centre.numel())
        scale = scale if 0 < scale < math.inf else ZERO_SCALE
        if jitter:
            for piece in pieces(centre):
                shift = torch.empty(piece.shape, device="cpu").uniform_(-jitter, jitter, generator=self.generator)
                piece.addcmul_(piece.masked_fill(piece == 0, scale), shift.to(piece))
            real(stand_in.data).copy_(centre)
        return ParameterCopy(name, original, stand_in, centre, scale)


def pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    """Views, if it is contiguous."""
    return tuple(tensor.reshape(-1).split(PIECE))


def real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
