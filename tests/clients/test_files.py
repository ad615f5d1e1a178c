import hashlib
import io
import random
from datetime import UTC, datetime, timedelta

import e2b
import pytest
from blocking import finish, is_async
from e2b import FilesystemEventType as Change
from e2b import FileType
from host import until

DATA = random.Random(1).randbytes(300_000)


def test_text_is_written_and_read_relative_to_the_home(box):
    path = "new folder/größe & 100%.txt"
    box.files.write(path, "a longer text that is replaced")
    info = box.files.write(path, "größe\r\n")
    assert (info.name, info.type) == ("größe & 100%.txt", FileType.FILE)
    assert info.path == f"/home/user/{path}"
    assert box.files.read(info.path) == box.files.read(f"~/{path}") == "größe\r\n"
    assert box.files.get_info("new folder").owner == "user"


def test_bytes_arrive_whole_in_every_encoding(box, folder):
    box.files.write(f"{folder}/form", DATA)
    box.files.write(f"{folder}/stream", io.BytesIO(DATA))
    box.files.write(f"{folder}/gzip", DATA, gzip=True)
    sums = box.commands.run("sha256sum form stream gzip", cwd=folder).stdout
    assert sums.split()[::2] == [hashlib.sha256(DATA).hexdigest()] * 3
    assert box.files.read(f"{folder}/form", format="bytes") == DATA
    assert box.files.read(f"{folder}/form", format="bytes", gzip=True) == DATA

    async def collect(stream):
        return [chunk async for chunk in stream]

    stream = box.files.read(f"{folder}/form", format="stream")
    assert b"".join(finish(collect(stream)) if is_async(box) else stream) == DATA


def test_several_files_are_written_at_once(box, folder):
    files = {f"{folder}/a": "1", f"{folder}/deep/b": "2", f"{folder}/empty": ""}
    written = box.files.write_files([{"path": p, "data": d} for p, d in files.items()])
    assert [info.path for info in written] == list(files)
    assert {path: box.files.read(path) for path in files} == files


def test_entries_are_listed_and_described(box, folder):
    script = "mkdir -p d/e; printf abc >d/f; chmod 640 d/f; ln -s d/f link"
    box.commands.run(script, cwd=folder)

    def listed(**options):
        entries = box.files.list(folder, **options)
        return {it.path.removeprefix(f"{folder}/"): it.type for it in entries}

    top = {"d": FileType.DIR, "link": FileType.SYMLINK}
    assert listed() == top
    assert listed(depth=2) == top | {"d/e": FileType.DIR, "d/f": FileType.FILE}
    info = box.files.get_info(f"{folder}/d/f")
    assert (info.name, info.size, info.mode) == ("f", 3, 0o640)
    assert (info.permissions, info.owner, info.group) == ("-rw-r-----", "user", "user")
    assert abs(info.modified_time - datetime.now(UTC)) < timedelta(minutes=10)
    assert box.files.get_info(f"{folder}/link").symlink_target == f"{folder}/d/f"
    assert box.files.read(f"{folder}/link") == "abc"


def test_entries_are_made_moved_and_removed(box, folder):
    assert box.files.make_dir(f"{folder}/a/b")
    assert not box.files.make_dir(f"{folder}/a/b")
    box.files.write(f"{folder}/a/b/file", "kept", user="root")
    moved = box.files.rename(f"{folder}/a", f"{folder}/z")
    assert (moved.path, moved.type) == (f"{folder}/z", FileType.DIR)
    assert not box.files.exists(f"{folder}/a")
    assert box.files.get_info(f"{folder}/z/b/file").owner == "root"
    box.files.remove(f"{folder}/z")
    assert box.files.list(folder) == []


def test_a_wrong_path_raises(box, folder):
    missing = f"{folder}/missing"
    for call in box.files.read, box.files.get_info, box.files.list:
        with pytest.raises(e2b.FileNotFoundException):
            call(missing)
    with pytest.raises(e2b.FileNotFoundException):
        box.files.rename(missing, f"{folder}/other")
    with pytest.raises(e2b.InvalidArgumentException):
        box.files.read(folder)
    with pytest.raises(e2b.InvalidArgumentException):
        box.files.write(folder, "text")


def test_a_folder_is_watched(box, folder):
    events = []
    on_event = {"on_event": events.append} if is_async(box) else {}
    with pytest.raises(e2b.FileNotFoundException):
        box.files.watch_dir(f"{folder}/missing", **on_event)
    box.files.make_dir(f"{folder}/sub")
    watch = box.files.watch_dir(folder, recursive=True, **on_event)
    box.commands.run("echo >sub/a; chmod 600 sub/a; mv sub/a b; rm b", cwd=folder)

    def seen():
        events.extend([] if is_async(box) else watch.get_new_events())
        return [(event.name, event.type) for event in events]

    until(lambda: ("b", Change.REMOVE) in seen())
    kinds = [Change.CREATE, Change.WRITE, Change.CHMOD, Change.RENAME]
    assert {("sub/a", kind) for kind in kinds} <= set(seen())
    watch.stop()


def test_odd_names_and_odd_uploads(box, folder):
    paths = [f'{folder}/a"b; c', f"{folder}/back\\slash %41", f"{folder}/ünï"]
    box.files.write_files([{"path": path, "data": path} for path in paths])
    assert [box.files.read(path) for path in paths] == paths
    for data in b"", bytes(2_000_000):
        for options in {"gzip": True}, {"use_octet_stream": True}:
            box.files.write(f"{folder}/f", data, **options)
            assert box.files.get_info(f"{folder}/f").size == len(data)
    with pytest.raises(e2b.InvalidArgumentException, match="directory"):
        box.files.write(folder, DATA * 4)
    box.files.remove(f"{folder}/missing")


def test_a_watch_can_describe_its_entries(box, folder):
    events = []
    on_event = {"on_event": events.append} if is_async(box) else {}
    watch = box.files.watch_dir(folder, include_entry=True, **on_event)
    box.files.make_dir(f"{folder}/new")
    events.extend([] if is_async(box) else watch.get_new_events())
    until(lambda: events)
    watch.stop()
    assert (events[0].entry.path, events[0].entry.type) == (
        f"{folder}/new",
        FileType.DIR,
    )


@pytest.mark.slow
def test_a_symlink_is_followed_to_its_end(box, folder):
    script = "mkdir d; >d/f; ln -s d to-d; ln -s to-d/f a; ln -s a b; ln -s ../gone d/c; ln -s loop loop"
    box.commands.run(script, cwd=folder)
    entries = box.files.list(folder, depth=2)
    targets = {it.name: it.symlink_target for it in entries if it.symlink_target}
    ends = {"to-d": "d", "a": "d/f", "b": "d/f", "c": "gone", "loop": "loop"}
    assert targets == {name: f"{folder}/{end}" for name, end in ends.items()}


def test_each_upload_replaces_a_files_metadata(box, folder):
    path, first = f"{folder}/f", {"author": "A b", "empty": ""}
    assert box.files.write(path, "1", metadata=first).metadata == first
    assert [it.metadata for it in box.files.list(folder)] == [first]
    box.files.write(path, "2", metadata={"Other": "c"}, use_octet_stream=True)
    assert box.files.get_info(path).metadata == {"other": "c"}
    assert box.files.write(path, "3").metadata is None
    assert box.files.get_info(path).metadata is None


@pytest.mark.slow
def test_metadata_is_extended_attributes_and_too_much_changes_nothing(box, folder):
    path, kept = f"{folder}/f", {"k": "v" * 3000}
    written = box.files.write_files([{"path": path, "data": "kept"}], metadata=kept)
    assert written[0].metadata == kept
    with pytest.raises(e2b.InvalidArgumentException, match="may have 4096"):
        box.files.write(path, "lost", metadata={"k": "v" * 4087})
    # This is within the API's limit, but the file system needs some room of its own.
    with pytest.raises(e2b.NotEnoughSpaceException, match="metadata"):
        box.files.write(path, "lost", metadata={"k": "v" * 4086})
    assert (box.files.read(path), box.files.get_info(path).metadata) == ("kept", kept)

    code = """import os
print(len(os.getxattr("f", "user.e2b.k")))
for name, value in ("e2b.own", b"1"), ("e2b.raw", bytes([255])), ("other", b"2"):
    os.setxattr("f", "user." + name, value)
"""
    assert box.commands.run(f"python3 -c '{code}'", cwd=folder).stdout == "3000\n"
    assert box.files.rename(path, f"{folder}/g").metadata == kept | {"own": "1"}
    # A file of the image, and one that can have no metadata.
    box.files.write("/etc/motd", "", metadata={"a": "b"})
    assert box.files.get_info("/etc/motd").metadata == {"a": "b"}
    box.files.write("/proc/sys/vm/swappiness", "7")
    with pytest.raises(e2b.InvalidArgumentException, match="keeps no metadata"):
        box.files.write("/proc/sys/vm/swappiness", "8", metadata={"a": "b"})
    assert box.files.read("/proc/sys/vm/swappiness") == "7\n"
