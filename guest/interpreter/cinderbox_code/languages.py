"""How the kernel of each language is started, and how a cell is spelt for it.

A kernel's standard input is a socket. On it the kernel reports in lines of JSON: `began` with the cell's number, then
any `result` and `error`, and last `done` with that number.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
from typing import NamedTuple

from .caller import Caller
from .host import Refusal, encode

PACKAGE = os.path.dirname(__file__)
# Cells read from /dev/null, and the socket becomes descriptor 3.
MOVE_SOCKET = ["/bin/sh", "-c", 'exec "$@" 3<&0 </dev/null', "sh"]
# PROMPT_COMMAND runs after an interrupt too. It is set again after each cell, which may have sourced a profile.
# An interrupt just after a fork leaves the child running, and bash waits for it at the end of its next command. So that
# command must not be the one that reports `done`, after which no further interrupt comes.
BASH_PREAMBLE = rb"""
__cell_keep() {
  __cell_undo+="unset $1; "
  [[ ! -v $1 ]] || __cell_undo+="export $1=${!1@Q}; "
}
__cell_done() {
  builtin : "${__cell_status:=$?}"
  builtin printf '\n{"done":%d,"status":%d}\n' "${__cell-0}" "$__cell_status" >&0
  builtin eval "${__cell_undo-}"
  __cell_undo= __cell_status= PS1= PS2=
}
__cell_hook() {
  __cell_status=$?
  builtin unset PROMPT_COMMAND
  PROMPT_COMMAND='{ __cell_done; } 2>/dev/null'
}
__cell_hook; exec 2>&3 3>&-
"""


class Cell(NamedTuple):
    number: int
    code: str
    # The variables that have changed for good. None removes one.
    changes: dict[str, str | None]
    # Those for this cell alone.
    env: dict[str, str]
    # The kernel's random state may be that of other sandboxes too.
    reseeds: bool
    is_rehearsal: bool


class Language:
    def __init__(self, name: str, executable: str, *arguments: str) -> None:
        self.name, self.executable, self._arguments = name, executable, arguments

    def program(self, caller: Caller) -> str | None:
        return shutil.which(self.executable, path=caller.env["PATH"])

    def command(self) -> list[str]:
        return [*MOVE_SOCKET, self.executable, *self._arguments]

    def preamble(self) -> bytes:
        return b""

    def spell(self, cell: Cell) -> bytes:
        return encode(cell._asdict())


class Bash(Language):
    """Only an interactive shell gives up a whole cell at an interrupt, and outlives that."""

    def command(self) -> list[str]:
        # It would complain that it has no terminal.
        shell = "exec bash --norc --noediting +H +o history -i 3>&2 2>/dev/null"
        return ["/bin/sh", "-c", shell]

    def preamble(self) -> bytes:
        return BASH_PREAMBLE

    def spell(self, cell: Cell) -> bytes:
        steps = [f"__cell={cell.number}"]
        for name, value in cell.changes.items():
            unset = f"unset {quote(name)}"
            steps.append(unset if value is None else export(name, value))
        for name, value in cell.env.items():
            if name.isascii() and name.isidentifier() and name != "PROMPT_COMMAND":
                steps += [f"__cell_keep {name}", export(name, value)]
        if cell.reseeds:
            steps.append(f"RANDOM={int.from_bytes(os.urandom(4), 'little')}")
        steps.append(f"builtin printf '\\n{{\"began\":{cell.number}}}\\n' >&0")
        run = f"builtin source /dev/fd/9 9<<<{quote(cell.code)} </dev/null"
        before, after = "; ".join(steps), "__cell_hook"
        return (
            f"{{ {before}; }} 2>/dev/null; {run}; {{ {after}; }} 2>/dev/null\n".encode()
        )


def export(name: str, value: str) -> str:
    return f"export {quote(f'{name}={value}')} || :"


def quote(text: str) -> str:
    """One word for bash, on one line."""
    return (
        "$'" + re.sub(r"['\\\x00-\x1f]", lambda it: f"\\x{ord(it[0]):02x}", text) + "'"
    )


PYTHON = Language("python", sys.executable, os.path.dirname(PACKAGE), "kernel")
JAVASCRIPT = Language("javascript", "node", f"{PACKAGE}/node_kernel.cjs")
TYPESCRIPT = Language("typescript", "node", f"{PACKAGE}/node_kernel.cjs", "typescript")
BASH = Bash("bash", "bash")
BY_NAME = {it.name: it for it in (PYTHON, BASH, JAVASCRIPT, TYPESCRIPT)}
ALIASES = {"js": "javascript", "ts": "typescript"}


def named(name: str | None) -> Language:
    name = (name or "python").strip().lower()
    language = BY_NAME.get(ALIASES.get(name, name))
    if language is None:
        known = ", ".join(BY_NAME)
        raise Refusal(f"the language {name[:50]} is not supported; use one of {known}")
    return language
