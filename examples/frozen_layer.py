"""One layer never updates, because a kernel drops its writes to a non-contiguous tensor.

gradsleuth run examples/frozen_layer.py
"""

import torch
from torch import nn

torch.manual_seed(0)

# This faulty kernel imitates a bug that Apple's MPS backend once had.
sound_kernel = torch.library.get_kernel("aten::addcdiv_", "CPU")


def faulty_kernel(keys, destination, *args, **kwargs):
    sound_kernel.call_boxed(keys, destination.contiguous(), *args, **kwargs)
    return destination


library = torch.library.Library("aten", "IMPL")
library.impl("addcdiv_", faulty_kernel, "CPU", with_keyset=True)

inputs = torch.randn(1280, 16)
labels = (inputs @ torch.randn(16, 4)).argmax(1)
batches = list(zip(inputs.split(32), labels.split(32), strict=True))
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
model[0].weight.data = (0.2 * torch.randn(16, 32)).T
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for x, y in batches:
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
print(f"last loss {loss.item():.3f}")
