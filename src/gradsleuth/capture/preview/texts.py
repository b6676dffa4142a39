"""Describe a batch of tokens: its first samples with the target of each position, and what holds for all of it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gradsleuth.capture.preview.calls import FollowedCall
from gradsleuth.capture.preview.decoding import Decoder
from gradsleuth.capture.preview.targets import NO_TARGET, LookedUp
from gradsleuth.facts.data.previews import BatchRemark, TextInput, TextSample
from gradsleuth.facts.units import counted

SHIFTS = (1, 0, 2, 3, -1)  # The targets are compared with the input this many positions ahead, the usual one first.
SHIFT_SHARE = 0.9  # A shift is named if it explains this share of the targets. Packed rows have a few others.
VOCABULARY_SHARE = 0.9  # A loss over this share of the embedding's rows predicts tokens. Either may be rounded up.
MIN_IGNORED_END = 2  # This many ignored targets at the end of a sample are more than a masked end token.

_MASK = re.compile(r"mask")
_OTHER_MASK = re.compile(r"loss|label|completion|assistant|special|target")

Span = tuple[int, int, int]
"""The row, the start and the end of one sample."""


def describe(call: FollowedCall, tokens: LookedUp, decoder: Decoder, labels: list[str], count: int) -> TextInput:
    """`labels` has what the loss has for each whole row, if anything."""
    ids, targets = tokens.ids, _counted_targets(call, tokens)
    are_tokens = tokens.classes is None or tokens.classes >= VOCABULARY_SHARE * tokens.vocabulary_size
    ids, targets = (ids.T, targets.T) if tokens.is_time_first else (ids, targets)
    has_targets = tokens.is_scored and (are_tokens or bool(((targets >= 0).sum(1) != 1).any()))
    targets = targets if has_targets else torch.full_like(targets, NO_TARGET)
    padded = _padding(call, tokens, ids, targets, decoder)
    spans = [(row, start, end) for row, start, end in _spans(call, ids) if not (start and padded[row, start:end].all())]
    remarks = [BatchRemark(decoder.source)]
    if has_targets:
        remarks += _counts(
            "trained" if call.trains else "scored", targets, padded, predicts_next=_explains(1, ids, targets)
        )
        if are_tokens and (targets >= 0).any():
            remarks += _on_token_targets(ids, targets, padded, spans, decoder, tokens.fused_loss)
    else:
        remarks.append(BatchRemark(f"{counted(ids.numel(), 'position')}, of which {int(padded.sum()):,} are padding"))
    target_text: Callable[[int], str] = decoder.text if are_tokens else _class_names(call)
    samples = []
    for number, (row, start, end) in enumerate(spans[:count], 1):
        title = f"sample {number} of {len(spans):,}"
        title += f", at positions {start} to {end - 1} of row {row + 1}" if len(spans) > len(ids) else ""
        title += f", with the target {labels[row]}" if len(labels) == len(ids) and not has_targets else ""
        words = [None if each < 0 else target_text(each) for each in targets[row, start:end].tolist()]
        inputs = [*map(decoder.text, ids[row, start:end].tolist())]
        samples.append(TextSample(title, inputs, words, padded[row, start:end].tolist()))
    return TextInput(tokens.name, has_targets, remarks, samples)


def _class_names(call: FollowedCall) -> Callable[[int], str]:
    names = call.class_names
    return lambda number: names.get(number, str(number))


def _counted_targets(call: FollowedCall, tokens: LookedUp) -> Tensor:
    """Return the targets without those whose loss was masked out. Of an evaluation's sums, the first one counts."""
    sums = [each for each in call.sums if each.tokens is tokens]
    is_counted = torch.full_like(tokens.targets, not sums, dtype=torch.bool)
    for each in sums:
        is_counted[each.counted if call.trains else each.counted[each.is_first]] = True
    return tokens.targets.masked_fill(~is_counted, NO_TARGET).view(tokens.ids.shape)


def _padding(call: FollowedCall, tokens: LookedUp, ids: Tensor, targets: Tensor, decoder: Decoder) -> Tensor:
    """Return where the rows are padded: by the model's mask, or else by the runs of the padding token at their ends."""
    masks = [
        (name, mask)
        for name, mask in call.inputs.items()
        if _MASK.search(name) and not _OTHER_MASK.search(name) and mask.shape == ids.shape
        if ("decoder" in name or "tgt" in name) == ("decoder" in tokens.name or "tgt" in tokens.name)
        if tokens.name in call.inputs
    ]
    padding_id = decoder.padding_id if tokens.padding_id is None else tokens.padding_id
    for name, mask in masks:
        if "attention_mask" in name:
            return mask == 0
        # Other masks mark either the padding or the rest. Padding is one token throughout, and the rest is not.
        for padded in (mask == 0, mask != 0):
            if len(ids[padded].unique()) <= 1:
                return padded
    if padding_id is None:
        return _unnamed_padding(ids, targets)
    before, after = _run_at_end(ids.flip(1), padding_id).flip(1), _run_at_end(ids, padding_id)
    return _without_first(after) if padding_id in decoder.end_ids else before | after


def _unnamed_padding(ids: Tensor, targets: Tensor) -> Tensor:
    """Return the runs of a token that repeats at the ends of rows, is nowhere else, and is never trained on there."""
    for number in ids[(ids[:, -2:] == ids[:, -1:]).sum(1) == 2, -1].unique().tolist():
        after = _run_at_end(ids, number)
        if torch.equal(after, ids == number) and (targets >= 0).any() and not (targets[after] >= 0).any():
            return _without_first(after) if (targets == number).any() else after
    return torch.zeros_like(ids, dtype=torch.bool)


def _run_at_end(ids: Tensor, number: int) -> Tensor:
    return (ids == number).flip(1).long().cumprod(1).flip(1).bool()


def _without_first(run: Tensor) -> Tensor:
    """Where the padding is the end token, the first of a run ends the text."""
    return run & torch.nn.functional.pad(run, (1, -1))


def _spans(call: FollowedCall, ids: Tensor) -> Iterator[Span]:
    """Yield the samples. A row holds several if its position ids start again."""
    positions = next((each for name, each in call.inputs.items() if "position_ids" in name), None)
    for row in range(len(ids)):
        starts = [0]
        if positions is not None and positions.shape == ids.shape:
            starts += (1 + ((positions[row, 1:] == 0) & (positions[row, :-1] > 1)).nonzero()[:, 0]).tolist()
        yield from ((row, start, end) for start, end in itertools.pairwise([*starts, ids.shape[1]]))


def _counts(verb: str, targets: Tensor, padded: Tensor, *, predicts_next: bool) -> Iterator[BatchRemark]:
    is_target = targets >= 0
    used, ignored, padding = (int(each.sum()) for each in (is_target & ~padded, ~is_target & ~padded, padded))
    words = f"{counted(targets.numel(), 'position')}: {used:,} {verb}, {ignored:,} ignored, {padding:,} padded"
    yield BatchRemark(words, unusual=not used)
    on_padding = (
        is_target & torch.nn.functional.pad(padded, (-1, 1), value=False) if predicts_next else is_target & padded
    )
    if count := int(on_padding.sum()):
        yield BatchRemark(f"{counted(count, 'target')} {'is' if count == 1 else 'are'} padding", unusual=True)


def _on_token_targets(
    ids: Tensor, targets: Tensor, padded: Tensor, spans: list[Span], decoder: Decoder, fused_loss: str
) -> Iterator[BatchRemark]:
    shift = next((each for each in SHIFTS if _explains(each, ids, targets)), None)
    if shift is None:
        return
    if shift == 1:
        yield BatchRemark("each target is the next input token")
    elif shift == 0:
        unseen = f", unless {fused_loss} shifts them inside its kernel" if fused_loss else ""
        yield BatchRemark(
            f"each target is the input token at its own position, and not the next one{unseen}", unusual=True
        )
    else:
        where = f"{shift} positions ahead" if shift > 0 else "before it"
        yield BatchRemark(f"each target is the input token {where}, and not the next one", unusual=True)
    if decoder.end_ids:
        ends, is_inside = torch.tensor(sorted(decoder.end_ids)), ~padded
        for row, start, _ in spans:  # Some tokenizers start a text with the same token.
            is_inside[row, start + (~padded[row, start:]).long().argmax()] = False
        given, wanted = ids[torch.isin(ids, ends) & is_inside], targets[torch.isin(targets, ends) & ~padded]
        name = decoder.text(int(torch.cat([wanted, given, ends])[0]))
        use = f"a target {counted(len(wanted), 'time')}" if len(wanted) else "never a target"
        words = f"the end token {name} is in the input {counted(len(given), 'time')}, and is {use}"
        yield BatchRemark(words, unusual=bool(len(given)) and not len(wanted))
    # The last few positions of a sample have no later token, and so never have a target.
    rows = [
        (targets[row, start:end] >= 0)[~padded[row, start:end]][: -shift if shift > 0 else None]
        for row, start, end in spans
    ]
    rows = [each for each in rows if each.any()]
    late = sum(bool(not each[0] and each[-MIN_IGNORED_END:].any()) for each in rows)
    early = sum(bool(not each[-MIN_IGNORED_END:].any()) for each in rows)
    if late:
        yield BatchRemark(f"in {late:,} of {counted(len(spans), 'sample')} the start is ignored, as a prompt is")
    if early:
        words = f"in {early:,} of {counted(len(spans), 'sample')} the targets stop before the end of the text"
        yield BatchRemark(words, unusual=2 * early > len(spans))
    if empty := len(spans) - len(rows):
        yield BatchRemark(f"{empty:,} of {counted(len(spans), 'sample')} have no target at all", unusual=True)


def _explains(shift: int, ids: Tensor, targets: Tensor) -> bool:
    """Return whether the targets are the input tokens so many positions ahead, where the row has such a position."""
    ahead = torch.nn.functional.pad(ids, (-shift, shift), value=NO_TARGET) if abs(shift) < ids.shape[1] else ids * 0 - 1
    is_compared = (targets >= 0) & (ahead >= 0)
    return bool(is_compared.any() and (ahead == targets)[is_compared].float().mean() >= SHIFT_SHARE)
