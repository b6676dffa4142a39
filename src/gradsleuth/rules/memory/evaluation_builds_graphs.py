"""An evaluation builds graphs that no backward pass uses.

`eval()` does not switch gradients off. Each call saves its activations, and they stay for as long as any result is
kept. This is a warning if several graphs pile up to 1 MB, or if one takes 32 MB and twice what a training step does.
Otherwise it is a note.

Bad:

    for x, y in batches:
        train_on(x, y)
    model.eval()
    total = 0
    for x, y in batches:
        total += loss_fn(model(x.repeat(32, 1)), y.repeat(32))

Good:

    for x, y in batches:
        train_on(x, y)
    model.eval()
    total = 0
    with torch.no_grad():
        for x, y in batches:
            total += loss_fn(model(x.repeat(32, 1)), y.repeat(32))
"""

from __future__ import annotations

from gradsleuth.analysis.code import naming
from gradsleuth.facts.base import on
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.retention import UnusedGraphs
from gradsleuth.facts.subjects import Site
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Rule
from gradsleuth.rules.memory import holders

SEVERAL = 4  # Graphs alive at once. A loop that rebinds its variable keeps two.
NOTE_BYTES = 256 << 10  # A smaller graph costs nothing that anyone would see.
LARGE_BYTES = 32 * holders.MEGABYTE


class EvaluationBuildsGraphs(Rule):
    name = "memory/evaluation-builds-graphs"
    uses = (Component.HEAP_SCAN,)
    explains = ("memory/graphs-kept", "memory/growth", "memory/view-pins-storage")

    def start(self) -> None:
        self._worst = BoundedDict[Site | None, tuple[bool, int]](lambda: (False, 0))

    @on(UnusedGraphs)
    def idle(self, fact: UnusedGraphs) -> None:
        at, held = fact.stack[0] if fact.stack else None, fact.size * fact.alive
        if fact.used:
            self.withdraw(at)
            self._worst.pop(at, None)
            return
        evaluates = not fact.training or naming.held_out_name(fact.stack, None) is not None
        piles = fact.alive >= SEVERAL and held >= (holders.MEGABYTE if evaluates else LARGE_BYTES)
        towers = evaluates and fact.size >= max(LARGE_BYTES, 2 * fact.training_size) and fact.training_size > 0
        if not (piles or towers or (evaluates and held >= NOTE_BYTES)):
            return
        if (piles or towers, held) < self._worst[at]:  # The line has several callers.
            return
        self._worst[at] = (piles or towers, held)
        stored_at, related = holders.lines(fact.holder, fact.files) if fact.holder else (None, [])
        calls = "its call" if fact.calls == 1 else f"any of the {fact.calls:,} calls that were followed"
        details = [f"no backward pass has reached {calls} from this line"]
        if fact.alive >= SEVERAL:
            through = f", through {fact.holder.example}" if fact.holder else ""
            details.append(f"{fact.alive:,} graphs, {wording.size(held)} in all, were alive at once{through}")
        elif fact.training_size:
            details.append(f"a training step's graph takes {wording.size(fact.training_size)}")
        callers = [(site, "called from here") for site in fact.stack[1:2]]
        self.report(
            Severity.WARNING if piles or towers else Severity.NOTE,
            f"{fact.model} runs with gradients on, and builds {wording.size(fact.size)} of graph that nothing uses",
            at=at,
            fix="run it under torch.no_grad() or torch.inference_mode()",
            related=[(stored_at, "the graph is kept here"), *related[:1], *callers],
            parameters=holders.subject(fact.holder) if fact.holder else (),
            details=details,
            evidence={"calls": fact.calls, "graphs_alive": fact.alive, "bytes_a_call": fact.size},
        )
