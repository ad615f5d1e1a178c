"""One cell on its way through a context, and what the host is told of it."""

from __future__ import annotations

import math
import time
from typing import Any

from .caller import Caller
from .host import MAX_ANSWER, Host, encode

# How many seconds code gets to obey the interrupt at its time limit.
GRACE = 5
# Three fields of this many characters fit into an answer, however they are escaped.
MAX_ERROR_FIELD = MAX_ANSWER // 19


class Execution:
    def __init__(self, host: Host, caller: Caller, call: Any) -> None:
        self.host, self.caller = host, caller
        self.code: str = call["code"]
        self.env: dict[str, str] = call["env"]
        self.is_rehearsal: bool = call["is_rehearsal"]
        self._limit: float = call["time_limit"] or math.inf
        self.deadline = time.monotonic() + self._limit
        self.has_begun = False
        self.was_interrupted = False
        self.next_interrupt = 0.0

    def is_overdue(self) -> bool:
        return time.monotonic() >= self.deadline

    def show(self, result: dict[str, Any]) -> None:
        while len(line := encode({"result": result})) > MAX_ANSWER:
            largest = max(result, key=lambda name: len(encode(result[name])))
            del result[largest]
            note = f"a result's {largest} is left out: a result may have {MAX_ANSWER >> 20} MiB"
            self.host.send("stderr", f"cinderbox: {note}\n")
        self.host.send_line(line)

    def fail(self, name: str, value: str, traceback: str = "") -> None:
        if self.was_interrupted and self.is_overdue():
            # The host keeps the last error, which has to be the time limit's.
            if traceback:
                self.host.send("stderr", traceback[:MAX_ERROR_FIELD])
        else:
            self._send_error(name, value, traceback)

    def end(self, outcome: str = "was interrupted") -> None:
        """`outcome` is what became of the code, if it has reached its time limit."""
        if self.is_overdue() and (self.was_interrupted or not self.has_begun):
            value = (
                f"the code reached its time limit of {self._limit:g} s, and {outcome}"
            )
            self._send_error("TimeLimit", value, "")
        self.host.send("ended", None)
        self.host.close()

    def _send_error(self, name: str, value: str, traceback: str) -> None:
        error = {"name": name, "value": value, "traceback": traceback}
        self.host.send("error", {k: v[:MAX_ERROR_FIELD] for k, v in error.items()})
