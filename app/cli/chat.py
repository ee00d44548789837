"""`layershift chat`: a terminal client of `/ws/chat`."""

import asyncio
import re
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import aiohttp
from rich.console import Console

from ..core.errors import LayershiftError
from ..core.request import Json
from .args import ChatFlags
from .values import parse_key, parse_url

_CONNECT_SECONDS = 10
_EXIT_COMMANDS = ("/exit", "/quit")
# An escape sequence may be cut between frames, but does nothing without its control character.
_UNSAFE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run(flags: ChatFlags) -> None:
    """Read and answer lines. The event loop runs only during an answer, so plain `input` works."""
    url, key = parse_url(flags.url), parse_key("--api-key", flags.api_key)
    screen, is_tty, stack = _Screen(), sys.stdin.isatty(), AsyncExitStack()
    for stream in sys.stdin, sys.stdout:
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    with asyncio.Runner() as runner:
        try:
            name, socket = runner.run(stack.enter_async_context(_connect(url, key)))
            session = _Session(socket, screen)
            if is_tty:
                with suppress(ImportError):
                    import readline  # noqa: F401  (`input` gains editing and history)
                screen.line(f"{name} at {url}", "bold")
                screen.line("/help lists commands. Ctrl-C stops a reply, and Ctrl-D leaves.", "dim")
            while (
                content := _read_line(is_tty)
            ) is not None and content.lower() not in _EXIT_COMMANDS:
                if content and (refusal := runner.run(session.ask(content))):
                    if not is_tty:
                        raise LayershiftError(refusal)
                    screen.line(refusal, "red")
            if is_tty and content is None:
                screen.line("")
        finally:
            runner.run(stack.aclose())


class _Screen:
    """Replies go to standard output. In a pipe, everything else goes to standard error."""

    def __init__(self) -> None:
        self._main = Console()
        self._aside = self._main if self._main.is_terminal else Console(stderr=True)
        self._open: tuple[Console, str] | None = None  # the unfinished line's console and style

    def write(self, text: str, style: str = "") -> None:
        console = self._aside if style else self._main
        if self._open != (console, style):
            self.end_line()
        if text := strip_controls(text):
            console.out(text, style=style, end="", highlight=False)
            self._open = None if text.endswith("\n") else (console, style)

    def end_line(self) -> None:
        if self._open:
            self._open[0].out()
        self._open = None

    def line(self, text: str, style: str = "") -> None:
        self.end_line()
        self.write(text + "\n", style)


class _Session:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse, screen: _Screen) -> None:
        self._socket, self._screen = socket, screen

    async def ask(self, content: str) -> str | None:
        """Show the answer, or return why there is none. Ctrl-C cancels it; a second one leaves."""
        loop, cancels = asyncio.get_running_loop(), list[asyncio.Task[None]]()

        def cancel() -> None:
            loop.remove_signal_handler(signal.SIGINT)
            cancels.append(loop.create_task(self._send(type="cancel")))

        loop.add_signal_handler(signal.SIGINT, cancel)
        try:
            await self._send(type="message", content=content)
            last = await self._show_answer()
            if cancels and last.get("finish_reason") != "cancelled":
                await self.receive()  # a cancel that came too late gets a `done` of its own
        finally:
            loop.remove_signal_handler(signal.SIGINT)
            self._screen.end_line()
        return strip_controls(last["message"]) if last["type"] == "error" else None

    async def receive(self) -> Json:
        frame = await self._socket.receive()
        if frame.type != aiohttp.WSMsgType.TEXT:
            raise LayershiftError("The server closed the connection. Check that it is running.")
        return dict(frame.json())

    async def _send(self, **frame: str) -> None:
        with suppress(ConnectionError):  # `receive` will say so
            await self._socket.send_json(frame)

    async def _show_answer(self) -> Json:
        while True:
            match frame := await self.receive():
                case {"type": "token", "text": text}:
                    self._screen.write(text)
                case {"type": "reasoning", "text": text}:
                    self._screen.write(text, "dim")
                case {"type": "notice", "text": text}:
                    self._screen.line(text)
                    return frame
                case {"type": "done"}:
                    self._screen.line(_usage_line(frame), "dim")
                    return frame
                case {"type": "error"}:
                    return frame


def _usage_line(done: Json) -> str:
    timings, usage = done["timings"], done["usage"]
    ending = {"cancelled": "cancelled after ", "length": "cut off at "}
    return (
        f"[{ending.get(done['finish_reason'], '')}{usage['completion_tokens']} tokens, "
        f"{timings['predicted_per_second']:.1f} tokens/s; "
        f"prompt {usage['prompt_tokens']}, {timings['cache_n']} cached]"
    )


@asynccontextmanager
async def _connect(
    url: str, key: str | None
) -> AsyncIterator[tuple[str, aiohttp.ClientWebSocketResponse]]:
    """Yield the model's name and the socket. A plain request goes first, for its clearer errors."""
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    async with aiohttp.ClientSession(headers=headers) as http:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                async with http.get(f"{url}/v1/models") as response:
                    answer = await response.json()
                if response.status == 401:
                    wanted = "does not accept that key" if key else "wants a key"
                    raise LayershiftError(f"{url} {wanted}. Give its key with --api-key.")
                if not response.ok:
                    raise LayershiftError(
                        strip_controls(f"{url} says: {answer['error']['message']}")
                    )
                name, socket = answer["data"][0]["id"], await http.ws_connect(f"{url}/ws/chat")
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
            raise LayershiftError(
                f"No layershift server answers at {url}. Start one with `layershift serve`, "
                "or check --url."
            ) from None
        async with socket:
            yield name, socket


def _read_line(is_tty: bool) -> str | None:
    """Read a line, or return None at the end of input. On a terminal, Ctrl-C discards the line."""
    try:
        return input("\n> " if is_tty else "").strip()
    except EOFError:
        return None
    except KeyboardInterrupt:
        if is_tty:
            return ""
        raise


def strip_controls(text: str) -> str:
    """Remove escape sequences and control characters, so a reply cannot drive the terminal."""
    return _UNSAFE.sub("", text)
