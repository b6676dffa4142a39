"""Find where a forward pass draws a latent variable, as in `mean + std * torch.randn_like(std)`."""

from gradsleuth.analysis.graph.flow import Flow

_DRAWS = ("randn", "normal", "rand", "uniform", "exponential")
_KEEPS_NOISE = frozenset({"mul", "div", "log", "neg", "clamp", "clamp_min", "clone", "_to_copy"})


def additions(flow: Flow) -> set[int]:
    """Return the indices of the operators that add continuous random noise to a result of trained parameters."""
    noise: set[int] = set()
    found: set[int] = set()
    for operator in flow.path:
        name, noisy = operator.name.rstrip("_"), not noise.isdisjoint(flow.parents[operator.index])
        if operator.draw is not None and name.removesuffix("_like") in _DRAWS:
            noise.add(operator.index)
        elif noisy and name in ("add", "sub", "addcmul") and flow.depends[operator.index]:
            found.add(operator.index)
        elif noisy and (operator.is_view or name in _KEEPS_NOISE or name == "add"):
            noise.add(operator.index)
    return found
