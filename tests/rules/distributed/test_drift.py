"""On two real ranks, weights that drift apart are traced to their cause, or noted if that may be meant."""

import pytest
from data_parallel import WRAP, program, the_alarm
from programs import alarms
from ranks import on_ranks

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


def run(code):
    return on_ranks((*DRIFTS.values(), *NOTES.values()), ignore="kernel")[code]


@pytest.mark.parametrize("name", DRIFTS)
def test_drift_is_traced_to_its_cause(name):
    assert run(DRIFTS[name]).error is None
    assert the_alarm(run(DRIFTS[name]), "replicas-drift").evidence["cause"] == name.partition(",")[0]


def test_drift_gives_the_first_step_and_only_the_parameters_that_diverge():
    assert the_alarm(run(DRIFTS["no_sync"]), "replicas-drift").evidence["first_step"] == 7
    assert the_alarm(run(DRIFTS["skip"]), "replicas-drift").evidence["first_step"] == 6
    assert the_alarm(run(DRIFTS["added"]), "replicas-drift").subjects == ("module.3.weight", "module.3.bias")


@pytest.mark.parametrize("name", NOTES)
def test_a_drift_that_may_be_meant_is_a_note(name):
    assert not alarms(run(NOTES[name]))
    (note,) = (each for each in run(NOTES[name]).findings if each.rule == "distributed/replicas-drift")
    assert "nothing is wrong if" in note.fix
