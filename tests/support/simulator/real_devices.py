"""What CUDA and MPS do that the CPU does not: where they block, what they assert, and which kernels they lack."""

import functools
import importlib.resources
import re

import torch

_ALWAYS_BLOCK = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_ctc_loss"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
}
_INDEXING = ("index", "index_put_", "_index_put_impl_")
MAY_BLOCK = {*_ALWAYS_BLOCK, *_INDEXING, "repeat_interleave", "histc"}
TAKE_HOST_TENSORS = {"copy_", *_INDEXING}

_ASSERTED = re.compile(
    r"(?<!Dimension )out of range|out of bounds|out of DATA bounds|Number of elements of source|between 0 and 1|"
    r"probability tensor|invalid multinomial|p_in >= 0|invalid Poisson|Expected idx >= 0|must be non-negative|"
    r"allocated size does not match|repeats can not be negative|offsets"
)
_CHECKED_ON_THE_HOST = {"topk", "kthvalue", "bincount"}


def blocks(name, args, kwargs):
    if name in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        return any(index.dtype in (torch.bool, torch.uint8) or (index.is_cpu and index.dim()) for index in indices)
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name == "histc":
        return not any(args[2:])
    return True


def asserts(name, error):
    """Return whether CUDA finds by an assert in the kernel what the CPU has raised."""
    return name == "_assert_async" or (name not in _CHECKED_ON_THE_HOST and _ASSERTED.search(str(error)) is not None)


@functools.cache
def _backends():
    text = (importlib.resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    entries = {entry.partition("(")[0]: entry for entry in text.split("\n- func: ")[1:]}

    def keys(entry):
        own = set(re.findall(r"\w+", " ".join(re.findall(r"^    ([\w, ]+): \w", entry, re.MULTILINE))))
        delegate = re.search(r"structured_delegate: (\S+)", entry)
        own |= {"CUDA"} if "ufunc_inner_loop" in entry else set()
        return own | keys(entries[delegate[1]]) if delegate else own

    return {name: keys(entry) for name, entry in entries.items()}


@functools.cache
def lacks(kind, operator):
    """Return whether "cuda" or "mps" has no kernel for an operator such as "take.default", in this torch."""
    keys = _backends().get(operator.removesuffix(".default"), set())
    return "CPU" in keys and kind.upper() not in keys and not any(key.startswith("Composite") for key in keys)
