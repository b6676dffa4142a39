"""The training loops that the benchmarks time. This program does not import gradsleuth.

python benchmarks/workloads.py WORKLOAD TOOL UNTIMED TIMED [SIZE]

After the untimed steps, it prints a line and waits for input. After the timed steps, it prints its figures as JSON.
"""

from __future__ import annotations

import inspect
import json
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

Workload = tuple[nn.Module, Callable[[int], Tensor]]
"""A model, and a function that returns the loss of the batch with a given number."""

BATCHES = 64
LEVELS = 10  # Resident memory is read this many times during the timed steps.


def classifier(model: nn.Module, *shape: int) -> Workload:
    inputs = torch.randn(BATCHES, *shape)
    labels = inputs.flatten(2)[..., -10:].argmax(-1)
    return model, lambda number: functional.cross_entropy(model(inputs[number % BATCHES]), labels[number % BATCHES])


def mlp(_: int) -> Workload:
    layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    return classifier(nn.Sequential(*layers), 64, 64)


def cnn(_: int) -> Workload:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]

    layers = *block(3, 16), *block(16, 32), *block(32, 64), nn.Flatten(), nn.Linear(1024, 10)
    return classifier(nn.Sequential(*layers), 32, 3, 32, 32)


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(32, 128, 2, batch_first=True), nn.Linear(128, 10)

    def forward(self, sequences: Tensor) -> Tensor:
        return self.head(self.lstm(sequences)[0][:, -1])


def lstm(_: int) -> Workload:
    return classifier(Recurrent(), 32, 48, 32)


def gpt2(_: int) -> Workload:
    """Fine-tune all of gpt2 on Python source code. The batches are short, so that any overhead shows clearly."""
    import transformers

    name = "openai-community/gpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).train()
    text = inspect.getsource(inspect)
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    batches = tokens[: BATCHES * 128].view(BATCHES, 2, 64)
    return model, lambda number: model(batches[number % BATCHES], labels=batches[number % BATCHES]).loss


def tiny(_: int) -> Workload:
    return classifier(nn.Linear(16, 10), 16, 16)


class Wide(nn.Module):
    def __init__(self, tensors: int) -> None:
        super().__init__()
        self.rows = nn.ParameterList(torch.randn(16) / 4 for _ in range(tensors))

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs @ torch.stack(list(self.rows.parameters())).T


def tensors(size: int) -> Workload:
    return classifier(Wide(size), 16, 16)


class Long(nn.Module):
    def __init__(self, operators: int) -> None:
        super().__init__()
        self.layer, self.repeats = nn.Linear(16, 10), operators // 2  # Backward doubles the count.

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.layer(inputs)
        for _ in range(self.repeats):
            hidden = -hidden
        return hidden


def operators(size: int) -> Workload:
    return classifier(Long(size), 16, 16)


def resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def main(workload: str, tool: str, untimed: int, timed: int, size: int = 0) -> None:
    torch.manual_seed(0)
    model, loss_of = globals()[workload](size)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5 if workload == "gpt2" else 1e-4)
    if tool == "detect_anomaly":
        torch.autograd.set_detect_anomaly(True)
    elif tool == "torcheck":
        import torcheck

        torcheck.register(optimizer)
        torcheck.add_module_changing_check(model)
        for name, parameter in model.named_parameters():
            torcheck.add_tensor_nan_check(parameter, name)
            torcheck.add_tensor_inf_check(parameter, name)
    elif tool == "trainscope":
        from trainscope import TrainScope
        from trainscope.core.config import TrainScopeConfig

        scope = TrainScope(model, optimizer, config=TrainScopeConfig()).attach()

    def train(steps: range) -> None:
        for step in steps:
            optimizer.zero_grad()
            loss = loss_of(step)
            loss.backward()
            if tool == "trainscope":
                scope.step(loss.item(), batch_index=step)
            optimizer.step()

    train(range(untimed))
    start, levels = time.process_time(), []
    print("ready", flush=True)
    sys.stdin.readline()
    for part in range(LEVELS):
        train(range(untimed + timed * part // LEVELS, untimed + timed * (part + 1) // LEVELS))
        levels.append(resident())
    step, peak = (time.process_time() - start) / timed, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if tool == "trainscope":
        scope.detach()
    print(json.dumps({"start": start, "step": step, "peak": peak, "levels": levels}))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
