"""`layershift check-store`: the conformance suite of expert stores."""

from typing import Annotated

import typer

from ..core.errors import LayershiftError
from . import args
from .args import expert_options_of


def check_store(
    store: Annotated[str, typer.Argument(metavar="STORE", help="A store's name, or a URL.")],
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A GGUF file with experts.")],
    expert_options: args.ExpertOptions = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="For each rule.", min=0)] = 120,
) -> None:
    """Check that an expert store keeps the rules that the engine relies on."""
    from .. import expert_stores

    verdicts = expert_stores.check_store(store, model, expert_options_of(expert_options), timeout)
    for rule, fault in verdicts.items():
        print(f"FAILED  {rule}: {fault}" if fault else f"ok      {rule}")
    if broken := sum(map(bool, verdicts.values())):
        raise LayershiftError(
            f"The store breaks {broken} of the {len(verdicts)} rules tried. "
            "Mend it before serving with it."
        )
