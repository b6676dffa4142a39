"""The model is small, and its loss over 32,000 tokens takes most of the memory.

gradsleuth memory examples/large_vocabulary.py
"""

import torch
from torch import nn

VOCABULARY = 32_000

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, VOCABULARY))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for tokens in (torch.randint(100, (8, 4, 1)) + torch.arange(129)) % 100:
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
print(f"last loss {loss.item():.3f}")
