"""Preparing a batch changes the dataset itself.

A slice of a tensor or an array is a view, so `+=`, `/=` or an assignment to the slice also changes the dataset. Noise
then accumulates, and a normalisation is applied once more in every epoch. The rule does not report copies, buffers that
are refilled, or values that the model learns. It gives a note if the dataset writes to its own attribute by name, as a
cache does.

Bad:

    for x, y in batches * 2:
        x += 0.5 * torch.randn_like(x)
        train_on(x, y)

Good:

    for x, y in batches * 2:
        x = x + 0.5 * torch.randn_like(x)
        train_on(x, y)
"""

import math
from dataclasses import dataclass

from gradsleuth._weak import WeakKeyDictionary
from gradsleuth.analysis.code import hints
from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.data.batches import DatasetChanged, Loader
from gradsleuth.facts.loop import Backward
from gradsleuth.facts.requests import MeasureMore
from gradsleuth.facts.tape import Operator
from gradsleuth.rules.base import Component, FrameworkSetting, Related, Rule, Severity, Site, on

MIN_TAPES = 3  # The same write must be seen on this many tapes.
MIN_EPOCHS = 1.5  # After this many passes over the data, samples have been used a second time.
MAX_WRITES = 16  # The rule tracks the writes of at most this many lines.
MIN_BATCHES = 2  # A storage that holds at least this many batches is taken to be the dataset.

_COMPOUNDING = frozenset({"add_", "sub_", "mul_", "div_", "neg_", "pow_", "log_", "log1p_", "sqrt_"})
_OVERWRITING = frozenset({"masked_fill_", "index_put_", "scatter_"})


@dataclass
class _Write:
    operator: Operator
    steps_per_epoch: float
    tapes: int = 0


class DatasetChangedInPlace(Rule):
    name = "data/changed-in-place"
    counts_epochs = True
    examines = "recorded step"
    requires = (Component.LOADERS,)
    framework_settings = (FrameworkSetting.TRAINING_DATA,)
    explains = ("data/input-scale", "loss/empty-mask")
    needs_tapes = MIN_TAPES

    def start(self) -> None:
        self._writes: dict[Site | None, _Write] = {}
        self._changes: WeakKeyDictionary[Loader, int] = WeakKeyDictionary()
        self._warned = False

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        if any(call.inputs for call in paths.training_calls(flow)):
            self.examined("model")
        else:
            self.decline("the step passes no tensor to an nn.Module, so its batch cannot be recognised", "model")
        write = _first_write(flow)
        if write is not None and len(self._writes) < MAX_WRITES:
            site = write.operator.site
            write = self._writes.setdefault(site, write)
            write.tapes += 1
            if write.tapes >= MIN_TAPES and flow.tape.step >= MIN_EPOCHS * write.steps_per_epoch and not self._warned:
                message = f"{write.operator.name} writes into the dataset, because the batch is a view of it"
                self._report(site, message, [], f"written to again on step {flow.tape.step}, in a later epoch")

    @on(Backward)
    def on_backward(self, fact: Backward) -> None:
        """Request a tape in the second epoch. A write that is not repeated there has only filled a cache."""
        if any(fact.step == math.ceil(MIN_EPOCHS * write.steps_per_epoch) for write in self._writes.values()):
            self.send(MeasureMore(deep=True))

    @on(DatasetChanged)
    def on_dataset_changed(self, fact: DatasetChanged) -> None:
        """Report the second change to a dataset. A single change could be a cache that is being filled."""
        loader = fact.loader
        self._changes[loader] = self._changes.get(loader, 0) + 1
        if self._changes[loader] == 2 and not self._warned:
            site = next(iter(self._writes), None) or hints.in_place_statement(loader.fetches_at) or loader.fetches_at
            related = [(loader.fetches_at, "samples are fetched here"), (loader.built_at, "batches are made here")]
            message = f"fetching a batch changes {loader.dataset}.{fact.attribute}"
            cache = hints.stores_in_self(loader.fetches_at)
            self._report(site or loader.built_at, message, related, "changed in two epochs", may_be_cache=cache)

    def why_not_checked(self) -> str | None:
        unconfirmed = (w for w in self._writes.values() if w.tapes >= MIN_TAPES and w.steps_per_epoch >= MIN_BATCHES)
        if any(self.run.step < MIN_EPOCHS * write.steps_per_epoch for write in unconfirmed):
            return "a batch is changed in place, and only a second epoch would show whether the change accumulates"
        return super().why_not_checked()

    def _report(self, site: Site | None, message: str, related: Related, how: str, may_be_cache: bool = False) -> None:
        self._warned = not may_be_cache
        fix = "work on a copy: write x = x + ..., or call clone() or copy() first"
        self.report(
            Severity.NOTE if may_be_cache else Severity.WARNING,
            message if may_be_cache else f"{message}, so the change accumulates from epoch to epoch",
            at=site,
            fix=f"unless the array is a cache or a buffer, {fix}" if may_be_cache else fix,
            related=related,
            details=[f"the array outlives the step, and was {how}"],
            evidence={"step": self.run.step},
        )


def _first_write(flow: Flow) -> _Write | None:
    """Return the first operator on the tape that changes the dataset in place, through a view of the batch."""
    call = next(iter(paths.training_calls(flow)), None)
    if call is None or not call.inputs:
        return None
    batch = call.inputs[0]
    before = flow.behind(flow.producers(batch))
    inside = (index for index in call.operators if index in flow.feeding)
    for operator in (flow.operators[index] for index in sorted(before.union(inside))):
        written = operator.inputs[0] if operator.inputs else None
        if written is None or (operator.index not in before and written.storage != batch.storage):
            continue
        # A simulation advances its whole state, and then draws a batch from it.
        if paths.size(written) <= paths.size(batch) and _compounds(flow, operator):
            storage = flow.tape.storages[written.storage or 0]
            width = int("".join(filter(str.isdigit, written.dtype)) or 8) // 8
            batches = storage.size / max(width * paths.size(batch), 1)
            if batches >= MIN_BATCHES or (storage.lasting and operator.index not in before):
                return _Write(operator, batches)
    return None


def _compounds(flow: Flow, operator: Operator) -> bool:
    """Return whether the operator changes stored data independently of the model, and further on each repeat."""
    if flow.depends.get(operator.index) or operator.inputs[0].parameter is not None:
        return False
    storage = operator.inputs[0].storage
    if storage is None or flow.tape.storages[storage].allocated_by is not None:
        return False
    behind = [flow.operators[index] for index in flow.behind([operator.index])]
    if any(o.name in ("copy_", "zero_", "normal_", "uniform_") and o.inputs[0].storage == storage for o in behind):
        return False
    return operator.name in _COMPOUNDING or (operator.name in _OVERWRITING and any(o.draw is not None for o in behind))
