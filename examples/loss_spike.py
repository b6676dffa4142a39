"""The loss falls for five epochs and then jumps, because the schedule multiplies the rate where it should divide.

gradsleuth run examples/loss_spike.py
"""

import torch
from torch import nn

torch.manual_seed(0)
inputs = torch.randn(1280, 16)
labels = (inputs @ torch.randn(16, 4)).argmax(1)
batches = list(zip(inputs.split(32), labels.split(32), strict=True))
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=5, gamma=100)
for epoch in range(8):
    for x, y in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    scheduler.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
