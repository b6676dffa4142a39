"""Hand PyTorch a hook of ours, as contained as a wrapper and cheaper."""

from __future__ import annotations

from collections.abc import Callable

from gradsleuth.capture.patches import Fuse, observed


def hook(function: Callable[..., None], fuse: Fuse) -> Callable[..., None]:
    return observed(lambda *_: None, lambda args, _: function(*args), fuse)
