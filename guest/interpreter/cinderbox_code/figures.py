"""Has matplotlib and Pillow show their pictures as results, since there is no screen."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .plain_shell import display


def show_open(*_: Any, **__: Any) -> None:
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot is None:
        return
    try:
        for number in pyplot.get_fignums():
            figure = pyplot.figure(number)
            # The first child is its background.
            if len(figure.get_children()) > 1:
                display(figure)
    finally:
        pyplot.close("all")


def show_figure(figure: Any, *_: Any, **__: Any) -> None:
    display(figure)
    sys.modules["matplotlib.pyplot"].close(figure)


def adapt_pyplot(pyplot: Any) -> None:
    pyplot.show, pyplot.Figure.show = show_open, show_figure


def adapt_pillow(module: Any) -> None:
    save = module.Image.save

    # E2B's users get a picture that is saved under a name as a result too.
    @functools.wraps(save)
    def save_and_show(image: Any, fp: Any, *arguments: Any, **options: Any) -> None:
        save(image, fp, *arguments, **options)
        if isinstance(fp, str):
            # Not every image that can be saved can be shown.
            with contextlib.suppress(ValueError, OSError):
                display(image)

    module.Image.save = save_and_show
    module.Image.show = lambda image, title=None: display(image)


class AfterImport:
    """Adapts each library as it is imported, so that a kernel need not load it."""

    def __init__(self) -> None:
        self._adapters = {"matplotlib.pyplot": adapt_pyplot, "PIL.Image": adapt_pillow}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        adapt = self._adapters.pop(name, None)
        if adapt is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._adapters[name] = adapt
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_adapt(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:
                adapt(module)

        vars(spec.loader)["exec_module"] = execute_and_adapt
        return spec


def show_inline() -> None:
    sys.meta_path.insert(0, AfterImport())
