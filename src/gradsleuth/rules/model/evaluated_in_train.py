"""A model is scored while in train mode, so dropout is on and batch statistics come from the test batch.

The metric is noisy and too low, and the test data leaks into the running statistics. Sampling, Monte Carlo dropout,
recalibrating statistics, and a second look at the training batch are left alone.

Bad:

    model.insert(2, nn.Dropout(0.5))
    for x, y in batches[:30]:
        train_on(x, y)
    with torch.no_grad():
        accuracy = (model(inputs[480:]).argmax(1) == labels[480:]).float().mean().item()

Good:

    model.insert(2, nn.Dropout(0.5))
    for x, y in batches[:30]:
        train_on(x, y)
    model.eval()
    with torch.no_grad():
        accuracy = (model(inputs[480:]).argmax(1) == labels[480:]).float().mean().item()
"""

from __future__ import annotations

from weakref import WeakSet

from gradsleuth.analysis.graph import evaluations, paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.base import on
from gradsleuth.facts.batches import Batch, Model, TrainingBatch
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.requests import TapeEvaluation
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Evaluation, Operator
from gradsleuth.rules.base import BoundedDict, Rule

LOOKS = 2  # At the calls on one line.
MAX_LOOKS = 12
STREAK = 2


class EvaluatedInTrain(Rule):
    name = "model/evaluated-in-train"
    needs_tapes = 1
    needs_batches = 1

    def start(self) -> None:
        self._modal: WeakSet[Model] = WeakSet()
        """Those whose taped passes drew dropout masks or took batch statistics."""
        self._looks: BoundedDict[tuple[Site, ...], int] = BoundedDict(int)
        self._latest: BoundedDict[tuple[Site, ...], tuple[int, int | None, int]] = BoundedDict(lambda: (-2, None, 0))
        self._trained_on: set[int | None] = set()
        self._seen_training = False

    @on(Flow)
    def taped(self, flow: Flow) -> None:
        for call in paths.training_calls(flow):
            if call.batch is not None and any(_modal_layer(flow.operators[i]) for i in call.operators):
                self._modal.add(call.batch.model)

    @on(TrainingBatch)
    def learnt(self, training_batch: TrainingBatch) -> None:
        self._seen_training, self._trained_on = True, {batch.digest for batch in training_batch.batches}

    @on(Batch)
    def called(self, batch: Batch) -> None:
        if batch.grad_enabled or not batch.mode.training or not self._seen_training:
            return
        if self._is_part_of_training(batch):
            return
        modal = batch.model in self._modal or any(layer.training for layer in batch.layers)
        fresh = batch.digest is None or batch.digest not in self._trained_on
        if modal and fresh and self._looks[batch.stack] < LOOKS and sum(self._looks.values()) < MAX_LOOKS:
            self._looks[batch.stack] += 1
            self.send(TapeEvaluation())

    def _is_part_of_training(self, batch: Batch) -> bool:
        """It runs on step after step with new inputs, as a teacher or a pseudo-labeller does."""
        step, digest, streak = self._latest[batch.stack]
        if step != batch.step:
            streak = streak + 1 if (step + 1 == batch.step and digest != batch.digest) or streak >= STREAK else 0
            self._latest[batch.stack] = (batch.step, batch.digest, streak)
        if streak >= STREAK:
            self.withdraw(batch.site)
        return streak >= STREAK

    @on(Evaluation)
    def evaluated(self, evaluation: Evaluation) -> None:
        batch = evaluation.call.batch
        if batch is None or batch.grad_enabled or not batch.mode.training or self.has_reported(batch.site):
            return
        modal = next((o for o in evaluations.inside(evaluation) if _modal_layer(o)), None)
        score = evaluations.score(evaluation)
        if modal is None or score is None or evaluations.is_repeated(evaluation) or evaluations.asks_for_train(batch):
            return
        effect = "dropout is on" if modal.draw is not None else "it normalises by the test batch's own statistics"
        self.report(
            Severity.WARNING,
            f"{batch.model.name} is scored in train mode, so {effect}",
            at=batch.site,
            fix="call eval() on the model before this, and train() afterwards; no_grad() does not change the mode",
            related=[(score.site, "its output is scored here"), *((s, "called from here") for s in batch.stack[1:2])],
            details=[f"{modal.module or 'a layer'} ran in train mode, without gradients, after step {batch.step}"],
            evidence={"layer": modal.module, "step": batch.step},
        )


def _modal_layer(operator: Operator) -> bool:
    layer = operator.within
    if layer is None or not layer.training:
        return False
    if operator.draw is not None:
        return operator.function is not None or layer.kind in ("MultiheadAttention", "LSTM", "GRU", "RNN")
    return "batch_norm" in operator.name and "BatchNorm" in layer.kind and len(operator.inputs) > 3
