"""Planning a change of the layout and the context: the moves, and the pool's size along the way."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from ...core.errors import ConflictError
from ...core.layout import Layout
from .budget import Budgets
from .pool_size import Claim, PoolSizer
from .solver import largest_that, series


class Transition(NamedTuple):
    """The pool shrinks to `during`, layers move through `layouts`, and it grows to `after`."""

    target: Layout
    layouts: list[Layout]  # empty if no layer moves
    during: int
    after: int
    fixed: int | None  # as in `Claim`, from then on


def plan_transition(
    sizer: PoolSizer, budgets: Budgets, claim: Claim, start: Layout, present: int, target: Layout
) -> Transition:
    """Find the way from a layout and its `present` context, or raise `ConflictError`. It blocks.

    If not even one layer fits twice, the pool lends the room, and no more of it than it must.
    """
    if claim.fixed and claim.fixed < claim.demand.least:
        raise ConflictError(
            f"A request under way needs a context of {claim.demand.least} tokens, not "
            f"{claim.fixed}. Try again when it has ended."
        )
    least = sizer.least(claim)
    after = sizer.context(sizer.room(budgets, target, claim.fixed), claim, present)
    if after < least and target == start and claim.fixed in (None, present):
        after = present  # another program has taken memory, and this asks for no more of it
    elif after < least:
        needs = budgets.describe(sizer.sized(least), target)
        if claim.fixed in (None, present):
            remedy = f"Give the full device fewer layers{describe_claim(sizer, claim)}."
            raise ConflictError(f"That layout does not fit: {needs}. {remedy}")
        raise ConflictError(
            f"A context of {least} does not fit: {needs}. The largest that fits there is {after}."
        )
    if target == start:
        return Transition(target, [], min(present, after), after, claim.fixed)

    def moves(context: int) -> list[Layout]:
        return series(start, target, partial(budgets.fits_move, sizer.sized(context)))

    least = min(least, present)
    during = largest_that(lambda context: bool(moves(context)), min(present, after))
    if during >= least and (layouts := moves(during)):
        return Transition(target, layouts, during, after, claim.fixed)
    raise ConflictError(
        "That layout fits, but a move briefly needs two copies of a layer, and not even one fits: "
        f"{budgets.describe(sizer.sized(least), start, target)}. "
        f"Allow more memory{describe_claim(sizer, claim)}."
    )


def describe_claim(sizer: PoolSizer, claim: Claim) -> str:
    """The end of a remedy: what keeps the pool from shrinking further, if that can be helped."""
    if claim.fixed:
        return ", or lower the context, which is fixed"
    if claim.demand.least > sizer.least(Claim()):
        return f", or wait for the request of {claim.demand.least} tokens to end"
    return ""
