"""The public `Engine`, which starts and stops the parts and admits requests to them.

It runs on the event loop. `requests.py` follows a request from its admission to its end.
"""

from __future__ import annotations

import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeVar, Unpack

import anyio
import msgspec
from anyio.abc import TaskGroup

from engine._api.encoded import Encoded
from engine._api.errors import (
    InvalidRequestError,
    StartupError,
    UnavailableError,
    checked,
    summarise,
)
from engine._api.kv_events import KVEvent
from engine._api.options import RequestOptions, UncheckedRequest
from engine._api.params import SamplingParams
from engine._api.preprocessed import Content, Messages, Preprocessed, Prompt
from engine._api.results import Embedding, ModelInfo, Output, Relevance, Stats, Tokens
from engine._api.settings import Settings
from engine._runner.ranks.processes import follow
from engine._runtime.health import EngineHealth
from engine._runtime.kv_subscription import subscribe
from engine._runtime.memory import MemoryBudget
from engine._runtime.metrics import Metrics
from engine._runtime.pools import Pools, usable_cores
from engine._runtime.requests import ChoiceState, Requests, effective_timeout
from engine._runtime.resident_memory import ResidentMemory
from engine._runtime.retrieval import Retrieval
from engine._runtime.scheduler_thread import SchedulerThread
from engine._runtime.scope import RequestScope, current_request, current_tenant, set_within
from engine._runtime.stream import Stream
from engine._runtime.vllm_metrics import AdaptersInUse, VllmMetrics
from engine._runtime.watchdog import wait_until_stalled

if TYPE_CHECKING:
    from engine._runtime.adapter_registry import AdapterRegistry
    from engine._runtime.input_processor import InputProcessor

T = TypeVar("T")
_RequestId = Annotated[str, msgspec.Meta(min_length=1)]
_AdapterName = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
_AdapterPath = Annotated[str, msgspec.Meta(max_length=4096, pattern=r"^[^\x00]+$")]

log = logging.getLogger("foveal")


class Engine:
    """Serves one model, on asyncio or trio: `async with Engine(model, **settings) as engine`.

    Entering loads the model. Leaving fails whatever still runs, and ends every task and thread.
    A call from any loop but the one that entered it raises `RuntimeError`.
    """

    # These exist from the time that the engine is entered.
    _pools: Pools
    _requests: Requests

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        if model is not None:
            settings["model"] = model
        self._settings = Settings.resolve(**settings)
        self._health = EngineHealth()
        vllm_metrics = None
        if self._settings.vllm_metrics:
            vllm_metrics = VllmMetrics(
                self._settings, self.stats, lambda: self._info, self._adapters_in_use
            )
        self._metrics = Metrics(self.stats, vllm_metrics)
        self._memory = MemoryBudget(self._settings.media_memory_bytes)
        self._stack: AsyncExitStack | None = None
        self._thread: SchedulerThread | None = None
        self._thread_hung = False
        self._info: ModelInfo | None = None
        # These hold the model, so they are dropped when the engine is left.
        self._inputs: InputProcessor | None = None
        self._retrieval: Retrieval | None = None
        self._adapters: AdapterRegistry | None = None

    @property
    def settings(self) -> Settings:
        """Return the settings, as resolved from keywords, variables and defaults."""
        return self._settings

    @property
    def info(self) -> ModelInfo | None:
        """Return the model's description, or None until it is loaded."""
        return self._info

    @property
    def adapters(self) -> Mapping[str, str]:
        """Return the folder or hub name of each LoRA adapter that a request can name now."""
        registry = self._adapters
        return MappingProxyType(registry.sources if registry else self._settings.lora_modules)

    @property
    def fatal_error(self) -> BaseException | None:
        """Return the first error that stopped the engine for good, a failure to load included."""
        return self._health.fatal_error

    @property
    def engine_dead(self) -> bool:
        """Return whether there has been a fatal error. It never turns false again."""
        return self._health.fatal_error is not None

    @property
    def shutdown_started(self) -> bool:
        """Return whether the engine is draining or has been left."""
        return self._health.shutdown_started

    def check_health(self) -> bool:
        """Return whether a request would be taken now: loaded, not shutting down, and not dead."""
        return self._health.is_serving

    async def wait_until_dead(self) -> None:
        """Return once `engine_dead` is true."""
        self._health.check_loop()
        await self._health.wait_until_dead()

    def stats(self) -> Stats:
        """Return the current counts. This is synchronous and cheap."""
        stats = self._thread.stats if self._thread else Stats()
        if self._inputs is None:
            return stats
        # Only the loop knows of requests still loading, and only the thread of aborts under way.
        num_not_running = len(self._requests) - stats.requests_running
        cache = self._inputs.media_cache
        return msgspec.structs.replace(
            stats,
            requests_waiting=max(stats.requests_waiting, num_not_running),
            media_jobs=sum(pool.jobs for pool in self._pools.all),
            media_bytes_held=self._memory.used,
            media_cache_bytes=int(cache.values.currsize),
            media_cache_hits_total=cache.num_hits,
            media_decodes_total=cache.num_loads,
        )

    def metrics(self) -> str:
        """Return `stats()` and the latency histograms, in Prometheus's text format."""
        return self._metrics.render()

    @contextmanager
    def hold_memory(self) -> Iterator[Callable[[int], None]]:
        """Count a server's own bytes, such as a request's body, against `media_memory_bytes`.

        Call the function with the total held, before allocating it. It raises `OverloadedError`
        if that much is not free now, and `TooLargeError` if it never will be. What the engine is
        asked inside the block counts as the same request.
        """
        self._health.check_loop()
        with self._memory.hold_input() as hold, set_within(current_request, RequestScope()):
            yield hold.resize

    @contextmanager
    def tenant(self, name: str | None) -> Iterator[None]:
        """Keep what the engine is asked inside the block apart from other tenants, in every cache.

        No `cache_salt` can reach another tenant's entries. Tasks that the block starts inherit it.
        """
        with set_within(current_tenant, checked(name, str | None, "tenant")):
            yield

    @contextmanager
    def kv_events(self) -> Iterator[AsyncIterator[list[KVEvent]]]:
        """Yield an iterator of batches of changes to the prefix cache, for a router.

        It reports the current tenant's requests that set `publish_kv_events`, from now on. It
        raises `UnavailableError` once the engine drains, and `OverloadedError` if it is read so
        slowly that events are lost.
        """
        self._health.check_serving()
        events = self._thread.block_events if self._thread else None
        if events is None:  # The thread has just failed, and the loop has not heard of it yet.
            raise UnavailableError("the engine is stopping")
        with subscribe(events, current_tenant.get(), self._health) as subscription:
            yield subscription

    async def generate(
        self,
        messages: Prompt,
        params: SamplingParams | None = None,
        *,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[RequestOptions],
    ) -> Output:
        """Return the whole reply. The arguments are those of `stream`."""
        stream = self.stream(messages, params, request_id=request_id, timeout=timeout, **options)
        del messages  # A long reply must not keep the media alive.
        async with stream:
            return await stream.read_all()

    def stream(
        self,
        messages: Prompt,
        params: SamplingParams | None = None,
        *,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[RequestOptions],
    ) -> Stream:
        """Return the reply as a stream, which starts when it is entered.

        A plain string is one user message. After `timeout` seconds the request fails with
        `DeadlineError`. Requests share cached work only if they have the same `cache_salt`.
        `tools`, `chat_template_kwargs` and `reasoning_effort` go to the chat template. `adapter` is
        a name in `adapters`. The other options are vLLM's.
        """
        request = UncheckedRequest(messages, options)
        start = partial(self._start_choices, request, params, 1, request_id, timeout)
        return Stream(start=start)

    @asynccontextmanager
    async def streams(
        self,
        messages: Prompt,
        params: SamplingParams | None = None,
        *,
        n: int,
        request_id: str | None = None,
        timeout: float | None = None,
        **options: Unpack[RequestOptions],
    ) -> AsyncIterator[list[Stream]]:
        """Yield `n` replies to one prompt, as streams that are entered already.

        They share one request id, and one copy of the media. Reply `i` gets `seed + i`. The other
        arguments are those of `stream`.
        """
        n = checked(n, Annotated[int, msgspec.Meta(ge=1, le=self._settings.max_requests)], "n")
        request = UncheckedRequest(messages, options)
        choices = await self._start_choices(request, params, n, request_id, timeout)
        del messages, request  # A long reply must not keep the media alive.
        try:
            yield [Stream(choice=choice) for choice in choices]
        finally:
            for choice in choices:
                choice.abort()

    async def preprocess(
        self, messages: Messages, **options: Unpack[RequestOptions]
    ) -> Preprocessed:
        """Return expanded token ids and tensors, which `generate` and `stream` accept."""
        options.pop("priority", None)  # Nothing is scheduled, so it is not even checked.
        request = UncheckedRequest(messages, options)
        inputs = self._serving_inputs()
        return await self._run_without_scheduler(partial(inputs.preprocess, request))

    async def tokenize(
        self,
        messages: Messages,
        *,
        max_tokens: int | None = None,
        **options: Unpack[RequestOptions],
    ) -> Tokens:
        """Return the tokens of a prompt and of its media parts, even past the context.

        No tower runs. `max_tokens` matters only to `truncate_prompt_tokens=-1`, which leaves that
        many tokens of the context free.
        """
        max_tokens = SamplingParams(max_tokens=max_tokens).max_tokens
        options.pop("priority", None)  # Nothing is scheduled, so it is not even checked.
        request = UncheckedRequest(messages, options)
        inputs = self._serving_inputs()
        return await self._run_without_scheduler(partial(inputs.tokenize, request, max_tokens))

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        """Return the text of those tokens, special ones included."""
        inputs = self._serving_inputs()
        return await self._run_without_scheduler(partial(inputs.detokenize, token_ids))

    def tokenizer_info(self) -> dict[str, Any]:
        """Return the `chat_template`, and the special tokens by roles such as `eos_token`."""
        if self._inputs is None:
            raise self._health.refusal()
        return self._inputs.tokenizer_info()

    async def encode(
        self,
        item: object,
        *,
        adapter: str | None = None,
        cache_salt: str | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        media_io_kwargs: Mapping[str, Any] | None = None,
    ) -> Encoded:
        """Return the encoder's output for one content part, or for an image in any form.

        If `adapter` changes the encoder, the output serves only requests with that adapter.
        """
        options = RequestOptions(
            adapter=adapter,
            cache_salt=cache_salt,
            mm_processor_kwargs=mm_processor_kwargs,
            media_io_kwargs=media_io_kwargs,
        )
        inputs = self._serving_inputs()
        work = partial(inputs.for_encoding, UncheckedRequest(item, options))
        [choice] = self._admit()
        sequence, structure = await self._requests.prepare_unnamed(choice, work)
        await self._requests.run_to_end(choice, sequence)
        return await inputs.collect_embeddings(sequence, structure)

    async def embed(
        self,
        inputs: Sequence[Prompt],
        *,
        instruction: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        timeout: float | None = None,
        **options: Unpack[RequestOptions],
    ) -> list[Embedding]:
        """Return a vector for each input. `timeout` and the options are those of `stream`.

        An `instruction` puts each input into Qwen3-VL-Embedding's prompt. Without one, the
        checkpoint's default prompt applies. Without that either, a string gets no chat template,
        and a chat no generation prompt.
        """
        return await self._serving_retrieval().embed(
            inputs,
            instruction=instruction,
            dimensions=dimensions,
            normalize=normalize,
            timeout=timeout,
            options=options,
        )

    async def rerank(
        self,
        query: Content,
        documents: Sequence[Content],
        *,
        instruction: str | None = None,
        timeout: float | None = None,
        **options: Unpack[RequestOptions],
    ) -> list[Relevance]:
        """Return the documents' scores, best first, by Qwen3-VL-Reranker's prompt.

        `timeout` and the options are those of `stream`.
        """
        return await self._serving_retrieval().rerank(
            query, documents, instruction=instruction, timeout=timeout, options=options
        )

    async def load_lora_adapter(
        self, lora_name: str, lora_path: str | os.PathLike[str], *, load_inplace: bool = False
    ) -> None:
        """Load a LoRA adapter from a folder or the hub. This needs `allow_runtime_lora`.

        With `load_inplace`, it may replace the adapter that has this name, whose running requests
        finish with the old weights. If this raises, nothing has changed.
        """
        registry = self._changeable_adapters()
        if isinstance(lora_path, os.PathLike):
            lora_path = os.fspath(lora_path)
        await registry.load(
            name=checked(lora_name, _AdapterName, "lora_name"),
            source=checked(lora_path, _AdapterPath, "lora_path"),
            in_place=checked(load_inplace, bool, "load_inplace"),
            prepare=self._serving_inputs().add_chat_format,
        )

    async def unload_lora_adapter(self, lora_name: str) -> None:
        """Refuse new requests for a LoRA adapter, and free it once its running ones have ended."""
        registry = self._changeable_adapters()
        await registry.unload(checked(lora_name, str, "lora_name"))

    def abort(self, request_id: str) -> bool:
        """End a request at any stage, with `finish_reason` "abort". Return whether it was found."""
        self._health.check_thread()  # A callback may call this, and has no task.
        if self._inputs is None:
            return False
        choices = self._requests.find(request_id)
        for choice in choices:
            choice.abort()
        return bool(choices)

    async def drain(self) -> None:
        """Refuse new requests, and fail those that outlast `shutdown_timeout`."""
        self._health.check_loop()
        self._health.shutdown_started = True
        if self._inputs is not None:
            with anyio.move_on_after(self._settings.shutdown_timeout):
                await self._requests.wait_until_empty()
            self._requests.fail_all(self._health.refusal)

    async def follow(self) -> None:
        """Run this machine's ranks, in place of entering the engine, where `node_rank` is not 0.

        It returns when the engine on machine 0 is left, and raises if a rank fails.
        """
        await follow(self._settings, usable_cores())

    async def __aenter__(self) -> Self:
        if self._settings.node_rank:
            raise StartupError("node_rank: only 0 takes requests; use `foveal serve` or `follow`")
        if self._stack is not None:
            raise RuntimeError("an engine can be entered only once")
        self._stack = AsyncExitStack()
        self._health.enter_loop()
        self._stack.callback(self._health.leave_loop)
        try:
            await self._start(self._stack)
        except BaseException as error:
            if isinstance(error, Exception):
                self._die(error)
            await self._stack.aclose()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        assert self._stack is not None
        self._health.check_loop()
        self._health.shutdown_started = True
        self._requests.fail_all(self._health.refusal)
        try:
            # The caller's exception is not passed in, so no task group can wrap it.
            await self._stack.aclose()
        finally:
            self._inputs = None
            self._retrieval = None
            self._adapters = None

    def _serving_inputs(self) -> InputProcessor:
        """Return the input processor, or raise if the engine takes no requests now."""
        self._health.check_serving()
        assert self._inputs is not None
        return self._inputs

    def _serving_retrieval(self) -> Retrieval:
        self._health.check_serving()
        assert self._retrieval is not None
        return self._retrieval

    def _changeable_adapters(self) -> AdapterRegistry:
        if not self._settings.allow_runtime_lora:
            raise InvalidRequestError("adapters are fixed at start-up without allow_runtime_lora")
        self._health.check_serving()
        assert self._adapters is not None
        return self._adapters

    def _adapters_in_use(self) -> AdaptersInUse:
        if self._inputs is None:
            return AdaptersInUse(num_loaded=len(self.adapters))
        return self._requests.adapters_in_use(num_loaded=len(self.adapters))

    def _admit(
        self, request_id: object = None, timeout: object = None, n: int = 1
    ) -> list[ChoiceState]:
        """Admit a request. There must be no `await` between `_serving_inputs` and this."""
        valid_id = checked(request_id, _RequestId | None, "request_id")
        seconds = effective_timeout(timeout, self._settings.request_timeout)
        return self._requests.admit(valid_id, seconds, n)

    async def _start_choices(
        self,
        request: UncheckedRequest,
        params: SamplingParams | None,
        n: int,
        request_id: object,
        timeout: object,
    ) -> list[ChoiceState]:
        """Admit a request, prepare it, and submit each of its `n` choices."""
        inputs = self._serving_inputs()
        choices = self._admit(request_id, timeout, n)
        work = partial(inputs.for_generation, request, params or SamplingParams(), n)
        sequences = await self._requests.prepare(choices, work)
        if sequences is not None:  # Otherwise it was aborted, which each choice's output says.
            for choice, sequence in zip(choices, sequences, strict=True):
                self._requests.submit(choice, sequence)
        return choices

    async def _run_without_scheduler(self, work: Callable[[ExitStack], Awaitable[T]]) -> T:
        """Run a request that ends once it is prepared."""
        [choice] = self._admit()
        result = await self._requests.prepare_unnamed(choice, work)
        self._requests.end(choice, "stop")
        return result

    async def _start(self, stack: AsyncExitStack) -> None:
        """Load the model and start the parts. Closing `stack` stops them in the reverse order."""
        settings = self._settings
        self._pools = Pools(settings)
        thread = SchedulerThread(
            settings,
            self._pools,
            self._metrics,
            on_outcomes=lambda outcomes: self._requests.deliver(outcomes),
            on_fatal=self._die,
        )
        self._thread = thread
        stack.push_async_callback(lambda: thread.join(hung=self._thread_hung))
        model, info = await thread.start()
        stack.callback(self._pools.renderer.close)
        for pool in self._pools.all:
            await stack.enter_async_context(pool)
        tasks = await stack.enter_async_context(anyio.create_task_group())
        stack.callback(_cancel_tasks, tasks)
        stack.callback(thread.stop)

        # These import torch, which the scheduler thread has loaded by now.
        from engine._runtime.adapter_registry import AdapterRegistry
        from engine._runtime.input_processor import InputProcessor

        adapters = AdapterRegistry(model, settings, thread, self._pools.io)
        inputs = InputProcessor(
            model=model,
            info=info,
            settings=settings,
            pools=self._pools,
            tasks=tasks,
            metrics=self._metrics,
            memory=self._memory,
            adapters=adapters,
        )
        self._requests = Requests(thread, settings.max_requests, tasks, self._metrics)
        self._retrieval = Retrieval(
            model=model,
            settings=settings,
            health=self._health,
            requests=self._requests,
            inputs=inputs,
            memory=self._memory,
        )
        self._info = info
        self._inputs = inputs
        self._adapters = adapters
        self._health.loaded = True
        tasks.start_soon(self._die_on_stall, thread)
        tasks.start_soon(ResidentMemory(self._memory, inputs.media_cache, self._pools.io).run)
        self._log_loaded(info)

    def _log_loaded(self, info: ModelInfo) -> None:
        precision = info.dtype
        if self._settings.quantization:
            precision += f", {self._settings.quantization}"
        log.info(
            "Loaded %s on %s (%s, %s kernels, threads=%d): context %d tokens, KV cache %d tokens",
            self._settings.model,
            info.device,
            precision,
            info.kernels,
            self._pools.num_compute_threads,
            info.max_model_len,
            info.kv_cache_tokens,
        )

    async def _die_on_stall(self, thread: SchedulerThread) -> None:
        timeout = self._settings.stall_timeout
        await wait_until_stalled(thread, timeout, self._metrics)
        self._thread_hung = True
        self._die(TimeoutError(f"no progress for {timeout:g} seconds"))

    def _die(self, error: BaseException) -> None:
        """Stop the engine for good, and fail every request. Only the first error counts."""
        if self.engine_dead:
            return
        self._health.set_fatal_error(error)
        if self._inputs is not None and self._thread is not None:
            log.critical("The engine is dead: %s", summarise(error), exc_info=error)
            self._thread.stop()
            self._requests.fail_all(self._health.refusal)


def _cancel_tasks(tasks: TaskGroup) -> None:
    # Without the shield, leaving the group would raise an outer cancellation in place of the
    # caller's own exception.
    tasks.cancel_scope.shield = True
    tasks.cancel_scope.cancel()
