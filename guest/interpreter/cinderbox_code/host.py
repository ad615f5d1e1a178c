"""One connection of the host's. It brings one call as a line of JSON, and takes answers in the agent's frames.

Snapshots contain this program, so the host must understand every released version of it.
"""

from __future__ import annotations

import json
import os
import select
from typing import Any

VERSION = 1
CONTENTS_FRAME = b"\x04"
MAX_FRAME = 1 << 20
MAX_ANSWER = 16 << 20
# The host closes a connection long before its client has taken nothing for this long.
STALL_MS = 120_000


class Refusal(Exception):
    def __init__(self, message: str, is_not_found: bool = False) -> None:
        super().__init__(message)
        self.is_not_found = is_not_found


def encode(value: object) -> bytes:
    # Half of a surrogate pair is no text that the host could read.
    return json.dumps(value, ensure_ascii=False).encode(errors="replace") + b"\n"


class Host:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.is_gone = False

    def receive(self) -> Any:
        self.send("ready", VERSION)
        pieces = [b""]
        while not pieces[-1].endswith(b"\n"):
            if not self._wait(select.POLLIN, STALL_MS):
                raise TimeoutError
            pieces.append(os.read(self.descriptor, 1 << 16))
            if not pieces[-1]:
                raise EOFError
        return json.loads(b"".join(pieces))

    def send(self, kind: str, value: object) -> None:
        self.send_line(encode({kind: value}))

    def send_line(self, line: bytes) -> None:
        for start in range(0, len(line), MAX_FRAME):
            piece = line[start : start + MAX_FRAME]
            self._write(CONTENTS_FRAME + len(piece).to_bytes(4, "little") + piece)

    def has_hung_up(self) -> bool:
        """After its call, the host sends nothing but the end."""
        self.is_gone = self.is_gone or self._wait(select.POLLIN, 0)
        return self.is_gone

    def close(self) -> None:
        self.is_gone = True
        os.close(self.descriptor)

    def _write(self, rest: bytes) -> None:
        while rest and not self.is_gone:
            try:
                rest = rest[os.write(self.descriptor, rest) :]
            except BlockingIOError:
                self.is_gone = not self._wait(select.POLLOUT, STALL_MS)
            except OSError:
                self.is_gone = True

    def _wait(self, event: int, timeout_ms: int) -> bool:
        poll = select.poll()
        poll.register(self.descriptor, event)
        return bool(poll.poll(timeout_ms))
