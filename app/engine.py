"""The front door: open a model, generate, resize, report."""

from __future__ import annotations

import asyncio
import logging
import struct
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from numbers import Integral
from pathlib import Path
from typing import Any

from . import reports, runtime
from .core.errors import (
    EngineError,
    LayershiftError,
    RequestError,
    ShardLostError,
    UnavailableError,
)
from .core.grammar import Grammar
from .core.layout import Layout
from .core.progress import Progress, silent
from .core.request import Chunk, Prompt, Request, Sampling, check_number, make_request
from .core.sequence import Sequence as TokenSequence
from .core.settings import OBJECTIVES, Settings
from .core.snapshot import Snapshot
from .core.step import Step
from .core.tasks import Tasks
from .decoding.reply import Reply
from .scheduler.moves import Moved
from .scheduler.recovery import Recovery
from .telemetry import Telemetry
from .text.chat import ChatTemplate
from .text.controls import message_ends
from .text.length import refuse_far_too_long
from .text.tokenizer import Tokenizer, well_formed

log = logging.getLogger("layershift")

Json = dict[str, Any]

_LONG_TEXT = 2048  # characters; more are tokenized off the loop
_PROBE_SECONDS = 1.0
_LONGEST_NAME = 200
_CHAT_OPTIONS = (
    *("tools", "tool_choice", "parallel_tool_calls"),
    *("response_format", "continue_final_message"),
)


class Engine:
    """A model across shards. Use `Engine.open`, and call it from that event loop only."""

    def __init__(
        self, model: str | Path | None, settings: Settings, progress: Progress = silent
    ) -> None:
        self.settings = settings
        self._model, self._progress = model, progress
        self._loaded: runtime.Runtime | None = None
        self._telemetry: Telemetry | None = None  # these two are for the dashboard
        self._loading: Json | None = None
        self._why_not_ready = "The model is still loading."
        self._cleanup = AsyncExitStack()
        self._tasks = Tasks()
        self._probing = False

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
        plan = await runtime.make_plan(self._model, self.settings, self._report, self._cleanup)
        loaded = await runtime.load(plan, self.settings, self._report, self._cleanup)
        self._loaded, self._telemetry = loaded, Telemetry(loaded)
        loaded.pipeline.watchers.append(self._probe_after_failure)
        self._tasks.spawn(loaded.layouts.watch())
        self._tasks.spawn(loaded.transfers.shelves.watch())
        self._tasks.spawn(self._recompute_stale_pins())
        for node in loaded.machines.nodes:
            self._tasks.spawn(node.watch())
        if loaded.machines.nodes:
            timeout = self.settings.resize_timeout
            self._tasks.spawn(
                Recovery(loaded.pipeline, loaded.layouts, loaded.transfers, timeout).watch()
            )

    async def close(self) -> None:
        self._loaded = self._telemetry = None
        self._why_not_ready = "The engine is closed."
        await self._tasks.close()
        await self._cleanup.aclose()

    @property
    def ready(self) -> bool:
        return self._loaded is not None

    @property
    def problem(self) -> str | None:
        """Why a request would fail now, if it would."""
        if not self._loaded:
            return self._why_not_ready
        return self._loaded.pipeline.outage or self._loaded.pipeline.problem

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

    @property
    def sampling(self) -> Sampling:
        """The defaults for requests."""
        return self._runtime.sampling

    def properties(self) -> Json:
        return reports.properties(self._runtime)

    def status(self) -> Json:
        return reports.status(self._runtime, self._runtime.pipeline.layout)

    async def chat(
        self, messages: Sequence[Mapping[str, Any]], **options: Any
    ) -> AsyncGenerator[Chunk, None]:
        """The reply to a conversation. Options: those of `prepare_chat`, `Request`, `Sampling`."""
        options = _with_grammar_as_format(options)
        asked = {name: options.pop(name) for name in _CHAT_OPTIONS if name in options}
        variables = options.pop("chat_template_kwargs", None)
        prompt = await self.prepare_chat(messages, variables=variables, **asked)
        options |= {"grammar": prompt.grammar, "reader": prompt.reader}
        request = make_request(prompt.tokens, self.sampling, options)
        async with aclosing(self.generate(request)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def complete(
        self, prompt: str | Sequence[int], **options: Any
    ) -> AsyncGenerator[Chunk, None]:
        """The continuation of a text, or of token ids."""
        options = _with_grammar_as_format(options)
        if grammar := await self.compile_grammar(options.pop("response_format", None)):
            options["grammar"] = grammar
        request = make_request(await self.encode(prompt), self.sampling, options)
        async with aclosing(self.generate(request)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def prepare_chat(
        self,
        messages: object,
        *,
        tools: object = None,
        tool_choice: object = None,
        parallel_tool_calls: bool = True,
        response_format: object = None,
        variables: object = None,
        continue_final_message: bool = False,
    ) -> Prompt:
        """What a `Request` needs to answer a conversation. The arguments are OpenAI's."""
        return await self._runtime.prompts.prepare(
            messages,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            response_format=response_format,
            variables=variables,
            continue_final_message=continue_final_message,
        )

    async def compile_grammar(self, response_format: object) -> Grammar | None:
        """What holds a plain completion to a format."""
        return await self._runtime.prompts.grammar(response_format)

    async def encode_chat(
        self,
        messages: object,
        tools: object = None,
        variables: object = None,
        add_generation_prompt: bool = True,
    ) -> list[int]:
        return await self.template.encode(
            messages,
            tools=tools,
            variables=variables,
            add_generation_prompt=add_generation_prompt,
            room=self._runtime.capacity.sequence_tokens,
        )

    async def encode(self, prompt: str | Sequence[int]) -> list[int]:
        if not isinstance(prompt, str):
            return [int(id) if isinstance(id, Integral) else id for id in prompt]  # NumPy's too
        if len(prompt) < _LONG_TEXT:
            return self.tokenizer.encode(prompt, bos=True, special=True)
        context = self._runtime.capacity.sequence_tokens
        await asyncio.to_thread(refuse_far_too_long, self.tokenizer, prompt, context)
        return await asyncio.to_thread(self.tokenizer.encode, prompt, bos=True, special=True)

    def check(self, request: Request) -> int:
        """Refuse a request that cannot run, or else give the most tokens that it may generate."""
        loaded = self._runtime
        if loaded.pipeline.outage:
            raise ShardLostError(loaded.pipeline.outage)
        return request.check(loaded.model.vocabulary, loaded.capacity.sequence_tokens)

    def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        """Refuses a bad request at once; a good one runs from the first read until it is closed."""
        return self._stream(self._sequence(request))

    async def resize(
        self, boundaries: object, *, dry_run: bool = False, expected_version: int | None = None
    ) -> Json:
        """Move layers between shards while serving. Once begun, it outlives a caller who leaves."""
        loaded = self._runtime
        target = Layout.checked(boundaries, len(loaded.shards), loaded.model.graph.layers)
        if not dry_run:
            return await self._move(loaded.layouts.resize(target, expected_version))

        async def foresee() -> Json:
            await loaded.layouts.check(target, expected_version)
            status = reports.status(loaded, target)
            status["balancer"]["enabled"] = False
            return status | {"predicted_tokens_per_second": await loaded.layouts.predict(target)}

        return await self._detached(foresee())

    async def set_budget(self, shard: int, nbytes: int) -> Json:
        """Give a shard a new memory budget. Layers leave or return to suit it."""
        check_number("The shard", shard, 0, len(self._runtime.shards) - 1, whole=True)
        check_number("bytes", nbytes, 0, whole=True)
        return await self._move(self._runtime.layouts.set_budget(shard, nbytes))

    def balancer(self, enabled: bool | None = None, objective: str | None = None) -> Json:
        """Its settings and recent decisions, after any changes given."""
        layouts = self._runtime.layouts
        if objective not in (None, *OBJECTIVES):
            raise RequestError(f"objective must be one of {', '.join(OBJECTIVES)}.")
        layouts.balancer.objective = objective or layouts.balancer.objective
        if enabled is not None:
            layouts.balancing = enabled
        return reports.balancer(self._runtime)

    async def snapshots(self) -> Json:
        """What each tier holds."""
        await self._runtime.transfers.shelves.refresh()
        return reports.snapshots(self._runtime)

    async def pin_snapshot(self, name: str, prompt: str | Sequence[int]) -> Json:
        """Compute a prefix, and keep it on disk until it is deleted or its name is used again."""
        if not (isinstance(name, str) and name.strip() and len(name) <= _LONGEST_NAME):
            raise RequestError(f"A snapshot's name is text of 1 to {_LONGEST_NAME} characters.")
        self._runtime.transfers.shelves.needs_disk()
        request = Request(tuple(await self.encode(prompt)), max_tokens=1)
        return await self._detached(self._pin(well_formed(name), request))

    async def delete_snapshot(self, name: str) -> None:
        await self._runtime.transfers.shelves.unpin(name)

    async def delete_automatic_snapshots(self) -> int:
        """Remove this model's conversations from every tier, and count them. Pins stay."""
        return await self._runtime.transfers.delete_automatic()

    @property
    def _runtime(self) -> runtime.Runtime:
        if not self._loaded:
            raise UnavailableError(self._why_not_ready)
        return self._loaded

    def _report(self, task: str, done: int, total: int) -> None:
        self._loading = {"task": task, "done": done, "total": total}
        self._progress(task, done, total)

    def _sequence(self, request: Request) -> TokenSequence:
        loaded, tokenizer = self._runtime, self.tokenizer
        room = self.check(request)
        banned = tokenizer.suppressed_ids | (tokenizer.stop_ids if request.ignore_eos else set())
        ends = message_ends(request.prompt, tokenizer._vocabulary.control_ids, tokenizer.stop_ids)
        return TokenSequence(request, room, banned, ends, loaded.scopes.of(request.cache_salt))

    async def _recompute_stale_pins(self) -> None:
        """Compute again each pin that other weights, code or kernels made, under its name.

        This runs once. Two differing servers on one folder would otherwise take turns for ever.
        """
        shelves = self._runtime.transfers.shelves
        await shelves.wait_for_disk()
        await shelves.refresh()
        for pin in [each for each in shelves.kept_in(shelves.disk) if each in shelves.stale]:
            if pin.name and pin in shelves.homes:
                log.warning("The pin %r is out of date, and is being computed again.", pin.name)
                tokens = struct.unpack(f"<{pin.token_count}I", pin.tokens)
                try:
                    await self._pin(pin.name, Request(tokens, max_tokens=1), replaces=pin)
                except LayershiftError as error:
                    log.warning("The pin %r is kept, but cannot be reused: %s", pin.name, error)

    async def _pin(self, name: str, request: Request, replaces: Snapshot | None = None) -> Json:
        loaded = self._runtime
        claims, save = loaded.pipeline.scheduler.cache.claims, loaded.transfers.save
        saves: list[asyncio.Task[Snapshot]] = []
        while not saves:  # again, if it was preempted in its last step
            sequence = self._sequence(request)
            claims[sequence] = lambda prefix: saves.append(save(prefix, name, replaces))
            try:
                async for _ in self._stream(sequence):
                    pass
            finally:
                claims.pop(sequence, None)
        return reports.snapshot(await saves[0], "disk")

    def _stream(self, sequence: TokenSequence) -> AsyncGenerator[Chunk, None]:
        return self._runtime.pipeline.stream(sequence, Reply(sequence.request, self.tokenizer))

    async def _move(self, move: Coroutine[Any, Any, Moved]) -> Json:
        async def move_and_report() -> Json:
            moved = await move
            return self.status() | reports.moved(moved)

        return await self._detached(move_and_report())

    async def _detached(self, work: Coroutine[Any, Any, Json]) -> Json:
        task = self._tasks.spawn(work)
        try:
            await asyncio.wait([task])  # unlike awaiting it, this does not cancel it too
        except asyncio.CancelledError:
            task.add_done_callback(_log_if_unexpected)
            raise
        if task.cancelled():
            raise UnavailableError("The engine was closed meanwhile.")
        return task.result()

    def _probe_after_failure(self, step: Step) -> None:
        """Whoever heeds `problem` sends no request, so the engine must find out when it ends."""

        async def probe() -> None:
            while self.problem:
                await asyncio.sleep(_PROBE_SECONDS)
                with suppress(EngineError):
                    async for _ in self.generate(Request((0,), max_tokens=1, cache_prompt=False)):
                        pass
            self._probing = False

        if self._loaded and self.problem and not self._probing:
            self._probing = True
            self._tasks.spawn(probe())


def _with_grammar_as_format(options: Json) -> Json:
    """`grammar` is GBNF text, as in a request."""
    if not (grammar := options.pop("grammar", None)):
        return options
    if not isinstance(grammar, str) or options.get("response_format") is not None:
        raise RequestError("`grammar` takes GBNF text, and excludes `response_format`.")
    return options | {"response_format": {"type": "grammar", "grammar": grammar}}


def _log_if_unexpected(task: asyncio.Task[Json]) -> None:
    """Its caller has left. A refusal is then of no interest, but a bug still is."""
    if not task.cancelled() and not isinstance(error := task.exception(), LayershiftError | None):
        log.error("An admin request failed unexpectedly.", exc_info=error)


async def plan(model: str | Path | None, settings: Settings, progress: Progress = silent) -> Json:
    """What an engine would put where, from the model's header alone."""
    async with AsyncExitStack() as cleanup:
        return await reports.plan(
            await runtime.make_plan(model, settings, progress, cleanup, download=False)
        )
