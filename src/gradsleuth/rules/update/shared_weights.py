"""A supposed copy of the weights shares its memory with the weights that are being trained.

`target = model` copies nothing, and neither does `target_weight.data = weight.data` or
`best = model.state_dict()`. A target network, teacher or best checkpoint made that way changes with every
step.

Self-training and consistency losses use one network as its own teacher on purpose. So one module under two names is a
warning only if it is refreshed from itself, if both calls get the same input and so give the same result, or if the
target is bootstrapped from it, as in Q-learning. Otherwise it is a note.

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

from gradsleuth._weak import WeakSet
from gradsleuth.analysis.code import source
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.loop import WeightsLoaded
from gradsleuth.facts.measurements import MeasuredUpdate
from gradsleuth.facts.tape import ModelCall
from gradsleuth.rules import wording
from gradsleuth.rules.base import Parameter, Rule, Severity, Site, on

MAX_CALLS = 16  # At most this many model calls on a tape are compared, pair by pair.
_SHARPENERS = ("argmax", "max", "topk", "pow", "gt", "ge", "round", "sign")
_COPY_NAME = re.compile(
    r"targ|tgt|teach|ema|old|ref|frozen|fixed|prev|slow|shadow|momentum|anchor|key|_k\b|avg|average", re.IGNORECASE
)


class SharedWeights(Rule):
    name = "update/copy-shares-weights"
    examines = "step with a tape"
    needs_tapes = 1

    def start(self) -> None:
        self._refreshed: WeakSet[Parameter] = WeakSet()
        """The parameters that have been loaded from themselves."""
        self._make_targets: WeakSet[Parameter] = WeakSet()
        """The parameters outside any optimizer that the loss is computed from without gradients."""
        self._warned: set[Site | None] = set()

    @on(WeightsLoaded)
    def on_weights_loaded(self, fact: WeightsLoaded) -> None:
        self._refreshed.update(fact.parameters if fact.onto_itself else ())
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
        # FSDP's flat parameters, and the tensors that a library wraps for its own use, share memory by design.
        aliases = {p: held for p, held in moved.items() if (p.layer or p.made_at) and not (p.sharded or held.sharded)}
        if not aliases:
            return
        first, held = next(iter(aliases.items()))
        files = [site.file for site in (fact.site, first.made_at, fact.optimizer.built_at) if site is not None]
        site = source.rebinding(files) or first.attached_at or first.made_at or fact.site
        distance = fact.changes[held].distance
        is_copy = not self._make_targets.isdisjoint(aliases) or bool(_COPY_NAME.search(first.name + source.line(site)))
        if self._is_news(site, is_copy):
            self.report(
                Severity.WARNING if is_copy else Severity.NOTE,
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
        self.examined()
        fixed_inputs = (value for operator in flow.path if not operator.grad_enabled for value in operator.inputs)
        self._make_targets.update(v.parameter for v in fixed_inputs if v.parameter and not v.parameter.optimizers)
        calls = list({(call.module, call.site): call for call in flow.tape.model_calls}.values())[:MAX_CALLS]
        for fixed, trained in itertools.permutations(calls, 2):
            if fixed.module == trained.module and _is_trained(flow, trained) and _is_target(flow, fixed):
                self._judge_alias(flow, fixed, trained)

    def _judge_alias(self, flow: Flow, fixed: ModelCall, trained: ModelCall) -> None:
        """Report one module under two names. A module that is called by one name was never meant to be a copy."""
        if fixed.site is None:
            return
        trained_names = {source.last_name(call.func) for call in source.calls(trained.site)}
        fixed_names = {source.last_name(call.func) for call in source.calls(fixed.site)} - trained_names
        for alias, original, site in source.aliases(fixed.site.file):
            if alias not in fixed_names or original not in trained_names:
                continue
            parameters = flow.parameters(max(flow.depends.get(index, 0) for index in trained.operators))
            needs_copy = not self._refreshed.isdisjoint(parameters) or _needs_copy(flow, fixed, trained)
            if self._is_news(site, needs_copy):
                self.report(
                    Severity.WARNING if needs_copy else Severity.NOTE,
                    f"{alias} is the same module as {original}, so it moves with every update",
                    at=site,
                    fix=f"make it with copy.deepcopy({original}), and refresh it with load_state_dict()",
                    related=[
                        (fixed.site, f"{alias} computes the targets here"),
                        (trained.site, f"{original} is trained here"),
                    ],
                    parameters=parameters,
                    details=["both calls ran the very same parameters, and both feed the loss"],
                    evidence={"alias": alias, "original": original},
                )

    def _is_news(self, site: Site | None, warns: bool) -> bool:
        """Return whether to report: a line gets one finding, and only a warning may replace its note."""
        is_news = site not in self._warned if warns else not self.has_reported(site)
        if warns:
            self._warned.add(site)
        return is_news


def _needs_copy(flow: Flow, fixed: ModelCall, trained: ModelCall) -> bool:
    """Return whether the target merely repeats the prediction, or is a reward plus the network's own next value."""
    last = max(index for index in fixed.operators if index in flow.feeding)
    onward = [
        flow.operators[index] for index in flow.ahead(last, stop=lambda operator: bool(flow.live[operator.index]))
    ]
    if not any("softmax" in operator.name for operator in onward):
        sums = (operator for operator in onward if operator.name.rstrip("_") in ("add", "addcmul"))
        if any(len(each.inputs) == 1 or not all(map(flow.depends_of, each.inputs)) for each in sums):
            return True
    is_random = any(flow.operators[index].draw is not None for index in (*fixed.operators, *trained.operators))
    # Hard or sharpened pseudo-labels differ from the prediction that they come from.
    reshaped = any(each.name in _SHARPENERS for each in onward)
    return _inputs(flow, fixed) == _inputs(flow, trained) and not is_random and not reshaped


def _inputs(flow: Flow, call: ModelCall) -> set[tuple[int | None, int, tuple[int, ...]]]:
    """Return the storage, offset and shape of each tensor that the call reads and does not compute itself."""
    values = (value for index in call.operators for value in flow.operators[index].inputs)
    return {(v.storage, v.offset, v.shape) for v in values if flow.producer(v) not in call.operators}


def _is_trained(flow: Flow, call: ModelCall) -> bool:
    return call.grad_enabled and any(flow.operators[i].sequence in flow.node_sequences for i in call.operators)


def _is_target(flow: Flow, call: ModelCall) -> bool:
    return not _is_trained(flow, call) and any(index in flow.feeding for index in call.operators)
