"""This script is correct. Change a line, and ask what the change did.

gradsleuth compare --git HEAD examples/healthy.py
"""

import sys

import torch
from torch import nn

EPOCHS = int(sys.argv[1]) if len(sys.argv) > 1 else 3

torch.manual_seed(0)
pixels = torch.randint(17, (1600, 16))
labels = ((pixels - 8.0) @ torch.randn(16, 4)).argmax(1)
inputs = (pixels - 8) / 8
batches = list(zip(inputs[:1280].split(32), labels[:1280].split(32), strict=True))
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
for _ in range(EPOCHS):
    for x, y in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
with torch.no_grad():
    accuracy = (model(inputs[1280:]).argmax(1) == labels[1280:]).float().mean().item()
print(f"accuracy {accuracy:.3f}")
