"""Two ranks learn no faster than one, because both train on the same batches.

gradsleuth run -- torchrun --nproc-per-node 2 examples/same_batches.py
"""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

torch.manual_seed(0)
torch.distributed.init_process_group("gloo")
inputs = torch.randn(1280, 16)
labels = (inputs @ torch.randn(16, 4)).argmax(1)
batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, labels), 32, shuffle=True)
model = DistributedDataParallel(nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for x, y in batches:
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
print(f"last loss {loss.item():.3f}")
torch.distributed.destroy_process_group()
