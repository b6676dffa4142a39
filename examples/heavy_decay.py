"""The loop is right, and yet the model does no better than guessing.

gradsleuth check examples/heavy_decay.py
"""

import torch
from torch import nn

LEARNING_RATE = 3e-3
WEIGHT_DECAY = 0.5

torch.manual_seed(0)
inputs = torch.randn(1280, 16)
labels = (inputs @ torch.randn(16, 4)).argmax(1)
batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, labels), 32, shuffle=True)
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY)
for epoch in range(6):
    for x, y in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
