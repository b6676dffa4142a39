"""A sample is drawn without reparameterisation, and the loss is computed from it.

`torch.normal(mean, std)` and `Distribution.sample()` pass no gradient to the network that computed the
distribution. That network then learns only from other terms, such as a KL divergence or an entropy. Score-function
estimators, which weight the sample's log-probability, are not reported. The finding is a note if the samples may be
negatives: the same loss fits the distribution to data, or gives real values to the layer that reads the samples.

Bad:

    for x, y in batches:
        optimizer.zero_grad()
        mean = model[:2](x)
        code = torch.normal(mean, 0.1)
        (loss_fn(model[2](code), y) + mean.square().mean()).backward()
        optimizer.step()

Good:

    for x, y in batches:
        optimizer.zero_grad()
        mean = model[:2](x)
        code = mean + 0.1 * torch.randn_like(mean)
        (loss_fn(model[2](code), y) + mean.square().mean()).backward()
        optimizer.step()
"""

from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import LAYERS, UNSEEN, Flow, is_distinctive, union
from gradsleuth.facts.tape import Operator
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, PlotKind, Rule, Severity, Site, on

TAPES = 2  # Two tapes are needed, so that a one-off initialisation from samples is not mistaken for the training loop.
MAX_DRAWS = 4  # Lines examined on one tape, with one draw for each. A sequence model repeats the same draw many times.
_PRODUCTS = ("mul", "dot", "mm", "mv", "bmm")


class SamplingBlocksGradient(Rule):
    name = "gradient/sampling-blocks-gradient"
    examines = "sample"
    if_absent = "the loss uses no sample from torch.normal or Normal.sample() whose distribution is trained"
    plots = (PlotKind.GRADIENTS,)
    framework_settings = (FrameworkSetting.LOSS,)
    needs_tapes = TAPES

    def start(self) -> None:
        self._tape_counts: BoundedDict[Site | None, int] = BoundedDict(int)

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        draws = {o.site: o for o in reversed(flow.operators) if o.name == "normal" and o.index in flow.feeding}
        masks = {site: union(flow.live[i] for i in self._sources(flow, draw)) & ~UNSEEN for site, draw in draws.items()}
        trained = [site for site, mask in masks.items() if mask]
        if len(trained) > MAX_DRAWS:
            self.decline(f"samples are drawn on {len(trained)} lines, and only {MAX_DRAWS} of them are examined")
        for site in trained[:MAX_DRAWS]:
            draw, mask = draws[site], masks[site]
            sources = self._sources(flow, draw)
            consumer = self._consuming_layer(flow, draw, sources, mask)
            self.examined()
            if consumer is None:
                continue
            self._tape_counts[site] += 1
            if self._tape_counts[site] == TAPES:
                parameters = flow.parameters(mask)
                self.report(
                    Severity.NOTE if _may_be_negatives(flow, draw, sources, consumer) else Severity.WARNING,
                    f"this sample passes no gradient back to {wording.names(parameters)}",
                    at=site,
                    fix="if the gradient should flow through it, use rsample(), or mean + std * torch.randn_like(std)",
                    related=[(consumer.site, "the loss depends on the sample through this layer")],
                    parameters=parameters,
                    details=[
                        "these parameters set the distribution, and learn only from terms that bypass the sample",
                        "no term weights the sample's log-probability, as a score-function estimator would",
                    ],
                    evidence={"parameters": len(parameters), "deep_steps": TAPES},
                )

    def _sources(self, flow: Flow, draw: Operator) -> set[int]:
        """Return the operators that computed a draw's mean and spread, if the backward pass reached them anyway."""
        found = set()
        for index in flow.parents[draw.index]:
            while flow.operators[index].name == "expand" and flow.parents[index]:
                index = flow.parents[index][0]
            if flow.operators[index].sequence in flow.node_sequences:
                found.add(index)
        return found

    def _consuming_layer(self, flow: Flow, draw: Operator, sources: set[int], mask: int) -> Operator | None:
        """Return the first layer that reads the sample, or None if the loss is a score-function estimator."""

        def subtracts_mean(operator: Operator) -> bool:
            return operator.name in ("sub", "rsub") and not sources.isdisjoint(flow.parents[operator.index])

        ahead = sorted(flow.ahead(draw.index))
        for difference in [index for index in ahead if subtracts_mean(flow.operators[index])][:MAX_DRAWS]:
            behind = flow.behind([difference])
            log_probability = flow.ahead(difference)
            for operator in (flow.operators[index] for index in log_probability):
                weights = [v for v in operator.inputs if log_probability.isdisjoint(flow.producers(v)) and v.shape]
                weights = [v for v in weights if behind.isdisjoint(flow.producers(v))]
                if operator.name in _PRODUCTS and (weights or any(map(is_distinctive, operator.numbers))):
                    return None
        for index in sorted(flow.ahead(draw.index, stop=subtracts_mean)):
            operator = flow.operators[index]
            for value in operator.inputs if operator.grad_enabled else ():
                parents = [flow.operators[parent] for parent in flow.producers(value)]
                layer = value.parameter or next((p.inputs[0].parameter for p in parents if p.name == "t"), None)
                if layer is not None and layer.declared:
                    # Feeding a model its own samples, as scheduled sampling does, needs no gradient.
                    return None if flow.mask([layer]) & mask else operator
        return None


def _may_be_negatives(flow: Flow, draw: Operator, sources: set[int], consumer: Operator) -> bool:
    """Return whether the loss fits the distribution to data, or sets its samples against other values."""
    sampled = flow.ahead(draw.index) | {draw.index}
    weights = {paths.base(flow, value).parameter for value in consumer.inputs if flow.live_of(value)} - {None}
    for operator in flow.path:
        others = [value for value in operator.inputs if sampled.isdisjoint(flow.producers(value))]
        if operator.index in sampled:
            joins_batches = operator.name == "cat" and operator.inputs[0].shape[1:] == operator.outputs[0].shape[1:]
            if joins_batches and others and operator.index in flow.behind([consumer.index]):
                return True
        elif operator.name in LAYERS:
            if any(paths.base(flow, value).parameter in weights for value in others):
                return True
        elif operator.name in ("sub", "rsub", "mse_loss"):
            makers = {
                flow.producer(each) for v in others for each in (v, *(o.inputs[0] for o in paths.views_behind(flow, v)))
            }
            data = [v for v in others if not flow.depends_of(v) and v.extent and v.extent.low < v.extent.high]
            if data and not sources.isdisjoint(makers):
                return True
    return False
