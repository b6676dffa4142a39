"""The importance ratio of PPO or GRPO is not 1 before any update.

On the first pass over a fresh rollout, the policy is the one that made it, so the new and old log-probabilities must
be equal. If they are computed differently, the clipping acts on that difference and biases every update. The finding is
a warning if the cause is measured: the logits are scaled differently, as by a temperature on one side only, or dropout
or batch statistics change them. Otherwise it is a note, since padding that is masked later need not have a ratio of 1.

The rule judges only a ratio that is clipped on both sides of 1, for a model that has sampled since its latest update.
It therefore leaves alone later epochs on one rollout, logged data, and off-policy corrections such as V-trace.

Bad:

    for x, y in batches[:8]:
        with torch.no_grad():
            scores = (model(x) / 0.5).log_softmax(1)
            action = scores.exp().multinomial(1)
        ratio = (model(x).log_softmax(1) - scores).gather(1, action).exp()
        advantage = (action == y[:, None]).float() - 0.5
        optimizer.zero_grad()
        torch.max(-ratio * advantage, -ratio.clamp(0.8, 1.2) * advantage).mean().backward()
        optimizer.step()

Good:

    for x, y in batches[:8]:
        with torch.no_grad():
            scores = (model(x) / 0.5).log_softmax(1)
            action = scores.exp().multinomial(1)
        ratio = ((model(x) / 0.5).log_softmax(1) - scores).gather(1, action).exp()
        advantage = (action == y[:, None]).float() - 0.5
        optimizer.zero_grad()
        torch.max(-ratio * advantage, -ratio.clamp(0.8, 1.2) * advantage).mean().backward()
        optimizer.step()
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gradsleuth.analysis.graph import references
from gradsleuth.analysis.graph.flow import SAMPLERS, Flow
from gradsleuth.analysis.graph.references import ReferencePair
from gradsleuth.facts.data.batches import Batch, Model
from gradsleuth.facts.loop import Update
from gradsleuth.facts.requests import TapeEvaluation
from gradsleuth.facts.tape import Evaluation, Extent, Operator, Phase
from gradsleuth.rules import wording
from gradsleuth.rules.base import MAX_MODELS, BoundedDict, FrameworkSetting, Parameter, Rule, Severity, Site, on

ROUNDING = 1e-3  # In float32, two computations of a ratio of 1 stay within this of it.
SAME_SCALE = 0.01  # Two temperatures are the same if they are within this fraction, since some code adds an epsilon.
MIN_SPREAD = 0.1  # If the chosen actions' log-probabilities differ by this much, a temperature shows in the ratio.
MAX_REQUESTS = 4  # This many later calls of the model are taped to see how it samples.

_Scale = tuple[float, Operator]


@dataclass
class _Suspect:
    """A ratio that was not 1 on the first pass after the model had been called without gradients."""

    site: Site | None
    ratio: Extent
    is_clipped: bool
    parameters: list[Parameter]
    scale: _Scale | None
    noise: Operator | None


class ImportanceRatio(Rule):
    name = "loss/importance-ratio"
    examines = "fresh rollout"
    if_absent = "no loss clips an importance ratio"
    framework_settings = (FrameworkSetting.LOSS,)
    needs_tapes = 1

    def start(self) -> None:
        self._called: BoundedDict[Model, None] = BoundedDict(lambda: None, MAX_MODELS)
        """The models that have been called without gradients since their latest update."""
        self._settled: set[Site | None] = set()
        self._same_scale: set[Site | None] = set()
        """The ratios that were 1 for a policy that was not uniform, so that both sides have one temperature."""
        self._suspect: _Suspect | None = None
        self._requests = 0

    @on(Batch)
    def on_batch(self, batch: Batch) -> None:
        if batch.grad_enabled:
            return
        self._called[batch.model] = None
        suspect = self._suspect
        if suspect and self._requests < MAX_REQUESTS and not set(suspect.parameters).isdisjoint(batch.model.parameters):
            self._requests += 1
            self.send(TapeEvaluation())

    @on(Update)
    def on_update(self, fact: Update) -> None:
        for model in list(self._called):
            if any(fact.optimizer in parameter.optimizers for parameter in model.parameters):
                del self._called[model]

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        for comparison, clip in references.clipped_ratios(flow):
            site, ratio = comparison.operator.site, clip.inputs[0].extent
            if site in self._settled or ratio is None or not ratio.finite:
                continue
            parameters = flow.parameters(flow.live_of(comparison.trained))
            if max(1 - ratio.low, ratio.high - 1) <= ROUNDING:
                self.examined(site)
                if len(self._settled) < MAX_MODELS and self.run.updates:  # A new policy may ignore its logits' scale.
                    self._settled.add(site)
                chosen = comparison.trained.extent
                if len(self._same_scale) < MAX_MODELS and chosen and chosen.high - chosen.low >= MIN_SPREAD:
                    self._same_scale.add(site)
                continue
            self.decline(f"the ratio on {wording.line(site)} was not seen on the first pass over a rollout", site)
            on_tape = _is_fresh(flow, comparison)
            if on_tape or any(not set(parameters).isdisjoint(model.parameters) for model in self._called):
                operators = {each.index: each for each in flow.forward}
                is_clipped = ratio.low < clip.numbers[0] or ratio.high > clip.numbers[1]
                scale = references.logit_scale(operators, comparison.trained)
                noise = _noise(flow.operators[i] for i in sorted(flow.behind([comparison.operator.index])))
                self._suspect = _Suspect(site, ratio, is_clipped, parameters, scale, noise)
                if on_tape:
                    old_scale = references.logit_scale(operators, comparison.reference)
                    sampler = _sampler([each for each in flow.forward if flow.depends[each.index]])
                    self._judge(self._suspect, old_scale or _sampling_scale(operators, sampler))

    @on(Evaluation)
    def on_evaluation(self, fact: Evaluation) -> None:
        suspect, batch = self._suspect, fact.call.batch
        if suspect is None or batch is None or set(suspect.parameters).isdisjoint(batch.model.parameters):
            return
        if (sampler := _sampler(fact.operators)) is not None:
            operators = {each.index: each for each in fact.operators}
            self._judge(suspect, _sampling_scale(operators, sampler))

    def _judge(self, suspect: _Suspect, old_scale: _Scale | None) -> None:
        self._suspect, severity, related = None, Severity.WARNING, [(suspect.site, "the ratio is computed here")]
        self.examined(suspect.site)
        if suspect.scale and old_scale and not math.isclose(suspect.scale[0], old_scale[0], rel_tol=SAME_SCALE):
            if suspect.site in self._same_scale:
                return  # That sampling was not for this loss. It may be an evaluation between two epochs.
            old, new = (wording.figure(1 / factor) for factor, _ in (old_scale, suspect.scale))
            cause, at = f": the rollout has a temperature of {old}, and the loss one of {new}", suspect.scale[1].site
            fix = "divide the logits by the same temperature in the rollout and in the loss"
            related.insert(0, (old_scale[1].site, f"the rollout's logits have a temperature of {old} here"))
        elif suspect.noise is not None:
            name = "dropout" if suspect.noise.draw is not None else "batch normalisation"
            cause, at = f": {name} changes the policy from one call to the next", wording.written_at(suspect.noise)
            fix = f"remove the policy's {name}, or keep it in eval mode both for the rollout and for the loss"
        elif suspect.is_clipped:
            severity, cause, at = Severity.NOTE, "", suspect.site
            fix = "unless those elements are masked or off-policy, compute the old and new log-probabilities alike"
        else:
            return
        if len(self._settled) < MAX_MODELS:
            self._settled.add(suspect.site)
        self.report(
            severity,
            f"the importance ratio is not 1 before any update{cause}",
            at=at,
            fix=fix,
            related=related,
            parameters=suspect.parameters,
            details=[f"on the first pass over a rollout, the ratios are {wording.extent(suspect.ratio)}"],
            evidence={"lowest": suspect.ratio.low, "highest": suspect.ratio.high},
        )


def _is_fresh(flow: Flow, comparison: ReferencePair) -> bool:
    """Return whether this tape has computed the old log-probabilities from the weights as they are now."""
    if not flow.depends_of(comparison.reference) & flow.live_of(comparison.trained):
        return False
    start = min(
        index for index in flow.behind(flow.producers(comparison.reference)) or [0] if flow.depends.get(index, 1)
    )
    return not any(each.phase is Phase.OPTIMIZER for each in flow.operators[start:])


def _noise(operators: Iterable[Operator]) -> Operator | None:
    """Return the first dropout, or batch normalisation in train mode."""
    for each in operators:
        drops = each.name == "native_dropout" or (each.function is not None and "dropout" in each.function.name)
        normalises = "batch_norm" in each.name and each.within is not None and each.within.training
        if (drops and each.draw is not None) or (normalises and each.within and "BatchNorm" in each.within.kind):
            return each
    return None


def _sampler(operators: Sequence[Operator]) -> Operator | None:
    """Return the first operator that draws an action."""
    draws = (each for each in operators if each.draw is not None and each.function is None)
    return next((each for each in draws if each.name.rstrip("_") in SAMPLERS), None)


def _sampling_scale(operators: dict[int, Operator], sampler: Operator | None) -> _Scale | None:
    return references.logit_scale(operators, sampler.inputs[0]) if sampler is not None and sampler.inputs else None
