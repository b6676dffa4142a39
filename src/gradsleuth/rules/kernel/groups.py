"""The base class of the kernel rules that judge only one group of calls."""

from typing import ClassVar

from gradsleuth.facts.kernels import CallGroup
from gradsleuth.facts.units import counted
from gradsleuth.rules.base import Component, Rule


class GroupRule(Rule):
    """The rule does not apply if no call of its group was seen, and has passed only if every kind was checked."""

    group: ClassVar[CallGroup]
    uses = (Component.KERNEL_AUDIT,)
    needs_audit = True

    def why_not_checked(self) -> str | None:
        kinds = self.run.audit.groups[self.group]
        if reason := super().why_not_checked():
            return reason
        if unchecked := len(kinds) - sum(kinds.values()):
            return (
                f"{unchecked} of {counted(len(kinds), f'kind of {self.group.value}')} had no reference, "
                "or exceeded the audit's limits of size or time; --audit all raises the limits"
            )
        return None

    def why_passed(self) -> str | None:
        kinds = self.run.audit.groups[self.group]
        return f"audited {counted(len(kinds), f'kind of {self.group.value}')}" if kinds else None
