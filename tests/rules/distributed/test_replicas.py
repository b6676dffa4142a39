"""On two real ranks, correct programs are not reported, and each rule says what it could check."""

import pytest
from data_parallel import WRAP, program
from programs import alarms, status
from ranks import on_ranks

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
        # A thread writes the snapshots. Neither rank may end before the other's last one is in the store.
        import threading, unittest.mock
        from gradsleuth.capture.distributed.store import StoreClient
        put, written = StoreClient.put, threading.Event()
        def put_and_tell(store, key, text):
            put(store, key, text)
            if key.startswith("snapshot/") and key.endswith("/40"):
                written.set()
        with unittest.mock.patch.object(StoreClient, "put", put_and_tell):
            loop(step, data=batches[rank::2] * 2)
            assert written.wait(60)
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
ORDINARY = program(WRAP, "for _ in range(3):\n    loop()")


def run(code):
    return on_ranks((*HEALTHY.values(), ORDINARY), ignore="kernel")[code]


@pytest.mark.parametrize("name", HEALTHY)
def test_correct_program_raises_no_alarm(name):
    assert run(HEALTHY[name]).error is None
    assert not alarms(run(HEALTHY[name]))


def test_what_cannot_be_compared_is_listed_as_not_checked():
    reasons = {entry.rule: entry.reason for entry in run(HEALTHY["Join"]).not_checked}
    assert "Join" in reasons["distributed/replicas-drift"]


@pytest.mark.parametrize(
    "name",
    ["local SGD", "local SGD with a long period", "federated, averaged at the end", "gossip", "elastic averaging"],
)
def test_replicas_that_are_pulled_together_pass(name):
    assert status(run(HEALTHY[name]), "distributed/replicas-drift")[0] == "passed"


def test_a_snapshot_that_only_one_rank_takes_holds_up_no_other():
    coverage = [each.coverage for each in run(HEALTHY["rank 1 sends weights within its own group"]).record.trainers]
    details = [entry.detail for each in coverage for entry in each if entry.rule == "distributed/replicas-drift"]
    assert len(details) == 2 and all(int(detail.split()[1]) >= 19 for detail in details), details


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
