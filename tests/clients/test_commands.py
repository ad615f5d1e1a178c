import e2b
import pytest
from blocking import is_async
from e2b import CommandExitException, PtySize
from host import until


def pids(box):
    return [process.pid for process in box.commands.list()]


def test_a_command_has_the_sdks_defaults_or_its_own_settings(box):
    script = 'echo "$(id -un) $PWD $HOME $FROM_CREATE $BOTH"'
    assert box.commands.run(script).stdout == "user /home/user /home/user 1 create\n"
    own = box.commands.run(script, user="root", cwd="/tmp", envs={"BOTH": "a b=$c"})
    assert own.stdout == "root /tmp /root 1 a b=$c\n"
    assert box.commands.run("echo $0", shell=["/bin/sh", "-c"]).stdout == "/bin/sh\n"


def test_output_arrives_whole_and_apart(box):
    out, err = [], []
    result = box.commands.run(
        "seq 50000; echo größe >&2", on_stdout=out.append, on_stderr=err.append
    )
    assert result.stdout == "".join(out) == "".join(f"{n}\n" for n in range(1, 50001))
    assert result.stderr == "".join(err) == "größe\n"
    assert (result.exit_code, result.error) == (0, None)


def test_failures_raise(box):
    with pytest.raises(CommandExitException) as failure:
        box.commands.run("echo out; echo err >&2; exit 3")
    result = failure.value
    assert (result.exit_code, result.stdout, result.stderr) == (3, "out\n", "err\n")
    with pytest.raises(e2b.InvalidArgumentException, match="/missing"):
        box.commands.run("true", cwd="/missing")
    with pytest.raises(
        (e2b.SandboxException, e2b.AuthenticationException), match="nemo"
    ):
        box.commands.run("true", user="nemo")


def test_a_command_past_its_timeout_raises(box):
    with pytest.raises(e2b.TimeoutException):
        box.commands.run("sleep 600", timeout=1)
    assert box.commands.run("echo on").stdout == "on\n"


def test_a_background_command_is_listed_and_killed(box):
    handle = box.commands.run("sleep 601", background=True, envs={"A": "b"}, cwd="/tmp")
    [listed] = [it for it in box.commands.list() if it.pid == handle.pid]
    assert (listed.cmd, listed.args[-1]) == ("/bin/bash", "sleep 601")
    assert (listed.envs["A"], listed.cwd) == ("b", "/tmp")
    assert handle.kill()
    with pytest.raises(CommandExitException):
        handle.wait()
    assert handle.pid not in pids(box)
    assert not box.commands.kill(handle.pid)


def test_a_pid_is_the_guests_own_and_takes_its_signals(box, folder):
    script = f"trap 'echo caught; exit 7' TERM; touch {folder}/ready; sleep 600 & wait"
    handle = box.commands.run(script, background=True)
    until(lambda: box.files.exists(f"{folder}/ready"))
    box.commands.run(f"kill -TERM {handle.pid}")
    with pytest.raises(CommandExitException) as ending:
        handle.wait()
    assert (ending.value.stdout, ending.value.exit_code) == ("caught\n", 7)


def test_stdin_is_sent_and_closed(box):
    assert box.commands.run("cat").stdout == ""
    handle = box.commands.run("cat", background=True, stdin=True)
    handle.send_stdin("one ")
    box.commands.send_stdin(handle.pid, b"two ")
    if is_async(box):
        stream = box.commands.stream_input(handle.pid)
        stream.send("three ")
        stream.send(b"four")
        stream.close()
    else:
        box.commands.stream_input(handle.pid, ["three ", b"four"])
    handle.close_stdin()
    assert handle.wait().stdout == "one two three four"


def test_another_client_reattaches_to_a_command(sdk, box):
    handle = box.commands.run('read a; echo "got $a"', background=True, stdin=True)
    handle.disconnect()
    other = sdk.connect(box.sandbox_id)
    again = other.commands.connect(handle.pid)
    other.commands.send_stdin(handle.pid, "it\n")
    assert again.wait().stdout == "got it\n"
    with pytest.raises(e2b.NotFoundException):
        other.commands.connect(999999)


def test_a_terminal_is_typed_into_resized_and_reattached(box, folder):
    screen = bytearray()
    on_data = {"on_data": screen.extend} if is_async(box) else {}
    on_pty = {} if is_async(box) else {"on_pty": screen.extend}
    terminal = box.pty.create(PtySize(rows=24, cols=80), cwd=folder, **on_data)
    box.pty.send_stdin(terminal.pid, b"echo $(stty size) $TERM >draft; mv draft size\n")
    until(lambda: box.files.exists(f"{folder}/size"))
    assert box.files.read(f"{folder}/size") == "24 80 xterm-256color\n"
    terminal.disconnect()
    terminal = box.pty.connect(terminal.pid, **on_data)
    box.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    assert terminal.wait(**on_pty).exit_code == 0
    assert b"30 100\r\n" in screen

    doomed = box.pty.create(PtySize(rows=24, cols=80), **on_data)
    assert box.pty.kill(doomed.pid)
    with pytest.raises(CommandExitException):
        doomed.wait()
    assert not box.pty.kill(doomed.pid)


def test_only_the_timeout_of_run_kills_and_two_clients_follow(box):
    doomed = box.commands.run("sleep 602", background=True, timeout=3)
    doomed.disconnect()
    until(lambda: doomed.pid not in pids(box))

    first = box.commands.run("cat", background=True, stdin=True, timeout=0)
    with pytest.raises(e2b.TimeoutException):
        box.commands.connect(first.pid, timeout=2).wait()
    second = box.commands.connect(first.pid)
    first.send_stdin("both")
    first.close_stdin()
    assert first.wait().stdout == second.wait().stdout == "both"


def test_a_folder_starts_at_the_users_home(box):
    assert box.commands.run("echo $PWD $USER", user="root").stdout == "/root root\n"
    assert box.commands.run("pwd", cwd="~/..").stdout == "/home\n"
