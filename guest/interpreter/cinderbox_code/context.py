"""A context runs its cells one at a time, on a thread of its own. Its kernel starts with the first of them."""

from __future__ import annotations

import contextlib
import math
import os
import re
import select
import threading
import time
from collections import deque
from typing import Any

from .execution import GRACE, Execution
from .kernel_process import Kernel
from .languages import Language

# A kernel or a library that it has loaded reads these only once.
READ_AT_START = re.compile(r"PYTHON|LD_|LC_|MPL|LANG$|TZ$|HOME$|.*_NUM_THREADS$")
STATE_IS_LOST = "the context has lost its state"
MAX_WAIT = 3600
# Seconds. A program that a shell is just starting misses an interrupt.
INTERRUPT_INTERVAL = 2


class Context:
    def __init__(self, name: str, language: Language, folder: str) -> None:
        self.id, self._language, self._folder = name, language, folder
        self._waiting: deque[Execution] = deque()
        self._wants_restart = self._is_removed = False
        # Only its own thread uses the rest.
        self._kernel: Kernel | None = None
        self._current: Execution | None = None
        self._count = 0
        self._untold_ending: str | None = None
        self._bell, self._rope = os.pipe()
        os.set_blocking(self._rope, False)
        threading.Thread(target=self._serve, daemon=True).start()

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self._language.name, "cwd": self._folder}

    def submit(self, execution: Execution) -> None:
        self._waiting.append(execution)
        self._ring()

    def restart(self) -> None:
        self._wants_restart = True
        self._ring()

    def remove(self) -> None:
        self._is_removed = True
        os.close(self._rope)

    def _ring(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._rope, b"!")

    def _serve(self) -> None:
        while not self._is_removed:
            try:
                self._step()
            except Exception as error:  # noqa: BLE001
                # Such as for lack of memory. Without this thread, every later cell would wait for ever.
                self._stop("KernelDied", f"{error!r}; {STATE_IS_LOST}")
        self._stop("ContextRemoved", "the context was removed")
        for execution in self._waiting:
            execution.fail("ContextRemoved", "the context was removed")
            execution.end("never began")
        os.close(self._bell)

    def _step(self) -> None:
        # This is read first, so that no cell overtakes a restart that came before it.
        has_work = bool(self._waiting)
        if self._wants_restart:
            self._wants_restart, self._count, self._untold_ending = False, 0, None
            self._stop("ContextRestarted", "the context was restarted")
        if has_work and self._current is None:
            self._begin(self._waiting.popleft())
        else:
            self._wait()
            self._take_reports()
            self._keep_limits()

    def _begin(self, execution: Execution) -> None:
        host, caller = execution.host, execution.caller
        if host.has_hung_up() or execution.is_overdue():
            return execution.end("never began")
        if self._kernel and self._count == 0:
            changes = self._kernel.changes_for(caller)
            if any(READ_AT_START.match(name) for name in changes):
                self._drop_kernel()
        self._current = execution
        try:
            self._kernel = self._kernel or Kernel(self._language, self._folder, caller)
        except (OSError, ValueError) as error:
            cause = f"the context's process cannot start: {error}"
            return self._stop("KernelDied", cause)
        self._count += not execution.is_rehearsal
        self._kernel.run(execution.code, execution.env, caller, execution.is_rehearsal)
        host.send("started", self._count)
        if self._untold_ending:
            host.send("stderr", f"cinderbox: {self._untold_ending}\n")
            self._untold_ending = None

    def _wait(self) -> None:
        poll = select.poll()
        poll.register(self._bell, select.POLLIN)
        if self._kernel:
            self._kernel.watch(poll)
        deadline = min((it.deadline for it in list(self._waiting)), default=math.inf)
        if current := self._current:
            grace = GRACE if current.is_overdue() else 0
            deadline = min(deadline, current.deadline + grace)
            if current.was_interrupted:
                deadline = min(deadline, current.next_interrupt)
            if not current.host.is_gone:
                poll.register(current.host.descriptor, select.POLLIN)
        left = min(max(deadline - time.monotonic(), 0), MAX_WAIT)
        ready = dict(poll.poll(None if deadline == math.inf else left * 1000 + 1))
        if self._bell in ready:
            os.read(self._bell, 4096)

    def _take_reports(self) -> None:
        kernel = self._kernel
        if kernel is None:
            return
        kernel.flush()
        ending, reports = kernel.ending(), list(kernel.reports())
        # All that was written before a report is in the pipes by now. Between cells, output is dropped.
        for output in kernel.outputs:
            if (text := output.read()) and self._current:
                self._current.host.send(output.name, text)
        for report in reports:
            # A cell can write anything to its kernel's socket.
            with contextlib.suppress(TypeError, ValueError, AttributeError):
                self._take(report, kernel.cell_number)
        if ending and not reports:
            cause = f"the context's process {ending}; {STATE_IS_LOST}"
            if self._current is None or self._current.host.is_gone:
                self._untold_ending = cause
            self._stop("KernelDied", cause)

    def _take(self, report: dict[str, Any], cell_number: int) -> None:
        current = self._current
        if current is None:
            return
        if report.get("began") == cell_number:
            current.has_begun = True
        elif "result" in report:
            current.show(report["result"])
        elif "error" in report:
            current.fail(**report["error"])
        elif report.get("done") == cell_number:
            if status := report.get("status"):
                current.fail("CommandFailed", f"exit status {status}")
            self._current = None
            current.end()

    def _keep_limits(self) -> None:
        for execution in list(self._waiting):
            if execution.is_overdue() or execution.host.has_hung_up():
                self._waiting.remove(execution)
                execution.end("never began, because the context was busy")
        current, kernel = self._current, self._kernel
        if current is None or kernel is None:
            return
        is_unwanted = current.host.has_hung_up() or current.is_overdue()
        now = time.monotonic()
        if is_unwanted and current.has_begun and now >= current.next_interrupt:
            current.was_interrupted = True
            current.next_interrupt = now + INTERRUPT_INTERVAL
            kernel.interrupt()
        elif now >= current.deadline + GRACE:
            self._current = None
            self._drop_kernel()
            if current.host.is_gone:
                self._untold_ending = f"earlier code ran too long; {STATE_IS_LOST}"
            current.end(f"was killed because it went on; {STATE_IS_LOST}")

    def _stop(self, name: str, cause: str) -> None:
        """Ends the kernel, and any cell that it runs with this error."""
        self._drop_kernel()
        if self._current:
            self._current.fail(name, cause)
            self._current.end(f"then {cause}")
            self._current = None

    def _drop_kernel(self) -> None:
        if self._kernel:
            self._kernel.kill()
            self._kernel = None
