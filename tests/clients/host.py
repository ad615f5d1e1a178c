"""Starts programs where KVM works, through the launcher that scripts/test-clients made."""

import contextlib
import json
import os
import socket
import time

LAUNCHER = json.loads(os.environ["LAUNCHER"])
EMULATED = LAUNCHER[0].endswith("emulator/host")
# Seconds. Only a failing test waits for this long.
TIMEOUT = 240


def listening(port):
    """The launcher for a server, and where it must listen to be found at 127.0.0.1:port."""
    if EMULATED:
        return [LAUNCHER[0], "--forward", str(port), *LAUNCHER[1:]], f"10.0.2.15:{port}"
    return LAUNCHER, f"127.0.0.1:{port}"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


def until(condition, timeout=60):
    """Waits for a true result, and returns it."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)
    return result
