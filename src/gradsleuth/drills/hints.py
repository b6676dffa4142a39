"""Read from the source whether a program can save or resume at all, and which setting would bring a save near."""

import ast
import re
from collections.abc import Iterable, Sequence

from gradsleuth.analysis.code import source
from gradsleuth.facts.subjects import Site

_SAVES = r"save|save_(file|model|pretrained|state|checkpoint)|async_save"
_FRAMEWORKS = r"\w*Trainer|ModelCheckpoint"  # These save by default.
_OTHER_WAYS = r"(?i:dumps?|\w*(save|checkpoint|ckpt|export)\w*|\w*state_dict|push_to_hub|fit|learn)"
_NO_WEIGHTS = re.compile(r"savefig|save_image|savetxt|\b(json|yaml)\.")
_LOADS = r"load_(state_dict|state|checkpoint|from_checkpoint|model|adapter)|set_(model_)?state_dict"
_RESUME = re.compile(r"resum|ckpt_path|restore", re.IGNORECASE)
_SPLITS = r"random_split|train_test_split|randperm|permutation|shuffle|sample"


def _calls(files: Iterable[str], pattern: str) -> list[Site]:
    return [site for file in files for site in source.calls_to(file, pattern)]


def saves(files: Sequence[str]) -> list[Site]:
    """Return the lines that may save weights. NumPy's and Pillow's `save` are told apart by their owner."""
    own = [site for site in _calls(files, _SAVES) if not re.search(r"\b(np|numpy|im\w*|fig)\.save", source.line(site))]
    return own + _calls(files, _FRAMEWORKS)


def may_save_otherwise(files: Sequence[str]) -> bool:
    """Return whether a call might save weights by other means: with pickle, or in a library that runs the training."""
    return any(not _NO_WEIGHTS.search(source.line(site)) for site in _calls(files, _OTHER_WAYS))


def has_framework(files: Sequence[str]) -> bool:
    return bool(_calls(files, _FRAMEWORKS))


def may_resume(files: Sequence[str]) -> bool:
    return bool(_calls(files, _LOADS)) or mentions_resuming(files) is not None


def mentions_resuming(files: Sequence[str]) -> Site | None:
    """Return a line with a setting such as `--resume`, `args.resume` or `init_from == "resume"`."""
    for file in files:
        for node in source.all_nodes(file):
            words = [getattr(node, field, None) for field in ("id", "attr", "arg", "value")]
            if any(type(word) is str and " " not in word and _RESUME.search(word) for word in words):
                return Site(file, getattr(node, "lineno", 1))
    return None


def save_interval(files: Sequence[str]) -> str:
    """Return the setting in a condition such as `step % save_every == 0` that leads to a save, or else ""."""
    direct = saves(files)
    functions = (source.enclosing(site, ast.FunctionDef) for site in direct)
    callers = _calls(files, "|".join(re.escape(each.name) for each in functions if each is not None) or "-")
    for site in (*direct, *callers):
        for test in _conditions(site):
            for part in source.nodes_in(test, ast.BinOp):
                if isinstance(part.op, ast.Mod):
                    return ast.unparse(part.right)
    return ""


def gates_a_save(name: str, stack: Sequence[Site]) -> bool:
    """Return whether a variable is compared by size in a condition around a save, as a best score is."""
    comparisons = (each for site in stack for test in _conditions(site) for each in source.nodes_in(test, ast.Compare))
    ordered = (each for each in comparisons if isinstance(each.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE))
    return any(
        source.last_name(side) == name.rpartition(".")[2] for each in ordered for side in (each.left, *each.comparators)
    )


def _conditions(site: Site) -> list[ast.expr]:
    around = (each for each in source.nodes_of(site.file, ast.If) if each.lineno <= site.line <= (each.end_lineno or 0))
    return [each.test for each in around]


def split(files: Sequence[str]) -> Site | None:
    """Return the line that most probably draws the split of the data."""
    return next((found[0] for name in _SPLITS.split("|") if (found := _calls(files, name))), None)


def assignment(name: str, files: Sequence[str]) -> Site | None:
    """Return the first line that assigns to a variable. For `model.average[0]` that is `.average`, or else `model`."""
    first, *attributes = re.sub(r"\[.*?\]", "", name).split(".")
    for kind, wanted in [*((ast.Attribute, each) for each in attributes[:1]), (ast.Name, first)]:
        for file in files:
            names = (each for each in source.all_nodes(file) if isinstance(each, ast.Name | ast.Attribute))
            stores = (each for each in names if isinstance(each, kind) and isinstance(each.ctx, ast.Store))
            if lines := [each.lineno for each in stores if source.last_name(each) == wanted]:
                return Site(file, min(lines))
    return None
