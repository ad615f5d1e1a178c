"""Tests that are not in the image: each task finds them under /data, beside the trace that they replay."""

from collections.abc import MutableMapping
from pathlib import Path

import cachetools  # type: ignore[import-not-found]


def hits(cache: MutableMapping[str, bool]) -> int:
    count = 0
    for key in Path(__file__).with_name("trace.txt").read_text().split():
        if cache.get(key):
            count += 1
        else:
            cache[key] = True
    return count


def test_lru_hits() -> None:
    assert hits(cachetools.LRUCache(2)) == 3


def test_fifo_hits() -> None:
    assert hits(cachetools.FIFOCache(2)) == 2


def test_is_full() -> None:
    """It needs a property that the project lacks, and that a patch has to add."""
    cache = cachetools.Cache(1)
    assert not cache.is_full
    cache["key"] = "value"
    assert cache.is_full
