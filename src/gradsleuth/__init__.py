"""gradsleuth tells you why your PyTorch training is silently wrong."""

import importlib

from gradsleuth import _imports
from gradsleuth._version import __version__

_imports.install()
TYPE_CHECKING = False  # Importing `typing` here could run a file of the user's with that name.

__all__ = ["Finding", "FsdpPlan", "Watch", "__version__", "check_gradients", "check_overfit", "fsdp_plan", "watch"]

# Each public name is loaded from its module on first use, since pytest imports this package for every suite.
_MODULES = {
    "Finding": "facts.findings",
    "FsdpPlan": "api.fsdp_plan",
    "Watch": "api.watch",
    "check_gradients": "api.checks",
    "check_overfit": "api.checks",
    "fsdp_plan": "api.checks",
    "watch": "api.watch",
}

if TYPE_CHECKING:
    from gradsleuth.api.checks import check_gradients, check_overfit, fsdp_plan
    from gradsleuth.api.fsdp_plan import FsdpPlan
    from gradsleuth.api.watch import Watch, watch
    from gradsleuth.facts.findings import Finding
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'gradsleuth' has no attribute '{name}'")
        return getattr(importlib.import_module(f"gradsleuth.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


def load_ipython_extension(shell: object) -> None:
    """Add the `%%gradsleuth` cell magic. IPython calls this for `%load_ext gradsleuth`."""
    importlib.import_module("gradsleuth.api.magic").register(shell)
