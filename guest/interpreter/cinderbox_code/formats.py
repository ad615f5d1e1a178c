"""A value in each of the forms that it offers, by MIME type."""

from __future__ import annotations

import contextlib
import io
import sys
from typing import Any

from . import charts, reports

METHODS = {
    "_repr_html_": "text/html",
    "_repr_markdown_": "text/markdown",
    "_repr_latex_": "text/latex",
    "_repr_svg_": "image/svg+xml",
    "_repr_png_": "image/png",
    "_repr_jpeg_": "image/jpeg",
    "_repr_pdf_": "application/pdf",
    "_repr_json_": "application/json",
    "_repr_javascript_": "application/javascript",
}
# More would not fit into a result.
MAX_TABLE_CELLS = 1_000_000


def describe(value: Any) -> dict[str, Any]:
    """By IPython's conventions."""
    bundle: dict[str, Any] = {"text/plain": repr(value)}
    for method, mime in METHODS.items():
        if (form := call(value, method)) is not None:
            bundle[mime] = form
    if isinstance(
        forms := call(value, "_repr_mimebundle_", include=None, exclude=None), dict
    ):
        bundle.update(forms)
    return complete(bundle, value)


def call(value: Any, method: str, **options: None) -> Any:
    # The type is asked, because some objects claim to have every attribute.
    if not hasattr(type(value), method):
        return None
    try:
        form = getattr(value, method)(**options)
    except Exception:  # noqa: BLE001
        # The value still has its other forms.
        return None
    return form[0] if isinstance(form, tuple) else form


def complete(bundle: dict[str, Any], value: Any) -> dict[str, Any]:
    """Adds the forms that E2B's clients get beyond IPython's."""
    if isinstance(value, (dict, list)):
        bundle.setdefault("application/json", value)
    elif is_a(value, "pandas", "DataFrame") and value.size <= MAX_TABLE_CELLS:
        columns = value.items()
        bundle["e2b/data"] = {str(name): cells(column) for name, column in columns}
    elif is_a(value, "matplotlib.figure", "Figure"):
        if "image/png" not in bundle:
            image = io.BytesIO()
            value.savefig(image, format="png", bbox_inches="tight")
            bundle["image/png"] = image.getvalue()
        # The picture is worth having even if its data is of a kind that nobody foresaw.
        with contextlib.suppress(Exception):
            bundle["e2b/chart"] = charts.describe(value)
    return bundle


def cells(column: Any) -> list[object]:
    values = []
    for value, is_missing in zip(column.tolist(), column.isna()):
        if not isinstance(value, (str, int, float)):
            try:
                value = reports.as_json(value)
            except (TypeError, ValueError):
                value = str(value)
        values.append(None if is_missing else value)
    return values


def is_a(value: Any, module: str, name: str) -> bool:
    """It imports nothing."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
