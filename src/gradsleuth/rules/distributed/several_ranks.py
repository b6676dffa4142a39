"""The base classes of the rules that apply only to a job with several ranks."""

from gradsleuth.facts.fsdp import Wrapped, WrapRefused
from gradsleuth.rules.base import Component, Rule, on


class RankRule(Rule):
    def why_not_applicable(self) -> str | None:
        return "the program is not one of several ranks in a process group" if self.run.ranks.world < 2 else None


class WrappingRule(RankRule):
    """A rule about how FSDP divides a model into units."""

    uses = (Component.FSDP_WRAPPING,)
    examines = "call of FullyShardedDataParallel"
    if_absent = "the program does not call FullyShardedDataParallel"

    @on(Wrapped, WrapRefused)
    def count_call(self, _: Wrapped | WrapRefused) -> None:
        self.examined()
