"""Phrases that many findings share."""

from __future__ import annotations

import math
from collections.abc import Iterable

from gradsleuth.analysis.code import hints, source
from gradsleuth.analysis.graph.flow import ESCAPES, Cut, CutKind
from gradsleuth.analysis.loop.progress import LossCurve
from gradsleuth.facts.batches import Task
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.facts.tape import Extent, LayerCall, ModelCall, Operator


def as_written(parameters: Iterable[Parameter]) -> list[Parameter]:
    """In the order of their making, with FSDP's flat parameters taken apart."""
    return sorted((each for parameter in parameters for each in parameter.as_written()), key=lambda p: p.serial)


def names(parameters: Iterable[Parameter]) -> str:
    """Such as "fc.weight and fc.bias", or "fc.weight and 5 more parameters"."""
    ordered = list(dict.fromkeys(p.name for p in as_written(parameters)))
    return " and ".join(ordered) if len(ordered) <= 2 else f"{ordered[0]} and {len(ordered) - 1} more parameters"


def figure(number: float | None) -> str:
    return "unknown" if number is None else f"{number:.3g}"


def total(norms: Iterable[float | None]) -> float:
    return math.hypot(*(norm for norm in norms if norm is not None))


def line(site: Site | None) -> str:
    return f"line {site.line}" if site is not None else "an unknown line"


def culprit(cut: Cut) -> str:
    """What the user wrote that makes the cut."""
    if cut.kind is CutKind.DETACH:
        text = source.line(cut.site)
        spellings = (".detach()", ".data", "torch.tensor(", "Variable(", "Parameter(")
        return next((s.replace("(", "()") if s[-1] == "(" else s for s in spellings if s in text), "a detach")
    return {
        CutKind.NO_GRAD: "running with gradients switched off",
        CutKind.CHECKPOINT: "reentrant checkpointing",
        CutKind.DERIVATIVE: "taking a derivative without create_graph=True",
        CutKind.ESCAPE: ESCAPES.get(cut.name, cut.name),
        CutKind.REWRAP: "copying values into a new tensor",
        CutKind.DISCRETE: f"the non-differentiable result of {_OPERATORS.get(cut.name, cut.name)}",
        CutKind.STAIRCASE: f"{cut.name}(), whose derivative is zero,",
        CutKind.SAMPLE: f"sampling with {cut.name}()",
    }[cut.kind]


_OPERATORS = {
    "_to_copy": "a cast to integers",
    **dict.fromkeys(("gt", "ge", "lt", "le", "eq", "ne"), "a comparison"),
}

REPAIRS = {
    CutKind.DETACH: "use the tensor itself here, and detach only the copy that is logged or stored",
    CutKind.NO_GRAD: "run this part of the forward pass outside no_grad() and inference_mode()",
    CutKind.CHECKPOINT: "pass use_reentrant=False",
    CutKind.DERIVATIVE: "pass create_graph=True, so that the derivative is itself differentiable",
    CutKind.ESCAPE: "keep the value a tensor, and compute with torch operators all the way to the loss",
    CutKind.REWRAP: "combine the tensors with torch.stack() or sum(); torch.tensor() copies only their numbers",
    CutKind.DISCRETE: "compute the loss from the scores or probabilities, or use a soft or straight-through form",
    CutKind.STAIRCASE: "use a smooth form, or pass the gradient straight through: x + (f(x) - x).detach()",
    CutKind.SAMPLE: "reparameterise the draw: rsample(), mean + std * torch.randn_like(std), or gumbel_softmax()",
}

THAW_ADAPTER = "load the adapter with is_trainable=True, and leave it unmerged until the training is over"


def shape(sizes: Iterable[int]) -> str:
    return str(list(sizes))


def extent(found: Extent | None) -> str:
    """Such as "from -1 to 3.2"."""
    if found is None or found.has_nan:
        return "with unknown values" if found is None else "with NaN"
    return (
        f"all {figure(found.low)}" if found.low == found.high else f"from {figure(found.low)} to {figure(found.high)}"
    )


def operator(name: str) -> str:
    """As the user knows it: "softmax" for `_safe_softmax`."""
    name = name.strip("_").removesuffix("_forward").removesuffix("_for_cpu")
    for prefix in ("foreach_", "safe_", "native_", "unsafe_", "linalg_"):
        name = name.removeprefix(prefix)
    return {"addmm": "linear", "mm": "matmul", "bmm": "matmul", "to_copy": "a cast", "rsub": "sub"}.get(name, name)


def written_at(entry: Operator) -> Site | None:
    """The line that builds the layer of PyTorch's that ran this operator, or else the operator's own."""
    layer = entry.within
    return (built_at(layer) if layer is not None and layer.builtin else None) or entry.site


def built_at(layer: LayerCall) -> Site | None:
    """The user's line that names its class, if that is where it was attached to its parent."""
    site = source.construction(layer.attached_at, layer.kind)
    return site if layer.kind in source.line(site) else None


def origins(site: Site | None) -> list[tuple[Site | None, str]]:
    """Where the data that a line passes on is first given its values."""
    return [(each, "the data is prepared here") for each in hints.origins(site)]


def feeders(call: ModelCall) -> list[tuple[Site | None, str]]:
    return [place for site in (call.batch.stack if call.batch else ()) for place in origins(site)][:1]


def guess(course: LossCurve) -> str:
    return "always guessing the " + ("class prior" if course.task is Task.CLASSES else "mean")


def against_guessing(course: LossCurve) -> str:
    return f"the loss is {figure(course.recent)}, where {guess(course)} gives {figure(course.baseline)}"


def size(count: float) -> str:
    """Such as "1.5 MB", in units of 1,024."""
    for unit in ("bytes", "kB", "MB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} GB"


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.2g} ms" if seconds < 0.1 else f"{seconds:.2g} s"
