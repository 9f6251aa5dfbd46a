"""Embeds or scores the many inputs of one call. It runs on the event loop.

Each input is a request of its own, so all share steps and caches. The first error, or a
cancellation of the call, aborts every input that is under way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeVar

import anyio
import msgspec
from msgspec.structs import asdict

from engine._api.errors import InvalidRequestError, OverloadedError, checked
from engine._api.options import RequestOptions, UncheckedRequest, check_option_names
from engine._api.results import Adjustments, Embedding, Relevance, Usage
from engine._api.settings import Settings
from engine._api.timing import Timing
from engine._inputs.retrieval import (
    TEXT_WORDING,
    VISION_WORDING,
    RetrievalPrompt,
    count_media_parts,
    embedding_prompt,
    read_query,
    reranker_prompt,
    text_pair_prompt,
    with_default_prompt,
)
from engine._pooling.pooler import Pooler
from engine._pooling.retrieval import EmbeddingPooler, YesNoPooler
from engine._runtime.health import EngineHealth
from engine._runtime.memory import MemoryBudget
from engine._runtime.requests import ChoiceState, Requests, effective_timeout
from engine._runtime.scope import RequestScope, current_request, set_within
from engine._runtime.siblings import Siblings, current_siblings
from engine._runtime.task_map import map_concurrently

if TYPE_CHECKING:
    from engine._models.loader import Model
    from engine._runtime.input_processor import InputProcessor
    from engine._scheduler import sequence as scheduler

P = TypeVar("P", bound=Pooler)
T = TypeVar("T")


class _Pooled(msgspec.Struct, Generic[P], frozen=True):
    """A finished input. Its adjustments name places as the caller knows them."""

    pooler: P
    usage: Usage
    adjustments: Adjustments
    timing: Timing


class _Call(msgspec.Struct, frozen=True, kw_only=True):
    """What all inputs of one call have in common."""

    options: RequestOptions
    siblings: Siblings
    preparing: anyio.Semaphore  # It bounds the inputs that are being prepared at once.
    first_prepared: anyio.Event
    deadline: float | None

    def seconds_left(self) -> float | None:
        if self.deadline is None:
            return None
        return max(self.deadline - anyio.current_time(), 1e-3)


class Retrieval:
    """Does the work of `Engine.embed` and `Engine.rerank`."""

    def __init__(
        self,
        *,
        model: Model,
        settings: Settings,
        health: EngineHealth,
        requests: Requests,
        inputs: InputProcessor,
        memory: MemoryBudget,
    ) -> None:
        self._model = model
        self._health = health
        self._requests = requests
        self._inputs = inputs
        self._memory = memory
        self._request_timeout = settings.request_timeout
        # One call takes at most a quarter of the slots, however many inputs it has.
        self._max_running = max(1, min(settings.max_num_seqs, settings.max_requests) // 4)
        self._max_preparing = max(1, settings.max_downloads // 4)

    async def embed(
        self,
        inputs: object,
        *,
        instruction: str | None,
        dimensions: int | None,
        normalize: bool | None,
        timeout: float | None,
        options: RequestOptions,
    ) -> list[Embedding]:
        """Return a vector for each input."""
        pooling = self._model.pooling
        hidden_size = self._model.family.config.get_text_config().hidden_size
        takes_media = bool(self._model.family.placeholders)
        if pooling.refusal:
            raise InvalidRequestError(f"this model cannot embed here, as {pooling.refusal}")
        valid_dimensions = Annotated[int, msgspec.Meta(ge=1, le=hidden_size)]
        dimensions = checked(dimensions, valid_dimensions | None, "dimensions")
        normalize = checked(normalize, bool | None, "normalize")
        instruction = checked(instruction, str | None, "instruction")
        should_normalize = pooling.normalize if normalize is None else normalize

        def write_prompt(value: object, where: str) -> RetrievalPrompt:
            if instruction is None and pooling.default_prompt:
                as_message = pooling.takes_messages or takes_media
                return with_default_prompt(value, pooling.default_prompt, as_message, where)
            return embedding_prompt(value, instruction, where)

        def to_embedding(index: int, pooled: _Pooled[EmbeddingPooler]) -> Embedding:
            vector = pooled.pooler.vector(dimensions, should_normalize)
            return Embedding(
                vector, pooled.usage, timing=pooled.timing, **asdict(pooled.adjustments)
            )

        return await self._run_all(
            _with_places(inputs, "inputs"),
            write_prompt=write_prompt,
            make_pooler=partial(EmbeddingPooler, mode=pooling.mode),
            make_result=to_embedding,
            timeout=timeout,
            options=options,
        )

    async def rerank(
        self,
        query: object,
        documents: object,
        *,
        instruction: str | None,
        timeout: float | None,
        options: RequestOptions,
    ) -> list[Relevance]:
        """Return the documents' scores, best first."""
        pooling = self._model.pooling
        takes_media = bool(self._model.family.placeholders)
        if not pooling.has_head:
            raise InvalidRequestError("this model only embeds, as it has no lm_head")
        instruction = checked(instruction, str | None, "instruction") or pooling.rerank_prompt
        query_pieces = read_query(query)
        inputs = _with_places(documents, "documents")
        yes, no = self._answer_tokens()
        options.setdefault("reasoning_effort", "none")  # The answer has to come at once.

        def write_prompt(document: object, where: str) -> RetrievalPrompt:
            if self._model.pair_template:
                return text_pair_prompt(query_pieces, document, instruction, where)
            wording = VISION_WORDING if takes_media else TEXT_WORDING
            return reranker_prompt(query_pieces, document, instruction, where, wording)

        def to_relevance(index: int, pooled: _Pooled[YesNoPooler]) -> Relevance:
            logit = pooled.pooler.logit
            return Relevance(
                index=index,
                score=_sigmoid(logit),
                logit=logit,
                usage=pooled.usage,
                timing=pooled.timing,
                **asdict(pooled.adjustments),
            )

        results = await self._run_all(
            inputs,
            write_prompt=write_prompt,
            make_pooler=partial(YesNoPooler, yes=yes, no=no),
            make_result=to_relevance,
            timeout=timeout,
            options=options,
            num_shared_parts=count_media_parts(query_pieces),
        )
        return sorted(results, key=lambda result: -result.logit)

    def _answer_tokens(self) -> tuple[int, int]:
        """Return the tokens for a match and for none: the checkpoint's own, or yes and no."""
        yes = self._model.pooling.true_token_id
        no = self._model.pooling.false_token_id
        if yes is None:
            yes = self._model.tokenizer.encode_inside("yes")[0]
            no = self._model.tokenizer.encode_inside("no")[0]
        if no is None:
            raise InvalidRequestError("this model cannot rerank here, as it has no false_token_id")
        if max(yes, no) >= self._model.info.vocab_size:
            raise InvalidRequestError("this model has no tokens for the answers yes and no")
        return yes, no

    async def _run_all(
        self,
        inputs: Sequence[tuple[object, str]],
        *,
        write_prompt: Callable[[object, str], RetrievalPrompt],
        make_pooler: Callable[[int], P],
        make_result: Callable[[int, _Pooled[P]], T],
        timeout: object,
        options: RequestOptions,
        num_shared_parts: int = 0,
    ) -> list[T]:
        """Return each input's result. A prompt is written only when its input's turn comes.

        The first input is prepared before any other, which then find what they share with it.
        """
        seconds = effective_timeout(timeout, self._request_timeout)
        deadline = None if seconds is None else anyio.current_time() + seconds
        check_option_names(options)

        async def run_input(index: int) -> T:
            value, where = inputs[index]
            pooled = await self._run_one(write_prompt(value, where), make_pooler, call)
            return make_result(index, pooled)

        with self._memory.hold_input() as shared_memory:
            call = _Call(
                options=options,
                siblings=Siblings(num_shared_parts, shared_memory),
                preparing=anyio.Semaphore(self._max_preparing, fast_acquire=True),
                first_prepared=anyio.Event(),
                deadline=deadline,
            )
            scope = current_request.get() or RequestScope()
            with set_within(current_siblings, call.siblings), set_within(current_request, scope):
                return await map_concurrently(
                    run_input, range(len(inputs)), self._max_running, call.first_prepared
                )

    async def _run_one(
        self, named: RetrievalPrompt, make_pooler: Callable[[int], P], call: _Call
    ) -> _Pooled[P]:
        """Run one input as a request of its own."""
        options = call.options.copy()
        if options.get("add_generation_prompt") is None and not named.opens_turn:
            options["add_generation_prompt"] = False
        request = UncheckedRequest(named.prompt, options)

        with ExitStack() as running:
            async with call.preparing:
                await call.siblings.enter()
                running.callback(call.siblings.leave)
                self._health.check_serving()
                [choice] = self._requests.admit(None, call.seconds_left(), n=1)
                running.callback(choice.abort)
                sequence = await self._prepare(choice, request, named, call.siblings)
            pooler = make_pooler(len(sequence.token_ids))
            sequence.pooler = pooler
            if not call.first_prepared.is_set():
                call.siblings.keep_windows()
                call.first_prepared.set()
            await self._requests.run_to_end(choice, sequence)

        adjustments = _with_callers_names(sequence.adjustments, named)
        return _Pooled(pooler, choice.usage, adjustments, choice.timing())

    async def _prepare(
        self,
        choice: ChoiceState,
        request: UncheckedRequest,
        named: RetrievalPrompt,
        siblings: Siblings,
    ) -> scheduler.Sequence:
        """Prepare an input. If memory is short, try once more while its siblings hold none."""

        async def work(reservations: ExitStack) -> scheduler.Sequence:
            try:
                return await self._inputs.for_pooling(request, reservations)
            except OverloadedError:
                reservations.close()
            async with siblings.alone():
                return await self._inputs.for_pooling(request, reservations)

        try:
            return await self._requests.prepare_unnamed(choice, work)
        except InvalidRequestError as error:
            raise error.with_param(named.name(error.param or "") or None) from None


def _with_places(values: object, param: str) -> list[tuple[object, str]]:
    """Return each value with its name in errors. A string alone stands for a list of one."""
    items = [values] if isinstance(values, str) else checked(values, list[Any], param)
    return [(item, f"{param}[{index}]") for index, item in enumerate(items)]


def _with_callers_names(adjustments: Adjustments, named: RetrievalPrompt) -> Adjustments:
    """Return the adjustments with each place in the prompt renamed to the caller's for it."""
    scaled_media = adjustments.scaled_media.items()
    dropped_frames = adjustments.dropped_frames.items()
    return Adjustments(
        scaled_media={named.name(place): size for place, size in scaled_media},
        dropped_frames={named.name(place): count for place, count in dropped_frames},
        ignored_fields=tuple(named.name(place) for place in adjustments.ignored_fields),
        dropped_input=tuple(named.name(place) for place in adjustments.dropped_input),
    )


def _sigmoid(logit: float) -> float:
    """Return the sigmoid, in a form whose exponents are never positive, so it cannot overflow."""
    return math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit)))
