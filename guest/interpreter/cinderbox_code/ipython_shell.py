"""Runs cells in IPython, without Jupyter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.formatters import DisplayFormatter
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from . import formats, reports
from .plain_shell import run_command


class LastExpression(DisplayHook):
    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: Any, md_dict: Any = None) -> None:
        reports.send_result(format_dict, is_main=True)


class Displays(DisplayPublisher):
    def publish(self, data: Any, *_: Any, **__: Any) -> None:
        reports.send_result(data, is_main=False)

    def clear_output(self, wait: bool = False) -> None:
        pass


class Formatter(DisplayFormatter):
    def format(self, obj: Any, include: Any = None, exclude: Any = None) -> Any:
        bundle, metadata = super().format(obj, include, exclude)
        return bundle and formats.complete(bundle, obj), metadata


class Shell(InteractiveShell):
    def init_display_formatter(self) -> None:
        self.display_formatter = Formatter(parent=self)
        self.configurables.append(self.display_formatter)

    def system(self, line: str) -> None:
        """IPython's own would use a terminal, and so end lines with CR LF."""
        self.user_ns["_exit_code"] = run_command(self.var_expand(line, depth=1))

    def enable_gui(self, gui: object = None) -> None:
        pass

    def ask_exit(self) -> None:
        raise SystemExit

    def showtraceback(self, *_: Any, **__: Any) -> None:
        """The error is reported when the cell has ended."""

    showsyntaxerror = showindentationerror = showtraceback


def start() -> Callable[[str, bool], None]:
    config = Config()
    config.HistoryManager.enabled = False
    shell = Shell.instance(
        config=config,
        displayhook_class=LastExpression,
        display_pub_class=Displays,
        separate_out="",
        separate_out2="",
    )

    def run(code: str, is_rehearsal: bool) -> None:
        outcome = shell.run_cell(code, store_history=not is_rehearsal)
        if is_rehearsal:
            shell.displayhook.flush()
        for error in (outcome.error_before_exec, outcome.error_in_exec):
            if error is not None:
                reports.send_error(error)

    return run
