"""The slash commands of `/ws/chat`. Each returns the text of a notice."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from ..core.errors import RequestError
from ..core.layout import describe_layers
from ..core.settings import parse_boundaries
from ..engine import Engine
from .wire import Json

# One word after the slash, so that "/etc/hosts is empty, why?" still goes to the model.
PATTERN = re.compile(r"\s*(/[a-zA-Z]+)(?:\s+(.*))?", re.DOTALL)


class Subject(Protocol):
    """What a command may act on."""

    @property
    def engine(self) -> Engine: ...

    def require_admin(self) -> None: ...

    async def reset(self) -> None: ...


@dataclass(frozen=True)
class Command:
    run: Callable[[Subject, str], Awaitable[str]]
    summary: str
    example: str = ""  # of its argument
    slow: bool = False  # later frames do not wait for it


def split_command(content: str) -> tuple[str, str] | None:
    """The name and the argument, if this message is a command."""
    match = PATTERN.fullmatch(content)
    return (match[1].lower(), (match[2] or "").strip()) if match else None


def find_command(name: str) -> Command:
    if name not in COMMANDS:
        raise RequestError(f"There is no command {name:.40}. Try {', '.join(COMMANDS)}.")
    return COMMANDS[name]


def _layout(status: Json) -> str:
    lines = [f"{status['layers']} layers, layout version {status['version']}"]
    for index, shard in enumerate(status["shards"]):
        held = "lost" if shard["problem"] else describe_layers(shard["start"], shard["end"])
        size = (shard["weight_bytes"] + shard["state_bytes"]) / 2**20
        lines.append(f"Shard {index} on {shard['device']}: {held}, {size:,.1f} MiB")
    return "\n".join(lines)


async def _layers(chat: Subject, argument: str) -> str:
    return _layout(chat.engine.status())


async def _resize(chat: Subject, argument: str) -> str:
    chat.require_admin()
    if not argument:
        ends = " ".join(str(shard["end"]) for shard in chat.engine.status()["shards"])
        raise RequestError(f"Give each shard's end layer. The present layout is /resize {ends}")
    outcome = await chat.engine.resize(parse_boundaries(argument))
    moved = outcome["moved_layers"]
    return (
        f"Moved {moved} layer{'s' * (moved != 1)} in {outcome['total_ms']:.0f} ms; "
        f"replies paused for {outcome['pause_ms']:.1f} ms.\n{_layout(outcome)}"
    )


async def _balance(chat: Subject, argument: str) -> str:
    switches = {"": None, "on": True, "off": False}
    if argument.lower() not in switches:
        raise RequestError("Say /balance on or /balance off.")
    if argument:
        chat.require_admin()
    balancer = chat.engine.balancer(switches[argument.lower()])
    lines = [f"The balancer is {'on' if balancer['enabled'] else 'off'}."]
    for decision in balancer["decisions"][-3:]:
        lines.append(f"{decision['from']} to {decision['to']}: {decision['reason']}")
    return "\n".join(lines)


async def _reset(chat: Subject, argument: str) -> str:
    await chat.reset()
    return "The conversation starts afresh."


async def _help(chat: Subject, argument: str) -> str:
    return "\n".join(
        f"{name} {command.example}".strip() + f": {command.summary}"
        for name, command in COMMANDS.items()
    )


COMMANDS = {
    "/layers": Command(_layers, "show which layers each shard holds"),
    "/resize": Command(_resize, "move to these end layers, one per shard", "10 30", slow=True),
    "/balance": Command(_balance, "let layers move unasked, or stop that", "on"),
    "/reset": Command(_reset, "forget the conversation"),
    "/help": Command(_help, "list the commands"),
}
