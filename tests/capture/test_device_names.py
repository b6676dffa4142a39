"""Every operator that only an accelerator dispatches has a name that the analyses know, or needs none."""

import re
from pathlib import Path

import pytest
import torch
import torchgen

from gradsleuth.capture.tape import device_names

NATIVE = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
LAYERS = re.compile(r"cudnn|miopen|mps|norm|conv(?!ert)|rnn|lstm|gru_|ctc|dropout|attention")
# The analyses do not go by the names of backward operators, of bookkeeping, or of the statistics of SyncBatchNorm.
UNNAMED = re.compile(
    r"backward|^_foreach|^_use_|flatten_weight|dropout_(state|mask)|^batch_norm_(gather_)?stats|normal|multi_head"
)


def only_on_accelerators():
    for block in NATIVE.read_text(encoding="utf-8").split("\n- func: ")[1:]:
        backends = " ".join(re.findall(r"^    ([\w, ]+): \w", block, re.MULTILINE))
        if re.search(r"\b(CUDA|MPS)\b", backends) and not re.search(r"\bCPU\b|CompositeExplicit", backends):
            yield re.match(r"\w+", block)[0]


def test_the_table_has_every_layer_that_only_an_accelerator_dispatches():
    layers = {name for name in only_on_accelerators() if LAYERS.search(name) and not UNNAMED.search(name)}
    assert {"cudnn_batch_norm", "miopen_rnn", "_lstm_mps"} <= layers
    assert not layers - {*device_names.OPERATORS, *device_names.OPERATORS.values()}


@pytest.mark.parametrize(
    ("node", "known"),
    [
        ("CudnnBatchNormBackward0", "NativeBatchNormBackward0"),
        ("CudnnCtcLossBackward1", "CtcLossBackward1"),
        ("LstmMpsBackward0", "CudnnRnnBackward0"),
        ("ScaledDotProductEfficientAttentionBackward0", "ScaledDotProductAttentionBackward0"),
        ("AddmmBackward0", "AddmmBackward0"),
    ],
)
def test_a_node_is_named_after_the_known_operator(node, known):
    assert hasattr(torch._C._functions, node)
    assert device_names.of_node(type(node, (), {})()) == known
