"""A resumed run trains differently, because the checkpoint leaves out the optimizer.

gradsleuth check examples/bad_resume.py
"""

from pathlib import Path

import torch
from torch import nn

CHECKPOINT = Path("last.pt")

torch.manual_seed(0)
inputs = torch.randn(1280, 16)
labels = (inputs @ torch.randn(16, 4)).argmax(1)
batches = list(zip(inputs.split(32), labels.split(32), strict=True))
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
start = 0
if CHECKPOINT.exists():
    saved = torch.load(CHECKPOINT)
    model.load_state_dict(saved["model"])
    start = saved["epoch"] + 1
for epoch in range(start, 4):
    for x, y in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    torch.save({"model": model.state_dict(), "epoch": epoch}, CHECKPOINT)
    print(f"epoch {epoch}: loss {loss.item():.3f}")
