"""Prints an image's settings and files as JSON, for compare.py.

usage: describe.py ROOT SETTINGS, where SETTINGS is the output of either builder's `inspect`
"""

import hashlib
import json
import os
import re
import stat
import sys
from collections import defaultdict
from pathlib import Path

# A time before 2021 came from a context, an archive or a package, and not from the clock.
NEWEST_FIXED_TIME = 1_609_459_200


def read_settings(file: Path) -> dict[str, object]:
    settings = json.loads(file.read_text())
    if "Docker" not in settings:
        names = ["env", "user", "workdir", "entrypoint", "cmd"]
        return {name: settings[name] for name in names}
    config = settings["Docker"]["config"]
    return {
        "env": config["Env"] or [],
        "user": config["User"] or None,
        "workdir": config["WorkingDir"] or None,
        "entrypoint": config["Entrypoint"] or [],
        "cmd": config["Cmd"] or [],
    }


def without_times(name: str, data: bytes) -> bytes:
    """Blanks the two time stamps that are inside files which are worth comparing."""
    if name.endswith(".pyc"):
        # The time of its source.
        return data[:8] + data[12:]
    if name in ("/etc/shadow", "/etc/shadow-"):
        # The day on which the account was made.
        return re.sub(rb"(?m)^([^:]*:[^:]*:)\d+", rb"\1", data)
    return data


def describe_file(name: str, path: Path) -> dict[str, object]:
    status = path.lstat()
    file: dict[str, object] = {
        "mode": stat.filemode(status.st_mode),
        "owner": f"{status.st_uid}:{status.st_gid}",
    }
    if stat.S_ISREG(status.st_mode):
        data = without_times(name, path.read_bytes())
        file["content"] = f"{len(data)} bytes, {hashlib.sha256(data).hexdigest()[:16]}"
        if status.st_mtime < NEWEST_FIXED_TIME:
            file["time"] = int(status.st_mtime)
    elif stat.S_ISLNK(status.st_mode):
        file["target"] = os.readlink(path)
    elif stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):
        file["device"] = f"{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}"
    for attribute in os.listxattr(path, follow_symlinks=False):
        # The host gives this one to every file.
        if attribute != "security.selinux":
            file[attribute] = os.getxattr(path, attribute, follow_symlinks=False).hex()
    return file


def describe_tree(root: Path) -> dict[str, dict[str, object]]:
    tree = {}
    names_by_inode = defaultdict(list)
    for folder, folders, files in os.walk(root):
        for path in (Path(folder, name) for name in folders + files):
            name = f"/{path.relative_to(root)}"
            tree[name] = describe_file(name, path)
            names_by_inode[path.lstat().st_ino].append(name)
    for names in names_by_inode.values():
        if len(names) > 1:
            for name in names:
                tree[name]["links"] = sorted(names)
    return tree


if __name__ == "__main__":
    description = {
        "settings": read_settings(Path(sys.argv[2])),
        "tree": describe_tree(Path(sys.argv[1])),
    }
    json.dump(description, sys.stdout)
