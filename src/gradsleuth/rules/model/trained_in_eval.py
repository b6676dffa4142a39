"""A model is trained while in eval mode, so its dropout is off and its batch statistics are fixed.

Either `train()` is not called again after a validation, or a library such as `from_pretrained` returned the model
in eval mode. Frozen parts, single layers set to eval mode, and a model that the program itself puts in eval mode
in order to train it, are left alone.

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

from __future__ import annotations

import ast
import functools
import re
from weakref import WeakKeyDictionary, WeakSet

from gradsleuth.analysis.code import frameworks, naming, source
from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.base import on
from gradsleuth.facts.batches import Batch, LayerMode, Model, TrainingBatch
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.loop import OptimizerBuilt, Update
from gradsleuth.facts.subjects import Site
from gradsleuth.rules.base import MAX_MODELS, BoundedDict, Rule

UPDATES = 3


class TrainedInEval(Rule):
    name = "model/trained-in-eval"
    needs_batches = UPDATES

    def start(self) -> None:
        self._latest: BoundedDict[Model, Batch | None] = BoundedDict(lambda: None, MAX_MODELS)
        """Since the last update: a call of each model, or None if one of them was wholly in train mode."""
        self._updates: WeakKeyDictionary[Model, int] = WeakKeyDictionary()
        self._proper: WeakKeyDictionary[Model, Site | None] = WeakKeyDictionary()
        """The backward call that each was last trained by in train mode, under the present optimizers."""
        self._site: Site | None = None
        self._drop_out: WeakSet[Model] = WeakSet()
        """Those that have been seen to use functional dropout."""

    @on(Flow)
    def taped(self, flow: Flow) -> None:
        draws = [operator.index for operator in flow.path if operator.draw is not None and operator.function]
        for call in paths.training_calls(flow) if draws else ():
            if call.batch is not None and call.batch.mode.training and any(i in call.operators for i in draws):
                self._drop_out.add(call.batch.model)

    @on(OptimizerBuilt)
    def new_stage(self, _: OptimizerBuilt) -> None:
        self._proper.clear()

    @on(TrainingBatch)
    def learnt(self, training_batch: TrainingBatch) -> None:
        self._site = training_batch.site
        for batch in training_batch.batches:
            if batch.mode.training:
                self._proper[batch.model] = training_batch.site
            if self._latest.get(batch.model, batch) is not None:
                self._latest[batch.model] = batch if self._stranded(batch) else None

    @on(Update)
    def updated(self, fact: Update) -> None:
        for model, batch in list(self._latest.items()):
            # A temperature, or an explainer's mask, is fitted to a model that is rightly in eval mode.
            if not any(fact.optimizer in p.optimizers and len(p.shape) != 1 for p in model.parameters):
                continue
            del self._latest[model]
            self._updates[model] = self._updates.get(model, 0) + 1 if batch is not None else 0
            if batch is not None and self._updates[model] == UPDATES:
                self._report(batch, self._stranded(batch))

    def _stranded(self, batch: Batch) -> list[LayerMode]:
        layers = batch.layers or ((batch.mode,) if not batch.mode.training and batch.model in self._drop_out else ())
        return [
            layer
            for layer in layers
            if not layer.training
            and layer.trained
            and (not layer.set_alone or layer is batch.mode)
            and (
                layer.set_by_library
                or (not batch.mode.training and (layer.evaluated_at is not None or self._is_handed_over(layer, batch)))
            )
        ]

    def _is_handed_over(self, layer: LayerMode, batch: Batch) -> bool:
        """The program passed it to a framework in eval mode, and Lightning's `fit()` does not call `train()`."""
        return layer.set_at is not None and _is_handed_over(layer.set_at, batch.stack, self._site)

    def _report(self, batch: Batch, layers: list[LayerMode]) -> None:
        first, dropout = layers[0], any(layer.dropout or layer is batch.mode for layer in layers)
        if first.set_by_library and first.evaluated_at is None and not dropout:
            return  # Fixed batch statistics are a usual choice in fine-tuning.
        resumed = batch.model in self._proper and self._proper[batch.model] == self._site
        computed = not re.search(r"eval|False", source.line(first.set_at))  # As in `train(step < 100)`.
        meant = not resumed and _is_set_up(first, batch) and not self._is_handed_over(first, batch)
        if not first.set_by_library and (computed or meant):
            return
        effect = "dropout is off" if dropout else "batch statistics are not updated"
        how = "a validation left it so" if first.evaluated_at is not None else "a library left it so"
        if self._is_handed_over(first, batch):
            how = "the framework keeps the mode that it is given"
        self.report(
            Severity.WARNING,
            f"{first.name if batch.mode.training else batch.model.name} is trained in eval mode, so {effect}",
            at=first.set_at or batch.site,
            fix="call train() on the model before the training resumes, at the start of each epoch",
            related=[(site, "it is trained here") for site in batch.stack[:2]],
            details=[f"{how}, and {UPDATES} updates have followed, from step {batch.step + 2 - UPDATES} on"],
            evidence={"layer": first.name, "updates": UPDATES},
        )


@functools.lru_cache(maxsize=64)
def _is_handed_over(set_at: Site, stack: tuple[Site, ...], backward_at: Site | None) -> bool:
    outside = source.around(set_at, ast.ClassDef) is None and set_at not in stack
    return outside and any(frameworks.hands_over(site, backward_at) for site in stack[1:])


def _is_set_up(layer: LayerMode, batch: Batch) -> bool:
    """The `eval()` is a part of setting the training up, and not of a loop or of a routine that evaluates."""
    function = naming.function_name(layer.set_at)
    if function not in (None, *map(naming.function_name, batch.stack)):
        return function not in map(naming.function_name, layer.evaluated_at or ())
    return layer.set_at is None or source.loop([layer.set_at]) == layer.set_at
