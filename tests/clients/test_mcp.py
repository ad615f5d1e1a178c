"""`cinderbox mcp` and the official client. tests/e2e/mcp.rs has the ways in which the server ends."""

import base64
import os
import random
import re
from types import SimpleNamespace

import pytest
from anyio.from_thread import start_blocking_portal
from host import LAUNCHER, TIMEOUT, free_ports, until
from mcp import Client, MCPError, StdioServerParameters

# Two web servers, which end with cinderbox. It may reach the first.
SCRIPT = """
for port in $2 $3; do setpriv --pdeathsig TERM busybox httpd -f -p 127.0.0.1:$port -h "$1" & done
exec cinderbox mcp --workspace "$1" --allow host.cinderbox.internal:$2 -e GIVEN=yes
"""


@pytest.fixture(scope="module")
def mcp(tmp_path_factory):
    workspace, ports = tmp_path_factory.mktemp("workspace"), free_ports(2)
    (workspace / "index.html").write_text("hello")
    words = [*LAUNCHER, "bash", "-c", SCRIPT, "-", str(workspace), *map(str, ports)]
    server = StdioServerParameters(
        command=words[0], args=words[1:], env=dict(os.environ)
    )
    client = Client(server, read_timeout_seconds=TIMEOUT)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(client):

        def start(tool, **arguments):
            return portal.start_task_soon(client.call_tool, tool, arguments)

        def texts(tool, is_error, arguments):
            result = start(tool, **arguments).result()
            assert result.is_error == is_error, result.content
            return [block.text for block in result.content]

        yield SimpleNamespace(
            tools=portal.call(client.list_tools).tools,
            start=start,
            ok=lambda tool, **arguments: texts(tool, False, arguments),
            error=lambda tool, **arguments: "\n".join(texts(tool, True, arguments)),
            workspace=workspace,
            ports=ports,
        )


def stdout(mcp, command, **options):
    status, *streams = mcp.ok("run", command=command, **options)
    assert status == "exit status 0", streams
    return "".join(streams).removeprefix("stdout:\n")


def test_the_tools_are_described_and_wrong_calls_explained(mcp):
    schemas = {tool.name: tool.input_schema for tool in mcp.tools}
    files = ["read_file", "write_file", "edit_file", "list_files"]
    assert list(schemas) == [
        "run",
        "run_code",
        *files,
        "checkpoint",
        "roll_back",
        "reset",
    ]
    assert schemas["run"]["required"] == ["command"]
    assert "`cmd`" in mcp.error("run", cmd="true")
    assert "above 0" in mcp.error("run", command="true", timeout=-1)
    assert "/missing" in mcp.error("run", command="true", folder="/missing")
    with pytest.raises(MCPError, match="no tool apply"):
        mcp.start("apply").result()


def test_a_command_gets_its_input_and_gives_its_status_and_streams(mcp):
    script = "cat; echo $PWD $GIVEN >&2; exit 3"
    result = mcp.ok("run", command=script, stdin="größe", folder="/tmp")
    assert result == ["exit status 3", "stdout:\ngröße", "stderr:\n/tmp yes\n"]
    assert stdout(mcp, "cat; cat index.html") == "hello"
    assert stdout(mcp, "head -c 1", stdin="x" * 2_000_000) == "x"


@pytest.mark.slow
def test_code_keeps_its_state_and_shows_its_images(mcp):
    assert mcp.ok("run_code", code="x = 1") == ["the code ran, and showed nothing"]
    cell = "import os; print(os.getcwd(), os.environ['GIVEN']); x + 1"
    assert mcp.ok("run_code", code=cell) == [
        "stdout:\n/workspace yes\n",
        "result:\n2\n",
    ]
    assert mcp.ok("run_code", code="echo $0", language="bash") == ["stdout:\nbash\n"]
    png = b"\x89PNG\r\n\x1a\n"
    cell = f"for it in {png}, b'no': display({{'image/png': it}}, raw=True)"
    image, note = mcp.start("run_code", code=cell).result().content
    assert (image.mime_type, base64.b64decode(image.data)) == ("image/png", png)
    assert "left out: 1" in note.text
    assert "bytes were cut" in mcp.ok("run_code", code="print('x' * 99_999)")[0]
    cell = "import socket; socket.gethostbyname('denied.test')"
    assert "network:\ndenied denied.test" in mcp.error("run_code", code=cell)
    assert "time limit" in mcp.error("run_code", code="while 1: pass", timeout=2)
    assert mcp.ok("run_code", code="x") == ["result:\n1\n"]
    assert "NameError" in mcp.error("run_code", code="x", restart=True)
    assert "use one of python" in mcp.error("run_code", code="x", language="cobol")


@pytest.mark.slow
def test_code_is_interrupted_when_cancelled_and_killed_when_it_goes_on(mcp):
    call = mcp.start(
        "run_code", code="y = 1; open('/tmp/on', 'w')\nwhile 1: pass", timeout=9999
    )
    until(lambda: mcp.ok("run", command="rm /tmp/on") == ["exit status 0"])
    call.cancel()
    assert mcp.ok("run_code", code="y") == ["result:\n1\n"]
    deaf = "import signal; signal.signal(2, signal.SIG_IGN)\nwhile 1: pass"
    assert "lost its state" in mcp.error("run_code", code=deaf, timeout=5)
    assert "NameError" in mcp.error("run_code", code="y")


def test_a_denial_is_told_apart_from_the_streams(mcp):
    script = "getent hosts denied.test; printf out; printf err >&2"
    *streams, network = mcp.ok("run", command=script)
    assert streams == ["exit status 0", "stdout:\nout", "stderr:\nerr"]
    assert network.startswith("network:\ndenied denied.test: no rule allows it\n")
    quiet = mcp.start("run", command="getent hosts denied.test; printf out").result()
    assert [block.text for block in quiet.content] == ["exit status 0", "stdout:\nout"]
    assert quiet.structured_content["network"] == network.removeprefix("network:\n")
    assert mcp.ok("run", command="false") == ["exit status 1"]


def test_long_output_is_cut_with_a_note(mcp):
    whole = "".join(f"{n}\n" for n in range(1, 200_001))
    note = rf"\n\[(\d+) of {len(whole)} bytes were cut here; .*\]\n"
    head, cut, tail = re.split(note, stdout(mcp, "seq 200000"))
    assert whole.startswith(head) and whole.endswith(tail)
    assert len(head) == len(tail) == (len(whole) - int(cut)) / 2 == 12 * 1024


def test_a_timeout_or_a_cancellation_kills_all_that_a_command_started(mcp):
    script = "echo begun; setsid sleep 601 & sleep 601"

    def sleepers():
        return int(stdout(mcp, "pgrep -cxf 'sleep 601' || true"))

    error = mcp.error("run", command=script, timeout=5)
    assert "time limit of 5s" in error and "begun" in error
    assert sleepers() == 0
    call = mcp.start("run", command=f"{script}; touch /tmp/late", timeout=600)
    until(lambda: sleepers() == 2)
    call.cancel()
    until(lambda: sleepers() == 0)
    assert stdout(mcp, "ls /tmp") == ""


def test_text_is_written_listed_and_read_in_pieces(mcp):
    text = "a" + "ö" * 30_000
    [wrote] = mcp.ok("write_file", path="new/long", content=text)
    assert wrote == "wrote 60001 bytes to /workspace/new/long"
    first, note = mcp.ok("read_file", path="new/long")
    offset = int(re.search(r"offset (\d+)", note)[1])
    assert [
        first + it for it in mcp.ok("read_file", path="new/long", offset=offset)
    ] == [text]
    assert "only 60001" in mcp.error("read_file", path="new/long", offset=70_000)
    stdout(mcp, "ln -s long link; mkdir sub; touch $'sub/a\\nb'", folder="new")
    lines = [
        "/workspace/new:",
        "link -> long",
        "long (60001 bytes)",
        "sub/",
        r"sub/a\nb (0 bytes)",
    ]
    assert mcp.ok("list_files", path="new", depth=2)[0].splitlines() == lines
    assert "missing" in mcp.error("read_file", path="missing")
    assert "/workspace/new" in mcp.error("read_file", path="new")


def test_an_edit_changes_one_part_and_keeps_every_other_byte(mcp):
    stdout(mcp, r"printf 'a\r\nb\r\n\xff b\r\n' >edited; chmod 751 edited")
    edit = {"path": "edited", "new_text": "c"}
    assert "2 times" in mcp.error("edit_file", old_text="b", **edit)
    assert "not in the file" in mcp.error("edit_file", old_text="z", **edit)
    assert "empty" in mcp.error("edit_file", old_text="", **edit)
    changed = mcp.ok("edit_file", path="edited", old_text="a\nb", new_text="b\n\nb")
    assert changed == ["changed 1 place in /workspace/edited"]
    mcp.ok("edit_file", old_text="b", replace_all=True, **edit)
    check = r"printf 'c\r\n\r\nc\r\n\xff c\r\n' | cmp - edited; stat -c %a edited"
    assert stdout(mcp, check) == "751\n"
    assert "missing" in mcp.error(
        "edit_file", **edit | {"path": "missing"}, old_text="a"
    )


def test_binary_files_travel_as_base64_or_as_images(mcp):
    def write(path, data):
        encoded = base64.b64encode(data).decode()
        mcp.ok("write_file", path=path, content=encoded, encoding="base64")
        return encoded

    data = random.Random(1).randbytes(5000)
    encoded = write("data", data)
    assert "not base64" in mcp.error(
        "write_file", path="data", content="!", encoding="base64"
    )
    assert mcp.ok("read_file", path="data", encoding="base64") == [encoded]
    assert "binary" in mcp.error("read_file", path="data")
    write("latin-1", b"caf\xe9")
    text, note = mcp.ok("read_file", path="latin-1")
    assert text == "caf\ufffd" and "not UTF-8" in note
    encoded = write("plot", b"\x89PNG\r\n\x1a\n" + data * 20)
    [image] = mcp.start("read_file", path="plot").result().content
    assert (image.mime_type, image.data) == ("image/png", encoded)


def test_a_roll_back_restores_files_and_processes_under_the_same_policy(mcp):
    script = "echo saved >index.html; sleep 602 >/dev/null 2>&1 & hostname"
    name = stdout(mcp, script)
    mcp.ok("checkpoint", name="good")
    assert '["good"]' in mcp.error("roll_back", name="other")
    for _ in range(2):
        stdout(mcp, "echo spoilt >index.html; pkill -x sleep")
        mcp.ok("roll_back", name="good")
        script = "hostname; cat index.html; pgrep -cx sleep; echo $GIVEN"
        assert stdout(mcp, script) == f"{name}saved\n1\nyes\n"
    fetches = [
        f"curl -s host.cinderbox.internal:{it} || echo ' no'" for it in mcp.ports
    ]
    assert stdout(mcp, "; ".join(fetches)) == "hello no\n"
    assert [file.read_text() for file in mcp.workspace.iterdir()] == ["hello"]


def test_a_dead_sandbox_says_so_until_a_roll_back_or_a_reset(mcp):
    crash = "python3 -c 'import ctypes; ctypes.CDLL(None).reboot(0x1234567)'"
    mcp.ok("write_file", path="index.html", content="changed")
    mcp.ok("checkpoint", name="alive")
    assert "`reset`" in mcp.error("run", command=crash)
    mcp.ok("roll_back", name="alive")
    assert mcp.ok("read_file", path="index.html") == ["changed"]
    assert "`reset`" in mcp.error("run", command=crash)
    for error in mcp.error("list_files"), mcp.error("checkpoint", name="alive"):
        assert "is dead" in error and "`reset`" in error
        assert "cinderbox logs" not in error
    mcp.ok("reset")
    assert mcp.ok("read_file", path="index.html") == ["hello"]


def test_checkpoints_are_limited_and_sh_stands_in_for_bash(mcp):
    stdout(mcp, "mv /bin/bash /bin/away")
    assert stdout(mcp, "echo $0; mv /bin/away /bin/bash") == "/bin/sh\n"
    results = [mcp.start("checkpoint", name=str(n)).result() for n in range(17)]
    assert "16 checkpoints" in results[-1].content[0].text
    mcp.ok("checkpoint", name="0")
