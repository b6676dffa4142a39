"""On two real ranks, faults of data-parallel training are found, and similar correct programs are not reported."""

import textwrap

import pytest
from programs import alarms, status
from ranks import on_ranks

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


# Each name, up to its first comma, is the cause that the finding must give.
DRIFTS = {
    "bypass": program(
        WRAP,
        """
        for x, y in mine:
            optimizer.zero_grad()
            scores = model.module(x)  # here
            loss_fn(scores, y).backward()
            optimizer.step()
        """,
    ),
    "bypass, wrapper dropped": program(
        """
        DistributedDataParallel(model)
        for x, y in mine:
            optimizer.zero_grad()
            loss_fn(model(x), y).backward()  # here
            optimizer.step()
        """
    ),
    "bypass, by a method": program(
        """
        class Network(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = model
            def forward(self, x):
                return self.body(x)
            def loss(self, x, y):
                return loss_fn(self.body(x), y)
        wrapper = DistributedDataParallel(Network())
        for x, y in mine:
            optimizer.zero_grad()
            loss = wrapper.module.loss(x, y)  # here
            loss.backward()
            optimizer.step()
        """
    ),
    "no_sync": program(
        WRAP,
        """
        for i, (x, y) in enumerate(mine):
            with model.no_sync() if i % 3 != 2 else contextlib.nullcontext():  # here
                loss_fn(model(x), y).backward()
            if i % 3 == 2 or i == 6:
                optimizer.step()
                optimizer.zero_grad()
        """,
    ),
    "extra_pass": program(
        WRAP,
        """
        for x, y in mine:
            optimizer.zero_grad()
            scores = model(x)
            loss_fn(scores, y).backward(retain_graph=True)
            scores.square().mean().backward()  # here
            optimizer.step()
        """,
    ),
    "added": program(WRAP, "model.module.append(nn.Linear(3, 3))  # here\noptimizer = sgd(model)\nloop()"),
    "added, and clipping spreads it": program(
        WRAP,
        """
        model.module.append(nn.Linear(3, 3))  # here
        optimizer = sgd(model)
        loop(lambda i: (nn.utils.clip_grad_norm_(model.parameters(), 0.1), optimizer.step()))
        """,
    ),
    "moved": program(WRAP, "model.double()  # here\nloop(forward=lambda x: model(x.double()))"),
    "thawed": program(
        "model[0].requires_grad_(False)",
        WRAP,
        "loop(data=mine[:4])\nmodel.module[0].requires_grad_(True)  # here\nloop()",
    ),
    "outside": program(
        WRAP, "head = nn.Linear(3, 3)  # here\noptimizer = sgd(model, head)\nepochs(forward=lambda x: head(model(x)))"
    ),
    "clip": program(
        WRAP,
        """
        def step(i):
            if rank == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # here
            optimizer.step()
        loop(step)
        """,
    ),
    "gradient": program(
        WRAP,
        """
        torch.manual_seed(rank)
        def step(i):
            for p in model.parameters():
                p.grad.add_(0.01 * torch.randn_like(p))  # here
            optimizer.step()
        loop(step)
        """,
    ),
    "hook": program(
        WRAP,
        """
        def hook(state, bucket):  # here
            future = torch.futures.Future()
            future.set_result(bucket.buffer())
            return future
        model.register_comm_hook(None, hook)
        loop()
        """,
    ),
    "option": program(WRAP, "optimizer = torch.optim.SGD(model.parameters(), 0.1 * (rank + 1))  # here\nloop()"),
    "option, by a scheduler": program(
        WRAP,
        """
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        def step(i):
            optimizer.step()
            if rank == 0 and i % 4 == 3:
                scheduler.step()  # here
        loop(step)
        """,
    ),
    "start": program(WRAP, "torch.manual_seed(rank)\nnn.init.xavier_uniform_(model.module[0].weight)  # here\nloop()"),
    "start, by hand": program(
        """
        torch.manual_seed(rank)
        model = nn.Linear(8, 3)  # here
        optimizer = sgd(model)
        loop(lambda i: (average(p.grad for p in model.parameters()), optimizer.step()))
        """
    ),
    "skip": program(
        WRAP,
        """
        def step(i):
            if not (rank == 1 and i == 5):
                optimizer.step()  # here
        loop(step)
        """,
    ),
    "skip, always": program(
        WRAP,
        """
        def step(i):
            if rank == 0:
                optimizer.step()  # here
        loop(step, data=batches[rank::2])
        """,
    ),
    "load": program(
        "saved = {name: tensor + 0.1 for name, tensor in model.state_dict().items()}",
        WRAP,
        "if rank == 0:\n    model.module.load_state_dict(saved)  # here\nloop()",
    ),
    "load, later": program(
        WRAP,
        """
        best = copy.deepcopy(model.state_dict())
        loop(data=mine[:4])
        if rank == 0:
            model.load_state_dict(best)  # here
        loop()
        """,
    ),
    "load_state": program(
        WRAP,
        """
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        loop(data=mine[:3])
        saved = copy.deepcopy(optimizer.state_dict())
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        if rank == 0:
            optimizer.load_state_dict(saved)  # here
        loop()
        """,
    ),
    "edit": program(
        WRAP,
        """
        def step(i):
            optimizer.step()
            if rank == 0:
                model.module[0].weight.data.clamp_(-0.2, 0.2)  # here
        loop(step)
        """,
    ),
    "missed": program(
        """
        def step(i):
            for p in model[0].parameters():
                dist.all_reduce(p.grad)  # here
            optimizer.step()
        loop(step)
        """
    ),
    "unreduced": program(
        """
        def step(i):
            for p in model.parameters():
                dist.all_reduce(p.grad / 2)  # here
            optimizer.step()
        loop(step)
        """
    ),
    "alone, beside a wrapped model": program(
        WRAP,
        """
        critic = nn.Linear(3, 3)  # here
        own = sgd(critic)
        epochs(step=lambda i: (optimizer.step(), own.step(), own.zero_grad()), forward=lambda x: critic(model(x)))
        """,
    ),
    "alone": program(
        """
        model = nn.Linear(8, 3)  # here
        optimizer = sgd(model)
        epochs()
        """
    ),
    "alone, and a collective reads the weights": program(
        """
        model = nn.Linear(8, 3)  # here
        optimizer = sgd(model)
        epochs(step=lambda i: (optimizer.step(), read_weights()))
        """
    ),
    "alone, in a file that imports the wrapper": program(
        "from torch.nn.parallel import DistributedDataParallel as DDP",
        "model = nn.Linear(8, 3)  # here\noptimizer = sgd(model)\nloop()",
    ),
    "alone, after a broadcast": program(
        """
        model = nn.Linear(8, 3)  # here
        optimizer = sgd(model)
        for p in model.parameters():
            dist.broadcast(p.data, 0)
        loop(lambda i: (optimizer.step(), clamp()))
        """
    ),
    "outside, a temperature": program(
        WRAP,
        """
        scale = nn.Parameter(torch.zeros(()))  # here
        optimizer = torch.optim.Adam([*model.parameters(), scale], 0.01)
        loop(forward=lambda x: model(x) * scale.exp(), data=batches[rank::2] * 5)
        """,
    ),
    "outside, named local, and clipping spreads it": program(
        WRAP,
        """
        local = nn.Linear(3, 3)  # here
        optimizer = sgd(model, local)
        weights = [*model.parameters(), *local.parameters()]
        loop(lambda i: (nn.utils.clip_grad_norm_(weights, 0.1), optimizer.step()), lambda x: local(model(x)))
        """,
    ),
}
UNSYNCHRONISED = "with model.no_sync():  # here\n    loop(lambda i: (optimizer.step(), {}))"
DRIFTS |= {
    f"no_sync, {name}": program(WRAP, UNSYNCHRONISED.format(each_step), afterwards)
    for name, each_step, afterwards in [
        ("weights read and clamped", "read_weights(), clamp()", ""),
        ("weights read and decayed", "read_weights(), [p.data.mul_(0.9) for p in model.parameters()]", ""),
        ("weights read and then rounded", "", "read_weights()\nmodel.half().float()"),
        ("rank 0's weights kept at the end", "", "for p in model.parameters():\n    dist.broadcast(p.data, 0)"),
    ]
}

# Each name, up to its first comma, is the rule that must report the program.
FAULTS = {
    "same-batches, no loader": program(
        WRAP,
        """
        for x, y in batches[:14]:
            optimizer.zero_grad()
            loss_fn(model(x), y).backward()  # here
            optimizer.step()
        """,
    ),
    "same-batches, only in a second stage": program(
        WRAP, "loop(data=mine[:4])\nloader = DataLoader(dataset, 16)  # here\nloop(data=loader)"
    ),
    "same-batches, with dropout": program(
        "torch.manual_seed(rank)\nmodel.insert(2, nn.Dropout(0.1))",
        WRAP,
        "loader = DataLoader(dataset, 32)  # here\nloop(data=loader)",
    ),
    "same-batches, wrong rank": program(
        WRAP, "sampler = DistributedSampler(dataset, 2, 0)  # here\nloop(data=DataLoader(dataset, 16, sampler=sampler))"
    ),
    "hang, on a handle of any name": program(
        """
        import datetime
        group = dist.new_group(timeout=datetime.timedelta(seconds=2))
        if rank == 0:
            h = dist.all_reduce(torch.ones(1), group=group, async_op=True)
            h.wait()  # here
        """
    ),
    "epoch-not-set, new sampler each time": program(
        WRAP,
        """
        for epoch in range(2):
            sampler = DistributedSampler(dataset)  # here
            loop(data=DataLoader(dataset, 32, sampler=sampler))
        """,
    ),
    "collective-cuts-graph, into one tensor": program(
        """
        scale = nn.Parameter(torch.ones(()))
        optimizer.add_param_group({"params": [scale]})
        for x, y in mine:
            optimizer.zero_grad()
            scores, targets = torch.empty(32, 3), torch.empty(32, dtype=torch.long)
            own = model(x)
            with torch.no_grad():
                dist.all_gather_into_tensor(scores, own)  # here
            dist.all_gather_into_tensor(targets, y)
            loss_fn(scale * scores, targets).backward()
            optimizer.step()
        """
    ),
    "collective-cuts-graph, hidden by find_unused_parameters": program(
        """
        class Network(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.scale = model, nn.Parameter(torch.ones(()))
            def forward(self, x):
                return self.body(x), self.scale.exp()
        model = DistributedDataParallel(Network(), find_unused_parameters=True)
        optimizer = sgd(model)
        for x, y in mine:
            optimizer.zero_grad()
            (scores, scale), parts = model(x), [torch.empty(16, 3), torch.empty(16, 3)]
            dist.all_gather(parts, scores)  # here
            (scale * torch.cat(parts)).softmax(1).std().backward()
            optimizer.step()
        """
    ),
    "collective-cuts-graph, and backward raises": program(
        WRAP,
        """
        parts = [torch.empty(16, 3), torch.empty(16, 3)]
        dist.all_gather(parts, model(mine[0][0]))  # here
        torch.cat(parts).square().mean().backward()
        """,
    ),
    "unused-parameters, never called": program(
        """
        class Network(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = model
                self.spare = nn.Linear(3, 3)  # here
            def forward(self, x):
                return self.body(x)
        model = DistributedDataParallel(Network())
        optimizer = sgd(model)
        loop()
        """
    ),
    "unused-parameters, on one rank": program(
        """
        class Network(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.extra = model, nn.Linear(3, 3)
            def forward(self, x, hard):
                x = self.body(x)
                if hard:  # here
                    x = self.extra(x)
                return x
        model = DistributedDataParallel(Network())
        optimizer, hard = sgd(model), iter([True] * 3 + [rank == 0] * 20)
        loop(forward=lambda x: model(x, next(hard)))
        """
    ),
    "unused-parameters, output dropped": program(
        """
        class Network(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.extra = model, nn.Linear(8, 3)
            def forward(self, x):
                return self.body(x), self.extra(x)  # here
        model = DistributedDataParallel(Network())
        optimizer = sgd(model)
        loop(forward=lambda x: model(x)[0])
        """
    ),
}

HEALTHY = {
    "seeds differ, accumulation is uneven": program(
        "torch.manual_seed(rank)\nmodel = nn.Linear(8, 3)\noptimizer = sgd(model)",
        WRAP,
        """
        for x, y in mine:
            optimizer.zero_grad()
            for _ in range(rank + 1):
                with model.no_sync():
                    loss_fn(model(x), y).backward()
            loss_fn(model(x), y).backward()
            optimizer.step()
        """,
    ),
    "by hand": program("loop(lambda i: (average(p.grad for p in model.parameters()), optimizer.step()))"),
    "bypassing the wrapper, and averaging by hand": program(
        WRAP, "loop(lambda i: (average(p.grad for p in model.parameters()), optimizer.step()), model.module)"
    ),
    "local SGD": program(
        WRAP,
        """
        with model.no_sync():
            loop(lambda i: (optimizer.step(), i % 6 == 5 and average(p.data for p in model.parameters())))
        """,
    ),
    "post-local SGD": program(
        WRAP,
        """
        from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local
        model.register_comm_hook(local.PostLocalSGDState(None, dist.new_subgroups(1)[0], 2), local.post_localSGD_hook)
        loop()
        """,
    ),
    "federated, averaged at the end": program(
        """
        loop(data=DataLoader(dataset, 16, sampler=DistributedSampler(dataset)))
        states = [None, None]
        dist.all_gather_object(states, model.state_dict())
        model.load_state_dict({name: (states[0][name] + states[1][name]) / 2 for name in states[0]})
        """
    ),
    "gossip": program(
        """
        def step(i):
            optimizer.step()
            for p in model.parameters():
                theirs = torch.empty_like(p)
                for request in (dist.isend(p.detach().clone(), 1 - rank), dist.irecv(theirs, 1 - rank)):
                    request.wait()
                p.data.lerp_(theirs, 0.25)
        loop(step)
        """
    ),
    "local SGD with a long period": program(
        WRAP,
        """
        with model.no_sync():
            step = lambda i: (optimizer.step(), i % 25 == 24 and average(p.data for p in model.parameters()))
            loop(step, data=batches[rank::2] * 2)
        """,
    ),
    "elastic averaging": program(
        """
        def step(i):
            optimizer.step()
            for p in model.parameters():
                total = p.data.clone()
                dist.all_reduce(total)
                p.data.lerp_(total / 2, 0.01)
        epochs(step=step)
        """
    ),
    "rank 1 sends weights within its own group": program(
        WRAP,
        """
        own = dist.new_subgroups(1)[0]
        def step(i):
            optimizer.step()
            if rank == 1 and i in (17, 20):
                dist.broadcast(model.module[0].weight.data, 1, group=own)
        loop(step, data=batches[rank::2] * 2)
        """,
    ),
    "compiled": program(WRAP, "model = torch.compile(model, backend='eager')\nloop()"),
    "an ensemble": program("torch.manual_seed(rank)\nmodel = nn.Linear(8, 3)\noptimizer = sgd(model)\nloop()"),
    "a sweep": program(
        "optimizer = sgd(model, lr=0.1 * (rank + 1))",
        "loop(lambda i: (dist.all_reduce(torch.ones(1)), optimizer.step()), data=batches[:14])",
    ),
    "ZeRO": program(
        WRAP,
        """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
        loop()
        """,
    ),
    "ignored parameters": program(
        "DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ['2.weight', '2.bias'])",
        WRAP,
        "loop()",
    ),
    "a personal head": program(
        WRAP,
        "local_head = nn.Linear(3, 3)",
        "optimizer = sgd(model, local_head)\nloop(forward=lambda x: local_head(model(x)))",
    ),
    "Join": program(WRAP, "for epoch in range(2):\n    with model.join():\n        loop(data=mine[: 5 + 2 * rank])"),
    "subgroups": program(
        "model = DistributedDataParallel(model, process_group=dist.new_subgroups(1)[0])\nloop(data=batches[:14])"
    ),
    "tensor parallel": program(
        """
        class Sum(torch.autograd.Function):
            @staticmethod
            def forward(ctx, part):
                total = part.clone()
                dist.all_reduce(total)
                return total
            @staticmethod
            def backward(ctx, gradient):
                return gradient
        torch.manual_seed(rank)
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))
        optimizer = sgd(model)
        loop(forward=lambda x: Sum.apply(model(x)), data=DataLoader(dataset, 32))
        """
    ),
    "a pipeline": program(
        """
        stage = model[:2] if rank == 0 else model[2]
        optimizer = sgd(stage)
        for x, y in batches[:14]:
            optimizer.zero_grad()
            passed = torch.empty(16, 16)
            if rank == 0:
                hidden = stage(x)
                dist.send(hidden.detach(), 1)
                dist.recv(passed, 1)
                hidden.backward(passed)
            else:
                dist.recv(passed, 0)
                loss_fn(stage(passed.requires_grad_()), y).backward()
                dist.send(passed.grad, 0)
            optimizer.step()
        """
    ),
    "rank 0 swaps weights to evaluate, and trains a probe": program(
        WRAP,
        """
        first = copy.deepcopy(model.state_dict())
        def step(i):
            optimizer.step()
            if rank == 0 and i == 5:
                now = copy.deepcopy(model.state_dict())
                model.load_state_dict(first)
                model.load_state_dict(now)
                probe = nn.Linear(8, 3)
                own = sgd(probe)
                for x, y in batches[:4]:
                    own.zero_grad()
                    loss_fn(probe(x), y).backward()
                    own.step()
        loop(step)
        """,
    ),
    "a peek, a validation sampler, and the epoch set late": program(
        WRAP,
        """
        loader, held_out = (DataLoader(dataset, 64, sampler=DistributedSampler(dataset)) for _ in range(2))
        next(iter(loader))
        for epoch in range(3):
            loop(data=loader)
            loader.sampler.set_epoch(epoch)
            with torch.no_grad():
                [model(x) for x, _ in held_out]
        """,
    ),
    "gathers for negatives, a queue and a metric": program(
        WRAP,
        """
        def gather(tensor):
            parts = [torch.empty_like(tensor) for _ in range(2)]
            dist.all_gather(parts, tensor)
            return torch.cat(parts)
        for x, y in mine:
            optimizer.zero_grad()
            scores = model(x)
            negatives = (scores @ gather(scores).T).logsumexp(1).mean()
            centre = gather(scores.detach()).mean(0)
            metric = gather(scores).mean().item()
            (loss_fn(scores - centre, y) + 0.1 * negatives).backward()
            optimizer.step()
        """,
    ),
    "a critic scores gathered samples": program(
        WRAP,
        """
        critic = DistributedDataParallel(nn.Linear(3, 1))
        judging = sgd(critic)
        for x, y in mine:
            parts = [torch.empty(16, 3), torch.empty(16, 3)]
            samples = model(x)
            dist.all_gather(parts, samples)
            judging.zero_grad()
            critic(torch.cat(parts) + rank).square().mean().backward()
            judging.step()
            optimizer.zero_grad()
            loss_fn(samples, y).backward()
            optimizer.step()
        """,
    ),
    "differentiable gathers": program(
        WRAP,
        """
        import torch.distributed.nn.functional as differentiable
        for x, y in mine:
            optimizer.zero_grad()
            scores, buffer = model(x), torch.empty(32, 3)
            dist.all_gather_into_tensor(buffer, scores.detach())
            buffer[16 * rank : 16 * rank + 16] = scores
            spread = torch.cat(differentiable.all_gather(scores, dist.group.WORLD)).std() + buffer.std()
            (loss_fn(scores, y) + 0.1 * spread).backward()
            optimizer.step()
        """,
    ),
}

# Only intent tells these programs from a fault.
NOTES = {
    "folds by index": program("loop()"),
    "folds by a sampler": program(
        "loop(data=DataLoader(dataset, 16, sampler=DistributedSampler(dataset, shuffle=False)))"
    ),
    "a head for each site": program(
        WRAP,
        "head = nn.Linear(3, 3)\noptimizer = sgd(model, head)",
        "loop(forward=lambda x: head(model(x)), data=[(x, (y + rank) % 3) for x, y in mine] * 3)",
    ),
    "an offset with its own optimizer": program(
        WRAP,
        """
        offset = nn.Parameter(torch.zeros(8))
        own = torch.optim.SGD([offset], 0.1)
        step = lambda i: (optimizer.step(), own.step(), own.zero_grad())
        loop(step, lambda x: model(x + rank - offset), mine * 3)
        """,
    ),
    "local SGD that ends early": program(
        WRAP,
        """
        def step(i):
            optimizer.step()
            if i % 100 == 99:
                for p in model.parameters():
                    dist.all_reduce(p.data)
                    p.data /= 2
        with model.no_sync():
            loop(step)
        """,
    ),
    "an averager that has not begun": program(
        """
        from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
        averager = PeriodicModelAverager(period=4, warmup_steps=100)
        epochs(step=lambda i: (optimizer.step(), averager.average_parameters(model.parameters())))
        """
    ),
}
ORDINARY = program(WRAP, "for _ in range(3):\n    loop()")


def run(code):
    codes = (*DRIFTS.values(), *FAULTS.values(), *HEALTHY.values(), *NOTES.values(), ORDINARY)
    return on_ranks(codes, ignore="kernel")[code]


def the_alarm(code, rule):
    found = alarms(run(code))
    assert [finding.rule for finding in found] == [f"distributed/{rule}"], run(code).error
    assert found[0].location.source.endswith("# here"), found[0]
    return found[0]


@pytest.mark.parametrize("name", DRIFTS)
def test_drift_is_traced_to_its_cause(name):
    assert run(DRIFTS[name]).error is None
    assert the_alarm(DRIFTS[name], "replicas-drift").evidence["cause"] == name.partition(",")[0]


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_found_on_its_line(name):
    the_alarm(FAULTS[name], name.partition(",")[0])


@pytest.mark.parametrize("name", HEALTHY)
def test_correct_program_raises_no_alarm(name):
    assert run(HEALTHY[name]).error is None
    assert not alarms(run(HEALTHY[name]))


def test_drift_gives_the_first_step_and_only_the_parameters_that_diverge():
    assert the_alarm(DRIFTS["no_sync"], "replicas-drift").evidence["first_step"] == 7
    assert the_alarm(DRIFTS["skip"], "replicas-drift").evidence["first_step"] == 6
    assert the_alarm(DRIFTS["added"], "replicas-drift").subjects == ("module.3.weight", "module.3.bias")


def test_unused_parameters_are_named():
    finding = the_alarm(FAULTS["unused-parameters, on one rank"], "unused-parameters")
    assert finding.subjects == ("module.extra.weight", "module.extra.bias") and finding.ranks == (1,)


def test_what_cannot_be_compared_is_listed_as_not_checked():
    reasons = {entry.rule: entry.reason for entry in run(HEALTHY["Join"]).not_checked}
    assert "Join" in reasons["distributed/replicas-drift"]


@pytest.mark.parametrize("name", NOTES)
def test_a_drift_that_may_be_meant_is_a_note(name):
    assert not alarms(run(NOTES[name]))
    (note,) = (each for each in run(NOTES[name]).findings if each.rule == "distributed/replicas-drift")
    assert "nothing is wrong if" in note.fix


@pytest.mark.parametrize(
    "name",
    ["local SGD", "local SGD with a long period", "federated, averaged at the end", "gossip", "elastic averaging"],
)
def test_replicas_that_are_pulled_together_pass(name):
    assert status(run(HEALTHY[name]), "distributed/replicas-drift")[0] == "passed"


def test_a_snapshot_that_only_one_rank_takes_holds_up_no_other():
    coverage = [each.coverage for each in run(HEALTHY["rank 1 sends weights within its own group"]).record.trainers]
    details = [entry.detail for each in coverage for entry in each if entry.rule == "distributed/replicas-drift"]
    # There are about 19 snapshots, of which the last few may not be read before the ranks end.
    assert all(int(detail.split()[1]) >= 16 for detail in details), details


@pytest.mark.parametrize(
    ("name", "rule", "expected"),
    [
        (None, "replicas-drift", "passed"),
        (None, "same-batches", "passed"),
        (None, "hang", "passed"),
        (None, "straggler", "passed"),
        (None, "unused-parameters", "passed"),
        (None, "epoch-not-set", "not_applicable"),
        (None, "collective-cuts-graph", "not_applicable"),
        (None, "fsdp-mixed-unit", "not_applicable"),
        (None, "fsdp-local-clip", "not_applicable"),
        ("by hand", "unused-parameters", "not_applicable"),
        ("by hand", "straggler", "not_checked"),
        ("a sweep", "replicas-drift", "not_applicable"),
        ("tensor parallel", "replicas-drift", "not_checked"),
        ("differentiable gathers", "collective-cuts-graph", "passed"),
        ("a peek, a validation sampler, and the epoch set late", "epoch-not-set", "passed"),
    ],
)
def test_status(name, rule, expected):
    found = status(run(HEALTHY.get(name, ORDINARY)), f"distributed/{rule}")
    assert found[0] == expected, found
