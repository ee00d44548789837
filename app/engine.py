"""The front door: open a model, generate, resize, report."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

from . import reports, runtime
from .core.errors import ConflictError, EngineError
from .core.layout import Layout
from .core.progress import Progress, silent
from .core.request import Chunk, Request, Sampling, make_request
from .core.sequence import Sequence as TokenSequence
from .core.settings import Settings
from .core.step import Step
from .decoding.reply import Reply
from .scheduler.moves import Move, Moved
from .text.chat import ChatTemplate
from .text.tokenizer import Tokenizer

Json = dict[str, Any]
T = TypeVar("T")

_LONG_TEXT = 2048  # characters; more are tokenized off the loop
_PROBE_SECONDS = 1.0


class Engine:
    """A model across shards. Use `Engine.open`, and call it from that event loop only."""

    def __init__(
        self, model: str | Path | None, settings: Settings, progress: Progress = silent
    ) -> None:
        self.settings = settings
        self._model, self._progress = model, progress
        self._loaded: runtime.Runtime | None = None
        self._why_not_ready = "The model is still loading."
        self._cleanup = AsyncExitStack()
        self._resizing = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._probing = False
        self._version = 1

    @classmethod
    @asynccontextmanager
    async def open(cls, model: str | Path | None = None, **settings: Any) -> AsyncIterator[Engine]:
        """Load a GGUF file, a hub repository or a folder of safetensors. See `Settings`."""
        engine = cls(model, Settings(**settings))
        try:
            await engine.start()
            yield engine
        finally:
            await engine.close()

    async def start(self) -> None:
        self._loaded = await runtime.load(self._model, self.settings, self._progress, self._cleanup)
        self._loaded.pipeline.watchers.append(self._probe_after_failure)

    async def close(self) -> None:
        self._loaded, self._why_not_ready = None, "The engine is closed."
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._cleanup.aclose()

    @property
    def ready(self) -> bool:
        return self._loaded is not None

    @property
    def problem(self) -> str | None:
        """Why a request would fail now, if it would."""
        return self._loaded.pipeline.problem if self._loaded else self._why_not_ready

    @property
    def path(self) -> Path:
        return self._runtime.model.file.path

    @property
    def name(self) -> str:
        return self.settings.alias or self.path.stem

    @property
    def tokenizer(self) -> Tokenizer:
        return self._runtime.tokenizer

    @property
    def template(self) -> ChatTemplate:
        return self._runtime.template

    def properties(self) -> Json:
        return reports.properties(self._runtime)

    def status(self) -> Json:
        return reports.status(self._runtime, self._runtime.pipeline.layout, self._version)

    async def chat(
        self, messages: Sequence[Mapping[str, Any]], **options: Any
    ) -> AsyncGenerator[Chunk, None]:
        """The reply to a conversation. The options are the fields of `Request` and `Sampling`."""
        variables = options.pop("chat_template_kwargs", None)
        prompt = await self.encode_chat(messages, variables=variables)
        async with aclosing(self.complete(prompt, **options)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def complete(
        self, prompt: str | Sequence[int], **options: Any
    ) -> AsyncGenerator[Chunk, None]:
        """The continuation of a text, or of token ids."""
        request = make_request(await self.encode(prompt), self.settings.sampling, options)
        async with aclosing(self.generate(request)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def encode_chat(
        self, messages: object, tools: object = None, variables: object = None
    ) -> list[int]:
        return await self.template.encode(messages, tools=tools, variables=variables)

    async def encode(self, prompt: str | Sequence[int]) -> list[int]:
        if not isinstance(prompt, str):
            return [int(id) if isinstance(id, Integral) else id for id in prompt]  # NumPy's too
        if len(prompt) < _LONG_TEXT:
            return self.tokenizer.encode(prompt, bos=True, special=True)
        return await asyncio.to_thread(self.tokenizer.encode, prompt, bos=True, special=True)

    def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        """Refuses a bad request at once; a good one runs from the first read until it is closed."""
        loaded = self._runtime
        room = request.check(loaded.model.vocabulary, loaded.capacity.sequence_tokens)
        banned = loaded.tokenizer.stop_ids if request.ignore_eos else ()
        return self._stream(TokenSequence(request, room, banned))

    async def resize(
        self, boundaries: object, *, dry_run: bool = False, expected_version: int | None = None
    ) -> Json:
        """Move layers between shards while serving. Once begun, it outlives a caller who leaves."""
        loaded = self._runtime
        target = Layout.checked(boundaries, len(loaded.shards), loaded.model.graph.layers)
        if dry_run:
            self._check_resize(target, expected_version)
            return reports.status(loaded, target, self._version)
        task = self._spawn(self._resize(target, expected_version))
        await asyncio.wait([task])
        if task.cancelled():
            raise EngineError("The engine was closed during the resize.")
        return task.result()

    @property
    def _runtime(self) -> runtime.Runtime:
        if not self._loaded:
            raise EngineError(self._why_not_ready)
        return self._loaded

    async def _stream(self, sequence: TokenSequence) -> AsyncGenerator[Chunk, None]:
        pipeline, reply = self._runtime.pipeline, Reply(sequence.request, self.tokenizer)
        pipeline.submit(sequence, reply)
        try:
            while not (chunk := await reply.read()).finish_reason:
                yield chunk
            yield chunk
        finally:
            pipeline.cancel(sequence)

    def _check_resize(self, target: Layout, expected_version: int | None) -> None:
        loaded = self._runtime
        if expected_version not in (None, self._version):
            raise ConflictError(
                f"The layout is at version {self._version}, not {expected_version}. "
                "Read the status, then try again."
            )
        if shortfall := loaded.budgets.shortfall(loaded.capacity, loaded.pipeline.layout, target):
            raise ConflictError(
                f"That move does not fit: {shortfall}. Move fewer layers at a time."
            )

    async def _resize(self, target: Layout, expected_version: int | None) -> Json:
        async with self._resizing:
            self._check_resize(target, expected_version)
            loaded, started, moved = self._runtime, time.perf_counter(), Moved()
            if target != loaded.pipeline.layout:
                timeout = self.settings.resize_timeout
                moved = await Move(loaded.pipeline, loaded.budgets.footprint, target, timeout).run()
                self._version += 1
            return self.status() | {
                "moved_layers": moved.layers,
                "moved_bytes": moved.nbytes,
                "pause_ms": 1000 * moved.pause_seconds,
                "total_ms": 1000 * (time.perf_counter() - started),
            }

    def _probe_after_failure(self, step: Step) -> None:
        """Whoever heeds `problem` sends no request, so the engine must find out when it ends."""

        async def probe() -> None:
            while self.problem:
                await asyncio.sleep(_PROBE_SECONDS)
                with suppress(EngineError):
                    async for _ in self.generate(Request((0,), Sampling(temperature=0), 1)):
                        pass
            self._probing = False

        if self._loaded and self.problem and not self._probing:
            self._probing = True
            self._spawn(probe())

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
