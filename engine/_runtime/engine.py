"""The public engine: starts and stops the parts, and holds the one source of health."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeAlias, TypeVar

import anyio
import anyio.lowlevel
import msgspec

from engine._api.encoded import Encoded
from engine._api.errors import EngineDeadError, StartupError, UnavailableError, checked, summarise
from engine._api.params import SamplingParams
from engine._api.preprocessed import Input, Preprocessed, RawPrompt
from engine._api.results import Embedding, ModelInfo, Output, Relevance, Stats, Tokens
from engine._api.settings import Seconds, Settings
from engine._runner.ranks.processes import follow
from engine._runtime.memory import MemoryBudget
from engine._runtime.metrics import Metrics
from engine._runtime.pools import Pools, usable_cores
from engine._runtime.requests import Choice, Requests
from engine._runtime.resident_memory import Resident
from engine._runtime.retrieval import Retrieval
from engine._runtime.scheduler_thread import SchedulerThread
from engine._runtime.scope import RequestScope, current_request, current_tenant, setting
from engine._runtime.stream import Stream

if TYPE_CHECKING:
    from engine._runtime.input_processor import InputProcessor

T = TypeVar("T")
Messages: TypeAlias = str | Sequence[Mapping[str, Any]] | RawPrompt
Prompt: TypeAlias = Messages | Preprocessed
Tools: TypeAlias = Sequence[Mapping[str, Any]] | None
Content: TypeAlias = str | Sequence[Mapping[str, Any]]  # a text, or content parts
Kwargs: TypeAlias = Mapping[str, Any] | None

_TICK = 0.1  # seconds between two looks at the scheduler thread
_ELSEWHERE = (
    "an engine works only on the event loop that entered it; from another thread, hand the call "
    "to that loop, as asyncio.run_coroutine_threadsafe or anyio.from_thread does"
)

log = logging.getLogger("foveal")


class Engine:
    """Serves one model, on asyncio or trio: `async with Engine(model, **settings) as engine`.

    Entering loads the model. Leaving fails whatever still runs, and ends every task and thread.
    A call from any loop but the one that entered it raises `RuntimeError`.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        self._settings = Settings.resolve(**settings, **({} if model is None else {"model": model}))
        self._metrics = Metrics(self.stats)
        self._memory = MemoryBudget(self._settings.media_memory_bytes)
        self._loop: object = None
        self._loop_thread: int | None = None
        self._stack: AsyncExitStack | None = None
        self._thread: SchedulerThread | None = None
        self._inputs: InputProcessor | None = None
        self._retrieval: Retrieval | None = None
        self._info: ModelInfo | None = None
        self._fatal_error: BaseException | None = None
        self._shutdown_started = self._hung = False
        self._died: anyio.Event | None = None

    @property
    def settings(self) -> Settings:
        return self._settings

    @property
    def info(self) -> ModelInfo | None:
        """None until the model is loaded."""
        return self._info

    @property
    def fatal_error(self) -> BaseException | None:
        """The first error that stopped the engine for good, a failure to load included."""
        return self._fatal_error

    @property
    def engine_dead(self) -> bool:
        """Whether there has been a fatal error. It never turns false again."""
        return self._fatal_error is not None

    @property
    def shutdown_started(self) -> bool:
        """Whether the engine is draining or has been left."""
        return self._shutdown_started

    def check_health(self) -> bool:
        """Whether a request would be taken now: loaded, not shutting down, and not dead."""
        return self._inputs is not None and not (self._shutdown_started or self.engine_dead)

    async def wait_until_dead(self) -> None:
        """Return once `engine_dead` is true."""
        self._check_loop()
        if not self.engine_dead:
            self._died = self._died or anyio.Event()
            await self._died.wait()

    def stats(self) -> Stats:
        """Current counts. Synchronous and cheap."""
        stats = self._thread.stats if self._thread else Stats()
        if self._inputs is None:
            return stats
        loader = self._inputs.loader
        return msgspec.structs.replace(
            stats,
            # Only the loop knows of those still loading; only the thread, of aborts under way.
            requests_waiting=max(
                stats.requests_waiting, len(self._requests) - stats.requests_running
            ),
            media_jobs=sum(pool.jobs for pool in self._pools.all),
            media_bytes_held=self._memory.used,
            media_cache_bytes=int(loader.cache.values.currsize),
            media_cache_hits_total=loader.cache.hits,
            media_decodes_total=loader.cache.loads,
        )

    def metrics(self) -> str:
        """`stats()` and the latency histograms, in Prometheus's text format."""
        return self._metrics.render()

    @contextmanager
    def hold_memory(self) -> Iterator[Callable[[int], None]]:
        """Count a server's own bytes, such as a request's body, against `media_memory_bytes`.

        Call the function with the total held, before allocating it. It raises `OverloadedError`
        if there is no room now, and `TooLargeError` if there never will be. What the engine is
        asked inside the block counts as the same request.
        """
        self._check_loop()
        with self._memory.input() as hold, setting(current_request, RequestScope()):
            yield hold.resize

    @contextmanager
    def tenant(self, name: str | None) -> Iterator[None]:
        """Keep what the engine is asked inside the block apart from other tenants, in every cache.

        No `cache_salt` can reach another tenant's entries. Tasks that the block starts inherit it.
        """
        with setting(current_tenant, checked(name, str | None, "tenant")):
            yield

    async def generate(
        self, messages: Prompt, params: SamplingParams | None = None, **options: Any
    ) -> Output:
        """The whole reply. Takes the options of `stream`."""
        stream = self.stream(messages, params, **options)
        del messages  # a long reply must not keep the media alive
        async with stream:
            return await stream.read_all()

    def stream(
        self,
        messages: Prompt,
        params: SamplingParams | None = None,
        *,
        tools: Tools = None,
        request_id: str | None = None,
        timeout: float | None = None,
        cache_salt: str | None = None,
        mm_processor_kwargs: Kwargs = None,
        media_io_kwargs: Kwargs = None,
        chat_template_kwargs: Kwargs = None,
        reasoning_effort: str | None = None,
        **options: Any,
    ) -> Stream:
        """The reply as it is generated. A plain string is one user message.

        After `timeout` seconds the request fails with `DeadlineError`. Requests share cached
        work only if they have the same `cache_salt`. `tools`, `chat_template_kwargs` and
        `reasoning_effort` go to the chat template. The further options are `adapter`, a name in
        `lora_modules`, and vLLM's `priority`,
        `add_generation_prompt`, `continue_final_message`, `add_special_tokens`,
        `truncate_prompt_tokens` and `truncation_side`.
        """
        media = (cache_salt, mm_processor_kwargs, media_io_kwargs)
        given = Input(messages, tools, *media, chat_template_kwargs, reasoning_effort, **options)
        return Stream(partial(self._submit, given, params, 1, request_id, timeout))

    @asynccontextmanager
    async def streams(
        self,
        messages: Prompt,
        params: SamplingParams | None = None,
        *,
        n: int,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> AsyncIterator[list[Stream]]:
        """`n` replies to one prompt, as streams that are entered. Takes the options of `stream`.

        They share one request id, and one copy of the media. Reply `i` gets `seed + i`.
        """
        n = checked(n, Annotated[int, msgspec.Meta(ge=1, le=self._settings.max_requests)], "n")
        choices = await self._submit(Input(messages, **options), params, n, request_id, timeout)
        del messages  # a long reply must not keep the media alive
        try:
            yield [Stream(None, choice) for choice in choices]
        finally:
            for choice in choices:
                choice.abort()

    async def _submit(
        self, given: Input, params: SamplingParams | None, n: int, id_: object, timeout: object
    ) -> list[Choice]:
        inputs, choices = self._admit(id_, timeout, n)
        work = partial(inputs.sequences, given, params or SamplingParams(), n)
        sequences = await self._requests.prepare(choices, work)
        for choice, sequence in zip(choices, sequences or (), strict=False):
            self._requests.submit(choice, sequence)
        return choices

    async def preprocess(
        self,
        messages: Messages,
        *,
        tools: Tools = None,
        cache_salt: str | None = None,
        mm_processor_kwargs: Kwargs = None,
        media_io_kwargs: Kwargs = None,
        chat_template_kwargs: Kwargs = None,
        reasoning_effort: str | None = None,
        **options: Any,
    ) -> Preprocessed:
        """Expanded token ids and tensors, which `generate` and `stream` accept."""
        inputs, choices = self._admit()
        media = (cache_salt, mm_processor_kwargs, media_io_kwargs)
        given = Input(messages, tools, *media, chat_template_kwargs, reasoning_effort, **options)
        return await self._prepare_only(choices, partial(inputs.preprocess, given))

    async def tokenize(
        self,
        messages: Messages,
        *,
        tools: Tools = None,
        cache_salt: str | None = None,
        mm_processor_kwargs: Kwargs = None,
        media_io_kwargs: Kwargs = None,
        chat_template_kwargs: Kwargs = None,
        reasoning_effort: str | None = None,
        max_tokens: int | None = None,
        **options: Any,
    ) -> Tokens:
        """The tokens of a prompt and of its media parts, even past the context. No tower runs.

        `max_tokens` matters only to `truncate_prompt_tokens=-1`, which leaves room for it.
        """
        max_tokens = SamplingParams(max_tokens=max_tokens).max_tokens
        inputs, choices = self._admit()
        media = (cache_salt, mm_processor_kwargs, media_io_kwargs)
        given = Input(messages, tools, *media, chat_template_kwargs, reasoning_effort, **options)
        return await self._prepare_only(choices, partial(inputs.tokenize, given, max_tokens))

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text of those tokens, special ones included."""
        inputs, choices = self._admit()
        return await self._prepare_only(choices, partial(inputs.detokenize, token_ids))

    def tokenizer_info(self) -> dict[str, Any]:
        """Return the `chat_template`, and the special tokens by roles such as `eos_token`."""
        if self._inputs is None:
            raise self._refusal()
        return self._inputs.tokenizer_info()

    async def _prepare_only(
        self, choices: list[Choice], work: Callable[[ExitStack], Awaitable[T]]
    ) -> T:
        result = await self._requests.prepare(choices, work)
        self._requests.end(choices[0], "stop")
        assert result is not None  # nobody knows its id, so nobody can abort it
        return result

    async def encode(
        self,
        item: object,
        *,
        cache_salt: str | None = None,
        mm_processor_kwargs: Kwargs = None,
        media_io_kwargs: Kwargs = None,
    ) -> Encoded:
        """The encoder's output for one content part, or for an image in any form."""
        inputs, [choice] = self._admit()
        given = Input(item, None, cache_salt, mm_processor_kwargs, media_io_kwargs)
        prepared = await self._requests.prepare([choice], partial(inputs.encoding, given))
        assert prepared is not None  # nobody knows its id, so nobody can abort it
        sequence, structure = prepared
        try:
            self._requests.submit(choice, sequence)
            await choice.wait()
        finally:
            choice.abort()
        choice.raise_error()
        return await inputs.encoded(sequence, structure)

    async def embed(
        self,
        inputs: Sequence[Prompt],
        *,
        instruction: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        **options: Any,
    ) -> list[Embedding]:
        """A vector for each input. Takes the options of `stream`, but no `request_id`.

        An `instruction` puts each input into Qwen3-VL-Embedding's prompt. Without one, the
        checkpoint's default prompt applies. Without that either, a string gets no chat template,
        and a chat no generation prompt.
        """
        return await self._retriever().embed(inputs, instruction, dimensions, normalize, options)

    async def rerank(
        self,
        query: Content,
        documents: Sequence[Content],
        *,
        instruction: str | None = None,
        **options: Any,
    ) -> list[Relevance]:
        """The documents' scores, best first, by Qwen3-VL-Reranker's prompt. Options as `embed`."""
        return await self._retriever().rerank(query, documents, instruction, options)

    def _retriever(self) -> Retrieval:
        self._check_loop()
        if self._retrieval is None or not self.check_health():
            raise self._refusal()
        return self._retrieval

    def abort(self, request_id: str) -> bool:
        """End a request, in any phase, with `finish_reason` "abort". False if none has that id."""
        if self._loop_thread not in (None, threading.get_ident()):  # a callback has no task
            raise RuntimeError(_ELSEWHERE)
        choices = self._requests.find(request_id) if self._inputs else []
        for choice in choices:
            choice.abort()
        return bool(choices)

    async def drain(self) -> None:
        """Refuse new requests, and fail those that outlast `shutdown_timeout`."""
        self._check_loop()
        self._shutdown_started = True
        if self._inputs is not None:
            with anyio.move_on_after(self._settings.shutdown_timeout):
                await self._requests.wait_until_empty()
            self._requests.fail_all(self._refusal)

    def _admit(
        self, request_id: object = None, timeout: object = None, n: int = 1
    ) -> tuple[InputProcessor, list[Choice]]:
        self._check_loop()
        if self._inputs is None or not self.check_health():
            raise self._refusal()
        request_id = checked(
            request_id, Annotated[str, msgspec.Meta(min_length=1)] | None, "request_id"
        )
        limits = [checked(timeout, Seconds | None, "timeout"), self._settings.request_timeout]
        return self._inputs, self._requests.admit(
            request_id, min(filter(None, limits), default=None), n
        )

    def _check_loop(self) -> None:
        if self._loop is not None and self._loop is not anyio.lowlevel.current_token().native_token:
            raise RuntimeError(_ELSEWHERE)

    def _refusal(self) -> UnavailableError:
        if self._fatal_error is not None:
            error = EngineDeadError(summarise(self._fatal_error))
            error.__cause__ = self._fatal_error
            return error
        if self._shutdown_started:
            return UnavailableError("the engine is shutting down")
        why = "the model is loading" if self._stack else "the engine is not entered"
        return UnavailableError(why)

    def _die(self, error: BaseException) -> None:
        if self.engine_dead:
            return
        self._fatal_error = error
        if self._inputs is not None and self._thread is not None:
            log.critical("The engine is dead: %s", summarise(error), exc_info=error)
            self._thread.stop()
            self._requests.fail_all(self._refusal)
        if self._died is not None:
            self._died.set()

    async def follow(self) -> None:
        """In place of entering it, where `node_rank` is not 0: run this machine's ranks.

        It returns when the engine on machine 0 is left, and raises if a rank fails.
        """
        await follow(self._settings, usable_cores())

    async def __aenter__(self) -> Self:
        if self._settings.node_rank:
            raise StartupError("node_rank: only 0 takes requests; use `foveal serve` or `follow`")
        if self._stack is not None:
            raise RuntimeError("an engine can be entered only once")
        self._stack = AsyncExitStack()
        self._loop = anyio.lowlevel.current_token().native_token
        self._loop_thread = threading.get_ident()
        self._stack.callback(self._leave_loop)
        try:
            await self._start(self._stack)
        except BaseException as error:
            if isinstance(error, Exception):
                self._die(error)
            await self._stack.aclose()
            raise
        return self

    def _leave_loop(self) -> None:
        self._loop = self._loop_thread = None

    async def __aexit__(self, *exc_info: object) -> None:
        # The caller's exception is not passed in, so no task group can wrap it.
        assert self._stack is not None
        self._check_loop()
        self._shutdown_started = True
        self._requests.fail_all(self._refusal)
        try:
            await self._stack.aclose()
        finally:
            self._inputs = self._retrieval = None

    async def _start(self, stack: AsyncExitStack) -> None:
        settings, metrics = self._settings, self._metrics
        self._pools = pools = Pools(settings)
        self._thread = thread = SchedulerThread(
            settings, pools, metrics, lambda outcomes: self._requests.deliver(outcomes), self._die
        )
        stack.push_async_callback(lambda: thread.join(self._hung))
        model, info = await thread.start()
        stack.callback(pools.renderer.close)
        for pool in pools.all:
            await stack.enter_async_context(pool)
        tasks = await stack.enter_async_context(anyio.create_task_group())
        stack.callback(tasks.cancel_scope.cancel)
        # Or an outer cancellation would be raised here, in place of the caller's own exception.
        stack.callback(setattr, tasks.cancel_scope, "shield", True)
        stack.callback(thread.stop)

        # This imports torch, which the scheduler thread has loaded by now.
        from engine._runtime.input_processor import InputProcessor

        memory = self._memory
        inputs = InputProcessor(model, info, settings, pools, tasks, metrics, memory)
        self._requests = Requests(thread, settings.max_requests, tasks, metrics)
        self._retrieval = Retrieval(model, settings, self._requests, self._admit, memory)
        self._info, self._inputs = info, inputs
        tasks.start_soon(self._watch, thread)
        tasks.start_soon(Resident(memory, inputs.loader.cache, pools.io).run)
        log.info(
            "Loaded %s on %s (%s, %s kernels, %d threads): context %d tokens, KV cache %d tokens",
            settings.model,
            info.device,
            ", ".join(filter(None, [info.dtype, settings.quantization])),
            info.kernels,
            pools.threads,
            info.max_model_len,
            info.kv_cache_tokens,
        )

    async def _watch(self, thread: SchedulerThread) -> None:
        """Measures the loop's lag, and notices a scheduler thread that has work but is stuck."""
        seen, stuck = thread.progress, 0.0
        while stuck < self._settings.stall_timeout:
            before = time.monotonic()
            await anyio.sleep(_TICK)
            self._metrics.loop_lag.observe(max(0, time.monotonic() - before - _TICK))
            # Counted in ticks, so that a suspended process does not wake up dead.
            stuck = stuck + _TICK if thread.working and thread.progress == seen else 0
            seen = thread.progress
        self._hung = True
        self._die(TimeoutError(f"no progress for {self._settings.stall_timeout:g} seconds"))
