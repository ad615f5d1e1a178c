"""Pauses, resumes and snapshots that keep the disk and not the memory."""

import e2b
import httpx
import pytest
from e2b import Sandbox
from e2b_code_interpreter import Sandbox as Interpreter
from host import TIMEOUT, until

PATIENT = {"request_timeout": TIMEOUT}


def boot_id(box):
    return box.files.read("/proc/sys/kernel/random/boot_id")


def pause_mode(server, box):
    """The SDK does not pass this field on."""
    url, headers = f"{server.url}/sandboxes/{box.sandbox_id}", {"X-API-Key": server.key}
    return httpx.get(url, headers=headers, timeout=TIMEOUT).json().get("pauseMode")


def test_a_pause_without_memory_keeps_unsynced_files_and_no_process(server):
    with Sandbox.create(envs={"KEPT": "yes"}) as box:
        before = boot_id(box)
        box.files.write("note", "kept", metadata={"a": "b"})
        box.commands.run("sleep 600", background=True).disconnect()
        assert box.pause(mode="filesystem", **PATIENT)
        assert (box.is_running(), pause_mode(server, box)) == (False, "filesystem")

        box.connect(**PATIENT)
        assert boot_id(box) != before
        assert box.commands.list() == []
        script = "echo $(cat note) $KEPT $HOSTNAME"
        assert box.commands.run(script).stdout == f"kept yes {box.sandbox_id}\n"
        assert box.files.get_info("note").metadata == {"a": "b"}


@pytest.mark.slow
def test_a_disk_stays_whole_over_reboots_pauses_and_forks(server):
    change = """mkdir -p d$N /var/lib/docker/d; head -c 3M /dev/urandom >d$N/big
        for i in $(seq 40); do echo $RANDOM >d$N/$i; done
        echo $N >>/etc/motd; echo $N >>/var/lib/docker/d/f; rm -f /etc/issue d$((N - 1))/big
        test $N != 0 || mv /usr/share/misc /usr/share/moved"""
    state = """find /root /var/lib/docker /etc/motd /etc/issue* /usr/share/m[io]* -type f |
        sort | xargs md5sum; dmesg | grep -i 'ext4-fs error'; :"""
    with Sandbox.create() as box:

        def look(sandbox):
            return sandbox.commands.run(state, user="root").stdout

        steps = [("filesystem", "restore"), ("full", "restore"), ("full", "reboot")]
        for n, (mode, on_resume) in enumerate(steps):
            box.commands.run(change, user="root", envs={"N": str(n)})
            files, before = look(box), boot_id(box)
            box.pause(mode=mode, strict=True, **PATIENT)
            box.connect(on_resume=on_resume, **PATIENT)
            assert look(box) == files
            assert (boot_id(box) == before) == (n == 1)
        [fork] = box.fork(**PATIENT)
        with fork:
            assert look(fork) == files


@pytest.mark.slow
def test_a_snapshot_without_memory_boots_and_its_sandbox_goes_on(server, request):
    with Sandbox.create() as box:
        box.files.write("note", "saved")
        running = box.commands.run("sleep 600", background=True, timeout=0)
        saved = box.create_snapshot(mode="filesystem", **PATIENT).snapshot_id
        request.addfinalizer(lambda: Sandbox.delete_snapshot(saved))
        assert [it.pid for it in box.commands.list()] == [running.pid]
        with Sandbox.create(saved, **PATIENT) as copy:
            assert (copy.files.read("note"), copy.commands.list()) == ("saved", [])
            assert boot_id(copy) != boot_id(box)


@pytest.mark.slow
def test_a_timeout_can_pause_without_memory(server):
    lifecycle = {"on_timeout": {"action": "pause", "mode": "filesystem"}}
    with Sandbox.create(lifecycle=lifecycle) as box:
        before = boot_id(box)
        box.set_timeout(1)
        until(lambda: pause_mode(server, box) == "filesystem", TIMEOUT)
        assert boot_id(box.connect(**PATIENT)) != before


@pytest.mark.slow
def test_traffic_does_not_resume_a_sandbox_that_has_lost_its_memory(server):
    with Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as box:
        box.pause(mode="filesystem", **PATIENT)
        with pytest.raises(e2b.SandboxNotRunningException):
            box.commands.run("true")
        assert pause_mode(server, box) == "filesystem"


@pytest.mark.slow
def test_code_runs_again_after_a_boot_and_has_lost_its_state(server):
    with Interpreter.create(**PATIENT) as box:
        box.run_code("lost = 1", **PATIENT)
        box.pause(mode="filesystem", **PATIENT)
        box.connect(**PATIENT)
        code = "import os; 'lost' in globals(), os.environ['E2B_SANDBOX_ID']"
        assert box.run_code(code, **PATIENT).text == repr((False, box.sandbox_id))
