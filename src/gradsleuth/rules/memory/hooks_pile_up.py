"""A hook is registered again and again on the same object, and never removed.

Every copy of the hook runs on every call. Steps get slower, a hook that changes a gradient changes it many times, and
whatever the hooks collect stays alive. The finding is a note from 4 hooks. It is a warning from 12 hooks, or from 6
forward hooks, unless they are added several steps apart and have a mask at hand, as in rounds of pruning.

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

from gradsleuth.facts.memory.retention import RepeatedHooks
from gradsleuth.rules.base import Component, Rule, Severity, on

WARNING_OCCASIONS = 12  # The stages or tasks of a run may each add a gradient hook, but fewer times.
FORWARD_WARNING_OCCASIONS = 6  # A forward hook mostly collects results, so one for each epoch is already a fault.


class HooksPileUp(Rule):
    name = "memory/hooks-pile-up"
    counts_epochs = True
    uses = (Component.HOOKS,)
    explains = ("memory/graphs-kept", "memory/growth", "memory/view-pins-storage")

    def why_passed(self) -> str | None:
        return "no line kept adding hooks to one module or tensor"

    @on(RepeatedHooks)
    def on_repeated_hooks(self, fact: RepeatedHooks) -> None:
        enough = FORWARD_WARNING_OCCASIONS if fact.method == "register_forward_hook" else WARNING_OCCASIONS
        callers = [(site, "called from here") for site in fact.stack[1:3]]
        self.report(
            Severity.WARNING if fact.occasions >= enough and not fact.masks_by_round else Severity.NOTE,
            f"{fact.method}() has put {fact.hooks:,} copies of the same hook on {fact.owner}",
            at=fact.stack[0],
            fix="register the hook once, before the loop, or call remove() on the returned handle",
            related=[*callers[:1], (fact.hook_at, "the hook is defined here"), *callers[1:]],
            details=["the copies were added during the run, none has been removed, and all of them run on each call"],
            evidence={"hooks": fact.hooks, "owner": fact.owner},
        )
