#!/usr/bin/env python3
"""Prints the licence texts of the crates that are linked into cinderbox, its monitor and its guest's agent."""

import json
import re
import subprocess
import sys
from pathlib import Path

REPO = Path(__file__).resolve().parent.parent
PROGRAMS = ["cinderbox-cli", "cinderbox-vmm", "cinderbox-relay", "cinderbox-guest"]
TARGET = "x86_64-unknown-linux-gnu"
LICENCE_FILE = re.compile(
    r"licen[cs]e|copying|copyright|notice|unlicense", re.IGNORECASE
)


def cargo(*arguments: str) -> str:
    return subprocess.run(
        ["cargo", *arguments, "--locked"],
        cwd=REPO,
        check=True,
        stdout=subprocess.PIPE,
        text=True,
    ).stdout


def linked_crates() -> set[str]:
    """Each as its name and version, such as `libc v0.2.1`."""
    packages = [f"--package={program}" for program in PROGRAMS]
    tree = cargo(
        "tree",
        *packages,
        "--target",
        TARGET,
        "--edges",
        "normal,no-proc-macro",
        "--prefix",
        "none",
    )
    return {" ".join(line.split()[:2]) for line in tree.splitlines() if line}


def licence_files(crate: Path) -> list[Path]:
    """They include those of the C code that the crate carries."""
    files = (
        path for path in crate.rglob("*") if path.is_file() and path.suffix != ".rs"
    )
    return sorted(
        path
        for path in files
        if any(map(LICENCE_FILE.match, path.relative_to(crate).parts))
    )


def main() -> None:
    linked = linked_crates()
    metadata = json.loads(
        cargo("metadata", "--format-version", "1", "--filter-platform", TARGET)
    )
    first_places: dict[bytes, str] = {}
    for package in metadata["packages"]:
        name = f"{package['name']} v{package['version']}"
        if name not in linked or package["source"] is None:
            continue
        crate = Path(package["manifest_path"]).parent
        print(f"=== {name}: {package['license'] or 'see below'}\n")
        files = licence_files(crate)
        if not files:
            if not package["license"]:
                sys.exit(
                    f"{name} has no licence. Find out its terms, or do without it."
                )
            authors = ", ".join(package["authors"]) or "its authors"
            print(
                f"The crate has no licence file. It is by {authors}, at {package['repository']}.\n"
            )
        for file in files:
            text, place = file.read_bytes(), f"{file.relative_to(crate)} of {name}"
            first = first_places.setdefault(text, place)
            print(f"--- {place}\n")
            print(
                text.decode(errors="replace")
                if first == place
                else f"The same as {first}.\n"
            )


if __name__ == "__main__":
    main()
