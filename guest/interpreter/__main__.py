"""Runs the interpreter's `server`, or the `kernel` of a Python context."""

import sys

if sys.argv.pop() == "server":
    from cinderbox_code.server import main
else:
    from cinderbox_code.python_kernel import main

main()
