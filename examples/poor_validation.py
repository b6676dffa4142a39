"""Training scores well and validation does not, because only the training inputs are standardised.

gradsleuth run examples/poor_validation.py
"""

import torch
from torch import nn

torch.manual_seed(0)
inputs = 5 + 2 * torch.randn(1600, 16)
labels = ((inputs - 5) @ torch.randn(16, 4)).argmax(1)
train_inputs, validation_inputs = inputs.split(1280)
train_labels, validation_labels = labels.split(1280)
train_inputs = (train_inputs - train_inputs.mean(0)) / train_inputs.std(0)
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for epoch in range(3):
    for x, y in zip(train_inputs.split(32), train_labels.split(32), strict=True):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        accuracy = (model(validation_inputs).argmax(1) == validation_labels).float().mean().item()
    print(f"epoch {epoch}: loss {loss.item():.3f}, validation accuracy {accuracy:.1%}")
