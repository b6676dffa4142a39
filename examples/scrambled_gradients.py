"""The forward pass is right and the model does not learn, because a backward kernel misreads a transposed mask.

gradsleuth run examples/scrambled_gradients.py
"""

import torch
from torch import nn

torch.manual_seed(0)

# This faulty kernel ignores the strides of its mask, and reads it in memory order.
sound_kernel = torch.library.get_kernel("aten::masked_scatter_", "CPU")


def faulty_kernel(keys, destination, mask, source):
    in_memory_order = mask.as_strided(mask.shape, torch.empty(mask.shape).stride())
    return sound_kernel.call_boxed(keys, destination, in_memory_order, source)


library = torch.library.Library("aten", "IMPL")
library.impl("masked_scatter_", faulty_kernel, "CPU", with_keyset=True)

inputs = torch.randn(1280, 16)
targets = inputs @ torch.randn(16, 4)
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for x, y in zip(inputs.split(32), targets.split(32), strict=True):
    known = (torch.rand(4, 32) < 0.5).T
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x).masked_select(known), y[known])
    loss.backward()
    optimizer.step()
print(f"last loss {loss.item():.3f}")
