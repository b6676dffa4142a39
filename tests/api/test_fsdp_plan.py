"""`fsdp_plan`, which needs no process group. The tests of the distributed rules check that its policies train."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.distributed.fsdp.wrap import CustomPolicy, ModuleWrapPolicy, size_based_auto_wrap_policy

import gradsleuth


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 8).requires_grad_(False)
        self.norm = nn.LayerNorm(8).requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 8))

    def forward(self, x):
        return self.norm(self.base(x) + self.adapter(x))


def blocks():
    return nn.Sequential(Block(), Block(), nn.Linear(8, 3))


def chosen(plan, model):
    targets = plan.policy._run_policy(model, set(), {})
    return {name: targets[module] for name, module in model.named_modules() if module in targets}


def test_repeated_blocks_are_units_and_adapters_are_taken_out_of_them():
    model = blocks()
    plan = gradsleuth.fsdp_plan(model)
    assert list(plan.units) == ["", "0", "0.adapter", "1", "1.adapter"] == ["", *chosen(plan, model)]
    assert plan.units["0"] == ("0.base.weight", "0.base.bias", "0.norm.weight", "0.norm.bias")
    assert not plan.use_orig_params and not plan.obstacles
    assert str(plan).splitlines()[3].split() == ["*.adapter", "Sequential", "2", "trainable", "float32", "168", "B"]


def test_the_users_units_and_their_options_are_kept():
    model = blocks()
    plan = gradsleuth.fsdp_plan(model, CustomPolicy(lambda m: isinstance(m, nn.LayerNorm) and {"cpu_offload": None}))
    assert chosen(plan, model) == {"0.base": {}, "1.base": {}} | {f"{n}.norm": {"cpu_offload": None} for n in "01"}


def test_a_size_policy_counts_what_is_left_after_its_inner_units():
    policy = functools.partial(size_based_auto_wrap_policy, min_num_params=70)
    assert {"0.base", "1.base"} < set(gradsleuth.fsdp_plan(blocks(), policy).units)
    assert "0" not in gradsleuth.fsdp_plan(blocks().requires_grad_(True), policy).units


def test_the_policy_can_be_copied_with_its_model():
    model = blocks()
    copied, plan = copy.deepcopy((model, gradsleuth.fsdp_plan(model)))
    assert len(chosen(plan, copied)) == 4


def test_a_frozen_weight_beside_a_trainable_bias():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False))
    model[0].weight.requires_grad_(False)
    plan = gradsleuth.fsdp_plan(model)
    assert plan.use_orig_params and len(plan.units) == 2
    assert plan.obstacles == (
        "0.weight (frozen) and 0.bias (trainable) belong to one layer, and FSDP wraps whole layers",
    )
    assert "pass use_orig_params=True" in str(plan) and "256 B" in str(plan)


def test_tied_weights_stay_in_one_unit_whatever_the_policy_says():
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8), nn.Linear(8, 8, bias=False))
    model[2].weight = model[0].weight.requires_grad_(False)
    plan = gradsleuth.fsdp_plan(model, ModuleWrapPolicy({nn.Linear}))
    assert plan.units == {"": ("0.weight",), "1": ("1.weight", "1.bias")}
    assert "2 must not be wrapped: 0.weight is shared with 2" in str(plan)


def test_attentions_output_layer_is_never_called():
    model = nn.Sequential(nn.MultiheadAttention(8, 2))
    model[0].out_proj.requires_grad_(False)
    plan = gradsleuth.fsdp_plan(model)
    assert plan.use_orig_params and "MultiheadAttention uses self.out_proj.weight without calling it" in str(plan)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(8))
        self.table = nn.Embedding(8, 8)
        self.prompts = nn.ParameterList([torch.ones(8)])
        self.steps = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        self.typed = nn.Linear(8, 8)

    def forward(self, x):
        for step in self.steps[:2]:
            x = step(x)
        return self.typed(self.project(x).to(self.typed.weight.dtype)) * self.scale + self.prompts[0]

    def project(self, x):
        return x @ self.table.weight


@pytest.mark.parametrize(
    ("frozen", "units", "obstacle"),
    [
        ("table", [""], "Reader uses self.table.weight without calling it"),
        ("prompts", [""], "prompts is a ParameterList, which has no forward()"),
        ("steps", ["", "steps.0", "steps.1"], None),
        ("typed", ["", "typed"], None),
    ],
)
def test_only_layers_that_are_called_become_units(frozen, units, obstacle):
    model = Reader()
    getattr(model, frozen).requires_grad_(False)
    plan = gradsleuth.fsdp_plan(model)
    assert list(plan.units) == units
    assert obstacle in str(plan) if obstacle else not plan.obstacles


def test_the_fast_path_of_an_encoder_layer_is_warned_of():
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model.self_attn.requires_grad_(False)
    plan = gradsleuth.fsdp_plan(model)
    assert list(plan.units) == ["", "self_attn"] and "set_fastpath_enabled(False)" in str(plan)


def test_ignored_states_and_dtypes_on_the_meta_device():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.LayerNorm(8).half(), nn.Linear(8, 8))
    plan = gradsleuth.fsdp_plan(model, ignored_states=[model[0]])
    assert sorted(plan.units.values()) == [("1.weight", "1.bias"), ("2.weight", "2.bias")]


def with_integers():
    model = nn.Linear(8, 8)
    model.codes = nn.Parameter(torch.zeros(2, dtype=torch.int8), requires_grad=False)
    return model


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((Block,), {}, TypeError, "must be an nn.Module"),
        ((blocks(), {Block}), {}, TypeError, "such as ModuleWrapPolicy"),
        ((blocks(), Block), {}, TypeError, "such as ModuleWrapPolicy"),
        ((blocks(), lambda module: True), {}, TypeError, "recurse and nonwrapped_numel"),
        ((blocks(),), {"ignored_states": ["0.base"]}, TypeError, "modules or of parameters"),
        ((nn.ReLU(),), {}, ValueError, "no parameters"),
        ((nn.LazyLinear(2),), {}, ValueError, "lazy"),
        ((with_integers(),), {}, ValueError, "pass codes as ignored_states"),
    ],
)
def test_bad_input(arguments, options, error, message):
    with pytest.raises(error, match=message):
        gradsleuth.fsdp_plan(*arguments, **options)
