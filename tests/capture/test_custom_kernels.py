"""Kernels that write through pointers dispatch no operator, and must neither draw nor hide a finding."""

import pytest
from experimenting import checked
from programs import alarms, assert_found, assert_silent, status, watched

KERNELS = """
import ctypes
F = nn.functional
def launch(out, compute):
    with torch._C._DisableTorchDispatch(), torch.no_grad():
        result = compute().to(out.dtype).contiguous()
        ctypes.memmove(out.data_ptr(), result.data_ptr(), out.nbytes)

class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target):
        losses = torch.zeros(len(logits))
        launch(losses, lambda: F.cross_entropy(logits, target, reduction="none") / len(logits))
        launch(logits, lambda: (logits.softmax(1) - F.one_hot(target, 3)) / len(logits))
        ctx.save_for_backward(logits.detach())
        return losses.sum()
    @staticmethod
    def backward(ctx, grad):
        (saved,) = ctx.saved_tensors
        launch(saved, lambda: saved * grad)
        return saved, None

class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        out = gate.clone()
        launch(out, lambda: out.tanh())
        return out * up
    @staticmethod
    def backward(ctx, grad):
        gate, up = ctx.saved_tensors
        return grad * up * (1 - gate.tanh() ** 2), grad * gate.tanh()

class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        out = torch.empty_like(a)
        launch(out, lambda: a * b)
        return out
    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        of_a, of_b = torch.zeros_like(a), torch.zeros_like(b)
        launch(of_a, lambda: grad * b)
        launch(of_b, lambda: grad * a)
        return of_a, of_b

class LogSoftmaxInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        launch(x, lambda: x.log_softmax(1))
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x
    @staticmethod
    def backward(ctx, grad):
        return grad - ctx.saved_tensors[0].exp() * grad.sum(1, keepdim=True)

def route(x):
    chosen = torch.empty(len(x), dtype=torch.int64)
    launch(chosen, lambda: x.argmax(1))
    return chosen

def apply(function, x, make):
    out = make(x.shape)  # filled
    launch(out, lambda: function(x))
    return out

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 16), nn.Linear(8, 16)
        self.head, self.experts = nn.Linear(16, 3), nn.Embedding(8, 16)
    def forward(self, x):
        a, b = self.a(x), self.b(x)
        {mark}
        return self.head({hidden} + self.experts({indices}))
model = Net()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for x, y in batches[:12]:
    optimizer.zero_grad()
    loss = {loss}
    loss.backward()
    optimizer.step()
"""


def program(hidden="a.tanh() * b", indices="x.argmax(1)", loss="loss_fn(model(x), y)", mark="pass"):
    return KERNELS.format(hidden=hidden, indices=indices, loss=loss, mark=mark)


EVERYTHING = {"hidden": "Product.apply(Gate.apply(a, b), b)", "indices": "route(x)"}
FUSED = "FusedLoss.apply(model(x), y) / 2"


@pytest.mark.parametrize(
    "parts",
    [
        {"indices": "route(x)"},
        {"loss": FUSED},
        {"hidden": "Gate.apply(a, b)"},
        {"hidden": "Product.apply(a, b)"},
        {"loss": "F.nll_loss(LogSoftmaxInPlace.apply(model(x)), y)"},
        {"hidden": "a * b * apply(torch.sigmoid, x[:, :1], torch.zeros)"},
    ],
)
def test_a_correct_kernel_draws_no_finding(parts):
    run = assert_silent(program(**parts))
    assert not run.findings
    if "loss" not in parts:
        assert status(run, "model/samples-mix")[0] == "not_checked"
        assert "custom kernel" in status(run, "model/samples-mix")[1]


def test_the_backward_of_a_kernel_is_not_checked_and_not_passed():
    assert status(watched(program(hidden="Gate.apply(a, b)")), "gradient/custom-backward")[0] == "not_checked"


def test_a_cut_behind_kernels_is_found():
    finding = assert_found(program(**EVERYTHING, loss=FUSED, mark="a = a.detach()  # here"), "gradient/no-gradient")
    assert finding.subjects == ("a.weight", "a.bias")


@pytest.mark.parametrize("make", ["torch.empty", "torch.zeros"])
def test_a_kernel_outside_a_function_cuts_the_gradient(make):
    code = program(hidden=f"apply(torch.tanh, a, {make}) * b").replace("# filled", "# here")
    assert "custom kernel" in assert_found(code, "gradient/no-gradient").message


def test_a_nan_is_traced_through_a_kernel_to_its_origin():
    assert_found(program(hidden="Product.apply(a, b)", mark="b = b.log()  # here"), "numerics/born-in-forward")


def test_a_nan_from_a_kernel_is_not_blamed_on_the_next_operator():
    code = program(hidden="a * b * apply(torch.log, x[:, :1], torch.zeros)").replace("# filled", "# here")
    assert "kernel" in assert_found(code, "numerics/born-in-forward").message


def test_a_fused_loss_that_overwrites_a_saved_tensor_is_found():
    assert_found(program(loss="FusedLoss.apply(model(x).tanh(), y)  # here"), "kernel/undeclared-write")


def test_memory_that_an_operator_fills_or_ignores_is_no_kernel():
    hidden = "torch.addmm(torch.empty(16), a, torch.empty(16, 16).double().fill_(0.1).float(), beta=0) * b"
    assert status(assert_silent(program(hidden=hidden)), "model/samples-mix")[0] == "passed"


def test_the_experiments_pass_correct_kernels():
    run = checked(program(**EVERYTHING, loss=FUSED), steps=(4, 10))
    assert not run.findings
    assert status(run, "gradient/finite-differences")[0] == status(run, "model/reads-other-samples")[0] == "passed"


def test_the_experiments_find_a_fault_between_kernels():
    run = checked(
        program(**EVERYTHING, mark="b = b.view(16, 2, 8).transpose(0, 1).reshape(16, 16)  # here"), steps=(4, 10)
    )
    assert [finding.location.source.endswith("# here") for finding in alarms(run)] == [True]
