"""A running sequence's pages: taken over from a prefix, grown, checkpointed, and left behind."""

from __future__ import annotations

from ..core.sequence import Sequence, Undo
from ..core.state import NO_PAGE, SLOTS, Held, Pool
from ..core.step import Copy
from . import checkpoints
from .pages import Ledger
from .prefixes import Point, Prefix


def borrow(ledger: Ledger, sequence: Sequence, prefix: Prefix, point: Point) -> None:
    """Resume on shared pages. Those that it goes on writing are copied with its first step."""
    position, held = point.position, {**prefix.history, **prefix.checkpoints[point.checkpoint]}
    for pool, pages in ledger.items():
        gone = pool.first_page(position)
        in_sight = pages.share(held[pool][: pool.pages(position) - gone])
        sequence.tables[pool] = [NO_PAGE] * gone + in_sight
    earlier = ((at, kept) for at, kept in prefix.checkpoints.items() if kept and at <= position)
    sequence.checkpoints = {at: ledger.share(kept) for at, kept in earlier}
    sequence.planned, sequence.is_borrowing = position, True
    sequence.borrowed_at = prefix.last_step
    sequence.last_step = max(sequence.last_step, prefix.last_step)


def borrow_history(ledger: Ledger, sequence: Sequence, prefix: Prefix, tokens: int) -> None:
    """Only whole pages, and none of the state that cannot rewind: a restore brings the rest."""
    for pool, pages in prefix.history.items():
        sequence.tables[pool] = ledger[pool].share(pages[: pool.page_at(tokens)])
    sequence.borrowed_at = prefix.last_step
    sequence.last_step = max(sequence.last_step, prefix.last_step)


def lacking(ledger: Ledger, sequence: Sequence, pool: Pool, end: int) -> int:
    """The pages that it must take to hold `end` tokens."""
    return pool.pages(end) - len(sequence.tables[pool]) + _must_copy(ledger, sequence, pool)


def grow(ledger: Ledger, sequence: Sequence, end: int) -> list[Copy]:
    copies = []
    for pool, table in sequence.tables.items():
        pages = ledger[pool]
        if _must_copy(ledger, sequence, pool):
            copies.append(Copy(pool, table[-1], *pages.take(1)))
            pages.give_back([table.pop()])
            table.append(copies[-1].target)
        if (missing := pool.pages(end) - len(table)) > 0:  # wrong guesses may have left it more
            table += pages.take(missing)
    sequence.is_borrowing = False
    return copies


def checkpoint(ledger: Ledger, sequence: Sequence, position: int) -> list[Copy]:
    """Pages are only held, since their rows never change. A slot must be copied, and so be at
    `position` now."""
    if SLOTS in ledger and not ledger[SLOTS].free:
        return []
    sequence.checkpoints[position], copies = _hold_still(ledger, sequence, position)
    while len(sequence.checkpoints) > checkpoints.MOST:
        drop_checkpoint(ledger, sequence)
    return copies


def prepare_undo(ledger: Ledger, sequence: Sequence, end: int) -> list[Copy]:
    """Before its slot takes in guesses up to `end`."""
    held, copies = _hold_still(ledger, sequence, sequence.planned)
    sequence.undo = Undo(sequence.planned, held, end)
    return copies


def settle_undo(ledger: Ledger, sequence: Sequence) -> tuple[Copy, int] | None:
    """If some guesses were wrong: the copy that takes its slot back, and the position there."""
    undo, sequence.undo = sequence.undo, None
    if not undo:
        return None
    ledger.give_back(undo.held)
    back = Copy(SLOTS, undo.held[SLOTS][0], sequence.tables[SLOTS][0])
    return None if undo.end == sequence.planned else (back, undo.start)


def drop_checkpoint(ledger: Ledger, sequence: Sequence) -> None:
    ledger.give_back(sequence.checkpoints.pop(checkpoints.least_useful(sequence)))


def release_behind_windows(ledger: Ledger, sequence: Sequence) -> None:
    for pool, table in sequence.tables.items():
        index = pool.first_page(sequence.planned) - 1
        while index >= 0 and table[index] != NO_PAGE:
            ledger[pool].give_back([table[index]])
            table[index] = NO_PAGE
            index -= 1


def view(sequence: Sequence, has_left: bool = False) -> Prefix:
    """What it has computed, as a prefix that holds nothing. A slot in use cannot be lent."""
    end, kept = sequence.planned, dict(sequence.checkpoints)
    if SLOTS not in sequence.tables:
        kept[end] = _windows(sequence, end)
    elif has_left and sequence.undo and sequence.undo.end != end:
        kept[sequence.undo.start] = sequence.undo.held
    elif has_left:
        kept[end] = _windows(sequence, end) | {SLOTS: sequence.tables[SLOTS]}
    history = {p: table[: p.pages(end)] for p, table in sequence.tables.items() if p.keeps_all}
    tokens, essential = bytes(sequence.packed[: 4 * end]), min(end, checkpoints.essential(sequence))
    return Prefix(tokens, history, kept, essential or end, sequence.last_step, sequence.scope)


def release(ledger: Ledger, sequence: Sequence) -> None:
    settle_undo(ledger, sequence)
    ledger.give_back(sequence.tables, *sequence.checkpoints.values())
    sequence.tables, sequence.checkpoints, sequence.planned = {}, {}, 0
    sequence.is_borrowing = False


def _hold_still(ledger: Ledger, sequence: Sequence, position: int) -> tuple[Held, list[Copy]]:
    held = ledger.share(_windows(sequence, position))
    if SLOTS not in ledger:
        return held, []
    held[SLOTS] = ledger[SLOTS].take(1)
    return held, [Copy(SLOTS, sequence.tables[SLOTS][0], *held[SLOTS])]


def _windows(sequence: Sequence, position: int) -> dict[Pool, list[int]]:
    return {
        pool: table[pool.first_page(position) : pool.pages(position)]
        for pool, table in sequence.tables.items()
        if pool.window
    }


def _must_copy(ledger: Ledger, sequence: Sequence, pool: Pool) -> bool:
    table = sequence.tables[pool]
    is_open = sequence.is_borrowing and pool.page_at(sequence.planned) < len(table)
    return is_open and ledger[pool].is_shared(table[-1])
