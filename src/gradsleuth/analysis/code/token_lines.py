"""Find the lines that prepare tokens and labels. They run long before the step, often in another process."""

import ast
import re
import sys

from gradsleuth.analysis.code import frameworks, source
from gradsleuth.analysis.code.frameworks import Finder, called, either, given
from gradsleuth.facts.data.batches import Batch
from gradsleuth.facts.subjects import Site

_PAD_OR_END = r"(?i:pad|eos|eot|\bend\b)"
_IGNORED = r"(?i:-100|ignore)"


def find(finder: Finder, batch: Batch) -> Site | None:
    """Return the finder's line in the files that call the model, or else in the file of the dataset."""
    dataset = batch.loader and batch.loader.fetches_at
    starts = [*batch.stack, *([Site(dataset.file, sys.maxsize)] if dataset else [])]
    return next(filter(None, (frameworks.nearest(finder, site) for site in starts)), None)


def _written(kinds: type | tuple[type, ...], *patterns: str, unless: str = "") -> Finder:
    """Return a finder of the nodes of these kinds whose code has all the patterns."""

    def finder(file: str) -> list[int]:
        nodes = ((node.lineno, ast.unparse(node)) for node in source.nodes_of(file, kinds))  # type: ignore[arg-type, var-annotated]
        matching = ((line, code) for line, code in nodes if all(re.search(each, code) for each in patterns))
        return [line for line, code in matching if not (unless and re.search(unless, code))]

    return finder


_STATEMENTS = (ast.Assign, ast.AugAssign, ast.Expr, ast.Return)
_COMPARES_IDS = rf"([!=]= |\.(ne|eq)\()[\w.]*{_PAD_OR_END}"

masks_by_id = either(
    _written(_STATEMENTS, _COMPARES_IDS, _IGNORED),
    given("ignore_index", _PAD_OR_END),
    _written(ast.Assign, _COMPARES_IDS, r"^\w*(mask|keep|weight)"),
)
pads_with_end = _written(ast.Assign, r"^[\w.]*pad_token(_id)? = .*eos")
collator = either(called(r"\w*Collator\w*"), given("data_collator|collate_fn"))
masks_prompt = either(
    given(r"(completion|assistant|loss|answer|response|label|target)_(masks?|weights?)", r"\W"),
    _written(ast.Assign, _IGNORED, r"^[^=]*(labels?|targets?|\by\b)", unless=r"(?i:pad)|attention"),
    frameworks.ignored_labels,
    _written(_STATEMENTS, r"-100", unless=r"(?i:pad)|attention"),
)
makes_labels = either(given("labels|targets"), collator)
tokenizes = _written(ast.Call, r"^[\w.]*(tok(enizer)?|\.encode(_plus)?|\.apply_chat_template)\(")
adds_start = either(_written(_STATEMENTS, r"\b(bos|cls)_token|\bBOS\b", unless=r"Config\(|Tokenizer\w*\("), tokenizes)
_LIMITS = r"(?i:max_?(seq_?)?len(gth)?|cutoff_len|block_size)"
limits_length = either(
    _written(ast.keyword, rf"^{_LIMITS}="),
    _written(ast.Subscript, rf"\[(.*, )?:[\w.]*({_LIMITS}|\d\d)\w*\]$"),
    given(_LIMITS),
)
stores_uint16 = _written((ast.Attribute, ast.Constant), r"^([\w.]*\.(uint16|ushort)|'(uint16|<?u2)')$")
loads_tokenizer = _written(ast.Call, r"^\w*Tokenizer\w*(\.from_\w+)?\(")
