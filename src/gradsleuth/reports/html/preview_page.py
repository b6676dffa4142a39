"""Render the batches of `gradsleuth batch` as a page, or as a fragment for a notebook. Neither has a script."""

import base64
import struct
import zlib
from typing import Any

from gradsleuth.facts.data.previews import ImageGrid, Preview
from gradsleuth.redaction import redact
from gradsleuth.reports import preview_layout
from gradsleuth.reports.html import page

LONGEST_RUN = 160  # This many tokens are shown of a long run of trained or of ignored ones.


def render(preview: Preview, command: list[str]) -> str:
    content: dict[str, Any] = _content(preview) | {"command": redact(command, "command")}
    return page.render(
        "preview.html", preview_layout.headline(preview), "note", holds="samples of your data", **content
    )


def fragment(preview: Preview) -> str:
    return page.environment().get_template("batches.html").render(_content(preview))


def _content(preview: Preview) -> dict[str, Any]:
    return {"preview": preview, "layout": preview_layout, "longest_run": LONGEST_RUN, "png": _png}


def _png(grid: ImageGrid, pixels: str) -> str:
    """Return one image as a PNG file in Base64."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rgb, row = base64.b64decode(pixels), 3 * grid.width
    rows = b"".join(b"\0" + rgb[start : start + row] for start in range(0, len(rgb), row))
    header = struct.pack(">IIBBBBB", grid.width, grid.height, 8, 2, 0, 0, 0)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + chunks).decode()
