"""`layershift check-store`: run the conformance suite on an expert store."""

from ..core.errors import LayershiftError
from ..expert_stores import check_store
from .args import CheckStoreFlags
from .values import parse_expert_options


def run(flags: CheckStoreFlags) -> None:
    options = parse_expert_options(flags.expert_options)
    verdicts = check_store(flags.store, flags.model, options, flags.timeout)
    for rule, fault in verdicts.items():
        print(f"FAILED  {rule}: {fault}" if fault else f"ok      {rule}")
    if broken := sum(map(bool, verdicts.values())):
        raise LayershiftError(
            f"The store breaks {broken} of the {len(verdicts)} rules tried. "
            "Mend it before serving with it."
        )
