"""The state that a layer keeps between steps, declared as data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

PAGE_ROWS = 16
NO_PAGE = 0  # never handed out: it fills page tables, and takes the writes that nobody wants

SCALED_RUN = 32  # values of an 8-bit head that share a float32 scale

_ELEMENT_BYTES = {"f16": 2, "f32": 4}


@dataclass(frozen=True)
class KVPool:
    """Rows that age alike share their page numbers, on every device."""

    stride: int = 1  # tokens a row
    window: int | None = None  # tokens that stay in sight, the newest included

    @property
    def keeps_all(self) -> bool:
        """If not, a sequence can go back only to a checkpoint."""
        return self.window is None

    def pages(self, tokens: int) -> int:
        """The length of a page table for this many tokens."""
        return -(-(tokens // self.stride) // PAGE_ROWS)

    def first_page(self, position: int) -> int:
        """The oldest page that the token at `position` still reads."""
        if self.window is None:
            return 0
        return self.page_at(max(0, position + 1 - self.window))

    def page_at(self, position: int) -> int:
        """The page that the token at `position` writes."""
        return position // self.stride // PAGE_ROWS


class _SlotPool(KVPool):
    """Slots are handed out as pages are. A sequence has one, and every token writes it."""

    @property
    def keeps_all(self) -> bool:
        return False

    def pages(self, tokens: int) -> int:
        return 1

    def page_at(self, position: int) -> int:
        return 0


SLOTS: KVPool = _SlotPool()


@dataclass(frozen=True, eq=False)
class PagedKV:
    """Paged history. How a page is arranged inside is up to the operation that writes it."""

    width: int
    pool: KVPool = KVPool()
    exact: bool = False  # float32, whatever the cache type
    head_size: int | None = None  # only keys and values, which come in heads, are kept in 8 bits
    owner: str = ""  # a draft's name, if it is not the model's own

    def element_type(self, cache_type: str) -> str:
        if self.exact:
            return "f32"
        return "f16" if cache_type == "q8_0" and not self.head_size else cache_type

    def unit_bytes(self, cache_type: str) -> int:
        if self.head_size and self.element_type(cache_type) == "q8_0":
            scales = self.width // self.head_size * -(-self.head_size // SCALED_RUN)
            return PAGE_ROWS * (self.width + 4 * scales)
        return PAGE_ROWS * self.width * _ELEMENT_BYTES[self.element_type(cache_type)]


@dataclass(frozen=True, eq=False)
class RecurrentState:
    """A block of float32 per sequence, overwritten in place. It reads as zeros at position 0."""

    size: int
    is_log: bool = False  # it holds only what the next step may need to undo a wrong guess
    pool: ClassVar[KVPool] = SLOTS

    def unit_bytes(self, cache_type: str) -> int:
        return 4 * self.size


# Either is an array of equal units, pages or slots, which is all that a copy needs to know.
StateSpec = PagedKV | RecurrentState
PagesByPool = Mapping[KVPool, Sequence[int]]  # some pages of each pool


@dataclass(frozen=True)
class Capacity:
    """What every shard makes room for."""

    pools: tuple[KVPool, ...]
    pages: tuple[int, ...]  # of each pool, NO_PAGE included
    sequences: int
    context: int  # tokens in a pool that keeps them all
    sequence_tokens: int
    step_tokens: int
    step_outputs: int  # rows of logits
    cache_type: str
    spare_slots: int = 0  # for checkpoints; 0 if no layer has a Slot

    @property
    def all_pools(self) -> tuple[KVPool, ...]:
        """The paged pools, and `SLOTS` if any layer has recurrent state."""
        return (*self.pools, SLOTS) if self.spare_slots else self.pools

    def units(self, state: StateSpec) -> int:
        if isinstance(state, RecurrentState):
            return self.sequences + self.spare_slots
        return self.pages[self.pools.index(state.pool)]

    def state_bytes(self, state: StateSpec) -> int:
        return self.units(state) * state.unit_bytes(self.cache_type)
