"""What a client learns when a sandbox ends under its call."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import e2b
import httpx
import pytest
from e2b import Sandbox, SandboxState
from host import TIMEOUT

REBOOT = "import ctypes; ctypes.CDLL(None).reboot(0x1234567)"


def crash(box):
    with contextlib.suppress(e2b.SandboxNotRunningException):
        box.commands.run(f"python3 -c '{REBOOT}'", user="root")


ENDINGS = {
    "kill": Sandbox.kill,
    "timeout": lambda box: box.set_timeout(1),
    "pause": Sandbox.pause,
    "crash": crash,
}


def end_under_a_command(ending, **options):
    with Sandbox.create(**options) as box, ThreadPoolExecutor() as threads:
        waiting = threads.submit(box.commands.run("sleep 600", background=True).wait)
        ENDINGS[ending](box)
        with pytest.raises(e2b.SandboxNotRunningException):
            waiting.result()
        return box.get_info().state if ending == "pause" else None


def test_a_command_learns_at_once_that_its_sandbox_was_killed(server):
    end_under_a_command("kill")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_command_learns_of_each_kind_of_ending_every_time(server, ending):
    for _ in range(8):
        end_under_a_command(ending)


@pytest.mark.slow
def test_a_command_that_a_pause_cuts_off_does_not_resume_its_sandbox(server):
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    assert end_under_a_command("pause", lifecycle=lifecycle) == SandboxState.PAUSED


@pytest.mark.slow
def test_an_upload_learns_that_its_sandbox_was_killed(server):
    with Sandbox.create() as box, ThreadPoolExecutor() as threads:
        begun, killed = threading.Event(), threading.Event()

        def pieces():
            yield bytes(8 << 20)
            begun.set()
            killed.wait(TIMEOUT)
            yield b"end"

        headers = box.connection_config.sandbox_headers
        url = f"{server.url}/files?path=f"
        upload = threads.submit(
            httpx.post, url, headers=headers, content=pieces(), timeout=TIMEOUT
        )
        assert begun.wait(TIMEOUT)
        box.kill()
        killed.set()
        reply = upload.result()
        assert (reply.status_code, "was not found" in reply.text) == (502, True)
