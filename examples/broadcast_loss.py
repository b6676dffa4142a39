"""The model learns only the mean, because the loss broadcasts a column against a row.

gradsleuth run examples/broadcast_loss.py
"""

import torch
from torch import nn

torch.manual_seed(0)
inputs = torch.randn(1280, 16)
prices = 3 + inputs @ torch.randn(16) / 4
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for x, y in zip(inputs.split(32), prices.split(32), strict=True):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
print(f"last loss {loss.item():.3f}")
