"""A program that compiles the grammar on its standard input. Only its exit status matters.

llguidance aborts its process when a schema overflows its stack or its memory, so each new grammar
is tried here first. The one argument is a time limit in seconds. The program is started by its
path and imports nothing of layershift, so it is ready in a tenth of a second.
"""

import resource
import signal
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer

_MAX_MEMORY = 1 << 30
_STACK_BYTES = 2 << 20  # a fraction of what the server's threads have


def main(seconds: str) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(seconds))
    for limit, value in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, _MAX_MEMORY):
        with suppress(ValueError, OSError):  # a lower limit is already in force
            resource.setrlimit(limit, (value, value))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile).start()


def _compile() -> None:
    LLMatcher(LLTokenizer("byte", slices=[]), sys.stdin.read(), log_level=0).compute_bitmask()


if __name__ == "__main__":
    main(*sys.argv[1:])
