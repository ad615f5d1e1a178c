"""What a Python kernel tells the server."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import sys
import threading
import traceback
from typing import Any

SOCKET = 3
PACKAGE = os.path.dirname(__file__)
TEXT_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/javascript": "javascript",
}
JSON_FORMATS = {"application/json": "json", "e2b/data": "data", "e2b/chart": "chart"}

_sending = threading.RLock()


def send(report: dict[str, Any]) -> None:
    rest = memoryview(f"\n{json.dumps(report)}\n".encode())
    with _sending:
        while rest:
            rest = rest[os.write(SOCKET, rest) :]


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        # A cell may have closed or replaced it.
        with contextlib.suppress(Exception):
            stream.flush()


def send_result(bundle: dict[str, Any], is_main: bool) -> None:
    """`bundle` has one value by each MIME type."""
    result: dict[str, Any] = {"is_main_result": is_main}
    for mime, value in bundle.items():
        if isinstance(value, bytes):
            value = base64.b64encode(value).decode()
        if mime in TEXT_FORMATS:
            result[TEXT_FORMATS[mime]] = str(value)
            continue
        try:
            value = as_json(value)
        except (TypeError, ValueError, RecursionError):
            continue
        if mime in JSON_FORMATS:
            result[JSON_FORMATS[mime]] = value
        else:
            result.setdefault("extra", {})[str(mime)] = value
    text = result.get("text", "")
    # E2B's clients expect a string without the quotes of its repr.
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        result["text"] = text[1:-1]
    flush_output()
    send({"result": result})


def as_json(value: object) -> Any:
    """JSON has no NaN and no infinity, so those become null."""
    return json.loads(json.dumps(value, default=plain), parse_constant=lambda _: None)


def plain(value: Any) -> object:
    if hasattr(value, "isoformat"):
        return value.isoformat() if value == value else None  # noqa: PLR0124
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError


def send_error(error: BaseException) -> None:
    summary = traceback.TracebackException.from_exception(error)
    # The frames down to the first cell's are the shell's.
    names = [frame.filename for frame in summary.stack]
    first = next((at for at, name in enumerate(names) if is_cell(name)), len(names))
    summary.stack[:] = [
        it for it in summary.stack[first:] if PACKAGE not in it.filename
    ]
    try:
        value = str(error)
    except Exception:  # noqa: BLE001
        value = ""
    flush_output()
    name, lines = type(error).__name__, summary.format()
    send({"error": {"name": name, "value": value, "traceback": "".join(lines)}})


def is_cell(filename: str) -> bool:
    return filename.startswith(("<cell-", "<ipython-input-"))
