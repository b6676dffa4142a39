"""Compare the figures of `gradsleuth memory` with the CPU allocator's own events, as torch's profiler records them.

python benchmarks/memory_accuracy.py

Each remedy's predicted saving is compared with what the allocator shows once the remedy is applied. The estimate
on fake tensors is compared with the peak that gradsleuth measures on real ones.
"""

import contextlib
import functools
import gc
import itertools
import re

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.patches import Patches
from gradsleuth.facts.loop import Ending
from gradsleuth.facts.settings import Settings
from gradsleuth.interventions.estimate import program as on_fake_tensors
from gradsleuth.record.writer import Writer
from gradsleuth.watcher.watcher import Watcher

STEPS = 2  # The second step is the first in which the optimizer has state.


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = kind(32, 64, 2, batch_first=True), nn.Linear(64, 10)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(32, 4, 128, batch_first=True) for _ in range(4))
        self.head = nn.Linear(32, 10)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x.mean(1))


class LanguageModel(nn.Module):
    """A model whose logits dominate. It takes embedded tokens, so that it trains in the same loop as the others."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), nn.Linear(32, 2000)

    def forward(self, x):
        return self.head(self.body(x)).flatten(0, 1)

    def loss_in_chunks(self, x, count):
        def part(hidden, labels):
            return nn.functional.cross_entropy(self.head(hidden), labels, reduction="sum")

        hidden = self.body(x).flatten(0, 1)
        pairs = zip(hidden.chunk(count), torch.randint(10, (len(hidden),)).chunk(count), strict=True)
        return sum(checkpoint(part, *pair, use_reentrant=False) for pair in pairs) / len(hidden)


def mlp():
    layers = [layer for _ in range(8) for layer in (nn.Linear(128, 128), nn.GELU())]
    return nn.Sequential(*layers, nn.Linear(128, 10))


def cnn():
    def block(inputs):
        return nn.Sequential(nn.Conv2d(inputs, 16, 3, padding=1), nn.BatchNorm2d(16), nn.GELU(), nn.Dropout(0.1))

    return nn.Sequential(*map(block, (3, 16, 16, 16, 16)), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))


WORKLOADS = {
    "MLP": (mlp, (512, 128)),
    "CNN": (cnn, (16, 3, 24, 24)),
    "transformer": (Encoder, (16, 48, 32)),
    "language model": (LanguageModel, (16, 32, 32)),
    "LSTM": (functools.partial(Recurrent, nn.LSTM), (32, 48, 32)),
    "GRU": (functools.partial(Recurrent, nn.GRU), (32, 48, 32)),
}


def train(name, *, batch=None, parts=1, checkpointing="", autocast=False, chunks=0):
    build, shape = WORKLOADS[name]
    torch.manual_seed(0)
    model = build()
    checkpointed(model, checkpointing)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(STEPS):
        optimizer.zero_grad()
        for _ in range(parts):
            x = torch.randn((batch or shape[0]) // parts, *shape[1:])
            with torch.autocast("cpu", enabled=autocast):
                loss = model.loss_in_chunks(x, chunks) if chunks else cross_entropy(model(x))
            loss.backward()
        optimizer.step()


def cross_entropy(logits):
    return nn.functional.cross_entropy(logits, torch.randint(10, (len(logits),)))


def chunks_in(action):
    return int(re.search(r"in (\d+) chunks", action)[1])


def checkpointed(model, action):
    """Apply checkpointing to the model as the text of the remedy, `action`, says."""
    if not action:
        return
    target, kind = re.match(r"checkpoint (?:each (?:call )?of )?(\S+) (?:\((?:\d+ )?(\w+))?", action).groups()
    path = re.escape(re.sub(rf"^{type(model).__name__}(#\d+)?\.?", "", target)).replace(r"\*", r"\d+")
    segments = re.search(r"segments=(\d+)", action)
    for name, module in model.named_modules():
        if re.fullmatch(path, name) and segments:
            module.forward = functools.partial(checkpoint_sequential, [*module], int(segments[1]), use_reentrant=False)
        elif re.fullmatch(path, name) and type(module).__name__ == (kind or target):
            module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)


@contextlib.contextmanager
def alone():
    """Hide the tensors that the process holds already, which the profiler does not count either."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@alone()
def allocator_peak(program):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
        program()
        gc.collect()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@alone()
def profile(program, **settings):
    """Return the profile that `gradsleuth memory` would record of the program."""
    watcher = Watcher(Settings(("memory/out-of-memory",), deep=False, profile=True, **settings), Writer(None))
    watcher.start()
    try:
        with contextlib.suppress(SystemExit):
            program()
    finally:
        watcher.finish(Ending.COMPLETED)
    assert not watcher.writer.process.internal_errors, watcher.writer.process.internal_errors[0].traceback
    return watcher.writer.process.profile


def estimate(program, **settings):
    """Return the profile that `gradsleuth memory --estimate` would record of the program, and its remarks."""
    errors, remarks = [], []
    patches = Patches(ErrorBoundary("estimate", lambda _, error: errors.append(error)))
    try:
        on_fake_tensors.install(patches, remarks.append)
        found = profile(program, **settings)
    finally:
        patches.undo()
    assert not errors, errors
    return found, remarks


def compare(name, *, rough=False):
    """Return gradsleuth's figure and the allocator's, in bytes, for the peak and for each saving."""
    program = functools.partial(train, name)
    peak = allocator_peak(program)
    (found,) = profile(program).devices
    pairs = {"peak": (found.peak, peak)}
    for remedy in found.remedies:
        ways = {"checkpointing": {"checkpointing": remedy.action}, "micro-batches": {"parts": 2}}
        ways |= {"lower-precision": {"autocast": True}} if rough else {}
        ways |= {"chunked-loss": {"chunks": chunks_in(remedy.action)}} if remedy.kind == "chunked-loss" else {}
        if remedy.kind in ways:
            pairs[remedy.kind] = (remedy.saves, peak - allocator_peak(functools.partial(program, **ways[remedy.kind])))
    half = found.batch.size // 2
    smaller = allocator_peak(functools.partial(program, batch=half))
    pairs["half the batch"] = (half * found.batch.bytes_per_sample, peak - smaller)
    return pairs


def main():
    torch.set_num_threads(1)
    print(f"{'model':14} {'figure':24} {'ours, MB':>9} {'allocator':>10} {'error':>7}")
    for name in WORKLOADS:
        pairs = compare(name, rough=name != "LSTM")
        estimated, _ = estimate(functools.partial(train, name))
        pairs["estimate, against ours"] = (estimated.devices[0].peak, pairs["peak"][0])
        for figure, (ours, theirs) in pairs.items():
            print(f"{name:14} {figure:24} {ours / 1e6:9.2f} {theirs / 1e6:10.2f} {ours / theirs - 1:+7.1%}")


if __name__ == "__main__":
    main()
