"""Remember the line that built each module, to show in the place of a line such as `trainer.train()`."""

from __future__ import annotations

from typing import Any

from torch import nn

from gradsleuth.analysis.code import frameworks
from gradsleuth.capture.core.frames import construction_site
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import Patches
from gradsleuth.facts.subjects import Site
from gradsleuth.interventions.operators import TracedOperator


class Origins:
    def __init__(self) -> None:
        self._sites: IdentityMap[nn.Module, Site | None] = IdentityMap()
        self.placed: set[Site] = set()
        """The lines that have been given in the place of a framework's."""

    def install(self, patches: Patches) -> None:
        patches.observe(nn.Module, "__init__", self._on_build)

    def site_of(self, module: nn.Module) -> Site | None:
        return self._sites.get(module)

    def place(self, backward_at: Site | None, operator: TracedOperator) -> Site | None:
        """Return the operator's line or, if a framework ran it with none of the user's code, that of its layer."""
        if operator.site != backward_at or not frameworks.starts_framework(operator.site, backward_at):
            return operator.site
        sites = (self._sites.get(module) for module in reversed(operator.modules))
        site = next((each for each in sites if each not in (None, backward_at)), None)
        self.placed |= {site} if site is not None else set()
        return site or operator.site

    def _on_build(self, args: list[Any], _: dict[str, Any]) -> None:
        self._sites.set(args[0], construction_site(args[0]))
