"""`/ws/chat`. Replies and slow commands run as tasks, so the next frame is always heard."""

import asyncio
from contextlib import AbstractContextManager

from aiohttp import web

from ..core.errors import RequestError
from ..engine import Engine
from .commands import Command, find_command, split_command
from .keys import Rights
from .sockets import IN_A_FRAME, Socket, accept
from .state import loaded
from .traffic import TRAFFIC, Visit
from .turn import Message, Turn
from .wire import Json, decode_fields

routes = web.RouteTableDef()


class Conversation:
    def __init__(self, request: web.Request, socket: Socket) -> None:
        self._app, self._remote = request.app, request.remote
        self._socket = socket
        self._history: list[Json] = []
        self._running: tuple[Turn, asyncio.Task[None]] | None = None
        self._slow_command: asyncio.Task[None] | None = None

    @property
    def engine(self) -> Engine:
        return loaded(self._app)

    def require_admin(self) -> None:
        self._socket.caller.require(Rights.ADMIN, IN_A_FRAME)

    async def hear(self, frame: bytes) -> None:
        try:
            fields = await decode_fields(frame)
            match fields.get("type"):
                case "message":
                    await self._message(Message.read(fields))
                case "cancel":
                    await self._cancel()
                case "auth":
                    self._socket.caller.present(fields.get("key"))
                case _:
                    raise RequestError('A frame\'s `type` is "message", "cancel" or "auth".')
        except Exception as failure:
            await self._socket.refuse(failure)

    async def reset(self) -> None:
        if self._running:
            await self._cancel()
        self._history = []

    async def _message(self, message: Message) -> None:
        if command := split_command(message.content or ""):
            await self._command(*command)
            return
        if self._running:
            raise RequestError("A reply is still streaming. Wait for `done`, or send `cancel`.")
        if not (message.content or message.messages):
            raise RequestError("A message needs `content`, or `messages`.")
        history = self._history if message.messages is None else message.messages
        asked = [{"role": "user", "content": message.content}] if message.content else []
        turn = Turn(history + asked)
        self._running = turn, self._socket.spawn(self._reply(turn, message))

    async def _reply(self, turn: Turn, message: Message) -> None:
        with self._visit("message") as visit:
            try:
                visit.traffic.check_open()
                visit.occupy(1)
                await turn.stream(self.engine, message, self._socket)
            except Exception as failure:
                self._running = None  # and the history is as it was, so the client can try again
                await self._socket.refuse(failure)
            else:
                visit.end(200)
                await self._finish(turn, remember=True)

    async def _cancel(self) -> None:
        turn = Turn([])  # every cancel gets its `done`, even one that came too late
        if self._running:
            turn, task = self._running
            task.cancel()
            await asyncio.wait([task])
        await self._finish(turn, remember=bool(turn.text or turn.reasoning))

    async def _finish(self, turn: Turn, remember: bool) -> None:
        self._running = None
        if remember:
            self._history = turn.history()
        await self._socket.send(turn.done())

    async def _command(self, name: str, argument: str) -> None:
        try:
            command = find_command(name)
        except RequestError as unknown:
            await self._socket.refuse(unknown, command=name)
            return
        if not command.slow:
            await self._obey(name, command, argument)
            return
        if self._slow_command:
            await self._slow_command  # one at a time, so a client cannot pile up tasks
        self._slow_command = self._socket.spawn(self._obey(name, command, argument))

    async def _obey(self, name: str, command: Command, argument: str) -> None:
        """The answer names the command, so that a client knows that its reply goes on."""
        with self._visit(name) as visit:
            try:
                visit.traffic.check_open()
                text = await command.run(self, argument)
            except Exception as failure:
                await self._socket.refuse(failure, command=name)
            else:
                visit.end(200)
                await self._socket.send({"type": "notice", "text": text, "command": name})

    def _visit(self, what: str) -> AbstractContextManager[Visit]:
        route = f"/ws/chat:{what}"
        return self._app[TRAFFIC].visit(route, f"{self._remote} WS {route}")


@routes.get("/ws/chat")
async def converse(request: web.Request) -> web.StreamResponse:
    async def listen(socket: Socket) -> None:
        conversation = Conversation(request, socket)
        async for frame in socket.frames():
            await conversation.hear(frame)
            await asyncio.sleep(0)  # frames that are already here would never yield the loop

    return await accept(request, listen)
