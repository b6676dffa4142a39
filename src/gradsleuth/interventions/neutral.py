"""Take out of a step what makes a sample's result depend, on purpose, on its place in the batch or on the others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from gradsleuth.capture.core.patches import argument

Statistics = dict[tuple[int, int], tuple[Tensor, Tensor]]

_NORMAL_DRAW = 0.5  # Every normal draw becomes this many deviations above its mean. Zero would hide a scale.


class FixedBatchStatistics(TorchFunctionMode):
    """Batch normalisation uses the statistics of the first batch that it is given here, as constants."""

    def __init__(self, statistics: Statistics) -> None:
        super().__init__()
        self._statistics = statistics

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        given, kwargs = list(args), kwargs or {}
        if function is not functional.batch_norm or not argument(given, kwargs, 5, "training"):
            return function(*args, **kwargs)
        inputs, weight, bias = given[0], argument(given, kwargs, 3, "weight"), argument(given, kwargs, 4, "bias")
        running = argument(given, kwargs, 1, "running_mean")
        key = (id(weight if running is None else running), inputs.shape[1])
        if key not in self._statistics:
            others = [axis for axis in range(inputs.ndim) if axis != 1]
            variance, mean = torch.var_mean(inputs.detach().float(), others, correction=0)
            dtype = next(each.dtype for each in (running, weight, inputs) if each is not None)
            self._statistics[key] = mean.to(dtype), variance.to(dtype)
        return function(inputs, *self._statistics[key], weight, bias, eps=argument(given, kwargs, 7, "eps") or 1e-5)


class ConstantDraws(TorchDispatchMode):
    """Every random operator gives one constant, so that its result does not move with the rows or the padding."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.unchanged: list[str] = []
        """The random operators that ran as they are, since no constant is known for them."""

    def __torch_dispatch__(self, operator: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if torch.Tag.nondeterministic_seeded not in operator.tags and "dropout" not in str(operator._schema):
            return operator(*args, **kwargs)
        given = {each.name: value for each, value in zip(operator._schema.arguments, args, strict=False)} | kwargs
        rates = [each.name for each in operator._schema.arguments if each.name in ("dropout", "dropout_p")]
        name = operator.overloadpacket.__name__.removesuffix("_").removesuffix("_like")
        if rates or "dropout" in name:
            changed = {key: 0.0 if key in (*rates, "p") else value for key, value in given.items()}
            changed |= {"scale": 1.0} if name == "native_dropout_backward" else {}
            positional = list(changed.values())[: len(args)]
            return operator(*positional, **{key: changed[key] for key in kwargs})
        result = operator(*args, **kwargs)
        constant = _constant(name, given, result)
        if constant is None:
            self.unchanged.append(name)
        else:
            result.copy_(torch.as_tensor(constant))
        return result


def _constant(name: str, given: dict[str, Any], result: Any) -> Any:
    if name in ("bernoulli", "exponential"):
        return 1
    if name in ("rand", "uniform"):
        return (given.get("from", 0.0) + given.get("to", 1.0)) / 2
    if name in ("randn", "normal"):
        return given.get("mean", 0.0) + _NORMAL_DRAW * given.get("std", 1.0)
    if name in ("randint", "random"):
        return (given.get("low", given.get("from", 0)) + (given.get("high") or given.get("to") or 0)) // 2
    if name == "randperm":
        return torch.arange(len(result))
    if name == "multinomial":
        return given["self"].argmax(-1, keepdim=True)
    return None
