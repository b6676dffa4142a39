"""A supposed copy of the weights shares its memory with the weights that are being trained.

`target = model` copies nothing, and neither does `target_weight.data = weight.data` or
`best = model.state_dict()`. A target network, teacher or best checkpoint made that way changes with every
step.

Bad:

    best = model.state_dict()
    for x, y in batches:
        train_on(x, y)
    model.load_state_dict(best)

Good:

    best = copy.deepcopy(model.state_dict())
    for x, y in batches:
        train_on(x, y)
    model.load_state_dict(best)
"""

import itertools
import re

from gradsleuth.analysis.code import source
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.loop import WeightsLoaded
from gradsleuth.facts.measurements import MeasuredUpdate
from gradsleuth.facts.tape import ModelCall
from gradsleuth.rules import wording
from gradsleuth.rules.base import Rule, Severity, on

MAX_CALLS = 16  # At most this many model calls on a tape are compared, pair by pair.
_COPY_NAME = re.compile(
    r"targ|tgt|teach|ema|old|ref|frozen|fixed|prev|slow|shadow|momentum|anchor|key|_k\b|avg|average", re.IGNORECASE
)


class SharedWeights(Rule):
    name = "update/copy-shares-weights"
    needs_tapes = 1

    @on(WeightsLoaded)
    def on_weights_loaded(self, fact: WeightsLoaded) -> None:
        if not fact.onto_itself or not fact.updates_since_taken or fact.taken_at in (None, fact.site):
            return
        if any(self.run.histories[parameter].moved for parameter in fact.parameters):
            self.report(
                Severity.ERROR,
                "this state_dict() is not a copy, so loading it later restores nothing",
                at=fact.taken_at,
                fix="take it with copy.deepcopy(model.state_dict())",
                related=[(fact.site, "the weights are loaded onto themselves here")],
                parameters=fact.parameters,
                details=[f"it shares the model's memory, so {fact.updates_since_taken} later updates changed it"],
                evidence={"updates_since": fact.updates_since_taken},
            )

    @on(MeasuredUpdate)
    def on_measured_update(self, fact: MeasuredUpdate) -> None:
        moved = {p: held for p, held in fact.sharing_memory.items() if fact.changes[held].moved}
        aliases = {p: held for p, held in moved.items() if p.model != held.model and (p.layer or p.made_at)}
        aliases = aliases or {p: held for p, held in fact.sharing_memory.items() if _COPY_NAME.search(p.name)}
        if not any(fact.changes[held].moved for held in aliases.values()):
            return
        first, held = next(iter(aliases.items()))
        files = [site.file for site in (fact.site, first.made_at, fact.optimizer.built_at) if site is not None]
        site = source.rebinding(files) or first.attached_at or first.made_at or fact.site
        distance = fact.changes[held].distance
        if not self.has_reported(site):
            self.report(
                Severity.WARNING if _COPY_NAME.search(first.name + source.line(site)) else Severity.NOTE,
                f"the optimizer also moves {wording.names(aliases)}, through memory shared with {held.name}",
                at=site,
                fix="copy the values with copy_() or load_state_dict(), in place of assigning the tensors",
                related=[(fact.site, "this step moves both")],
                parameters=aliases,
                details=[f"no optimizer holds them, and they move by {wording.figure(distance)} per step"],
                evidence={"parameters": len(aliases), "distance": distance},
            )

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        calls = list({(call.module, call.site): call for call in flow.tape.model_calls}.values())[:MAX_CALLS]
        for fixed, trained in itertools.permutations(calls, 2):
            if fixed.module == trained.module and _is_trained(flow, trained) and _is_target(flow, fixed):
                self._judge_names(flow, fixed, trained)

    def _judge_names(self, flow: Flow, fixed: ModelCall, trained: ModelCall) -> None:
        """Report one module under two names, if one name was assigned from the other and sounds like a copy."""
        if fixed.site is None:
            return
        trained_names = {source.last_name(call.func) for call in source.calls(trained.site)}
        fixed_names = {source.last_name(call.func) for call in source.calls(fixed.site)} - trained_names
        for alias, original, site in source.aliases(fixed.site.file):
            is_copy = alias in fixed_names and original in trained_names and _COPY_NAME.search(alias)
            if is_copy and not self.has_reported(site):
                self.report(
                    Severity.WARNING,
                    f"{alias} is the same module as {original}, so it moves with every update",
                    at=site,
                    fix=f"make it with copy.deepcopy({original}), and refresh it with load_state_dict()",
                    related=[
                        (fixed.site, f"{alias} computes the targets here"),
                        (trained.site, f"{original} is trained here"),
                    ],
                    parameters=flow.parameters(max(flow.depends.get(index, 0) for index in trained.operators)),
                    details=["both calls ran the very same parameters, and both feed the loss"],
                    evidence={"alias": alias, "original": original},
                )


def _is_trained(flow: Flow, call: ModelCall) -> bool:
    return call.grad_enabled and any(flow.operators[i].sequence in flow.node_sequences for i in call.operators)


def _is_target(flow: Flow, call: ModelCall) -> bool:
    return not _is_trained(flow, call) and any(index in flow.feeding for index in call.operators)
