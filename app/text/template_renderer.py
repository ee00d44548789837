"""Renders Jinja templates in a child process, which runs `template_sandbox.py`."""

from __future__ import annotations

import marshal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from ..core.errors import EngineError, UnavailableError

RENDER_SECONDS = 5.0
_START_SECONDS = 60.0  # generous: a machine that is loading a model may be swapping

Cause = Literal["refusal", "broken", "failure", "halt"]


class TemplateError(Exception):
    """A template refused its input, did not compile, failed as it ran, or had to be halted."""

    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(" ".join(detail.encode(errors="replace").decode().split()).rstrip("."))
        self.cause = cause


class TemplateRenderer:
    """Renders templates in a sandbox process, and starts a new one whenever that has died.

    Its calls block. Any thread may make them, and they run one at a time.
    """

    def __init__(self) -> None:
        self._sandbox: _Sandbox | None = None
        self._closed = False
        self._in_use = threading.Lock()
        self._starting = threading.Lock()  # so that no process starts unseen by `close`

    def render(self, source: str, context: Mapping[str, Any] | None) -> str:
        """Render a template or, without a context, only check that it compiles."""
        with self._in_use:
            self._check_open()
            return self._render(source, context)

    def close(self) -> None:
        with self._starting:
            self._closed = True
            if sandbox := self._sandbox:
                sandbox.process.kill()  # this wakes a thread that is waiting for an answer
        with self._in_use:
            self._discard_sandbox()

    def _render(self, source: str, context: Mapping[str, Any] | None) -> str:
        job = marshal.dumps({"source": source, "context": context, "seconds": RENDER_SECONDS})
        sandbox = self._running_sandbox()
        try:
            cause, text = sandbox.ask(job, RENDER_SECONDS)
        except OSError as error:
            self._discard_sandbox()
            self._check_open()
            if isinstance(error, TimeoutError):
                raise TemplateError("halt", f"it ran for over {RENDER_SECONDS:g} seconds") from None
            raise TemplateError("halt", "its process ended") from None
        if cause != "text":
            raise TemplateError(cause, text)
        return text

    def _running_sandbox(self) -> _Sandbox:
        if self._sandbox and self._sandbox.process.poll() is None:
            return self._sandbox
        self._discard_sandbox()
        try:
            with self._starting:
                self._check_open()
                self._sandbox = _Sandbox()
            self._sandbox.ask(b"", _START_SECONDS)  # waits for its "ready"
        except OSError as error:
            self._discard_sandbox()
            self._check_open()
            raise EngineError(f"The process for chat templates did not start: {error}.") from None
        return self._sandbox

    def _discard_sandbox(self) -> None:
        sandbox, self._sandbox = self._sandbox, None
        if sandbox:
            sandbox.close()

    def _check_open(self) -> None:
        if self._closed:
            raise UnavailableError("The engine is closed.")


class _Sandbox:
    """One sandbox process and the socket to it. Its calls block."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._answers = self._socket.makefile("rb")
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("template_sandbox.py")],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )

    def ask(self, job: bytes, seconds: float) -> tuple[Any, str]:
        self._socket.settimeout(seconds)
        self._socket.sendall(job)
        kind, _, length = self._answers.readline().partition(b" ")
        if not length.endswith(b"\n") or len(data := self._answers.read(int(length))) < int(length):
            raise ConnectionError("the process ended")
        return kind.decode(), data.decode(errors="surrogatepass")

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._answers.close()
        self._socket.close()
