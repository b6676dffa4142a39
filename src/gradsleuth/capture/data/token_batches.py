"""Publish the tokens of each model call, together with what the loss made of each of them."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradsleuth._weak import WeakKeyDictionary
from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.hooks import LoopHooks
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.core import readings, values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.patches import Patches
from gradsleuth.capture.core.readings import Readout
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.data import token_losses, token_matching, tokens
from gradsleuth.capture.data.batches import MAX_PENDING
from gradsleuth.capture.data.token_losses import Scores, ScoresReading
from gradsleuth.capture.data.token_matching import Match
from gradsleuth.capture.data.tokens import TokenArguments
from gradsleuth.capture.tape import graph
from gradsleuth.facts.data.batches import Batch, Model
from gradsleuth.facts.data.tokens import UINT16_IDS, TokenBatch, TokenRow, Vocabulary
from gradsleuth.facts.subjects import Site

FIRST_BATCHES = 24  # This many batches of a model are read while calls are traced.
SPACING = 1.5  # After those, a measured step is read each time that the number of steps has grown by this factor.
MAX_MISSES = 8  # A model is no longer read once this many more of its batches have not predicted tokens than have.
MAX_TOKENS = 1 << 13  # Whole rows are published up to about this many tokens, which takes about a millisecond.
MIN_ROWS = 4  # This many rows are published however long they are.
MAX_ELEMENTS = 1 << 21  # No batch of tokens on one device is larger than this.
MAX_SURPLUS = 1.1  # A tokenizer that is this much larger than the embedding belongs to another model.
ROUNDING = 1.02  # Weights within this ratio are equal, even in bfloat16.


@dataclass
class _Reader:
    """What is known about a model that is called with integers."""

    vocabulary: Vocabulary
    holds_uint16: bool
    hits: int = 0
    misses: int = 0
    rewarded: bool = False
    latest_step: int = 0


@dataclass
class _Call:
    batch: Batch
    reader: _Reader
    arguments: Readout[TokenArguments]

    @property
    def given(self) -> TokenArguments:
        """Copies of the arguments, on the CPU."""
        return self.arguments.get()

    @property
    def inputs(self) -> list[Tensor]:
        """The sequences that may be predicted. An encoder-decoder model makes its decoder's input from the labels."""
        return [self.given.labels] if self.given.labels is not None and self.decodes_labels else self.given.sequences

    @property
    def decodes_labels(self) -> bool:
        return self.reader.vocabulary.encoder_decoder and self.given.labels is not None


@dataclass(eq=False)
class TokenBatches:
    _clock: StepClock
    _bus: EventBus
    _hooks: LoopHooks
    _instrumentation: Instrumentation
    _boundary: ErrorBoundary
    _readers: WeakKeyDictionary[Model, _Reader] = field(default_factory=WeakKeyDictionary)
    _calls: collections.deque[_Call] = field(default_factory=lambda: collections.deque(maxlen=MAX_PENDING))
    _scores: list[ScoresReading] = field(default_factory=list)
    _handles: list[Any] = field(default_factory=list)

    def install(self, _: Patches) -> None:
        self._hooks.on_model_call.append(functools.partial(self._boundary.run, self._on_call))
        self._hooks.before_pass.append(functools.partial(self._boundary.run, self._before_pass))
        self._hooks.after_pass.append(functools.partial(self._boundary.run, self._after_pass))

    def _on_call(self, batch: Batch, module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> None:
        reader = self._readers.get(batch.model)
        if not batch.grad_enabled or (batch.floating and batch.tensors == 1) or not self._wants(reader):
            return
        with values.unobserved():
            given = tokens.token_arguments(args, kwargs)
            if given is None or given.ids.numel() > MAX_ELEMENTS:
                return
            if reader is None:
                reader = self._readers[batch.model] = _new_reader(module)
            self._calls.append(_Call(batch, reader, _read_arguments(given)))

    def _wants(self, reader: _Reader | None) -> bool:
        if reader is None or reader.rewarded:
            return reader is None
        is_due = self._instrumentation.measuring and self._clock.step >= SPACING * reader.latest_step
        return reader.misses < reader.hits + MAX_MISSES and (reader.hits < FIRST_BATCHES or is_due)

    def _before_pass(self, site: Site | None, roots: Sequence[Any]) -> None:
        self._scores = []
        while self._calls and self._calls[0].batch.step != self._clock.step:
            self._calls.popleft()
        if self._calls and graph.may_hook():
            with values.unobserved():
                for node, scores in token_losses.find(roots):
                    self._scores.append(scores)
                    hook = functools.partial(self._boundary.run, _on_gradient, scores)
                    self._handles.append(node.register_prehook(hook))

    def _after_pass(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        if not self._calls:
            return
        calls, scores, self._scores = list(self._calls), self._scores, []
        self._calls.clear()
        with values.unobserved():
            facts = _describe(calls, [each.get() for each in scores])
        for reader in {id(call.reader): call.reader for call in calls}.values():
            hit = any(fact.predicts for call, fact in zip(calls, facts, strict=True) if call.reader is reader)
            reader.hits, reader.misses = reader.hits + hit, reader.misses + (not hit)
            reader.latest_step = self._clock.step
        for call, fact in zip(calls, facts, strict=True):
            fact.predicts &= call.reader.hits >= call.reader.misses  # A few targets may match by chance.
            call.reader.rewarded |= fact.rewarded
            self._bus.publish(fact)


def _new_reader(module: nn.Module) -> _Reader:
    rows = tokens.embedding_rows(module) or 0
    vocabulary = tokens.vocabulary(module, tokens.find_tokenizer(rows) if rows else None)
    if (vocabulary.size or 0) > MAX_SURPLUS * rows:
        vocabulary = tokens.vocabulary(module, None)
    return _Reader(vocabulary, rows > UINT16_IDS and tokens.holds_uint16())


def _read_arguments(given: TokenArguments) -> Readout[TokenArguments]:
    named = {name: each for name, each in vars(given).items() if isinstance(each, Tensor)}
    names = list(named)

    def as_arguments(*copies: Tensor) -> TokenArguments:
        tables = [each.long() for each in copies]
        return TokenArguments(tables[len(names) :], **dict(zip(names, tables, strict=False)))

    return Readout(as_arguments, *map(readings.copy_of, (*named.values(), *given.sequences)))


def _on_gradient(scores: ScoresReading, gradients: Sequence[Tensor | None]) -> None:
    with values.unobserved():
        scores.keep(gradients)


def _describe(calls: list[_Call], scores: list[Scores]) -> list[TokenBatch]:
    """Return a fact for each call. Its targets are those of the loss or, failing that, those among its arguments."""
    signed = [part for each in scores if (part := each.weighted()) is not None]
    parts = [(targets, weights.abs().nan_to_num(1.0, 1.0)) for targets, weights in signed]
    owners = [(call, each) for call in calls for each in call.inputs]
    matches = token_matching.match([each for _, each in owners], parts, int(not calls[0].decodes_labels))
    rewarded = any((weights > 0).any() for _, weights in signed) and any((weights < 0).any() for _, weights in signed)
    rewarded = rewarded or (not _are_plain_means(scores) and any(_has_row_factors(each.weights) for each in matches))
    facts = []
    for call in calls:
        reader, given = call.reader, call.inputs[0]
        fact = TokenBatch(call.batch, reader.vocabulary, [], rewarded=rewarded, holds_uint16=reader.holds_uint16)
        found = next((each for each in matches if owners[each.source][0] is call), None)
        if found is not None:
            fact.certain, given = all(each.certain for each in scores), owners[found.source][1]
            fact.weight = _common_weight(found, scores) if fact.certain else None
        elif not matches:
            # A model with a config is taken to ignore only negative labels, as Hugging Face models do.
            found, fact.certain = _match_arguments(call, parts), bool(fact.vocabulary.ends)
        if found is not None and not rewarded and (found.weights.any() or _lacks_targets(call, scores)):
            fact.predicts, fact.targets = True, int(found.weights.count_nonzero())
            fact.rows, fact.length = _rows(call, given, found), given.shape[not found.transposed]
        elif fact.vocabulary.start is not None:
            ids = call.given.ids
            fact.rows, fact.length = _rows(call, ids, Match(0, False, ids, torch.zeros_like(ids))), ids.shape[1]
        facts.append(fact)
    return facts


def _are_plain_means(scores: list[Scores]) -> bool:
    """Return whether the loss averages several built-in means, as it does those of `nn.DataParallel`'s replicas."""
    gradients = {
        tuple(each.gradient.tolist()) if each.averages and each.gradient is not None else () for each in scores
    }
    return len(scores) > 1 and len(gradients) == 1 and () not in gradients


def _has_row_factors(weights: Tensor) -> bool:
    """Return whether each row has one weight of its own, as a reward is, which a mean over the row does not explain."""
    rows = weights[weights.any(1)]
    if len(rows) < 2:
        return False
    most, least, totals = rows.amax(1), rows.masked_fill(rows == 0, torch.inf).amin(1), rows.sum(1)
    return all(each.max() > ROUNDING * each.min() for each in (most, totals)) and bool((most <= ROUNDING * least).all())


def _lacks_targets(call: _Call, scores: list[Scores]) -> bool:
    """Return whether it is for want of targets that no token has a weight. The rewards may instead all be zero."""
    labels = call.given.labels
    ignored = not any(each.factors.any() for each in scores) if labels is None else bool((labels[:, 1:] < 0).all())
    return ignored or call.reader.hits > 0


def _match_arguments(call: _Call, parts: list[token_matching.Targets]) -> Match | None:
    """Match the labels among the call's arguments, unless a loss that could be read has other targets."""
    given, ids = call.given, call.inputs[0]
    candidates = [(given.shift_labels, 1), (given.labels, 0), *((each, 1) for each in given.sequences[1:])]
    for labels, offset in candidates:
        if labels is None or labels.shape != ids.shape or (parts and labels is not given.labels):
            continue
        weights = (labels >= 0).float()
        if parts:  # A fused loss may be given only the labels that count.
            scored = torch.cat([targets[each > 0] for targets, each in parts])
            if not torch.equal(scored, labels[:, 1:][labels[:, 1:] >= 0]):
                continue
        for found in token_matching.match([ids], [(labels.view(-1), weights.view(-1))], offset):
            if not call.decodes_labels:
                found.weights[:, 0] = 0
            return found
    return None


def _common_weight(found: Match, scores: list[Scores]) -> float | None:
    """Equal weights could be a mean over each sequence, unless the rows differ in length or the mean is built in."""
    counted = found.weights[found.weights > 0]
    if not len(counted) or counted.max() > ROUNDING * counted.min():
        return None
    lengths = set(found.weights.count_nonzero(1).tolist()) - {0}
    return float(counted[0]) if len(lengths) > 1 or all(each.averages for each in scores) else None


def _rows(call: _Call, given: Tensor, found: Match) -> list[TokenRow]:
    """`given` is the input that was matched. A mask or positions of another shape belong to another input."""
    count = max(MAX_TOKENS // found.ids.shape[1], MIN_ROWS)
    own = given is call.given.ids
    mask = (call.given.attention_mask if call.given.attention_mask is not None else _mask_among(call)) if own else None
    positions = call.given.position_ids if own else None

    def flags(table: Tensor | None) -> list[bytes] | list[None]:
        if table is None or table.shape != given.shape:
            return [None] * count
        return [bytes(row) for row in (table.T if found.transposed else table)[:count].tolist()]

    trained = map(bytes, (found.weights[:count] > 0).tolist())
    attended, starts = flags(None if mask is None else mask != 0), flags(None if positions is None else positions == 0)
    return list(map(TokenRow, found.ids[:count].tolist(), trained, attended, starts))


def _mask_among(call: _Call) -> Tensor | None:
    """Return an unnamed argument of ones and zeros as an attention mask, if one side of it hides a single id."""
    ids = call.given.ids
    for mask in call.given.sequences[1:]:
        if mask.shape == ids.shape and (int(mask.min()), int(mask.max())) == (0, 1):
            for hidden in (mask == 0, mask == 1):
                if len(ids[hidden].unique()) == 1 and not hidden.any(1).all():
                    return ~hidden
    return None
