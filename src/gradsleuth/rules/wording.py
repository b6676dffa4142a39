"""Format the names, numbers and phrases that many findings share, so that all rules word them alike."""

import math
from collections.abc import Iterable
from pathlib import PurePath

from gradsleuth.analysis.code import hints, source
from gradsleuth.analysis.graph.flow import ESCAPES, Cut, CutKind
from gradsleuth.analysis.loop.progress import LossCurve
from gradsleuth.facts.data.batches import Task
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.facts.tape import Extent, LayerCall, ModelCall, Operator


def as_written(parameters: Iterable[Parameter]) -> list[Parameter]:
    """Return the parameters in the order of their creation, with FSDP's flat parameters split into the user's."""
    return sorted((each for parameter in parameters for each in parameter.as_written()), key=lambda p: p.serial)


def names(parameters: Iterable[Parameter]) -> str:
    """Name the parameters for a message: "fc.weight and fc.bias", or "fc.weight and 5 more parameter tensors"."""
    unique = list(dict.fromkeys(p.name for p in as_written(parameters)))
    return " and ".join(unique) if len(unique) <= 2 else f"{unique[0]} and {len(unique) - 1} more parameter tensors"


def figure(number: float | None) -> str:
    """Format a number with three significant digits, or return "unknown" for None."""
    return "unknown" if number is None else f"{number:.3g}"


def total_norm(norms: Iterable[float | None]) -> float:
    """Return the L2 norm of several tensors together, given the norm of each. Unknown norms are left out."""
    return math.hypot(*(norm for norm in norms if norm is not None))


def line(site: Site | None) -> str:
    """Name a line for a message: "line 12 of train.py", or "line 3 of Cell In[2]" in a notebook."""
    return f"line {site.line} of {source.cell(site.file) or PurePath(site.file).name}" if site else "an unknown line"


def hidden_by_compilation(site: Site | None) -> str:
    called = "" if site is None else f" in the call at {PurePath(site.file).name}:{site.line}"
    return f"torch.compile hid the operators{called}; run once with TORCHDYNAMO_DISABLE=1 to check them"


def describe_cut(cut: Cut) -> str:
    """Describe the code that cuts the gradient, such as ".detach()", in a form that can be a sentence's subject."""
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
        CutKind.DISCRETE: f"the non-differentiable result of {_DISCRETE_OPERATORS.get(cut.name, cut.name)}",
        CutKind.STAIRCASE: f"{cut.name}(), whose derivative is zero,",
        CutKind.SAMPLE: f"sampling with {cut.name}()",
        CutKind.KERNEL: "filling a tensor with a custom kernel, which autograd does not see,",
    }[cut.kind]


_DISCRETE_OPERATORS = {
    "_to_copy": "a cast to integers",
    **dict.fromkeys(("empty", "custom_kernel"), "a custom kernel"),
    **dict.fromkeys(("gt", "ge", "lt", "le", "eq", "ne"), "a comparison"),
}

# The fix to suggest for each kind of cut.
CUT_FIXES = {
    CutKind.DETACH: "use the tensor itself here, and detach only the copy that is logged or stored",
    CutKind.NO_GRAD: "run this part of the forward pass outside no_grad() and inference_mode()",
    CutKind.CHECKPOINT: "pass use_reentrant=False",
    CutKind.DERIVATIVE: "pass create_graph=True, so that the derivative is itself differentiable",
    CutKind.ESCAPE: "keep the value a tensor, and compute with torch operators all the way to the loss",
    CutKind.REWRAP: "combine the tensors with torch.stack() or sum(); torch.tensor() copies only their numbers",
    CutKind.DISCRETE: "compute the loss from the scores or probabilities, or use a soft or straight-through form",
    CutKind.STAIRCASE: "use a smooth form, or pass the gradient straight through: x + (f(x) - x).detach()",
    CutKind.SAMPLE: "reparameterise the draw: rsample(), mean + std * torch.randn_like(std), or gumbel_softmax()",
    CutKind.KERNEL: "call the kernel in a torch.autograd.Function that has a backward",
}

# The fix to suggest when a PEFT adapter was loaded frozen, or was merged.
UNFREEZE_ADAPTER = "load the adapter with is_trainable=True, and leave it unmerged until the training is over"


def shape(sizes: Iterable[int]) -> str:
    """Format a tensor's shape: "[32, 10]"."""
    return str(list(sizes))


def extent(found: Extent | None) -> str:
    """Describe the range of a tensor's values: "from -1 to 3.2", "all 0", "with NaN" or "with unknown values"."""
    if found is None or found.has_nan:
        return "with unknown values" if found is None else "with NaN"
    low, high = figure(found.low), figure(found.high)
    return f"all {low}" if found.low == found.high else f"from {low} to {high}"


def operator(name: str) -> str:
    """Return the name by which a user knows an ATen operator: "softmax" for `_safe_softmax`."""
    name = name.strip("_").removesuffix("_forward").removesuffix("_for_cpu")
    for prefix in ("foreach_", "safe_", "native_", "unsafe_", "linalg_"):
        name = name.removeprefix(prefix)
    known = {"addmm": "linear", "mm": "matmul", "bmm": "matmul", "to_copy": "a cast", "rsub": "sub", "cudnn_rnn": "rnn"}
    return known.get(name, name)


def written_at(entry: Operator) -> Site | None:
    """Return the line that constructs the built-in layer that ran this operator, or else the operator's own line."""
    layer = entry.within
    return (built_at(layer) if layer is not None and layer.builtin else None) or entry.site


def built_at(layer: LayerCall) -> Site | None:
    """Return the line that constructs the layer, or None if that is not where it was attached to its parent."""
    site = source.construction(layer.attached_at, layer.kind)
    return site if layer.kind in source.line(site) else None


def data_origins(site: Site | None) -> list[tuple[Site | None, str]]:
    """Return the line that turns the data used at `site` into tensors or scales it, as a finding's `related` list."""
    return [(each, "the data is prepared here") for each in hints.origins(site)]


def input_origins(call: ModelCall) -> list[tuple[Site | None, str]]:
    """Return the line that prepares the input of a model call, as a finding's `related` list."""
    return [place for site in (call.batch.stack if call.batch else ()) for place in data_origins(site)][:1]


def guess(curve: LossCurve) -> str:
    """Describe the constant prediction with which the loss is compared: "always guessing the mean"."""
    if curve.latest is not None and curve.latest.ranks_pairs:
        return "preferring neither of each pair"
    return "always guessing the " + ("class prior" if curve.task is Task.CLASSES else "mean")


def against_guessing(curve: LossCurve) -> str:
    """Return a clause that compares the recent loss with the loss of the best constant prediction."""
    return f"the loss is {figure(curve.recent)}, where {guess(curve)} gives {figure(curve.baseline)}"


def duration(seconds: float) -> str:
    """Format a time with two significant digits: "12 ms" or "1.5 s"."""
    return f"{seconds * 1000:.2g} ms" if seconds < 0.1 else f"{seconds:.2g} s"
