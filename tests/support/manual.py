"""Run the examples of the rules' manual pages, each where it can run."""

import re

import rule_pages
from programs import on_device, outcome
from ranks import on_ranks

from gradsleuth.rules import catalogue

RULES = catalogue.rules()
BAD = {name: rule_pages.parts(rule.manual())[2] for name, rule in RULES.items()}
GOOD = {name: rule_pages.parts(rule.manual())[3] for name, rule in RULES.items()}


def run_example(name, examples):
    """One that uses the name `device` runs on the simulator, in a child that its family shares. So with two ranks."""
    family = tuple(code for rule, code in examples.items() if rule.partition("/")[0] == name.partition("/")[0])
    if name.startswith("distributed/"):
        return on_ranks(family)[examples[name]]
    with_device = tuple(code for code in family if re.search(r"(?<![.\w])device\b(?!=)", code))
    return on_device("sim", with_device)[examples[name]] if examples[name] in with_device else outcome(examples[name])
