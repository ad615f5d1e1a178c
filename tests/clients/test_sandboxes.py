import secrets
from datetime import timedelta

import e2b
import pytest
from e2b import SandboxQuery, SandboxState
from host import until
from serving import DOMAIN


def listed(sdk, **query):
    return [it.sandbox_id for it in sdk.list(SandboxQuery(**query)).next_items()]


def test_a_sandbox_has_the_sdks_defaults_and_ends_when_killed(sdk, create):
    box = create(metadata={"job": "größe"})
    info = box.get_info()
    assert (info.sandbox_id, info.state) == (box.sandbox_id, SandboxState.RUNNING)
    assert (info.template_id, info.metadata) == ("base", {"job": "größe"})
    assert (info.cpu_count, info.memory_mb) == (1, 512)
    assert abs(info.end_at - info.started_at - timedelta(seconds=300)).seconds <= 5
    assert box.sandbox_domain == DOMAIN
    assert box.is_running()
    running = box.commands.run("sleep 600", background=True)

    assert box.kill()
    assert not box.is_running()
    assert not box.kill()
    with pytest.raises(e2b.SandboxNotRunningException):
        running.wait()
    with pytest.raises(e2b.SandboxNotRunningException):
        box.commands.run("true")
    with pytest.raises(e2b.SandboxNotRunningException):
        box.files.read("/etc/passwd")
    for call in sdk.get_info, sdk.connect, sdk.pause, sdk.fork, sdk.create_snapshot:
        with pytest.raises(e2b.SandboxNotFoundException):
            call(box.sandbox_id)


def test_sandboxes_are_listed_by_metadata_in_pages(sdk, create):
    tag = {"a key&=": f"{secrets.token_hex(4)} 100%&=+ü"}
    ids = [create(metadata=tag | {"n": str(n)}).sandbox_id for n in range(3)]
    assert listed(sdk, metadata=tag | {"n": "1"}) == [ids[1]]
    assert listed(sdk, metadata=tag, state=[SandboxState.PAUSED]) == []
    paginator, pages = sdk.list(SandboxQuery(metadata=tag), limit=2), []
    while paginator.has_next:
        pages.append([info.sandbox_id for info in paginator.next_items()])
    assert pages == [[ids[2], ids[1]], [ids[0]]]
    oldest = sdk.list(SandboxQuery(metadata=tag), limit=1, order="asc").next_items()
    assert [info.sandbox_id for info in oldest] == [ids[0]]


def test_a_timeout_is_moved_and_ends_the_sandbox(sdk, create):
    box = create(timeout=100)

    def life():
        info = box.get_info()
        return (info.end_at - info.started_at).total_seconds()

    assert 95 <= life() < 200
    sdk.connect(box.sandbox_id, timeout=1000)
    assert life() >= 1000
    # Connecting never shortens it.
    box.connect(timeout=1)
    assert life() >= 1000
    box.set_timeout(1)
    until(lambda: not box.is_running())
    until(lambda: box.sandbox_id not in listed(sdk))


def test_a_paused_sandbox_resumes_with_its_processes(sdk, create):
    box = create(envs={"KEPT": "yes"})
    box.files.write("note", "kept")
    waiting = box.commands.run('read a; echo "got $a"', background=True, stdin=True)
    waiting.disconnect()
    assert box.pause()
    assert not box.pause()
    assert not box.is_running()
    assert box.get_info().state == SandboxState.PAUSED
    assert box.sandbox_id in listed(sdk, state=[SandboxState.PAUSED])

    resumed = sdk.connect(box.sandbox_id)
    assert resumed.get_info().state == SandboxState.RUNNING
    assert box.commands.run("cat note; echo $KEPT").stdout == "keptyes\n"
    again = resumed.commands.connect(waiting.pid)
    resumed.commands.send_stdin(waiting.pid, "it\n")
    assert again.wait().stdout == "got it\n"
    assert box.pause() and box.kill()
    assert box.sandbox_id not in listed(sdk)


def test_a_timeout_can_pause_until_traffic_comes_or_the_retention_ends(sdk, create):
    box = create(timeout=1, lifecycle={"on_timeout": "pause", "auto_resume": True})
    until(lambda: box.get_info().state == SandboxState.PAUSED)
    assert box.commands.run("echo awake").stdout == "awake\n"
    box.pause()
    box.set_paused_retention(1)
    until(lambda: box.sandbox_id not in listed(sdk))
    with pytest.raises(e2b.SandboxNotFoundException):
        box.connect()


def test_a_repeated_create_gives_the_same_sandbox(create):
    key = secrets.token_hex(8)
    assert (
        create(idempotency_key=key).sandbox_id == create(idempotency_key=key).sandbox_id
    )


def test_metrics_describe_the_guest(box):
    sample = box.get_metrics()[-1]
    assert sample.cpu_count == 1
    assert 0 < sample.mem_used < sample.mem_total <= 512 << 20
    assert sample.disk_used < sample.disk_total <= 4 << 30
    second = timedelta(seconds=1)
    assert box.get_metrics(start=sample.timestamp + 3600 * second) == []
    assert box.get_metrics(end=box.get_info().started_at - second) == []
    assert len(box.get_metrics(start=sample.timestamp, end=sample.timestamp)) == 1
    with pytest.raises(e2b.SandboxException, match="after its end"):
        box.get_metrics(start=sample.timestamp, end=sample.timestamp - second)


@pytest.mark.slow
def test_metrics_have_a_history_that_outlasts_a_pause(create):
    box = create()
    script = (
        "head -c 8M /dev/zero >big; sync; timeout 12 sh -c 'while :; do :; done' || :"
    )
    box.commands.run(script, timeout=0)
    box.pause()
    samples = box.get_metrics()
    assert len(samples) >= 2
    assert samples == sorted(samples, key=lambda it: it.timestamp)
    assert max(it.cpu_used_pct for it in samples) > 50
    assert samples[-1].disk_used >= 8 << 20
    assert box.connect().get_metrics()[:-1] == samples


def test_snapshots_and_forks_start_as_copies_and_then_differ(sdk, create, request):
    box = create()
    box.files.write("note", "saved")
    snapshot = box.create_snapshot()
    request.addfinalizer(lambda: sdk.delete_snapshot(snapshot.snapshot_id))
    box.files.write("note", "forked")
    forks = box.fork(count=2)
    for fork in forks:
        request.addfinalizer(fork.kill)
    forks[0].files.write("note", "own")
    restored = create(snapshot.snapshot_id)
    notes = [it.files.read("note") for it in [restored, box, *forks]]
    assert notes == ["saved", "forked", "own", "forked"]

    saved = [it.snapshot_id for it in box.list_snapshots().next_items()]
    assert saved == [snapshot.snapshot_id]
    assert sdk.delete_snapshot(snapshot.snapshot_id)
    assert not sdk.delete_snapshot(snapshot.snapshot_id)
    script = "echo $(id -un) $E2B_SANDBOX $E2B_SANDBOX_ID $E2B_TEMPLATE_ID"
    for copy, template in (restored, snapshot.snapshot_id), (forks[0], "base"):
        expected = f"user true {copy.sandbox_id} {template}\n"
        assert copy.commands.run(script).stdout == expected
    with pytest.raises(e2b.SandboxException, match=snapshot.snapshot_id):
        create(snapshot.snapshot_id)
