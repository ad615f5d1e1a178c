"""Twenty patches to cachetools, and what its tests must say of each.

usage: tasks.py write SDIST DIR | check DIR
"""

import difflib
import json
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree


@dataclass
class Task:
    """Replaces the first `old` in a module with `new`, and runs a selection of `count` tests."""

    old: str
    new: str
    selection: str
    count: int
    failing: str = ""
    status: int | None = None
    module: str = "__init__.py"


TIME_LIMIT = 124
HELD_OUT = "/data/test_held_out.py"
KEYS, LRU, TTL = "tests/test_keys.py", "tests/test_lru.py", "tests/test_ttl.py"
SIZE = "    @staticmethod\n"
IS_FULL = "    is_full = property(lambda self: self.currsize {} self.maxsize)\n\n"
THREAD = "import threading\nthreading.Thread(target=threading.Event().wait).start()\n"

# Right and wrong patches alternate, so that a task would notice what an earlier one had left behind.
TASKS = [
    Task(SIZE, IS_FULL.format(">=") + SIZE, HELD_OUT, 3),
    Task('"5.5.2"', '"5.5.3"', HELD_OUT, 3, "test_is_full"),
    Task("value too large", "the value is too large", LRU, 15),
    Task(SIZE, IS_FULL.format(">") + SIZE, HELD_OUT, 3, "test_is_full"),
    Task("self.__data = dict()", "self.__data = {}", "tests/test_cache.py", 13),
    Task(
        "store item\n            self.__update(key)",
        "store item\n            pass",
        HELD_OUT,
        3,
        "test_lru_hits test_is_full",
    ),
    Task("return len(self.__data)", "return sum(1 for _ in self.__data)", LRU, 15),
    Task(
        "next(iter(self.__order))",
        "next(reversed(self.__order))",
        HELD_OUT,
        3,
        "test_fifo_hits test_is_full",
    ),
    Task("if kwargs:", "if len(kwargs) > 0:", KEYS, 5, module="keys.py"),
    Task(
        "type(v) for v in args",
        "None for v in args",
        KEYS,
        5,
        "test_typedkey test_typedmethodkey",
        module="keys.py",
    ),
    Task("return {}", "return dict()", KEYS, 5, module="keys.py"),
    Task("return {}", "return vars(self)", KEYS, 5, "test_pickle", module="keys.py"),
    Task("time + self.__ttl", "self.__ttl + time", TTL, 19),
    Task(
        "        return expired\n",
        "        return []\n",
        TTL,
        19,
        "test_ttl_expire test_ttl_datetime",
    ),
    Task("list(self))", "tuple(self))", "tests/test_rr.py", 14),
    Task(
        "self.__counter.most_common(1)",
        "self.__counter.most_common()[-1:]",
        "tests/test_lfu.py",
        15,
        "test_lfu",
    ),
    Task("Key functions", "Schlüssel: functions", KEYS, 5, module="keys.py"),
    # pytest cannot import the tests, which it reports as one error.
    Task("import heapq", "import heapq as", LRU, 1, "tests.test_lru", status=2),
    # pytest writes its report, and then Python waits for the thread for ever.
    Task("import time\n", "import time\n" + THREAD, LRU, 15, status=TIME_LIMIT),
    Task("if size > maxsize:", "if maxsize < size:", LRU, 15),
]


def write(task: Task, sdist: Path, folder: Path) -> None:
    path = f"src/cachetools/{task.module}"
    with tarfile.open(sdist) as archive:
        file = archive.extractfile(f"{sdist.name.removesuffix('.tar.gz')}/{path}")
        assert file
        before = file.read().decode()
    assert task.old in before, task
    after = before.replace(task.old, task.new, 1)
    patch = difflib.unified_diff(
        before.splitlines(True), after.splitlines(True), f"a/{path}", f"b/{path}"
    )
    folder.mkdir(parents=True)
    (folder / "fix.patch").write_text("".join(patch), encoding="utf-8")
    (folder / "tests").write_text("\n".join(task.selection.split()) + "\n")
    if task.status == TIME_LIMIT:
        (folder / "hangs").touch()


def check(task: Task, folder: Path) -> bool:
    junit = folder.parent / "results" / f"{folder.name}.xml"
    if not junit.exists():
        print(f"task {folder.name}: no junit.xml came back. See {folder}/log")
        return False
    cases = list(ElementTree.parse(junit).iter("testcase"))
    failed = [
        case for case in cases if {"failure", "error"} & {part.tag for part in case}
    ]
    found = {
        "status": int((folder / "status").read_text()),
        "ending": json.loads((folder / "report.json").read_text())["ending"],
        "tests": len(cases),
        "failing": sorted(case.attrib["name"] for case in failed),
    }
    expected = {
        "status": task.status or (1 if task.failing else 0),
        "ending": "time_limit" if task.status == TIME_LIMIT else "exit",
        "tests": task.count,
        "failing": sorted(task.failing.split()),
    }
    if found != expected:
        print(f"task {folder.name}: expected {expected}, and found {found}")
    return found == expected


if __name__ == "__main__":
    top = Path(sys.argv[-1])
    tasks = {top / f"{number:02}": task for number, task in enumerate(TASKS, 1)}
    if sys.argv[1] == "write":
        for folder, task in tasks.items():
            write(task, Path(sys.argv[2]), folder)
    else:
        wrong = [folder for folder, task in tasks.items() if not check(task, folder)]
        sys.exit(1 if wrong else 0)
