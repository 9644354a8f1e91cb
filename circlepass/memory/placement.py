"""Gives blocks of memory addresses, so that no two that are live together overlap."""

from __future__ import annotations

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from circlepass.memory.lifetimes import Span

Block = Sequence[Span]  # these keep their distances

STEPS_PER_BUCKET = 32
MAX_TRIES = 30
MAX_SPANS_PLACED = 20_000  # in all tries together, so that a large graph gets fewer


class Arena:
    def __init__(self) -> None:
        self.size = 0
        self._buckets: defaultdict[int, list[tuple[int, int, int, int]]] = defaultdict(list)

    def put(self, block: Block, address: int) -> None:
        for span in block:
            start = address + span.offset
            self.size = max(self.size, start + span.size)
            for bucket in _buckets(span):
                self._buckets[bucket].append((span.first, span.last, start, start + span.size))

    def add(self, block: Block) -> int:
        """Put it at the lowest address that is free, and return that."""
        barred = [
            (start - span.offset - span.size, end - span.offset)
            for span in block
            for bucket in _buckets(span)
            for first, last, start, end in self._buckets[bucket]
            if first <= span.last and span.first <= last
        ]
        address = 0
        for low, high in sorted(barred):
            if address <= low:
                break
            address = max(address, high)
        self.put(block, address)
        return address

    def add_as_the_runtime_does(self, spans: Sequence[Span]) -> None:
        """The largest first, and of equal ones the last."""
        for span in sorted(spans, key=lambda span: span.size)[::-1]:
            self.add([span])


def _buckets(span: Span) -> range:
    return range(span.first // STEPS_PER_BUCKET, span.last // STEPS_PER_BUCKET + 1)


def extent(block: Block) -> int:
    return max(span.offset + span.size for span in block)


def placed(blocks: Sequence[Block], least: int) -> list[int]:
    """The address of each block. No arena can be smaller than `least`."""
    tries = max(1, min(MAX_TRIES, MAX_SPANS_PLACED // (1 + sum(map(len, blocks)))))
    best: tuple[int, list[int]] | None = None
    for bulk in (extent, _area, _lasting_extent):
        for found in islice(_tries(blocks, list(map(bulk, blocks)), least), tries):
            best = min(best or found, found)
            if best[0] <= least:
                return best[1]
    assert best is not None
    return best[1]


def _tries(
    blocks: Sequence[Block], urgency: list[float], least: int
) -> Iterator[tuple[int, list[int]]]:
    """The most urgent go first. Those that end up above `least` go earlier in the next try."""
    extents, chance = list(map(extent, blocks)), random.Random(0)
    while True:
        arena, addresses = Arena(), [0] * len(blocks)
        for index in sorted(range(len(blocks)), key=lambda index: -urgency[index]):
            addresses[index] = arena.add(blocks[index])
        yield arena.size, addresses
        for index, address in enumerate(addresses):
            if (excess := address + extents[index] - least) > 0:
                urgency[index] *= 1 + 2 * chance.random() * (excess / (arena.size - least)) ** 2


def _area(block: Block) -> int:
    return sum(span.size * (span.last - span.first + 1) for span in block)


def _lasting_extent(block: Block) -> float:
    """Small blocks that stay long go before large brief ones, whose room they would split."""
    steps = max(span.last for span in block) - min(span.first for span in block) + 1
    return extent(block) * math.pow(steps, 0.3)
