"""The process that holds a context's state, as the server sees it. Nothing here waits for it but `kill`."""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import threading
from collections.abc import Iterator
from typing import Any

from .caller import Caller, look_up
from .languages import Cell, Language

READ_SIZE = 1 << 16
# That empties a pipe, even one that a program has enlarged.
MAX_READS = 16


class Output:
    def __init__(self, name: str) -> None:
        self.name = name
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read(self) -> str:
        pieces: list[bytes] = []
        with contextlib.suppress(BlockingIOError):
            while len(pieces) < MAX_READS and (
                not pieces or len(pieces[-1]) == READ_SIZE
            ):
                pieces.append(os.read(self.reader, READ_SIZE))
        return self._decoder.decode(b"".join(pieces))

    def close(self) -> None:
        os.close(self.reader)
        os.close(self.writer)


def readable_at_exit(pid: int) -> int:
    """As `os.pidfd_open`, which conda's Python lacks."""
    reader, writer = os.pipe()

    def wait() -> None:
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        os.close(writer)

    threading.Thread(target=wait, daemon=True).start()
    return reader


class Kernel:
    def __init__(self, language: Language, folder: str, caller: Caller) -> None:
        self._language, self.env, self._sandbox = language, caller.env, caller.sandbox
        self._unsent, self._unread = bytearray(language.preamble()), bytearray()
        self._is_listening = True
        self.cell_number = 0
        with contextlib.ExitStack() as resources:
            # The writing ends stay open here, so a pipe never reads as ended.
            self.outputs = [
                resources.enter_context(contextlib.closing(Output(name)))
                for name in ("stdout", "stderr")
            ]
            ours, theirs = socket.socketpair()
            self._socket = resources.enter_context(ours)
            with theirs:
                self._process = self._start(theirs, folder, caller)
            self._exit = readable_at_exit(self._process.pid)
            resources.callback(os.close, self._exit)
            self._resources = resources.pop_all()
        self._socket.setblocking(False)

    def _start(
        self, channel: socket.socket, folder: str, caller: Caller
    ) -> subprocess.Popen[bytes]:
        uid, gid, groups, _ = look_up(caller.user)
        for output in self.outputs:
            # Programs open them anew as /dev/stdout and /dev/stderr.
            os.fchown(output.writer, uid, gid)
        return subprocess.Popen(
            self._language.command(),
            stdin=channel.fileno(),
            stdout=self.outputs[0].writer,
            stderr=self.outputs[1].writer,
            cwd=folder,
            env=caller.env,
            user=uid,
            group=gid,
            extra_groups=groups if os.geteuid() == 0 else None,
            start_new_session=True,
        )

    def run(
        self, code: str, env: dict[str, str], caller: Caller, is_rehearsal: bool
    ) -> None:
        changes = self.changes_for(caller)
        reseeds = caller.sandbox != self._sandbox
        self.env, self._sandbox = caller.env, caller.sandbox
        self.cell_number += 1
        cell = Cell(self.cell_number, code, changes, env, reseeds, is_rehearsal)
        self._unsent += self._language.spell(cell)
        self.flush()

    def changes_for(self, caller: Caller) -> dict[str, str | None]:
        """A sandbox from a snapshot may have other variables than the one that was saved."""
        names = {name for name, _ in self.env.items() ^ caller.env.items()}
        return {name: caller.env.get(name) for name in names}

    def watch(self, poll: select.poll) -> None:
        for descriptor in (self._exit, *(output.reader for output in self.outputs)):
            poll.register(descriptor, select.POLLIN)
        if self._is_listening:
            writing = select.POLLOUT if self._unsent else 0
            poll.register(self._socket, select.POLLIN | writing)

    def flush(self) -> None:
        if self._unsent:
            with contextlib.suppress(OSError):
                del self._unsent[: self._socket.send(self._unsent)]

    def reports(self) -> Iterator[dict[str, Any]]:
        """An interrupt may cut one short, so each begins on a new line."""
        try:
            piece = self._socket.recv(READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            piece = b""
        self._is_listening = bool(piece)
        self._unread += piece
        if b"\n" in piece:
            *lines, self._unread = self._unread.split(b"\n")
            for line in filter(None, lines):
                try:
                    report = json.loads(line)
                except (ValueError, RecursionError):
                    continue
                if isinstance(report, dict):
                    yield report

    def ending(self) -> str | None:
        status = self._process.poll()
        if status is None:
            return None
        if status == -signal.SIGKILL:
            return "was killed, perhaps for lack of memory"
        return (
            f"exited with status {status}" if status >= 0 else f"got signal {-status}"
        )

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, signal.SIGINT)

    def kill(self) -> None:
        """Also kills what it has left in the background, unless that has a process group of its own."""
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._resources.close()
