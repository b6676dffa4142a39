"""Build small data-parallel training programs for `ranks.on_ranks`."""

import textwrap

from programs import alarms

SETUP = """
import contextlib
mine = batches[rank::2][:14]
def loop(step=lambda i: optimizer.step(), forward=None, data=None):
    for i, (x, y) in enumerate(data or mine):
        optimizer.zero_grad()
        loss_fn((forward or model)(x), y).backward()
        step(i)
def sgd(*modules, lr=0.1):
    return torch.optim.SGD([p for module in modules for p in module.parameters()], lr=lr)
def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= 2
dataset = torch.utils.data.TensorDataset(inputs[:448], labels[:448])
from torch.utils.data import DataLoader, DistributedSampler
def epochs(**options):
    sampler = DistributedSampler(dataset)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        loop(data=DataLoader(dataset, 32, sampler=sampler), **options)
def read_weights():
    flat = nn.utils.parameters_to_vector(model.parameters())
    dist.all_gather([torch.empty_like(flat) for _ in range(2)], flat)
def clamp():
    for p in model.parameters():
        p.data.clamp_(-0.2, 0.2)
"""
WRAP = "model = DistributedDataParallel(model)\n"


def program(*parts):
    return SETUP + "".join(textwrap.dedent(part).strip() + "\n" for part in parts)


def the_alarm(run, rule):
    """Assert that the only error or warning is from this distributed rule, on the line marked `# here`."""
    found = alarms(run)
    assert [finding.rule for finding in found] == [f"distributed/{rule}"], run.error
    assert found[0].location.source.endswith("# here"), found[0]
    return found[0]
