"""A program that compiles the grammar on its standard input, and says nothing of the result.

llguidance aborts its process when a schema takes it past its stack or its memory. So each new
grammar is tried here first. It is started by its path and without `site`, to be quick; its
arguments are llguidance's library and a number of seconds.
"""

import resource
import signal
import sys
import threading
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader, ModuleSpec

MAX_MEMORY = 1 << 30
STACK = 2 << 20  # a fraction of what the server's threads have


def main(path: str, seconds: str) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(seconds))
    for limit, value in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, MAX_MEMORY):
        with suppress(ValueError, OSError):  # a lower limit is already in force
            resource.setrlimit(limit, (value, value))
    loader = ExtensionFileLoader("_lib", path)
    library = loader.create_module(ModuleSpec("_lib", loader, origin=path))
    loader.exec_module(library)

    def compile() -> None:
        tokenizer = library.LLTokenizer("byte", slices=[])
        library.LLMatcher(tokenizer, sys.stdin.read(), log_level=0).compute_bitmask()

    threading.stack_size(STACK)
    threading.Thread(target=compile).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
