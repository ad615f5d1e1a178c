"""Starts the interpreter's server, unless it runs. Its arguments are a folder, and each file's name and text.

The server gets its socket ready made, so that calls can queue while it loads.
"""

import fcntl
import os
import socket
import subprocess
import sys

MIN_PYTHON = (3, 9)


def install(folder: str, names: "list[str]", texts: "list[str]") -> None:
    os.umask(0o022)
    os.makedirs(folder, exist_ok=True)
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    path = os.path.join(folder, "socket")
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    if listener.connect_ex(path) == 0:
        return
    for name, text in zip(names, texts):
        os.makedirs(os.path.dirname(os.path.join(folder, name)), exist_ok=True)
        with open(os.path.join(folder, name), "wb") as file:
            file.write(os.fsencode(text))
    if os.path.lexists(path):
        os.remove(path)
    # The server runs code as any user, so only root may call it.
    os.fchmod(listener.fileno(), 0o600)
    listener.bind(path)
    subprocess.Popen(
        [sys.executable, "-I", folder, "server"],
        stdin=listener.fileno(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


if sys.version_info < MIN_PYTHON:
    sys.exit("its python3 is " + sys.version.split()[0])
install(sys.argv[1], sys.argv[2::2], sys.argv[3::2])
