"""The code interpreter, which runs in the guest and needs only Python's standard library.

One server, as root, takes the host's calls. Each context has a kernel: a process of the sandbox's user that runs cells.
"""
