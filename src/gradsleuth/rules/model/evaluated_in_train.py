"""A model is evaluated in train mode, so dropout is on and batch statistics come from the test batch.

The metric is noisy and too low, and the test data leaks into the running statistics. The rule does not report sampling,
Monte Carlo dropout, recalibration of the statistics, or a second call on the training batch.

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

from weakref import WeakSet

from gradsleuth.analysis.graph import evaluations, paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.batches import Batch, Model, TrainingBatch
from gradsleuth.facts.requests import TapeEvaluation
from gradsleuth.facts.tape import Evaluation, Operator
from gradsleuth.rules.base import BoundedDict, Rule, Severity, Site, on

TAPES_PER_LINE = 2  # The rule requests this many evaluation tapes for the calls on one line.
MAX_TAPES = 12  # The rule requests at most this many evaluation tapes in all.
STREAK = 2  # A call is a part of training once it has repeated on this many steps in a row, each time with new inputs.


class EvaluatedInTrain(Rule):
    name = "model/evaluated-in-train"
    needs_tapes = 1
    needs_batches = 1

    def start(self) -> None:
        self._mode_sensitive: WeakSet[Model] = WeakSet()
        """The models that drew dropout masks or computed batch statistics on a tape."""
        self._tapes: BoundedDict[tuple[Site, ...], int] = BoundedDict(int)
        self._latest: BoundedDict[tuple[Site, ...], tuple[int, int | None, int]] = BoundedDict(lambda: (-2, None, 0))
        """For each call stack, the step and the input digest of its latest call, and the length of its streak."""
        self._trained_on: set[int | None] | None = None

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        for call in paths.training_calls(flow):
            if call.batch is not None and any(_depends_on_mode(flow.operators[i]) for i in call.operators):
                self._mode_sensitive.add(call.batch.model)

    @on(TrainingBatch)
    def on_training_batch(self, training_batch: TrainingBatch) -> None:
        self._trained_on = {batch.digest for batch in training_batch.batches}

    @on(Batch)
    def on_batch(self, batch: Batch) -> None:
        if batch.grad_enabled or not batch.mode.training or self._trained_on is None or self._is_in_training(batch):
            return
        sensitive = batch.model in self._mode_sensitive or any(layer.training for layer in batch.layers)
        fresh = batch.digest is None or batch.digest not in self._trained_on
        if sensitive and fresh and self._tapes[batch.stack] < TAPES_PER_LINE and sum(self._tapes.values()) < MAX_TAPES:
            self._tapes[batch.stack] += 1
            self.send(TapeEvaluation())

    def _is_in_training(self, batch: Batch) -> bool:
        """Return whether the call runs on step after step with new inputs, as a teacher or a pseudo-labeller does."""
        step, digest, streak = self._latest[batch.stack]
        if step != batch.step:
            streak = streak + 1 if (step + 1 == batch.step and digest != batch.digest) or streak >= STREAK else 0
            self._latest[batch.stack] = (batch.step, batch.digest, streak)
        if streak >= STREAK:
            self.withdraw(batch.site)
        return streak >= STREAK

    @on(Evaluation)
    def on_evaluation(self, evaluation: Evaluation) -> None:
        batch = evaluation.call.batch
        if batch is None or batch.grad_enabled or not batch.mode.training or self.has_reported(batch.site):
            return
        layer = next((o for o in evaluations.model_operators(evaluation) if _depends_on_mode(o)), None)
        score = evaluations.scoring_operator(evaluation)
        if layer is None or score is None or evaluations.is_repeated(evaluation) or evaluations.asks_for_train(batch):
            return
        effect = "dropout is on" if layer.draw is not None else "it normalises by the test batch's own statistics"
        self.report(
            Severity.WARNING,
            f"{batch.model.name} is evaluated in train mode, so {effect}",
            at=batch.site,
            fix="call eval() on the model before this, and train() afterwards; no_grad() does not change the mode",
            related=[(score.site, "the output is scored here"), *((s, "called from here") for s in batch.stack[1:2])],
            details=[f"{layer.module or 'a layer'} ran in train mode, without gradients, after step {batch.step}"],
            evidence={"layer": layer.module, "step": batch.step},
        )


def _depends_on_mode(operator: Operator) -> bool:
    """Return whether the operator is a dropout or a batch normalisation that runs in train mode."""
    layer = operator.within
    if layer is None or not layer.training:
        return False
    if operator.draw is not None:
        return operator.function is not None or layer.kind in ("MultiheadAttention", "LSTM", "GRU", "RNN")
    return "batch_norm" in operator.name and "BatchNorm" in layer.kind and len(operator.inputs) > 3
