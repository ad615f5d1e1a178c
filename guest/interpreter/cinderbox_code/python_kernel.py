"""The kernel of a Python context. Its shell is IPython's where the image has that."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import io
import json
import os
import signal
import site
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from . import figures, reports
from .plain_shell import PlainShell

Shell = Callable[[str, bool], None]


class Interrupts:
    """An interrupt that comes late must not end the kernel."""

    def __init__(self) -> None:
        self.are_wanted = False

    def __call__(self, number: int, frame: types.FrameType | None) -> None:
        if self.are_wanted:
            raise KeyboardInterrupt


def main() -> None:
    os.set_inheritable(reports.SOCKET, False)
    shell, interrupts, pid = prepare(), Interrupts(), os.getpid()
    with open(reports.SOCKET, "rb", closefd=False) as cells:
        for line in cells:
            cell = json.loads(line)
            signal.signal(signal.SIGINT, interrupts)
            run(cell, shell, interrupts)
            if os.getpid() != pid:
                # The cell has forked, and this is the child.
                os._exit(0)
            reports.send({"done": cell["number"]})


def prepare() -> Shell:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
            stream.reconfigure(line_buffering=True, write_through=False)
    figures.show_inline()
    shell: Shell = PlainShell().run
    if importlib.util.find_spec("IPython"):
        try:
            from . import ipython_shell

            shell = ipython_shell.start()
        except Exception as error:  # noqa: BLE001
            print(f"cinderbox: IPython does not start: {error!r}", file=sys.stderr)
    sys.argv[:], sys.path[0] = [""], ""
    # Python leaves it out until it exists, which is after a user's first `pip install`.
    own_packages = site.getusersitepackages()
    if site.ENABLE_USER_SITE and own_packages not in sys.path:
        shared = [at for at, path in enumerate(sys.path) if path.endswith("-packages")]
        sys.path.insert(min(shared, default=len(sys.path)), own_packages)
    return shell


def run(cell: Any, shell: Shell, interrupts: Interrupts) -> None:
    set_variables(cell["changes"])
    if cell["reseeds"]:
        reseed()
    # A command may have installed a package since the last cell.
    importlib.invalidate_caches()
    with temporary_variables(cell["env"]):
        try:
            try:
                interrupts.are_wanted = True
                reports.send({"began": cell["number"]})
                try:
                    shell(cell["code"], cell["is_rehearsal"])
                finally:
                    figures.show_open()
            finally:
                interrupts.are_wanted = False
        except BaseException as error:  # noqa: BLE001
            reports.send_error(error)
    reports.flush_output()


def set_variables(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def temporary_variables(variables: dict[str, str | None]) -> Iterator[None]:
    earlier = {name: os.environ.get(name) for name in variables}
    set_variables(variables)
    yield
    set_variables(earlier)


def reseed() -> None:
    """Renews the shared generators of the libraries that are loaded. The guest's own has been renewed by now."""
    for name in ("random", "numpy.random", "torch"):
        # The user may have a module of that name.
        with contextlib.suppress(Exception):
            if name in sys.modules:
                sys.modules[name].seed()
    if tempfile := sys.modules.get("tempfile"):
        vars(tempfile)["_name_sequence"] = None
    if ssl := sys.modules.get("_ssl"):
        ssl.RAND_add(os.urandom(48), 48)
