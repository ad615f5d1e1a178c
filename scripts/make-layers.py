"""Writes the layers that scripts/bench-convert measures, and prints their number of files.

usage: make-layers.py FOLDER BYTES MEAN_FILE_SIZE

As in real images, most files are small, most bytes are in a few large ones,
gzip leaves about a third, and each layer removes a little of the one below.
"""

import io
import math
import random
import sys
import tarfile

LAYERS = 4
FILES_PER_FOLDER = 12
SPREAD = 2.0


def sample(rng: random.Random) -> bytes:
    """Text and binary in turns, far longer than the window of gzip."""
    words = [rng.randbytes(rng.randint(1, 5)).hex().encode() for _ in range(300)]
    parts = []
    for _ in range(2000):
        parts += [b" ".join(rng.choices(words, k=500)), rng.randbytes(400), bytes(400)]
    return b"".join(parts)


def add(
    tar: tarfile.TarFile, path: str, data: bytes = b"", kind: bytes = tarfile.REGTYPE
) -> None:
    info = tarfile.TarInfo(path)
    info.type, info.size, info.mode, info.mtime = kind, len(data), 0o755, 1_700_000_000
    tar.addfile(info, io.BytesIO(data))


def write_layer(
    tar: tarfile.TarFile,
    index: int,
    total: int,
    mean: int,
    rng: random.Random,
    pool: bytes,
) -> int:
    count = 0
    while total > 0:
        folder = f"usr/lib/layer{index}/package{count // 200}/module{count // FILES_PER_FOLDER}"
        if count % FILES_PER_FOLDER == 0:
            add(tar, folder, kind=tarfile.DIRTYPE)
        size = int(rng.lognormvariate(math.log(mean) - SPREAD**2 / 2, SPREAD))
        size = min(size, total, len(pool))
        start = rng.randint(0, len(pool) - size)
        add(tar, f"{folder}/file{count}", pool[start : start + size])
        total -= size
        count += 1
    if index > 0:
        add(tar, f"usr/lib/layer{index - 1}/package0/.wh.module0")
    return count


def main() -> None:
    folder, total, mean = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    rng = random.Random(1)
    pool, count = sample(rng), 0
    for index in range(LAYERS):
        with tarfile.open(f"{folder}/layer-{index}.tar", "w") as tar:
            count += write_layer(tar, index, total // LAYERS, mean, rng, pool)
    print(count)


main()
