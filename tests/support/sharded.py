"""Build small sharded training programs for `ranks.on_ranks`."""

import textwrap

SETUP = """\
import contextlib, functools
import gradsleuth.watcher.process
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import *
from torch.utils.checkpoint import checkpoint
del model, optimizer
cpu = torch.device("cpu")
FSDP = functools.partial(FullyShardedDataParallel, device_id=cpu)
mine = batches[rank::2][:6]
"""

NET = """\
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(16, 32)
        self.down = nn.Linear(32, 16, bias=False)
    def forward(self, x):
        return x + self.down(torch.relu(self.up(x)))
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, 16)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(16, 3)
        self.gain = nn.Parameter(torch.ones(1))
    def forward(self, x):
        x = self.features(x)
        for block in self.blocks:
            x = self.through(block, x)
        return self.head(x) * self.gain
    def features(self, x):
        return self.stem(x)
    def through(self, block, x):
        return block(x)
def shard(net, half=False, **options):
    if kind == "fsdp2":
        if half:
            options["mp_policy"] = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        mesh = init_device_mesh("cpu", (2,))
        for part in (*net.blocks, net):
            fully_shard(part, mesh=mesh, **options)
        return net
    if kind == "tensor":
        from torch.distributed.tensor import parallel
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        mesh = init_device_mesh("cpu", (2,))
        for block in net.blocks:
            parallel.parallelize_module(block, mesh, plan)
        return net
    if half:
        options["mixed_precision"] = fsdp.MixedPrecision(torch.bfloat16, torch.float32)
    return FSDP(net, auto_wrap_policy=ModuleWrapPolicy({Block}), use_orig_params=kind == "orig", **options)
def clip(model, limit):
    if kind == "fsdp2":
        return nn.utils.clip_grad_norm_(model.parameters(), limit)
    return model.clip_grad_norm_(limit)
@contextlib.contextmanager
def no_sync(model):
    if kind == "fsdp2":
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)
    else:
        with model.no_sync():
            yield
def sgd(parameters, lr=0.1):
    return torch.optim.SGD(parameters, lr=lr, weight_decay=0.01)
def train(model, optimizer=None, then=lambda: None):
    optimizer = optimizer or sgd(model.parameters())
    for x, y in mine:
        optimizer.zero_grad()
        loss_fn(model(x).float(), y).backward()
        then()
        optimizer.step()  # step
    return model
if kind == "tensor":
    mine = batches[:6]
"""

# This expression gives the rank's weights and random state.
STATE = '[getattr(p, "_local_tensor", p).tolist() for p in model.parameters()], torch.get_rng_state().tolist()'


def program(kind, code):
    """Return a whole program that shards its model in one of four ways.

    `kind` is "flat" for FSDP1, "orig" for FSDP1 with `use_orig_params`, "fsdp2", or "tensor" for tensor parallelism.
    """
    return f"kind = {kind!r}\n{SETUP}{NET}{textwrap.dedent(code)}"
