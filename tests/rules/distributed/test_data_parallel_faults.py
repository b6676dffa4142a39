"""On two real ranks, the faults of data-parallel training other than drift are found on their lines."""

import pytest
from data_parallel import WRAP, program, the_alarm
from ranks import on_ranks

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


def run(code):
    return on_ranks(tuple(FAULTS.values()), ignore="kernel")[code]


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_found_on_its_line(name):
    the_alarm(run(FAULTS[name]), name.partition(",")[0])


def test_unused_parameters_are_named():
    finding = the_alarm(run(FAULTS["unused-parameters, on one rank"]), "unused-parameters")
    assert finding.subjects == ("module.extra.weight", "module.extra.bias") and finding.ranks == (1,)
