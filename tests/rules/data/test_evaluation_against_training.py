"""An evaluation that differs from training is named by its cause, and a deliberate difference draws no warning."""

import pytest
from programs import WHOLE_PROGRAM, alarms, execute, on_device, status, watched

import gradsleuth

INPUTS, LABELS = "data/evaluation-inputs-differ", "data/evaluation-labels-differ"
STATISTICS, WEIGHTS, OVERFITS = "model/stale-statistics", "model/evaluates-other-weights", "model/overfits"
RULES = (INPUTS, LABELS, STATISTICS, WEIGHTS, OVERFITS)

COMMON = f"""{WHOLE_PROGRAM}
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
def fit(batches, epochs=3, after_step=lambda: None, after_epoch=lambda: None, loss=F.cross_entropy):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for epoch in range(epochs):
        model.train()
        for x, y in batches:
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()
            after_step()
        after_epoch()
def loader(x, y, size=32):
    return DataLoader(TensorDataset(x, y), size)
@torch.no_grad()
def test(net, batches):
    net.eval()
    return sum((net(x).argmax(1) == y).sum().item() for x, y in batches)
"""
IMAGES = f"""{COMMON}
patterns = torch.randn(5, 3, 6, 6)
def draw(count):
    y = torch.randint(5, (count,))
    return (0.5 + 0.06 * patterns[y] + 0.1 * torch.randn(count, 3, 6, 6)).clamp(0, 1), y
x_train, y_train = draw(384)
x_test, y_test = draw(160)
model = nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1), nn.Linear(96, 5))
training = loader(x_train, y_train)
"""
TABLE = f"""{COMMON}
centres, units = 1.5 * torch.randn(4, 6), torch.tensor([1, 5, 20, 2, 50, 9])
def draw(count, shares=(1.0, 1.0, 1.0, 1.0)):
    y = torch.multinomial(torch.tensor(shares), count, True)
    return (centres[y] + 0.6 * torch.randn(count, 6) + 3) * units, y
raw_train, y_train = draw(384)
raw_test, y_test = draw(200)
mean, std = raw_train.mean(0), raw_train.std(0)
x_train, x_test = (raw_train - mean) / std, (raw_test - mean) / std
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 4))
training = loader(x_train, y_train)
"""
NUMBERS = f"""{COMMON}
slope = torch.randn(5, 1)
def draw(count, shift=0.0):
    x = torch.randn(count, 5) + shift * slope.T
    return 3 * x + 10, x @ slope + 0.1 * torch.randn(count, 1)
raw_train, y_train = draw(384)
mean, std = raw_train.mean(0), raw_train.std(0)
model = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 1))
fit(loader((raw_train - mean) / std, y_train), loss=F.mse_loss)
"""
AVERAGE = """
average = copy.deepcopy(model)
@torch.no_grad()
def update():
    for slow, fast in zip(average.parameters(), model.parameters()):{here}
        slow.lerp_(fast, {rate})
"""

FAULTS = {
    "normalised in training only": (INPUTS, "scale", IMAGES, """
training = loader((x_train - 0.5) / 0.1, y_train)
testing = loader(x_test, y_test)  # here
model[0].weight.data.abs_()
fit(training, after_epoch=lambda: test(model, testing))
"""),
    "255 in evaluation, beside a sound validation": (INPUTS, "255", IMAGES, """
fit(training, after_epoch=lambda: test(model, loader(*draw(64))))
pixels = x_test * 255  # here
test(model, loader(pixels, y_test))
"""),
    "255 in training, with predictions that are never scored": (INPUTS, "255", IMAGES, """
fit(loader(x_train * 255, y_train))
with torch.no_grad():
    predictions = model.eval()(x_test).argmax(1).tolist()
"""),
    "BGR under inference_mode, with only a loss": (INPUTS, "order", IMAGES, """
fit(training)
images = x_test.flip(1)  # here
with torch.inference_mode():
    losses = [F.cross_entropy(model.eval()(x), y) for x, y in loader(images, y_test)]
"""),
    "transposed, with gradients on": (INPUTS, "transposed", IMAGES, """
fit(training)
images = x_test.transpose(2, 3)  # here
accuracy = (model.eval()(images).argmax(1) == y_test).float().mean()
"""),
    "reshaped for permuted, with a metric outside PyTorch": (INPUTS, "elements", IMAGES, """
fit(training)
images = x_test.permute(0, 2, 3, 1).reshape(-1, 3, 6, 6)  # here
with torch.no_grad():
    pairs = [(model.eval()(x).argmax(1).tolist(), y.tolist()) for x, y in loader(images, y_test)]
"""),
    "inverted, one sorted image at a time, in a model that is then freed": (INPUTS, "inverted", IMAGES, """
fit(training)
order = y_test.argsort()
images = 1 - x_test[order] / 2  # here
test(model, loader(images, y_test[order], 1))
del model
"""),
    "raw features, in slices": (INPUTS, "normalised", TABLE, """
fit(training)
test(model, zip(raw_test.split(25), y_test.split(25)))
"""),
    "scaler refitted on other shares of classes": (INPUTS, "own statistics", TABLE, """
fit(training)
raw, y = draw(300, (20.0, 1.0, 0.0, 1.0))
scaled = (raw - raw.mean(0)) / raw.std(0)  # here
test(model, loader(scaled, y))
"""),
    "scaler refitted in a regression": (INPUTS, "own statistics", NUMBERS, """
raw, y = draw(200, shift=0.5)
low, high = raw.aminmax(dim=0)
scaled = (raw - raw.mean(0)) / raw.std(0, correction=0)  # here
with torch.no_grad():
    error = (model(scaled) - y).abs().mean()
"""),
    "raw features, with labels that only NumPy sees": (INPUTS, "normalised", TABLE, """
fit(training)
y_test = y_test.numpy()
with torch.no_grad():
    accuracy = (model(raw_test).numpy().argmax(1) == y_test).mean()
"""),
    "a class is missing from a sorted test set, scored by top-k": (LABELS, "renumbered", IMAGES, """
fit(training, after_epoch=lambda: test(model, loader(*draw(64))))
order = y_test.argsort()[int((y_test == 0).sum()) :]
numbers = y_test[order].unique(return_inverse=True)[1]  # here
with torch.no_grad():
    for x, y in loader(x_test[order], numbers):
        top = model(x).topk(2).indices.t()
        hits = top.eq(y.view(1, -1).expand_as(top))
"""),
    "two classes swapped, in a loop for both phases": (LABELS, "renumbered", TABLE, """
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
loaders = {True: training, False: loader(x_test, torch.tensor([1, 0, 2, 3])[y_test])}
for trains in [True, False] * 3:
    model.train(trains)
    for x, y in loaders[trains]:
        loss = F.cross_entropy(model(x), y)
        if trains:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
"""),
    "binary labels reversed": (LABELS, "renumbered", TABLE, """
model[2] = nn.Linear(16, 1)
fit(loader(x_train, (y_train > 1).float()[:, None]), loss=F.binary_cross_entropy_with_logits)
with torch.no_grad():
    accuracy = ((model(x_test).sigmoid() > 0.5).squeeze() == (y_test <= 1)).float().mean()
"""),
    "an average without buffers": (STATISTICS, "never updated", IMAGES, AVERAGE.format(here="  # here", rate=0.2) + """
fit(training, after_step=update, after_epoch=lambda: test(average, loader(x_test, y_test)))
"""),
    "a tiny momentum": (STATISTICS, "far from", IMAGES, """
model[1] = nn.BatchNorm2d(6, momentum=0.001)  # here
fit(training)
test(model, loader(x_test, y_test))
"""),
    "a copy from before training": (WEIGHTS, "have the weights", IMAGES, """
best = copy.deepcopy(model)  # here
testing = loader(x_test, y_test)
fit(training, after_epoch=lambda: test(best, testing))
"""),
    "an average that is too slow": (WEIGHTS, "have the weights", TABLE, AVERAGE.format(here="", rate=0.0001) + """
fit(training, after_step=update)
test(average, loader(x_test, y_test))
"""),
}  # fmt: skip

NOTES = {
    "a shift beside a sound evaluation": (INPUTS, TABLE, """
fit(training)
for x in (2 * x_test + 3, x_test):
    test(model, loader(x, y_test))
"""),
    "a shift and a sound evaluation in one stream of batches": (INPUTS, TABLE, """
fit(training)
test(model, [(x_test + shift, y_test) for shift in (3, 3.1, 3.2, 3.3, 0)])
"""),
    "predictions that the program translates": (LABELS, TABLE, """
fit(training)
table = torch.tensor([1, 2, 3, 0])
with torch.no_grad():
    hits = [table[model(x).argmax(1)] == y for x, y in loader(x_test, table[y_test])]
"""),
    "labels that were learned by heart": (OVERFITS, IMAGES, """
fit(loader(x_train[:64], torch.randint(5, (64,))), epochs=40)
test(model, loader(x_test, torch.randint(5, (160,))))
"""),
}  # fmt: skip

CORRECT = {
    "strong augmentation": (IMAGES, """
class Augmented:
    def __iter__(self):
        for x, y in training:
            yield x * (0.5 + torch.rand(len(x), 1, 1, 1)) + 0.15 * torch.randn_like(x), y
fit(Augmented(), epochs=4, after_epoch=lambda: test(model, loader(x_test, y_test)))
"""),
    "other shares of classes, sorted": (TABLE, """
fit(training)
raw, y = draw(300, (20.0, 1.0, 0.0, 1.0))
test(model, loader(((raw - mean) / std)[y.argsort()], y.sort().values))
"""),
    "an average that lags at first": (TABLE, AVERAGE.format(here="", rate=0.05) + """
testing = loader(x_test, y_test)
fit(training, epochs=5, after_step=update, after_epoch=lambda: test(average, testing))
"""),
    "running statistics that lag at first": (IMAGES, """
model[1].momentum = 0.05
testing = loader(x_test, y_test)
fit(training, epochs=6, after_epoch=lambda: test(model, testing))
"""),
    "test-time augmentation": (IMAGES, """
fit(training)
with torch.no_grad():
    for x, y in loader(x_test, y_test):
        scores = model.eval()(x)
        scores = scores + model(x.flip(3))
"""),
    "an attack": (TABLE, """
fit(training)
x = x_test.clone()
for step in range(8):
    x.requires_grad_()
    x = (x + 0.3 * torch.autograd.grad(F.cross_entropy(model.eval()(x), y_test), x)[0].sign()).detach()
test(model, loader(x, y_test))
"""),
    "an untrained baseline": (TABLE, """
baseline = copy.deepcopy(model)
fit(training)
for net in (baseline, model):
    test(net, loader(x_test, y_test))
"""),
    "agreement with the initial model": (TABLE, """
initial = copy.deepcopy(model)
fit(training)
with torch.no_grad():
    agreement = (initial(x_test).argmax(1) == model(x_test).argmax(1)).float().mean()
"""),
    "sampling from a denoiser": (TABLE, """
model[2] = nn.Linear(16, 6)
fit([(x + torch.randn_like(x), x) for x, _ in training], loss=F.mse_loss)
x = 300 * torch.randn(64, 6)
with torch.no_grad():
    for step in range(5):
        x = x - 0.3 * (x - model(x))
"""),
    "a grid for a plot": (NUMBERS, """
with torch.no_grad():
    curve = model(torch.linspace(0, 1, 50)[:, None].expand(-1, 5))
"""),
}  # fmt: skip


def findings_of(code):
    return watched(code, select=RULES).findings


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_by_its_cause(name):
    rule, words, setup, code = FAULTS[name]
    (finding,) = findings_of(setup + code)
    assert (finding.rule, finding.severity) == (rule, "warning"), finding
    assert words in finding.message
    assert "# here" not in code or finding.location.source.endswith("# here"), finding


@pytest.mark.parametrize("name", NOTES)
def test_what_may_be_meant_is_a_note(name):
    rule, setup, code = NOTES[name]
    assert [(each.rule, each.severity) for each in findings_of(setup + code)] == [(rule, "note")]


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_program_draws_nothing(name):
    assert not findings_of("".join(CORRECT[name]))


def test_a_program_without_an_evaluation_has_nothing_to_check():
    run = watched(TABLE + "fit(training, epochs=1)", select=RULES)
    assert {status(run, rule)[0] for rule in RULES} == {"not_applicable"}


def test_the_experiments_leave_the_program_as_it_was():
    name = "an average without buffers"
    ending = "\nresults.extend([torch.get_rng_state(), x_test, *model.state_dict().values()])"
    code, plain, seen = "".join(FAULTS[name][2:]) + ending, [], []
    execute(code, results=plain)
    with gradsleuth.watch(quiet=True, select=RULES) as run:
        execute(code, results=seen)
    assert [finding.rule for finding in alarms(run)] == [FAULTS[name][0]]
    assert all(first.equal(second) for first, second in zip(plain, seen, strict=True))


def test_an_evaluation_on_an_accelerator_is_replayed_there():
    code = f"""{TABLE}
model.to(device)
fit([(x.to(device), y.to(device)) for x, y in training])
test(model, [(raw_test.to(device), y_test.to(device))])
"""
    (finding,) = (each for each in on_device("sim", (code,))[code].findings if each.rule in RULES)
    assert (finding.rule, finding.severity) == (INPUTS, "warning")
