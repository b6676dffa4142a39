"""The loss is finite on the first step, and NaN ever after.

gradsleuth run examples/nan_loss.py
"""

import torch
from torch import nn

torch.manual_seed(0)
inputs = torch.randn(1280, 16)
labels = (inputs @ torch.randn(16, 4)).argmax(1)
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for x, y in zip(inputs.split(32), labels.split(32), strict=True):
    optimizer.zero_grad()
    points = model(x)
    distances = (points[:, None] - points).square().sum(2).sqrt()
    same = (y[:, None] == y).float()
    loss = (same * distances + (1 - same) * (1 - distances).relu()).mean()
    loss.backward()
    optimizer.step()
print(f"last loss {loss.item():.3f}")
