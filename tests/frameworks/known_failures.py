"""The suites' tests that fail, each with words of its failure and the reason. docs/frameworks.md lists the same."""

NO_PERMISSION_ERROR = "Expected exception PermissionError but no exception was raised"
AS_ROOT = NO_PERMISSION_ERROR, "inspect-sandboxes reads and writes files as root"
NO_USER = (
    "unexpected keyword argument 'user'",
    "the file calls of inspect-sandboxes take no user",
)

KNOWN_FAILURES = {
    "test_inspect.py::test_read_file_not_allowed": AS_ROOT,
    "test_inspect.py::test_write_binary_file_without_permissions": AS_ROOT,
    "test_inspect.py::test_write_text_file_without_permissions": AS_ROOT,
    "test_inspect.py::test_read_file_as_user": NO_USER,
    "test_inspect.py::test_write_file_as_user": NO_USER,
    "test_inspect.py::test_exec_permission_error": (
        NO_PERMISSION_ERROR,
        "inspect-sandboxes hands on the shell's exit code 126",
    ),
    "test_inspect.py::test_exec_timeout_not_raised_on_fast_signal_death": (
        "Expected exit 143 from self-SIGTERM, got -1",
        "in E2B's protocol a signal is the exit code -1",
    ),
    "test_inspect.py::test_exec_as_nonexistent_user": (
        'there is no user "nonexistent"',
        "the server refuses an unknown user, and inspect-sandboxes hands on the SDK's exception",
    ),
    "test_inspect.py::test_exec_large_command": (
        "argument list too long",
        "the SDK gives bash the command as one argument, which Linux limits to 128 KiB",
    ),
}
