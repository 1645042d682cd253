import zlib

import numpy as np
import pytest

from castiron.runtime.cpu import checksums as module
from castiron.runtime.cpu.checksums import checksums

DATA = np.frombuffer(np.random.default_rng(0).bytes(13 << 20), np.uint8)


@pytest.mark.parametrize("threads", [1, 3])
def test_checksums_agree_with_zlib_at_every_edge(threads):
    edges = [0, 2 * module._REMAINDER, *(n * module._PIECE + k * module._REMAINDER for n in (1, 3) for k in (0, 1))]
    sizes = [size for edge in edges for step in (-32, -1, 0, 1, 31, 32) if (size := edge + step) >= 0]
    ranges = [DATA[start : start + size] for start, size in enumerate(sizes)]
    assert checksums(ranges, threads) == [zlib.crc32(each) for each in ranges]


def test_more_ranges_than_one_batch_holds():
    starts, sizes = np.random.default_rng(1).integers(0, 100_000, (2, 3 * module._BATCH))
    ranges = [DATA[start : start + size] for start, size in zip(starts, sizes, strict=True)]
    assert checksums(ranges, 2) == [zlib.crc32(each) for each in ranges]
