"""Which blocks of the KV cache each row holds, and how much of it rows can share."""

import bisect
import collections
import contextlib
import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field

from lapa2_ext.engine.kv_cache import BLOCK_SIZE, KVCache
from lapa2_ext.prompts.requests import Action, Request, first_difference


@dataclass(eq=False)
class Row:
    """What the model reads of a sequence: one branch's prompt, and then the new tokens."""

    request: Request
    tokens: list[int]
    actions: list[Action]
    capacity: int  # the most tokens that it will have
    logits: int = 1  # its last tokens whose logits are wanted, and which it must read itself
    blocks: list[int] = field(default_factory=list)
    computed: int = 0  # its first tokens, whose keys and values the blocks hold

    def common_prefix(self, other: "Row", most: int) -> int:
        """How many first tokens have the same keys and values in both: the tokens are equal, and
        so is their steering. Less than a block is not worth sharing."""
        most, ours, theirs = min(most, len(self.tokens) - self.logits), self.tokens, other.tokens
        if most < BLOCK_SIZE or ours[:BLOCK_SIZE] != theirs[:BLOCK_SIZE]:
            return 0
        lengths = range(1, min(most, first_difference(self.actions, other.actions)) + 1)
        length = bisect.bisect_left(lengths, True, key=lambda n: ours[:n] != theirs[:n])
        return length if length >= BLOCK_SIZE else 0


class BlockManager:
    """A released row keeps its blocks until `evict`, so that later rows can go on from it."""

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self._live: dict[Row, None] = {}
        self._released: collections.deque[Row] = collections.deque()
        self._users = collections.Counter[int]()
        self._free: list[int] = []  # a heap, so that a row's blocks tend to follow each other
        self.is_consistent = True  # False if a change was cut short, as by Ctrl-C

    def reuse(self, row: Row) -> None:
        """Gives the row the longest prefix that another one has computed."""
        length, source = self.longest_prefix(row)
        if length > row.computed:
            self.share(source, row, length)

    def longest_prefix(self, row: Row) -> tuple[int, Row]:
        found = ((row.common_prefix(x, x.computed), x) for x in (*self._live, *self._released))
        return max(found, key=lambda pair: pair[0], default=(0, row))

    def share(self, source: Row, row: Row, length: int) -> None:
        blocks = source.blocks[: _blocks_for(length)]
        with self._changing():
            self._users.update(blocks)
            self._give_back(row.blocks)
            row.blocks, row.computed, self._live[row] = blocks, length, None

    def allocate(self, lengths: dict[Row, int], most_tokens: float) -> None:
        """Each row gets blocks of its own to write to, up to its length. Released rows give way
        before the cache grows past `most_tokens`."""
        copies = {}
        with self._changing():
            for row in lengths:
                self._live[row], last = None, row.computed // BLOCK_SIZE
                if last < len(row.blocks) and self._users[shared := row.blocks[last]] > 1:
                    row.blocks[last] = own = self._take()
                    copies[own] = shared
                    self._give_back([shared])
            lacking = {row: max(_blocks_for(n) - len(row.blocks), 0) for row, n in lengths.items()}
            room = most_tokens / BLOCK_SIZE - sum(lacking.values())
            while self._released and len(self._users) - len(self._free) > room:
                self._give_back(self._released.popleft().blocks)
            self._cache.reserve(
                1 + len(self._users) + max(sum(lacking.values()) - len(self._free), 0)
            )
            self._cache.copy(copies)
            for row, count in lacking.items():
                row.blocks += [self._take() for _ in range(count)]

    def release(self, row: Row) -> None:
        with self._changing():
            self._live.pop(row, None)
            self._give_back(row.blocks[_blocks_for(row.computed) :])
            del row.blocks[_blocks_for(row.computed) :]
            row.actions = row.request.actions(outlasts_call=True)
            self._released.append(row)

    def evict(self, keep: int) -> None:
        """Frees all but the last released rows."""
        with self._changing():
            while len(self._released) > keep:
                self._give_back(self._released.popleft().blocks)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        was_consistent, self.is_consistent = self.is_consistent, False
        yield
        self.is_consistent = was_consistent

    def _take(self) -> int:
        block = heapq.heappop(self._free) if self._free else len(self._users) + 1
        self._users[block] = 1
        return block

    def _give_back(self, blocks: list[int]) -> None:
        for block in blocks:
            self._users[block] -= 1
            if not self._users[block]:
                heapq.heappush(self._free, block)


def _blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
