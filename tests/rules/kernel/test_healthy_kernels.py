"""Rounding, ties and results with several right values are never reported, even when every call is checked."""

import pytest
from programs import watched

F = "nn.functional"
PROGRAMS = {
    "bias before batch norm": "nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4))(h.view(16, 2, 8)).flatten(1)",
    "ties": f"{F}.max_pool1d(h.relu()[:, None], 2)[:, 0] + h.relu().T.topk(8, 0, sorted=False)[0].T",
    "thresholds": f"(h.round(decimals=1) > 0.1) * h + h.detach().round(decimals=1) // 0.1 + {F}.hardtanh(h, -0.1, 0.1)",
    "racing writes": "h.T.scatter(0, torch.zeros(16, 16).long(), h.T).T + h.index_put((y,), h)",
    "masked attention": f"{F}.scaled_dot_product_attention(*[h.view(2, 2, 8, 8)] * 3, torch.full((8, 8), -1e9).triu())",
    "half precision": f"{F}.layer_norm(h.bfloat16().T, (16,)).cumsum(0).softmax(0) @ h.half().bfloat16()",
    "one number normalised": f"h + {F}.layer_norm(h[:, :1].bfloat16(), (1,))",
    "distances to itself": "torch.cdist(h.repeat(2, 1), h.repeat(2, 1))[:16] + 0 * h.sum()",
    "resampling": f"{F}.grid_sample(h.view(1, 1, 16, 16).bfloat16(), h.view(1, 16, 8, 2).bfloat16())",
    "uninitialised memory": "torch.addmm(torch.empty(16, 16), h, h.T, beta=0)",
    "kinks": "h.relu().abs().sqrt().nan_to_num().detach() + torch.maximum(h, h.detach()) + h.relu().amax(1, True)",
    "separate parts of one tensor": "(lambda z: (z[:, :8].copy_(z[:, 8:]), z)[1])(h.clone())",
    "an oscillation shorter than the finite-difference step": "(h * 1e9).sin() * 1e-9",
    "lstm": "nn.LSTM(16, 4, bidirectional=True, bias=False)(h[:, None])[0]",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_is_silent(name):
    code = f"""
for x, y in batches[:3]:
    optimizer.zero_grad()
    h = model[0](x)
    ({PROGRAMS[name]}).float().square().mean().backward()
    optimizer.step()
"""
    run = watched(code, select="kernel", audit="all")
    assert not run.findings, str(run)
    assert "with a reference for" in str(run)
