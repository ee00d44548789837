"""Runs a target under atheris: `pip install atheris`, then `python -m tests.fuzz.NAME SECONDS`."""

import logging
import sys
import tempfile
from pathlib import Path


def fuzz(load, max_length):
    """`load(folder)` imports the code, which is instrumented, and gives the target and its seeds.

    An input that fails is kept in the system's temporary folder. Name it in place of SECONDS to
    run it alone.
    """
    import atheris

    logging.disable(logging.WARNING)
    argument = sys.argv[1] if len(sys.argv) > 1 else "60"
    with tempfile.TemporaryDirectory() as folder:
        with atheris.instrument_imports(include=["layershift"], enable_loader_override=False):
            target, seeds = load(Path(folder))
        (corpus := Path(folder, "corpus")).mkdir()
        for index, seed in enumerate(seeds):
            (corpus / str(index)).write_bytes(seed)
        what = [f"-max_total_time={argument}", str(corpus)] if argument.isdigit() else [argument]
        flags = [f"-max_len={max_length}", "-timeout=20", "-rss_limit_mb=2500"]
        flags.append(f"-artifact_prefix={tempfile.gettempdir()}/layershift-")
        atheris.Setup([sys.argv[0], *flags, *what], target)
        atheris.Fuzz()
