"""A sample is drawn without reparameterisation, and the loss is computed from it.

`torch.normal(mean, std)` and `Distribution.sample()` pass no gradient to the network that computed the
distribution. That network then learns only from other terms, such as a KL divergence or an entropy. Score-function
estimators, which weight the sample's log-probability, are not reported.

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

from gradsleuth.analysis.graph.flow import UNSEEN, Flow, is_distinctive, union
from gradsleuth.facts.tape import Operator
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, PlotKind, Rule, Severity, Site, on

TAPES = 2  # Two tapes are needed, so that a one-off initialisation from samples is not mistaken for the training loop.
MAX_DRAWS = 4  # Draws examined on one tape. A sequence model repeats the same draw on every time step.
_PRODUCTS = ("mul", "dot", "mm", "mv", "bmm")


class SamplingBlocksGradient(Rule):
    name = "gradient/sampling-blocks-gradient"
    plots = (PlotKind.GRADIENTS,)
    framework_settings = (FrameworkSetting.LOSS,)
    needs_tapes = TAPES

    def start(self) -> None:
        self._tape_counts: BoundedDict[Site | None, int] = BoundedDict(int)

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        draws = {o.site: o for o in reversed(flow.operators) if o.name == "normal" and o.index in flow.feeding}
        for site, draw in list(draws.items())[:MAX_DRAWS]:
            sources = self._sources(flow, draw)
            mask = union(flow.live[index] for index in sources) & ~UNSEEN
            consumer = self._consuming_layer(flow, draw, sources, mask) if mask else None
            if consumer is None:
                continue
            self._tape_counts[site] += 1
            if self._tape_counts[site] == TAPES:
                parameters = flow.parameters(mask)
                self.report(
                    Severity.WARNING,
                    f"this sample passes no gradient back to {wording.names(parameters)}",
                    at=site,
                    fix="use rsample(), or mean + std * torch.randn_like(std)",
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
