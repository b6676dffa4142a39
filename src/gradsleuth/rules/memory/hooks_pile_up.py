"""A hook is registered again and again on the same object, and never removed.

Every one of them runs on every call, so steps get slower, a hook that changes a gradient changes it many times, and
whatever the hooks collect stays alive. This is a note from 4 hooks, and a warning from 12, or 6 forward hooks.

Bad:

    for x, y in batches:
        model[1].register_forward_hook(lambda layer, given, output: None)
        train_on(x, y)

Good:

    for x, y in batches:
        handle = model[1].register_forward_hook(lambda layer, given, output: None)
        train_on(x, y)
        handle.remove()
"""

from __future__ import annotations

from gradsleuth.facts.base import on
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.retention import RepeatedHooks
from gradsleuth.rules.base import Rule

OCCASIONS = 12  # Rounds of pruning or a sequence of tasks may each add a mask, and are fewer.
FORWARD_OCCASIONS = 6  # A forward hook is no mask, so one for each epoch is enough.


class HooksPileUp(Rule):
    name = "memory/hooks-pile-up"
    uses = (Component.HOOKS,)
    explains = ("memory/graphs-kept", "memory/growth", "memory/view-pins-storage")

    @on(RepeatedHooks)
    def piled(self, fact: RepeatedHooks) -> None:
        enough = FORWARD_OCCASIONS if fact.method == "register_forward_hook" else OCCASIONS
        callers = [(site, "called from here") for site in fact.stack[1:3]]
        self.report(
            Severity.WARNING if fact.occasions >= enough else Severity.NOTE,
            f"{fact.method}() has put {fact.hooks:,} copies of the same hook on {fact.owner}",
            at=fact.stack[0],
            fix="register it once, before the loop, or call remove() on the handle that it returns",
            related=[*callers[:1], (fact.hook_at, "the hook"), *callers[1:]],
            details=["they were added as the run went on, none has been removed, and all of them run each time"],
            evidence={"hooks": fact.hooks, "owner": fact.owner},
        )
