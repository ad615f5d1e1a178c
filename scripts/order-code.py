#!/usr/bin/env python3
"""Prints cli/start.ld: the functions that `cinderbox run` and `exec` call, for the linker to put side by side.

usage: scripts/on-kvm scripts/order-code.py >/tmp/start.ld && mv /tmp/start.ld cli/start.ld

It finds them by setting a breakpoint on every function.
"""

import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys

TRACEME, PEEKUSER, POKEUSER, CONT, SETOPTIONS = 0, 3, 6, 7, 0x4200
TRACE_THREADS = 0x8
WAIT_FOR_THREADS = 0x40000000
# The instruction pointer's place in `struct user`.
RIP = 128
BREAKPOINT = 0xCC

NAME = f"order-code-{os.getpid()}"
RUNS = [
    ["run", "echo"],
    ["run", "--from", NAME, "echo"],
    ["run", "--cold", "echo"],
    ["exec", NAME, "echo"],
]
HEADER = """\
/* Written by scripts/order-code.py. A start maps 64 KiB around each function that it calls, and unmaps them at its
   exit, so these lie together. A name that has gone, or is missing here, only costs time. */"""

ptrace = ctypes.CDLL(None).ptrace
ptrace.argtypes, ptrace.restype = [ctypes.c_long] * 4, ctypes.c_long


def rust_functions(binary: str) -> dict[int, str]:
    """The C library's are left out: they have no sections of their own, and a new process runs some before `exec`."""
    symbols = subprocess.check_output(["nm", binary], text=True)
    return {
        int(address, 16): name
        for address, name in re.findall(
            r"^(\w+) [tT] (_(?:ZN|R).*)", symbols, re.MULTILINE
        )
    }


def called(argv: list[str], functions: dict[int, str]) -> set[str]:
    pid = os.fork()
    if pid == 0:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        ptrace(TRACEME, 0, 0, 0)
        os.execv(argv[0], argv)
    os.waitpid(pid, 0)
    if ptrace(SETOPTIONS, pid, 0, TRACE_THREADS) != 0:
        sys.exit(
            "order-code: cannot trace a child here. Check kernel.yama.ptrace_scope."
        )
    memory, start = os.open(f"/proc/{pid}/mem", os.O_RDWR), min(functions)
    code = os.pread(memory, max(functions) + 1 - start, start)
    trapped = bytearray(code)
    for address in functions:
        trapped[address - start] = BREAKPOINT
    os.pwrite(memory, trapped, start)

    names: set[str] = set()
    ptrace(CONT, pid, 0, 0)
    while True:
        thread, status = os.waitpid(-1, WAIT_FOR_THREADS)
        if os.WIFSTOPPED(status):
            cause, address = os.WSTOPSIG(status), ptrace(PEEKUSER, thread, RIP, 0) - 1
            if cause == signal.SIGTRAP and address in functions:
                names.add(functions[address])
                os.pwrite(memory, bytes([code[address - start]]), address)
                ptrace(POKEUSER, thread, RIP, address)
            ptrace(
                CONT,
                thread,
                0,
                0 if cause in (signal.SIGTRAP, signal.SIGSTOP) else cause,
            )
        elif thread == pid:
            os.close(memory)
            return (
                names
                if status == 0
                else sys.exit(
                    f"order-code: {' '.join(argv)} failed. See its error above."
                )
            )


def pattern(symbol: str) -> str:
    """Leaves out the hashes, which change with the compiler, and the back references, which follow their lengths."""
    return (
        re.sub(r"17h[0-9a-f]{16}E.*", "17h*", symbol)
        if symbol.startswith("_ZN")
        else re.sub(r"(Cs|B)[0-9a-zA-Z]*_", r"\1*_", symbol)
    )


def main() -> None:
    binary = shutil.which("cinderbox") or sys.exit(
        "order-code: there is no cinderbox. Run this with scripts/on-kvm."
    )

    def cinderbox(*arguments: str) -> None:
        subprocess.run([binary, *arguments], check=True, stdout=subprocess.DEVNULL)

    functions = rust_functions(binary)
    names: set[str] = set()
    cinderbox("create", "--name", NAME, "--ttl", "1h")
    try:
        cinderbox("snapshot", "save", NAME, NAME)
        for run in RUNS:
            # The first two runs learn a working set.
            cinderbox(*run)
            cinderbox(*run)
            names |= called([binary, *run], functions)
    finally:
        cinderbox("rm", "--force", NAME)
        subprocess.run([binary, "snapshot", "rm", NAME], check=False, stdout=sys.stderr)
    sections = [f"  .text.*{name}" for name in sorted(set(map(pattern, names)))]
    print(
        HEADER,
        "SECTIONS { .text.start : { *(",
        *sections,
        ") } } INSERT BEFORE .text;",
        sep="\n",
    )


if __name__ == "__main__":
    main()
