"""A model is trained while in eval mode, so its dropout is off and its batch statistics are fixed.

Either `train()` is not called again after a validation, or a library function such as `from_pretrained` returned the
model in eval mode. The finding is a note if the program itself puts the model in eval mode as it sets the training up,
since it may mean to. The rule does not report frozen parts, or single layers that are set to eval mode.

Bad:

    model.insert(2, nn.Dropout(0.2))
    for epoch in range(2):
        for x, y in batches:
            train_on(x, y)
        model.eval()
        with torch.no_grad():
            model(torch.randn(50, 8))

Good:

    model.insert(2, nn.Dropout(0.2))
    for epoch in range(2):
        model.train()
        for x, y in batches:
            train_on(x, y)
        model.eval()
        with torch.no_grad():
            model(torch.randn(50, 8))
"""

import re

from gradsleuth._weak import WeakKeyDictionary, WeakSet
from gradsleuth.analysis.code import naming, source
from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.data.batches import Batch, LayerMode, Model, TrainingBatch
from gradsleuth.facts.loop import OptimizerBuilt, Update
from gradsleuth.rules import wording
from gradsleuth.rules.base import MAX_MODELS, BoundedDict, Rule, Severity, Site, on

MIN_UPDATES = 3  # The model must be in eval mode for this many updates in a row.


class TrainedInEval(Rule):
    name = "model/trained-in-eval"
    examines = "update"
    if_absent = "no trained model has dropout or batch normalisation"
    needs_batches = MIN_UPDATES

    def start(self) -> None:
        self._latest: BoundedDict[Model, Batch | None] = BoundedDict(lambda: None, MAX_MODELS)
        """Each model's latest call since the last update, or None if any of its calls was wholly in train mode."""
        self._updates: WeakKeyDictionary[Model, int] = WeakKeyDictionary()
        self._trained_at: WeakKeyDictionary[Model, Site | None] = WeakKeyDictionary()
        """For each model, the backward call that last trained it in train mode, under the present optimizers."""
        self._backward_at: Site | None = None
        self._has_modes = False
        self._functional_dropout: WeakSet[Model] = WeakSet()
        """The models that have been seen to use functional dropout."""

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        draws = [operator.index for operator in flow.path if operator.draw is not None and operator.function]
        for call in paths.training_calls(flow) if draws else ():
            if call.batch is not None and call.batch.mode.training and any(i in call.operators for i in draws):
                self._functional_dropout.add(call.batch.model)

    @on(OptimizerBuilt)
    def on_optimizer_built(self, _: OptimizerBuilt) -> None:
        self._trained_at.clear()

    @on(TrainingBatch)
    def on_training_batch(self, training_batch: TrainingBatch) -> None:
        self._backward_at = training_batch.site
        for batch in training_batch.batches:
            if batch.mode.training:
                self._trained_at[batch.model] = training_batch.site
            if batch.layers or batch.model in self._functional_dropout:
                self._has_modes = True
            if self._latest.get(batch.model, batch) is not None:
                self._latest[batch.model] = batch if self._left_in_eval(batch) else None

    @on(Update)
    def on_update(self, fact: Update) -> None:
        for model, batch in list(self._latest.items()):
            # A temperature, or an explainer's mask, is fitted to a model that is rightly in eval mode.
            if not any(fact.optimizer in p.optimizers and len(p.shape) != 1 for p in model.parameters):
                continue
            del self._latest[model]
            self.examined(count=self._has_modes)
            self._updates[model] = self._updates.get(model, 0) + 1 if batch is not None else 0
            if batch is not None and self._updates[model] == MIN_UPDATES:
                self._report(batch, self._left_in_eval(batch))

    def why_not_checked(self) -> str | None:
        if self.run.compiled and not self._has_modes:  # Compiled code hides functional dropout, and whole models.
            return wording.hidden_by_compilation(self.run.compiled_at)
        if self._has_modes and self.run.updates < MIN_UPDATES:
            return f"an optimizer must step {MIN_UPDATES} times to show which model is trained"
        return super().why_not_checked()

    def _left_in_eval(self, batch: Batch) -> list[LayerMode]:
        """Return the trained layers that a library, or an `eval()` of the whole model, has left in eval mode."""
        functional = not batch.mode.training and batch.model in self._functional_dropout
        layers = batch.layers or ((batch.mode,) if functional else ())
        return [
            layer
            for layer in layers
            if not layer.training
            and layer.trained
            and (not layer.set_alone or layer is batch.mode)
            and (layer.set_by_library or not batch.mode.training)
        ]

    def _report(self, batch: Batch, layers: list[LayerMode]) -> None:
        first, dropout = layers[0], any(layer.dropout or layer is batch.mode for layer in layers)
        if first.set_by_library and first.evaluated_at is None and not dropout:
            return  # Fixed batch statistics are a usual choice in fine-tuning.
        resumed = batch.model in self._trained_at and self._trained_at[batch.model] == self._backward_at
        computed = not re.search(r"eval|False", source.line(first.set_at))  # An example is `train(step < 100)`.
        intended = first.evaluated_at is None or (not resumed and _is_part_of_setup(first, batch))
        in_loop = naming.function_name(first.set_at) in map(naming.function_name, batch.stack)
        certain = first.set_by_library or not (intended or (computed and in_loop))
        if not certain and self.has_reported(first.set_at or batch.site):
            return
        effect = "dropout is off" if dropout else "batch statistics are not updated"
        how = f"{'a validation' if first.evaluated_at is not None else 'a library'} left the model in eval mode"
        fix = "call train() on the model before the training resumes, at the start of each epoch"
        if not certain:
            how, fix = "the program put the model in eval mode", "unless that is meant, call train() before training"
        self.report(
            Severity.WARNING if certain else Severity.NOTE,
            f"{first.name if batch.mode.training else batch.model.name} is trained in eval mode, so {effect}",
            at=first.set_at or batch.site,
            fix=fix,
            parameters=batch.model.parameters,
            related=[(site, "the model is trained here") for site in batch.stack[:2]],
            details=[f"{how}, and {MIN_UPDATES} updates have followed, from step {batch.step + 2 - MIN_UPDATES} on"],
            evidence={"layer": first.name, "updates": MIN_UPDATES},
        )


def _is_part_of_setup(layer: LayerMode, batch: Batch) -> bool:
    """Return whether the `eval()` call sets the training up, and is not in a loop or in a function that evaluates."""
    function = naming.function_name(layer.set_at)
    if function not in (None, *map(naming.function_name, batch.stack)):
        return function not in map(naming.function_name, layer.evaluated_at or ())
    return layer.set_at is None or source.loop([layer.set_at]) == layer.set_at
