"""Runs cells where there is no IPython. Of its syntax, this knows `!command` and `%pip`."""

from __future__ import annotations

import ast
import inspect
import linecache
import re
import shlex
import shutil
import subprocess
import sys
import types
from importlib import invalidate_caches
from typing import Any

from . import formats, reports

ESCAPE = re.compile(r"(\s*)([!%])(.*)")
FLAGS = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT


class PlainShell:
    def __init__(self) -> None:
        # Pickle finds a cell's classes by this name.
        sys.modules["__main__"] = types.ModuleType("__main__")
        self._names = vars(sys.modules["__main__"])
        self._names.update(display=display, __escape__=escape)
        self._count = 0
        self._loop: Any = None

    def run(self, code: str, is_rehearsal: bool) -> None:
        self._count += not is_rehearsal
        name, lines = f"<cell-{self._count}>", dedent(code.split("\n"))
        linecache.cache[name] = (len(code), None, [f"{it}\n" for it in lines], name)
        tree = parse(lines, name)
        last = tree.body[-1] if tree.body else None
        if not isinstance(last, ast.Expr) or code.rstrip().endswith(";"):
            self._evaluate(compile(tree, name, "exec", FLAGS, dont_inherit=True))
            return
        tree.body.pop()
        statements = compile(tree, name, "exec", FLAGS, dont_inherit=True)
        value = ast.Expression(last.value)
        expression = compile(value, name, "eval", FLAGS, dont_inherit=True)
        self._evaluate(statements)
        if (result := self._evaluate(expression)) is not None:
            if not is_rehearsal:
                self._names["_"] = result
            reports.send_result(formats.describe(result), is_main=True)

    def _evaluate(self, code: types.CodeType) -> Any:
        result = eval(code, self._names)
        if not code.co_flags & inspect.CO_COROUTINE:
            return result
        import asyncio

        self._loop = self._loop or asyncio.new_event_loop()
        task = self._loop.create_task(result)
        try:
            return self._loop.run_until_complete(task)
        finally:
            # After an interrupt, it would go on with the next cell that awaits.
            task.cancel()


def dedent(lines: list[str]) -> list[str]:
    """Takes the first line's indentation off every line that has it."""
    first = next((line for line in lines if line.strip()), "")
    indent = first[: len(first) - len(first.lstrip())]
    return [line.removeprefix(indent) for line in lines]


def parse(lines: list[str], name: str) -> ast.Module:
    """Only a line that is not Python can be an escape, so the text of strings stays as it is."""
    while True:
        try:
            return ast.parse("\n".join(lines), name)
        except SyntaxError as error:
            at = (error.lineno or 0) - 1
            found = ESCAPE.fullmatch(lines[at]) if 0 <= at < len(lines) else None
            if not found:
                raise
        indent, sign, rest = found.groups()
        while rest.rstrip("\r").endswith("\\") and at + 1 < len(lines):
            rest = rest.rstrip("\r")[:-1] + lines.pop(at + 1)
        lines[at] = f"{indent}__escape__({sign!r}, {rest.strip()!r})"


def escape(sign: str, line: str) -> None:
    if sign == "%":
        magic = line.partition(" ")[0]
        if magic == "matplotlib":
            return
        if magic != "pip":
            raise SyntaxError(f"%{magic} needs IPython, which this sandbox lacks")
        line = f"{shlex.quote(sys.executable)} -m {line}"
    run_command(line)


def run_command(line: str) -> int:
    reports.flush_output()
    status = subprocess.call([shutil.which("bash") or "/bin/sh", "-c", line])
    # The rest of the cell may import what it has installed.
    invalidate_caches()
    return status


def display(*values: Any, raw: bool = False) -> None:
    for value in values:
        reports.send_result(value if raw else formats.describe(value), is_main=False)
