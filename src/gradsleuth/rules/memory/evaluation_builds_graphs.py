"""An evaluation builds graphs that no backward pass uses.

`eval()` does not switch gradients off. Each call of the model saves its activations, and they stay alive for as long as
any result is kept. The finding is a warning if four or more graphs pile up to 1 MB, or if one graph takes 32 MB and
twice as much as a training step's graph. Otherwise it is a note.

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

from gradsleuth.analysis.code import naming
from gradsleuth.facts import units
from gradsleuth.facts.data.batches import Batch
from gradsleuth.facts.memory.retention import UnusedGraphs
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Component, Rule, Severity, Site, on
from gradsleuth.rules.memory import holders

MIN_GRAPHS_ALIVE = 4  # This many graphs alive at once are piling up. A loop that rebinds its variable keeps two.
NOTE_BYTES = 256_000  # Smaller graphs cost nothing that a user would notice.
LARGE_BYTES = 32 * holders.MEGABYTE


class EvaluationBuildsGraphs(Rule):
    name = "memory/evaluation-builds-graphs"
    examines = "call of a model"
    if_absent = "the program calls no nn.Module that has parameters"
    uses = (Component.HEAP_SCAN,)
    explains = ("memory/graphs-kept", "memory/growth", "memory/view-pins-storage")

    def start(self) -> None:
        self._worst = BoundedDict[Site | None, tuple[bool, int]](lambda: (False, 0))

    def why_not_checked(self) -> str | None:
        hidden = self.run.compiled and not self.run.training_batches
        return wording.hidden_by_compilation(self.run.compiled_at) if hidden else None

    @on(Batch)
    def on_batch(self, _: Batch) -> None:
        self.examined()

    @on(UnusedGraphs)
    def on_unused_graphs(self, fact: UnusedGraphs) -> None:
        at, held = fact.stack[0] if fact.stack else None, fact.size * fact.alive
        if fact.used:
            self.withdraw(at)
            self._worst.pop(at, None)
            return
        many = fact.alive >= MIN_GRAPHS_ALIVE
        outsized = fact.size >= max(LARGE_BYTES, 2 * fact.training_size) and fact.training_size > 0
        if held < NOTE_BYTES or (fact.training and not (many or outsized)):
            return  # One graph in train mode is the usual price of `model(x).detach()`.
        evaluates = not fact.training or naming.held_out_name(fact.stack, None) is not None
        # If no other call is trained on either, the graphs may still be waiting for the first backward pass.
        piles_up = many and held >= (holders.MEGABYTE if evaluates or fact.training_size else LARGE_BYTES)
        is_huge = outsized and evaluates
        if (piles_up or is_huge, held) < self._worst[at]:  # The line has several callers, and the worst is reported.
            return
        self._worst[at] = (piles_up or is_huge, held)
        stored_at, related = holders.lines(fact.holder, fact.files) if fact.holder else (None, [])
        calls = "the call" if fact.calls == 1 else f"any of the {fact.calls:,} observed calls"
        details = [f"no backward pass has reached {calls} from this line"]
        if fact.alive >= MIN_GRAPHS_ALIVE:
            through = f", through {fact.holder.example}" if fact.holder else ""
            details.append(f"{fact.alive:,} graphs, {units.size(held)} in all, were alive at once{through}")
        elif fact.training_size:
            details.append(f"a training step's graph takes {units.size(fact.training_size)}")
        callers = [(site, "called from here") for site in fact.stack[1:2]]
        self.report(
            Severity.WARNING if piles_up or is_huge else Severity.NOTE,
            f"{fact.model} runs with gradients on, and builds {units.size(fact.size)} of unused graph",
            at=at,
            fix="run this call under torch.no_grad() or torch.inference_mode()",
            related=[(stored_at, "the graph is kept here"), *related[:1], *callers],
            subjects=[holders.name(fact.holder)] if fact.holder else (),
            details=details,
            evidence={"calls": fact.calls, "graphs_alive": fact.alive, "bytes_a_call": fact.size},
        )
