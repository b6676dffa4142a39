"""Find in the source code what is meant by a line that moves tensors between devices."""

import ast
import linecache

from gradsleuth.analysis.code import source
from gradsleuth.facts.subjects import Site


def mentions_offloading(site: Site | None) -> bool:
    """Return whether the file mentions offloading. In the run alone, offloaded weights look like forgotten ones."""
    return site is not None and any("offload" in line.lower() for line in linecache.getlines(site.file))


def reads_gradients(*sites: Site | None) -> bool:
    """Return whether the files of these lines may read any gradient."""
    texts = [source.all_nodes(site.file) for site in sites if site is not None]
    names = (node.attr for nodes in texts for node in nodes if isinstance(node, ast.Attribute))
    return not all(texts) or any(name in ("grad", "register_hook") for name in names)


def moved_names(site: Site | None) -> list[str]:
    """Return the names on which a line calls `to()` or `cuda()`."""
    functions = (call.func for call in source.calls(site))
    moves = (each for each in functions if isinstance(each, ast.Attribute) and each.attr in ("to", "cuda"))
    return [ast.unparse(each.value) for each in moves if isinstance(each.value, ast.Name | ast.Attribute)]
