"""FSDP's refusal of mixed units and its wasted gradients are reported, and the suggested policies really train."""

import textwrap

import pytest
from programs import alarms
from ranks import on_ranks
from sharded import SETUP

from gradsleuth.facts.units import size

MODELS = """\
import re
class Adapter(nn.Sequential):
    pass
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 8)
        self.base.requires_grad_(False)  # frozen
        self.adapter = Adapter(nn.Linear(8, 2), nn.Linear(2, 8))
    def forward(self, x):
        return self.base(x) + self.adapter(x)
def adapters():
    return nn.Sequential(Block(), Block(), nn.Linear(8, 3))
class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(2, 8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.layers = nn.ModuleList([nn.Linear(8, 8) for _ in range(3)])
        self.head = nn.Linear(8, 3)
        for parameter in [*self.embed.parameters(), *self.attention.parameters(), *self.layers[0].parameters()]:
            parameter.requires_grad = False  # frozen
    def forward(self, x):
        x = self.embed((x > 0).long())
        x = self.attention(x, x, x)[0].mean(1)
        for layer in self.layers:
            x = layer(x).tanh()
        return self.head(x)
def tied():
    model = nn.Sequential(nn.Linear(8, 8, False), nn.Linear(8, 8), nn.Linear(8, 8, False), nn.Linear(8, 3))
    model[2].weight = model[0].weight
    model[0].weight.requires_grad_(False)  # frozen
    return model
def biases():
    model = nn.Sequential(nn.Linear(8, 8, False), nn.Linear(8, 3))
    for layer in model:
        layer.weight.requires_grad = False  # frozen
    return model
def lora():
    import peft, transformers
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, use_cache=False, **sizes))
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)  # frozen
def loss_of(model, x, y):
    if build is lora:
        tokens = (x.abs() * 3).long().clamp(max=7)
        return model(input_ids=tokens, labels=tokens).loss
    return loss_fn(model(x), y)
def fresh():
    torch.manual_seed(1)
    return build()
def fitted(model, part):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.3)
    for x, y in batches[:2]:
        optimizer.zero_grad()
        loss_of(model, x[part], y[part]).backward()
        optimizer.step()
    return {name: value.clone() for name, value in model.state_dict().items()}
def by_class(name):
    return functools.partial(lambda_auto_wrap_policy, lambda_fn=lambda m: type(m).__name__ == name)
"""

# Each entry has the model, the user's policy, and the units that FSDP cannot flatten.
REFUSALS = {
    "module policy": ("adapters", "ModuleWrapPolicy({Block})", "0, 1"),
    "no policy": ("Tagger", "None", "the root"),
    "size policy": ("adapters", "functools.partial(size_based_auto_wrap_policy, min_num_params=100)", "0, 1"),
    "tied weights": ("tied", "None", "the root"),
    "only biases": ("biases", "None", "the root"),
    "PEFT": (
        "lora",
        "by_class('LlamaDecoderLayer')",
        "base_model.model.model.layers.0, base_model.model.model.layers.1",
    ),
}

# This program reads the fix from the finding and applies it exactly. Training is not watched, to save time.
FOLLOW_THE_FIX = """\
network = fresh()
try:
    FSDP(network, auto_wrap_policy=policy)  # here
except ValueError:
    (finding,) = gradsleuth.Watch._open.findings
with gradsleuth.watcher.process.paused():
    start, expected = fresh().state_dict(), fitted(fresh(), slice(None))
    network = fresh()
    printed = eval(finding.fix.partition("auto_wrap_policy=")[2] or "None")
    models = [FSDP(network, auto_wrap_policy=printed, use_orig_params="use_orig_params=True" in finding.fix)]
    network = fresh()
    plan = gradsleuth.fsdp_plan(network, policy)
    models.append(FSDP(network, auto_wrap_policy=plan.policy, use_orig_params=plan.use_orig_params))
    assert len(plan.units) == sum(unit._handle is not None for unit in FullyShardedDataParallel.fsdp_modules(models[1]))
    assert build is not lora or gradsleuth.fsdp_plan(fresh()).units == plan.units
    assert not plan.use_orig_params or build is biases
    for model in models:
        torch.testing.assert_close(fitted(model, slice(rank, None, 2)), expected)
result = any(not torch.equal(start[name], expected[name]) for name in start)
"""

OTHERS = {
    "by hand": """
        network = adapters()
        network[0].adapter = FSDP(network[0].adapter)
        FSDP(network)  # here
        """,
    "a part by hand": """
        network = nn.ModuleDict({"blocks": adapters()})
        FSDP(network["blocks"][1])
        """,
    "ignored": """
        network = adapters()
        FSDP(network, auto_wrap_policy=by_class("Block"), ignored_modules=[network[0].base])
        """,
    "dtypes": """
        network = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 3))
        network[1].double()  # cast
        FSDP(network, use_orig_params=True)
        """,
    "caught": """
        try:
            FSDP(adapters())
        except ValueError:
            FSDP(adapters(), use_orig_params=True)
        """,
    "untied": """
        def drift(plan):
            network = tied().requires_grad_(True)
            policy = ModuleWrapPolicy({nn.Linear})
            weights = fitted(FSDP(network, auto_wrap_policy=plan(network, policy)), slice(None))
            return not torch.equal(weights["0.weight"], weights["2.weight"])
        build = tied
        result = drift(lambda _, policy: policy), drift(lambda *given: gradsleuth.fsdp_plan(*given).policy)
        """,
    "another error": "FSDP(adapters(), ignored_modules=[], ignored_states=[])",
    "waste": """
        def allocated(policy):
            network = nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 512), nn.Linear(512, 4))
            network[1].requires_grad_(False)  # frozen
            model = FSDP(network, auto_wrap_policy=policy, use_orig_params=True)
            model(inputs[:4]).sum().backward()
            gradients = (p.grad.untyped_storage() for p in model.parameters() if p.grad is not None)
            return sum({storage.data_ptr(): storage.nbytes() for storage in gradients}.values())
        result = allocated(None) - allocated(ModuleWrapPolicy({nn.Linear}))
        """,
}

PROGRAMS = {
    **{
        name: f"{SETUP}{MODELS}build, policy = {build}, {policy}\n{FOLLOW_THE_FIX}"
        for name, (build, policy, _) in REFUSALS.items()
    },
    **{name: SETUP + MODELS + textwrap.dedent(code) for name, code in OTHERS.items()},
}


def outcome(name):
    return on_ranks(tuple(PROGRAMS.values()))[PROGRAMS[name]]


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_names_every_unit_and_the_line_that_froze(name):
    (finding,) = outcome(name).findings
    assert (finding.rule, finding.severity) == ("distributed/fsdp-mixed-unit", "error")
    assert finding.evidence["units"] == REFUSALS[name][2]
    assert finding.location.source.endswith("# here")
    assert finding.related[0].source.endswith("# frozen")


@pytest.mark.parametrize("name", REFUSALS)
def test_the_printed_policy_and_the_planned_one_train_as_the_unsharded_model_does(name):
    assert (outcome(name).error, outcome(name).results) == (None, [True, True])


def test_units_that_were_wrapped_by_hand_are_taken_into_account():
    run = outcome("by hand")
    (finding,) = run.findings
    assert "uniform `requires_grad`" in run.error
    assert "1.adapter.0.weight" in finding.subjects and "0.adapter.0.weight" not in finding.subjects
    assert "drop the FSDP calls on the inner layers" in finding.fix


def test_a_part_keeps_the_names_that_it_has_in_the_whole():
    (finding,) = outcome("a part by hand").findings
    assert "blocks.1.base.weight" in finding.subjects


def test_ignored_modules_are_left_out():
    (finding,) = outcome("ignored").findings
    assert finding.evidence["units"] == "1"


def test_mixed_dtypes_are_reported_with_the_line_that_casts():
    run = outcome("dtypes")
    (finding,) = run.findings
    assert "uniform dtype" in run.error and "float32 and float64" in finding.message
    assert finding.related[0].source.endswith("# cast")
    assert '["LayerNorm"]' in finding.fix


def test_a_refusal_that_the_program_catches_is_no_alarm():
    assert outcome("caught").error is None and not alarms(outcome("caught"))


def test_tied_weights_diverge_unless_the_plan_is_followed():
    (finding,) = alarms(outcome("untied"))
    assert (finding.rule, finding.subjects) == ("distributed/fsdp-unties-weights", ("0.weight", "2.weight"))
    assert outcome("untied").results == [(True, False)] * 2


def test_other_errors_are_left_alone():
    assert "Cannot pass both" in outcome("another error").error and not outcome("another error").findings


def test_the_wasted_memory_is_what_fsdp_allocates():
    run = outcome("waste")
    (finding,) = run.findings
    assert (finding.rule, finding.severity) == ("distributed/fsdp-wasted-gradients", "note")
    assert run.results == [finding.evidence["wasted_bytes"]] * 2
    assert size(run.results[0]) in finding.message
    assert finding.related[0].source.endswith("# frozen")
