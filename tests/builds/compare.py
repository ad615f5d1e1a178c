"""Prints how two outputs of describe.py differ.

usage: compare.py BUILDAH CINDERBOX
"""

import json
import sys
from pathlib import Path

Fields = dict[str, object]

# Files whose content differs between any two builds. All else about them is compared.
VARYING = [
    # Each line has the time of day.
    "/var/log/alternatives.log",
    "/var/log/apt/history.log",
    "/var/log/apt/term.log",
    "/var/log/dpkg.log",
    # These record the times of other files.
    "/var/cache/apt/pkgcache.bin",
    "/var/cache/apt/srcpkgcache.bin",
]

# Empty mount points that buildah's RUN adds to an image which lacks them. Only buildah's image may have them alone.
LEFT_BY_BUILDAH = [
    "/dev",
    "/etc/hostname",
    "/etc/hosts",
    "/etc/resolv.conf",
    "/proc",
    "/run",
    "/sys",
]


def compare_fields(name: str, expected: Fields, found: Fields) -> list[str]:
    return [
        f"{name}: {field} is {found.get(field)!r}, and buildah has {expected.get(field)!r}"
        for field in sorted(expected | found)
        if expected.get(field) != found.get(field)
        and not (name in VARYING and field == "content")
    ]


def compare_trees(expected: dict[str, Fields], found: dict[str, Fields]) -> list[str]:
    differences = []
    for name in sorted(expected | found):
        if name not in expected:
            differences.append(f"{name}: only cinderbox has it: {found[name]}")
        elif name in found:
            differences += compare_fields(name, expected[name], found[name])
        elif name not in LEFT_BY_BUILDAH:
            differences.append(f"{name}: only buildah has it: {expected[name]}")
    return differences


def main() -> None:
    expected, found = (json.loads(Path(file).read_text()) for file in sys.argv[1:])
    # A variable that is set again keeps its place in Docker, and moves to the end in buildah.
    expected["settings"]["env"].sort()
    found["settings"]["env"].sort()
    differences = compare_fields("settings", expected["settings"], found["settings"])
    differences += compare_trees(expected["tree"], found["tree"])
    for difference in differences:
        print(difference.encode(errors="backslashreplace").decode())


if __name__ == "__main__":
    main()
