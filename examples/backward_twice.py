"""The second step raises "Trying to backward through the graph a second time".

gradsleuth run examples/backward_twice.py
"""

import torch
from torch import nn

torch.manual_seed(0)
series = torch.randn(401, 8, 4).cumsum(0) / 20
rnn, readout = nn.GRU(4, 16), nn.Linear(16, 4)
optimizer = torch.optim.Adam([*rnn.parameters(), *readout.parameters()], lr=1e-2)
state = None
for x, y in zip(series[:-1].split(10), series[1:].split(10), strict=True):
    optimizer.zero_grad()
    outputs, state = rnn(x, state)
    loss = nn.functional.mse_loss(readout(outputs), y)
    loss.backward()
    optimizer.step()
print(f"last loss {loss.item():.3f}")
