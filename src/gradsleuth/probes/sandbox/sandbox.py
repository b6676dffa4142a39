"""Validate the arguments of a check, and restore everything that the check touches."""

from __future__ import annotations

import contextlib
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradsleuth.capture.core import frames, values
from gradsleuth.capture.tape import graph
from gradsleuth.probes.sandbox.snapshot import StateSnapshot

Loss = Callable[[], Tensor]

EXAMPLE = "lambda: loss_fn(model(x), y)"
MAX_BATCH_BYTES = 64 << 20  # A larger tensor that the loss refers to is taken for a dataset, and is not copied.


class Sandbox:
    """The user's model and loss, with a snapshot of the state that they had before the check."""

    def __init__(self, model: nn.Module, loss: Loss, snapshot: StateSnapshot) -> None:
        self.model, self.snapshot = model, snapshot
        self.site = frames.user_site()
        """The line that called the check."""
        self.modules: dict[int, nn.Module] = {id(module): module for module in model.modules()}
        """The model's modules and any others that the loss calls, keyed by `id`."""
        self.referred = _referred_to_by(loss)
        self.shares_graph = False
        """Whether the loss builds on a graph from before the check, which a backward pass must not free."""
        self._loss = loss
        self._names = {id(module): name for name, module in model.named_modules()}
        snapshot.add(*self.referred)

    def name_of(self, module: nn.Module) -> str:
        name, kind = self._names.get(id(module)), type(module).__name__
        return f"{name} ({kind})" if name else kind

    @property
    def other_modules(self) -> list[nn.Module]:
        """The modules that the loss calls and that are not part of the model."""
        return [module for key, module in self.modules.items() if key not in self._names]

    def evaluate(self) -> Tensor:
        torch.clear_autocast_cache()  # An enclosing autocast would keep its casts of the earlier weights.
        for module in self.modules.values():
            _disable_sync(module)
        result: object = self._loss()
        if not isinstance(result, Tensor):
            hint = "; leave out .item()" if isinstance(result, float) else ""
            raise TypeError(f"loss must return a tensor, but it returned {type(result).__name__}{hint}")
        if result.numel() != 1:
            shape = list(result.shape)
            raise ValueError(f"loss must return a scalar, but its result has shape {shape}; take its mean or sum")
        if not result.is_floating_point():
            raise TypeError(f"loss must return a floating-point tensor, but its result is {result.dtype}")
        return result

    def explore(self) -> Tensor:
        """Evaluate the loss for the first time, and remember the other modules and leaves that it uses."""

        def called(module: nn.Module, _: object) -> None:
            self.modules[id(module)] = module
            self.snapshot.add(module)
            _disable_sync(module)

        start = values.next_sequence_number()
        with warnings.catch_warnings(), eager(), nn.modules.module.register_module_forward_pre_hook(called):
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
            result = self.evaluate()
        nodes = graph.walk([result])
        self.snapshot.add(*_leaves(nodes))
        earlier = [node for node in nodes if node._sequence_nr() < start]
        self.shares_graph = bool(earlier)
        own = {id(parameter) for parameter in self.model.parameters()}
        if any(id(leaf) in own for node in earlier for leaf in _leaves([edge for edge, _ in node.next_functions])):
            raise ValueError(f"loss uses a result that the model computed earlier; call the model in it: {EXAMPLE}")
        return result

    def clear_gradients(self) -> None:
        """Keep the check's backward passes from adding to the user's `.grad`, or stepping an optimizer from a hook."""
        for tensor in self.snapshot.tensors:
            if tensor.is_leaf:
                tensor.grad = None
                (tensor._post_accumulate_grad_hooks or {}).clear()


@contextlib.contextmanager
def sandboxed(model: nn.Module, loss: Loss, *more: object) -> Iterator[Sandbox]:
    """Yield a sandbox with gradients enabled, and afterwards restore the model and the objects in `more`."""
    with torch.inference_mode(False), torch.enable_grad():
        _validate(model, loss)
        snapshot = StateSnapshot(model, *more)
        try:
            yield Sandbox(model, loss, snapshot)
        finally:
            snapshot.restore()
            torch.clear_autocast_cache()


def eager() -> contextlib.AbstractContextManager[object]:
    """Return a context that disables `torch.compile`, which would otherwise recompile for each hook and copy."""
    if "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    stance: contextlib.AbstractContextManager[object] = torch.compiler.set_stance("force_eager")
    return stance


def _disable_sync(module: nn.Module) -> None:
    """Keep DDP from synchronising, as `no_sync()` does, because the other ranks may not be running the check."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        module.require_backward_grad_sync = module.require_forward_param_sync = False


def _validate(model: object, loss: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not callable(loss):
        kind = "a tensor that is computed already" if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(f"loss must be a function that computes the loss, such as {EXAMPLE}, not {kind}")
    if needed := required_arguments(loss.forward if isinstance(loss, nn.Module) else loss):
        raise TypeError(f"loss must take no arguments, but it needs {', '.join(needed)}; pass {EXAMPLE}")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} is not initialised yet; run the model once before the check")
    for name, tensor in model.named_parameters():
        if tensor.requires_grad and not values.has_plain_storage(tensor):
            raise ValueError(f"{name} is sharded, sparse or on the meta device, so it could not be restored afterwards")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        cause = "it has no parameters" if next(model.parameters(), None) is None else "all have requires_grad=False"
        raise ValueError(f"the model has no trainable parameters: {cause}")


def required_arguments(function: Callable[..., object]) -> list[str]:
    try:
        arguments = inspect.signature(function).parameters.values()
    except ValueError:  # A built-in may have no signature.
        return []
    return [a.name for a in arguments if a.default is a.empty and a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)]


def _leaves(nodes: list[Any]) -> list[Tensor]:
    return [node.variable for node in nodes if node is not None and node.name() == "torch::autograd::AccumulateGrad"]


def _referred_to_by(loss: Loss) -> list[object]:
    """Return the generators that `loss` names, and its batch tensors, which an in-place layer may overwrite."""
    if not inspect.isfunction(loss):
        return []
    named = [loss.__globals__.get(name) for name in loss.__code__.co_names]
    for cell in loss.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            named.append(cell.cell_contents)
    tensors = [item for item in named if isinstance(item, Tensor) and values.has_plain_storage(item)]
    batch = [tensor for tensor in tensors if tensor.untyped_storage().nbytes() <= MAX_BATCH_BYTES]
    return [*batch, *(item for item in named if isinstance(item, torch.Generator))]
