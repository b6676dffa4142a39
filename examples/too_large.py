"""The model has 6 billion parameters. Do not run it with plain Python: the estimate takes none of its memory.

gradsleuth memory --estimate --budget 80GB examples/too_large.py
"""

import torch
from torch import nn

WIDTH, DEPTH = 8192, 8

torch.manual_seed(0)
layers = [nn.TransformerEncoderLayer(WIDTH, 64, 4 * WIDTH, dropout=0.0, batch_first=True) for _ in range(DEPTH)]
model = nn.Sequential(*layers)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for _ in range(3):
    x = torch.randn(4, 1024, WIDTH)
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x + 0.1 * torch.randn_like(x)), x)
    loss.backward()
    optimizer.step()
print(f"last loss {loss.item():.3f}")
