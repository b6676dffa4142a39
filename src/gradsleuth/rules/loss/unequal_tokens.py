"""The tokens of one update have very unequal weights, because each micro-batch takes the mean over its own.

A token in a micro-batch with 10 targets then counts ten times as much as one in a micro-batch with 100, and the update
is not that of the large batch which accumulation stands for. Each weight is measured as the gradient that reaches the
token's loss. A loss that is written as a mean over each sequence is not reported. `gradsleuth check` finds smaller
differences, in `loss/depends-on-accumulation`.

Bad:

    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(12):
        for length in (5, 37):
            ids = (torch.randint(20, (1, 1)) + torch.arange(length)) % 20
            (loss_fn(model(ids)[:, :-1].mT, ids[:, 1:]) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()

Good:

    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(12):
        for length in (5, 37):
            ids = (torch.randint(20, (1, 1)) + torch.arange(length)) % 20
            (loss_fn(model(ids)[:, :-1].mT, ids[:, 1:]) * (length - 1) / 40).backward()
        optimizer.step()
        optimizer.zero_grad()
"""

import collections
import statistics
from dataclasses import dataclass, field

from gradsleuth.analysis.loop.sequences import Sequences
from gradsleuth.facts.subjects import Site
from gradsleuth.rules.base import FrameworkSetting, Severity
from gradsleuth.rules.token_rule import TokenRule, TokenVerdict

MIN_RATIO = 4.0  # Micro-batches of several padded rows usually differ by less than a factor of two.
MAX_MICRO_BATCHES = 8  # A longer update is judged in parts, since only the first few batches of a run are read.
MIN_WINDOWS = 2  # One update may hold an unusually short example.
MAX_WINDOWS = 16  # The median is taken over this many of the latest updates, or parts of one.
ROUNDING = 1.05  # Micro-batches whose total weights are within this ratio each count the same.


@dataclass
class _Counts:
    window: tuple[int, Site | None] = (-1, None)
    """The number of updates before the micro-batches below, and the line of their model call."""
    micro_batches: list[tuple[float, int]] = field(default_factory=list)
    """The weight of a target and the number of targets, in the micro-batches with the least and the most weight."""
    step: int = -1
    first_step: int = 0
    ratios: collections.deque[float] = field(default_factory=lambda: collections.deque(maxlen=MAX_WINDOWS))


class UnequalTokenWeights(TokenRule[_Counts]):
    name = "loss/unequal-token-weights"
    examines = "update"
    if_absent = "no language model accumulates micro-batches whose tokens each have one weight"
    framework_settings = (FrameworkSetting.LOSS,)
    counts = _Counts

    def judge(self, counts: _Counts, batch: Sequences) -> TokenVerdict | None:
        source = batch.source
        window = (self.run.updates, source.batch.site)
        if counts.window != window or self.run.step >= counts.first_step + MAX_MICRO_BATCHES:
            if len(counts.micro_batches) > 1 and counts.window[1] == window[1]:
                (least, many), (most, few) = counts.micro_batches
                totals = sorted([least * many, most * few])
                counts.ratios.append(most / least if totals[1] <= ROUNDING * totals[0] else 1.0)
                self.examined(count=len(counts.ratios) >= MIN_WINDOWS)
            counts.window, counts.micro_batches, counts.first_step = window, [], self.run.step
        if source.weight is not None and counts.step != self.run.step:
            ordered = sorted([*counts.micro_batches, (source.weight, source.targets)])
            counts.step, counts.micro_batches = self.run.step, [ordered[0], *ordered[1:][-1:]]
        if len(counts.ratios) < MIN_WINDOWS or (ratio := statistics.median_low(counts.ratios)) < MIN_RATIO:
            return None
        return TokenVerdict(
            Severity.WARNING,
            "each micro-batch takes the mean over its own tokens, so the tokens of one update have unequal weights",
            'use reduction="sum", and divide by the number of targets in all the micro-batches of the update',
            [
                (self.run.tokens.loss_site, "the loss is computed here"),
                (self.run.backward_at, "backward is called here"),
            ],
            [f"some tokens counted {ratio:.1f} times as much as others in the same update, as a median"],
            {"ratio": ratio, "windows": len(counts.ratios)},
        )
