"""The audit checks custom operators, custom Functions and compiled regions, without repeating their side effects."""

import itertools

import pytest
import torch
from programs import alarms, assert_found, assert_silent, execute, watched

FUNCTION = """
import numpy as np
state = {{"calls": 0, "seen": [], "random": np.random.default_rng(0)}}
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        {effect}
        ctx.save_for_backward(factor)
        return torch.from_numpy(x.detach().numpy().ravel("{order}").reshape(x.shape) * factor.numpy())

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None

for x, y in batches[:8]:
    optimizer.zero_grad()
    loss_fn(Scale.apply(model(x).T, torch.tensor(2.0)).T, y).backward()  # here
    optimizer.step()
"""
EFFECTS = {
    "counter": "state['calls'] += 1",
    "list": "state['seen'].append(1)",
    "class attribute": "Scale.calls = state['calls'] = getattr(Scale, 'calls', 0) + 1",
    "global": "global total; total = 1",
    "print": "print('called')",
    "torch's generator": "torch.rand(1)",
    "numpy's generator": "state['random'].random()",
    "module": "model[1](x)",
}
_numbers = itertools.count()


def operator(body):
    return f"""
@torch.library.custom_op("tests::op{next(_numbers)}", mutates_args=())
def op(x: torch.Tensor) -> torch.Tensor:
    {body}  # inside

op.register_autograd(lambda ctx, gradient: gradient)
op.register_fake(lambda x: torch.empty_like(x))
"""


def reasons(run):
    return {entry.rule: entry.reason for entry in run.not_checked}


def test_function_that_ignores_strides():
    finding = assert_found(FUNCTION.format(effect="", order="K"), "kernel/ignores-layout")
    assert "numpy()" in finding.related[0].source
    assert_silent(FUNCTION.format(effect="", order="C"))


@pytest.mark.parametrize("result", ["2 * columns", "columns @ np.eye(3, dtype='float32')[::-1]"])
def test_code_that_needs_column_major_input_is_a_note(result):
    code = "import numpy as np" + operator(
        f"columns = x.detach().numpy().ravel('K').reshape(x.shape, order='F'); return torch.tensor({result})"
    )
    code += "for x, y in batches[:4]:\n    loss_fn(op(model(x).T.contiguous().T), y).backward()\n"
    run = watched(code, select="kernel")
    assert [(finding.rule, finding.severity) for finding in run.findings] == [("kernel/ignores-layout", "note")]


def test_operator_that_ignores_strides():
    code = operator("return torch.from_numpy(x.detach().numpy().ravel('K').reshape(x.shape).copy())")
    code += "for x, y in batches:\n    optimizer.zero_grad()\n    loss_fn(op(model(x).T).T, y).backward()  # here\n"
    finding = assert_found(code + "    optimizer.step()", "kernel/ignores-layout")
    assert finding.related[0].source.endswith("# inside")


@pytest.mark.parametrize("effect", EFFECTS)
def test_code_with_side_effects_does_not_run_again(effect, capsys):
    code = FUNCTION.format(effect=EFFECTS[effect], order="K")
    ending = "print(state['calls'], len(state['seen']), state['random'].random(), torch.rand(1))"
    execute(code + ending)
    plain = capsys.readouterr().out
    run = watched(code + ending, select="kernel")
    assert capsys.readouterr().out == plain
    assert not run.findings
    assert "--audit compiled" in reasons(run)["kernel/ignores-layout"]


def test_code_with_side_effects_runs_again_when_allowed():
    run = watched(FUNCTION.format(effect=EFFECTS["counter"], order="K"), select="kernel", audit="compiled")
    assert [finding.rule for finding in run.findings] == ["kernel/ignores-layout"]


def test_operator_that_overwrites_the_dataset():
    code = operator("x.numpy()[:] *= 0.5; return x.clone()")
    run = watched(code + "for x, y in batches:\n    train_on(op(x), y)", select="kernel")
    assert [finding.rule for finding in run.findings] == ["kernel/undeclared-write"]


WORKSPACE = """
import numpy as np
workspace = np.empty((16, 3), "float32")
class Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        workspace[:] = x.detach().numpy()
        return torch.from_numpy(workspace)

    @staticmethod
    def backward(ctx, gradient):
        return gradient

for x, y in batches:
    optimizer.zero_grad()
    first = Copy.apply(model(x)){use}
    second = Copy.apply(model(-x))  # here
    loss_fn(first - second / 2, y).backward()
    optimizer.step()
"""


def test_reused_buffer_matters_only_if_the_earlier_result_is_read_later():
    assert_found(WORKSPACE.format(use=""), "kernel/undeclared-write")
    assert_silent(WORKSPACE.format(use=" + 1"))


def test_backward_that_overwrites_a_shared_gradient():
    code = """
class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x / 2

    @staticmethod
    def backward(ctx, gradient):
        gradient.numpy()[:] /= 2
        return gradient.clone()

for x, y in batches:
    optimizer.zero_grad()
    h = model(x)
    loss_fn({}Halve.apply(h), y).backward()  # here
    optimizer.step()
"""
    assert_found(code.format("h.sin() + "), "kernel/undeclared-write")
    assert_silent(code.format(""))


COMPILED = """
from torch._dynamo.backends.common import aot_autograd
from functorch.compile import make_boxed_func
def compiler(graph, inputs):
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.{replaced}.default):
        node.target = torch.ops.aten.{replacement}.default
    graph.recompile()
    return make_boxed_func(graph.forward)

torch._dynamo.reset()
@torch.compile(backend=aot_autograd(fw_compiler=compiler), fullgraph=True)
def forward(x):
    return {body}

for x, y in batches[:6]:
    optimizer.zero_grad()
    loss_fn(forward(x), y).backward()
    optimizer.step()
"""


def compiled(body="model(x)", replaced="cos", replacement="cos"):
    return COMPILED.format(body=body, replaced=replaced, replacement=replacement)


def test_miscompiled_backward():
    (finding,) = alarms(watched(compiled(replaced="tanh_backward", replacement="sigmoid_backward")))
    assert finding.rule == "kernel/miscompiled"
    assert "the gradient of" in finding.message


def test_correct_region_is_checked():
    assert "kernel/miscompiled" not in reasons(assert_silent(compiled()))


def test_region_with_dropout_is_listed_and_keeps_its_random_stream(capsys):
    code = compiled("nn.functional.dropout(model(x))") + "print(model[0].weight.sum().item(), torch.rand(1))"
    execute(code)
    plain = capsys.readouterr().out
    assert "random numbers" in reasons(assert_silent(code))["kernel/miscompiled"]
    assert capsys.readouterr().out == plain


def test_region_with_the_users_own_operator_needs_permission():
    def program():
        return operator("return x.clone()") + compiled("op(model(x))", "tanh", "sigmoid")

    assert "--audit compiled" in reasons(watched(program(), select="kernel"))["kernel/miscompiled"]
    run = watched(program(), select="kernel", audit="compiled")
    assert [finding.rule for finding in run.findings] == ["kernel/miscompiled"]


def test_functions_are_left_as_they_were():
    class Same(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

    before = vars(Same)["forward"]
    assert_silent("for x, y in batches:\n    train_on(x, y)")
    assert vars(Same)["forward"] is before
