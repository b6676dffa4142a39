"""Seeded Hypothesis settings, and strategies for training programs that are correct or have one known fault."""

import dataclasses
import os
import tempfile
import textwrap

import hypothesis
from hypothesis import strategies as st

hypothesis.configuration.set_hypothesis_home_dir(os.path.join(tempfile.gettempdir(), "gradsleuth-hypothesis"))


def examples(count):
    """Run the same `count` examples every time. With EXAMPLES=N in the environment, try N new ones instead."""
    exploring = int(os.environ.get("EXAMPLES", 0))
    return hypothesis.settings(
        max_examples=exploring or count,
        derandomize=not exploring,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],  # Shrinking would train hundreds of models.
    )


ACTIVATIONS = ["nn.ReLU()", "nn.ReLU(inplace=True)", "nn.Tanh()", "nn.GELU()", "nn.SiLU()", "nn.ELU()", "nn.PReLU()"]
NORMS = ["nn.Identity()", "nn.LayerNorm(W)", "nn.BatchNorm1d(W)", "nn.GroupNorm(2, W)", "nn.RMSNorm(W)"]
# Each of these first layers maps eight features to W features.
STEMS = {
    "linear": ("self.stem = nn.Linear(8, W)", "h = self.stem(x)"),
    "weight norm": ("self.stem = nn.utils.parametrizations.weight_norm(nn.Linear(8, W))", "h = self.stem(x)"),
    "spectral norm": ("self.stem = nn.utils.parametrizations.spectral_norm(nn.Linear(8, W))", "h = self.stem(x)"),
    "conv1d": (
        "self.stem = nn.Sequential(nn.Conv1d(1, W, 3, padding=1), nn.GELU(), nn.Conv1d(W, W, 8, groups=2))",
        "h = self.stem(x[:, None]).squeeze(2)",
    ),
    "conv2d": (
        "self.stem = nn.Sequential(nn.Conv2d(1, W // 2, 3, padding=1), nn.BatchNorm2d(W // 2), nn.ReLU(),"
        " nn.MaxPool2d(2), nn.Flatten())",
        "h = self.stem(x.view(-1, 1, 2, 4))",
    ),
    "LSTM": ("self.stem = nn.LSTM(2, W, 2, batch_first=True)", "h = self.stem(x.view(-1, 4, 2))[0][:, -1]"),
    "GRU": (
        "self.stem = nn.GRU(2, W // 2, bidirectional=True)",
        "h = torch.cat(tuple(self.stem(x.view(-1, 4, 2).transpose(0, 1))[1]), 1)",
    ),
    "cell": (
        "self.stem = nn.RNNCell(4, W)",
        "h = None\nfor part in x.split(4, 1):\n    h = self.stem(part, h)",
    ),
    "encoder": (
        "self.embed, self.places = nn.Linear(2, W), nn.Parameter(torch.randn(4, W))\n"
        "self.stem = nn.TransformerEncoderLayer(W, 2, 2 * W, batch_first=True)",
        "h = self.stem(self.embed(x.view(-1, 4, 2)) + self.places).mean(1)",
    ),
    "causal attention": (
        "self.places, self.stem = nn.Embedding(4, 3 * W), nn.Linear(2, 3 * W)",
        "q, k, v = (self.stem(x.view(-1, 4, 2)) + self.places(torch.arange(4))).chunk(3, -1)\n"
        "h = F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, -1]",
    ),
    "attention by hand": (
        "self.stem, self.score = nn.Linear(2, W), nn.Linear(W, 1)",
        "h = self.stem(x.view(-1, 4, 2)).tanh()\nh = (self.score(h).softmax(1) * h).sum(1)",
    ),
    "embedding": (
        "self.stem = nn.EmbeddingBag(16, W)",
        "h = self.stem((x > 0).long() + 2 * torch.arange(8))",
    ),
}
JOINS = {
    "plain": "h = self.blocks[{n}](h)",
    "residual": "h = h + self.blocks[{n}](h)",
    "gated": "h = h * self.blocks[{n}](h).sigmoid()",
    "twice": "h = h + self.blocks[{n}](self.blocks[{n}](h))",
    "checkpointed": "h = h + checkpoint(self.blocks[{n}], h, use_reentrant=False)",
}
OPTIMIZERS = [
    "SGD({}, lr=0.05)",
    "SGD({}, lr=0.02, momentum=0.9, nesterov=True, weight_decay=1e-4)",
    "Adam({}, lr=3e-3)",
    "Adam({}, lr=3e-3, amsgrad=True, foreach=True)",
    "AdamW({}, lr=3e-3, fused=True)",
    "RMSprop({}, lr=1e-3, centered=True)",
    "Adagrad({}, lr=0.02)",
    "Adadelta({})",
    "Adamax({})",
    "NAdam({})",
    "RAdam({}, lr=0.01)",
    "Adafactor({})",
]
# Each scheduler comes with a flag, which is True if it steps after every update and False if after every epoch.
SCHEDULERS = [
    ("StepLR(optimizer, 1, 0.3 ** (1 / EPOCHS))", False),
    ("ExponentialLR(optimizer, 0.7 ** (1 / EPOCHS))", False),
    ("CosineAnnealingLR(optimizer, EPOCHS)", False),
    ("ReduceLROnPlateau(optimizer, patience=EPOCHS // 4)", False),
    ("CosineAnnealingLR(optimizer, UPDATES)", True),
    ("CosineAnnealingWarmRestarts(optimizer, 8)", True),
    ("LambdaLR(optimizer, lambda n: min(n / 5, 1))", True),
    ("LinearLR(optimizer, 1.0, 0.0, UPDATES)", True),
    ("OneCycleLR(optimizer, 0.01, total_steps=UPDATES, cycle_momentum=False)", True),
]
LOSSES = [
    "F.cross_entropy(out, y)",
    "F.cross_entropy(out, y, label_smoothing=0.1, reduction='none').mean()",
    "F.nll_loss(out.log_softmax(1), y)",
    "F.binary_cross_entropy_with_logits(out, F.one_hot(y, 3).float())",
    "F.mse_loss(out.float(), x[:, :3])",
    "F.smooth_l1_loss(out.float().sum(1), x[:, 0])",
]
CLIPS = ["nn.utils.clip_grad_norm_(model.parameters(), 1.0)", "nn.utils.clip_grad_value_(model.parameters(), 0.5)"]
CLEARS = [
    "optimizer.zero_grad()",
    "optimizer.zero_grad(set_to_none=False)",
    "model.zero_grad()",
    "for p in model.parameters(): p.grad = None",
]
# Correct programs also do these things. Each has code for before the loop, before and after a step, and after an epoch.
EXTRAS = {
    "an average": (
        "average = torch.optim.swa_utils.AveragedModel(model, avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.9))",
        "",
        "average.update_parameters(model)",
        "average.eval()\nwith torch.no_grad(): average(inputs[512:])",
    ),
    "logged norms": ("", "norm = sum(p.grad.norm().item() for p in held if p.grad is not None)", "", ""),
    "logged losses": ("history, total = [], 0", "", "history.append(loss.item())\ntotal += loss.detach()", ""),
    "clamped weights": ("", "", "with torch.no_grad(): model.head.weight.clamp_(-0.4, 0.4)", ""),
    "noisy gradients": ("", "model.head.weight.grad += 1e-4 * torch.randn(3, W)", "", ""),
    "resuming": (
        "",
        "",
        "",
        "saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))\n"
        "model.load_state_dict(saved[0])\noptimizer.load_state_dict(saved[1])",
    ),
    "a validation loss": (
        "",
        "",
        "",
        "model.eval()\nwith torch.no_grad():\n"
        "    score = sum(F.cross_entropy(model(a), b).item() for a, b in batches[30:34])",
    ),
    "saliency": (
        "",
        "",
        "",
        "model.eval()\nprobe = inputs[600:].clone().requires_grad_()\n"
        "torch.autograd.grad(model(probe).sum(), probe, allow_unused=True)",
    ),
    "a head that thaws": (
        "model.head.bias.requires_grad_(False)",
        "",
        "",
        "model.head.bias.requires_grad_(True)",
    ),
}
# Each fault must be reported by one of its rules.
FAULTS = {
    "never cleared": {"loop/gradients-not-cleared"},
    "never stepped": {"loop/missing-step"},
    "cleared before the step": {"loop/cleared-before-step"},
    "clipped after the step": {"loop/clip-without-effect"},
    "a rate of zero": {"loop/zero-learning-rate"},
    "the stem is detached": {"gradient/no-gradient"},
    "the penalty is detached": {"gradient/dead-term"},
    "the head is not in the optimizer": {"update/not-in-optimizer"},
    "the optimizer holds a copy": {"update/wrong-parameters"},
    "softmax before cross entropy": {"loss/squashed-twice"},
    "a column against a row": {"loss/broadcast"},
    "a root of negative numbers": {"numerics/born-in-forward"},
    "softmax over the batch": {"loss/softmax-axis"},
}


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    width: int
    stem: str
    blocks: list
    tied: bool
    frozen: bool
    optimizer: str
    groups: bool
    scheduler: tuple | None
    loss: str
    penalty: bool
    accumulation: int
    clip: str | None
    clear: str
    clears: str
    precision: str
    evaluation: str | None
    loader: bool
    fault: str | None
    extras: list
    epochs: int = 3

    def __repr__(self):
        return f"# fault: {self.fault}\n{self.code}"

    @property
    def code(self):
        """The program's source code, for `programs.execute`."""
        return "\n".join(filter(None, [*self._model(), *self._setup(), *self._loop()])) + "\n"

    def _extras(self, moment):
        return (EXTRAS[name][moment] for name in self.extras)

    def _model(self):
        layers, call = STEMS[self.stem]
        blocks = [f"nn.Sequential(nn.Linear(W, W), {n}, {a}, nn.Dropout({p}))" for n, a, p, _ in self.blocks]
        yield "import torch.nn.functional as F\nfrom torch.utils.checkpoint import checkpoint"
        yield f"torch.manual_seed({self.seed})\nW = {self.width}"
        yield "class Net(nn.Module):\n    def __init__(self):\n        super().__init__()"
        yield _at(2, layers, f"self.blocks = nn.ModuleList([{', '.join(blocks)}])", "self.head = nn.Linear(W, 3)")
        yield _at(2, self.tied and len(blocks) > 1 and "self.blocks[1][0].weight = self.blocks[0][0].weight")
        yield "    def forward(self, x):"
        yield _at(2, call, self.fault == "the stem is detached" and "h = h.detach()")
        yield _at(2, *(JOINS[join].format(n=n) for n, (*_, join) in enumerate(self.blocks)))
        yield _at(2, self.fault == "a root of negative numbers" and "h = (h - h.mean()).sqrt()")
        yield _at(2, "return self.head(h)")

    def _setup(self):
        yield "model = Net()"
        yield self.frozen and self.fault != "the stem is detached" and "model.stem.requires_grad_(False)"
        owner = "copy.deepcopy(model)" if self.fault == "the optimizer holds a copy" else "model"
        wanted = "'head' not in name" if self.fault == "the head is not in the optimizer" else "p.requires_grad"
        yield f"held = [p for name, p in {owner}.named_parameters() if {wanted}]"
        groups = "[{'params': [p for p in held if p.ndim > 1]}, {'params': [p for p in held if p.ndim < 2]}]"
        yield "optimizer = torch.optim." + self.optimizer.format(groups if self.groups else "held")
        yield f"EPOCHS, UPDATES = {self.epochs}, {self.epochs} * 12 // {self.accumulation}"
        if self.fault == "a rate of zero":
            yield "for group in optimizer.param_groups: group['lr'] = 0.0"
        elif self.scheduler:
            yield f"scheduler = torch.optim.lr_scheduler.{self.scheduler[0]}"
        yield self.precision == "scaled" and "scaler = torch.amp.GradScaler('cpu', init_scale=256.0)"
        yield "data = torch.utils.data.TensorDataset(inputs[:180], labels[:180])"
        yield _at(0, *self._extras(0))
        yield f"loader = {'torch.utils.data.DataLoader(data, 16, shuffle=True)' if self.loader else 'batches[:12]'}"

    def _loop(self):
        fault, every, scaled = self.fault, self.accumulation, self.precision == "scaled"
        scheduler, each_update = self.scheduler if self.scheduler and fault != "a rate of zero" else (None, False)
        clears = {"never cleared": "never", "cleared before the step": "late"}.get(fault, self.clears)
        first = self.clear if every == 1 else f"if number % {every} == 0:\n    {self.clear}"
        loss = {
            "softmax before cross entropy": "F.cross_entropy(out.softmax(1), y)",
            "softmax over the batch": "F.nll_loss(out.log_softmax(0), y)",
            "a column against a row": "F.mse_loss(out.float().sum(1, keepdim=True), x[:, 0])",
        }.get(fault, self.loss)
        penalty = "model.head.weight.square().sum()" + ".detach()" * (fault == "the penalty is detached")
        clip = CLIPS[0] if fault == "clipped after the step" else self.clip
        yield "for epoch in range(EPOCHS):\n    model.train()\n    for number, (x, y) in enumerate(loader):"
        yield _at(2, clears == "before forward" and first)
        forward = f"out = model(x)\nloss = {loss}"
        yield _at(2, forward if self.precision != "autocast" else f"with torch.autocast('cpu'):\n{_at(1, forward)}")
        yield _at(2, (self.penalty or fault == "the penalty is detached") and f"loss = loss + 0.01 * {penalty}")
        yield _at(2, clears == "before backward" and first)
        yield _at(2, every > 1 and f"loss = loss / {every}", f"{'scaler.scale(loss)' if scaled else 'loss'}.backward()")
        yield _at(2, every > 1 and f"if (number + 1) % {every}:\n    continue", clears == "late" and self.clear)
        yield _at(2, scaled and clip and "scaler.unscale_(optimizer)", fault != "clipped after the step" and clip)
        yield _at(2, *self._extras(1))
        step = "scaler.step(optimizer)" if scaled else "optimizer.step()"
        yield _at(2, fault != "never stepped" and step, scaled and "scaler.update()")
        yield _at(2, fault == "clipped after the step" and clip)
        yield _at(2, clears == "after step" and self.clear, each_update and "scheduler.step()")
        yield _at(2, *self._extras(2))
        yield _at(1, *self._extras(3))
        if self.evaluation:
            yield f"    model.eval()\n    with torch.{self.evaluation}():"
            yield _at(2, "accuracy = (model(inputs[512:]).argmax(1) == labels[512:]).float().mean().item()")
        if scheduler and not each_update:
            yield _at(1, f"scheduler.step({'loss.item()' if 'Plateau' in scheduler else ''})")


def _at(depth, *lines):
    return textwrap.indent("\n".join(filter(None, lines)), "    " * depth)


def _could_run(program):
    if program.fault in ("never stepped", "cleared before the step", "the optimizer holds a copy"):
        # PyTorch itself raises if a GradScaler gets no step, or it or clipping by value gets no gradients.
        program = dataclasses.replace(program, precision="full", clip=program.clip and CLIPS[0])
    if program.fault == "a rate of zero":  # Fewer than 20 updates may be a warm-up.
        program = dataclasses.replace(program, accumulation=1)
    return dataclasses.replace(program, extras=[]) if program.fault else program


def programs(faults=(None,)):
    pick = st.sampled_from
    block = st.tuples(pick(NORMS), pick(ACTIVATIONS), pick([0.0, 0.1]), pick([*JOINS]))
    return st.builds(
        Program,
        seed=st.integers(0, 999),
        width=pick([8, 16, 24]),
        stem=pick([*STEMS]),
        blocks=st.lists(block, max_size=3),
        tied=st.booleans(),
        frozen=pick([False, False, True]),
        optimizer=pick(OPTIMIZERS),
        groups=st.booleans(),
        scheduler=pick([None, None, None, *SCHEDULERS]),
        loss=pick(LOSSES),
        penalty=st.booleans(),
        accumulation=pick([1, 1, 2, 3]),
        clip=pick([None, *CLIPS]),
        clear=pick(CLEARS),
        clears=pick(["before forward", "before backward", "after step"]),
        precision=pick(["full", "full", "autocast", "scaled"]),
        evaluation=pick([None, "no_grad", "inference_mode"]),
        loader=st.booleans(),
        fault=pick([*faults]),
        extras=st.lists(pick([*EXTRAS]), max_size=3, unique=True),
    ).map(_could_run)
