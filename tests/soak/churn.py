"""Runs in a guest, and keeps allocating, rewriting, freeing and verifying memory and files, in the background.

`sh /dev/shm/ask ORDER` prints its answer to an order:

check   verifies everything, and syncs a file /kept/N of 50,000 lines that say N, where N counts the checks.
        The last three of those files stay. It answers "whole N STEPS", and goes on working.
rest    fills some page cache, and does nothing until the next check. It answers like `cached`.
cached  answers with the KiB of the page cache.

After a failure, every answer is that failure.
"""

import mmap
import os
import random
import select
import zlib

CHUNK = 64 << 10
SLOTS = 6
ASK = 'kill -0 {pid} && echo "$1" >/dev/shm/orders && read -r answer </dev/shm/answers && echo "$answer"\n'


class Area:
    """Random bytes, with a checksum for each chunk."""

    def fill(self, chunks):
        self.sums = [0] * chunks
        for index in range(chunks):
            self.rewrite(index)

    def rewrite(self, index):
        data = random.randbytes(CHUNK)
        self.write(index * CHUNK, data)
        self.sums[index] = zlib.crc32(data)

    def verify(self):
        for index, expected in enumerate(self.sums):
            assert zlib.crc32(self.read(index * CHUNK)) == expected, (
                f"chunk {index} of {self.name} has changed"
            )


class Memory(Area):
    def __init__(self, name, chunks):
        self.name = f"memory {name}"
        self.map = mmap.mmap(-1, chunks * CHUNK, flags=mmap.MAP_PRIVATE)
        self.fill(chunks)

    def read(self, offset):
        return self.map[offset : offset + CHUNK]

    def write(self, offset, data):
        self.map[offset : offset + CHUNK] = data

    def free(self):
        self.map.close()


class File(Area):
    def __init__(self, name, chunks):
        self.name = f"/churn/{name}"
        self.fd = os.open(self.name, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        self.fill(chunks)
        # Only blocks that were written can be discarded.
        os.fsync(self.fd)

    def read(self, offset):
        return os.pread(self.fd, CHUNK, offset)

    def write(self, offset, data):
        assert os.pwrite(self.fd, data, offset) == CHUNK

    def uncache(self):
        os.fsync(self.fd)
        os.posix_fadvise(self.fd, 0, 0, os.POSIX_FADV_DONTNEED)

    def free(self):
        os.close(self.fd)
        os.remove(self.name)


class Churn:
    def __init__(self):
        self.steps = self.checks = 0
        self.areas = [
            kind(f"first-{slot}", 4) for kind in (Memory, File) for slot in range(SLOTS)
        ]
        self.ballast = None

    def step(self):
        self.steps += 1
        slot = random.randrange(len(self.areas))
        area = self.areas[slot]
        area.verify()
        if random.random() < 0.5:
            area.free()
            # Now and then there is enough to free a whole huge page.
            self.areas[slot] = type(area)(
                self.steps, 64 if random.random() < 0.03 else random.randint(1, 8)
            )
            return
        area.rewrite(random.randrange(len(area.sums)))
        if isinstance(area, File) and random.random() < 0.5:
            area.uncache()

    def check(self):
        for area in self.areas:
            area.verify()
        if self.ballast:
            self.ballast.verify()
            self.ballast.free()
            self.ballast = None
        self.checks += 1
        with open(f"/kept/{self.checks}", "w") as file:
            file.write(f"{self.checks}\n" * 50_000)
        if self.checks > 3:
            os.remove(f"/kept/{self.checks - 3}")
        os.sync()
        # However little CPU time it gets between two orders, something changes.
        for _ in range(4):
            self.step()
        return f"whole {self.checks} {self.steps}"

    def rest(self):
        self.ballast = File("ballast", 64)
        os.sync()
        return self.cached()

    def cached(self):
        with open("/proc/meminfo") as file:
            return next(line.split()[1] for line in file if line.startswith("Cached:"))


def open_fifo(path):
    os.mkfifo(path)
    return os.open(path, os.O_RDWR)


def serve(churn, orders, answers):
    failure = None
    while True:
        has_order = select.select(
            [orders], [], [], None if failure or churn.ballast else 0.05
        )[0]
        order = os.read(orders, 100).decode().strip() if has_order else "step"
        try:
            answer = failure or getattr(churn, order)()
        except (AssertionError, OSError) as error:
            answer = failure = repr(error)
        if has_order:
            os.write(answers, f"{answer}\n".encode())


def main():
    random.seed(1)
    os.mkdir("/churn")
    os.mkdir("/kept")
    churn, orders, answers = (
        Churn(),
        open_fifo("/dev/shm/orders"),
        open_fifo("/dev/shm/answers"),
    )
    if pid := os.fork():
        with open("/dev/shm/ask", "w") as file:
            file.write(ASK.format(pid=pid))
        return
    for stream in range(3):
        os.dup2(os.open("/dev/null", os.O_RDWR), stream)
    serve(churn, orders, answers)


main()
