"""Embeds or scores many inputs. Each is a request of its own, so all share steps and caches."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import anyio
import msgspec
from msgspec.structs import asdict

from engine._api.errors import EngineError, InvalidRequestError, OverloadedError, checked
from engine._api.preprocessed import Input
from engine._api.results import Adjustments, Embedding, Relevance, Usage
from engine._api.settings import Seconds, Settings
from engine._inputs.retrieval import (
    TEXT_WORDING,
    VISION_WORDING,
    Named,
    Piece,
    media_parts,
    read_query,
    to_embed,
    to_judge,
    to_text_pair,
    with_default_prompt,
)
from engine._pooling.pooler import Pooler
from engine._pooling.retrieval import EmbeddingPooler, YesNoPooler
from engine._runtime.memory import MemoryBudget
from engine._runtime.requests import Choice, Requests
from engine._runtime.scope import setting
from engine._runtime.siblings import Siblings, current_siblings

if TYPE_CHECKING:
    from engine._models.loader import Model
    from engine._runtime.input_processor import InputProcessor
    from engine._scheduler import sequence as scheduler

R = TypeVar("R", bound=Pooler)
T = TypeVar("T")
Admit = Callable[[None, float | None], tuple["InputProcessor", list[Choice]]]


class _Call(msgspec.Struct, frozen=True):
    """Holds what all inputs of one call have in common."""

    shared: Input  # its options
    siblings: Siblings
    loading: anyio.Semaphore
    deadline: float

    def seconds_left(self) -> float | None:
        if self.deadline == math.inf:
            return None
        return max(self.deadline - anyio.current_time(), 1e-3)


class Retrieval:
    """Owned by the event loop."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        requests: Requests,
        admit: Admit,
        budget: MemoryBudget,
    ) -> None:
        self._model = model
        self._requests = requests
        self._admit = admit
        self._budget = budget
        # One call takes a quarter of the slots at most, however many inputs it has.
        self._at_once = max(1, min(settings.max_num_seqs, settings.max_requests) // 4)
        self._loads = max(1, settings.max_downloads // 4)
        self._timeout = settings.request_timeout

    async def embed(
        self,
        inputs: object,
        instruction: object,
        dimensions: object,
        normalize: object,
        options: Mapping[str, Any],
    ) -> list[Embedding]:
        pooling, width = (
            self._model.pooling,
            self._model.family.config.get_text_config().hidden_size,
        )
        if pooling.refusal:
            raise InvalidRequestError(f"this model cannot embed here, as {pooling.refusal}")
        size = checked(
            dimensions, Annotated[int, msgspec.Meta(ge=1, le=width)] | None, "dimensions"
        )
        unit = checked(normalize, bool | None, "normalize")
        task = checked(instruction, str | None, "instruction")
        as_message = pooling.takes_messages or bool(self._model.family.placeholders)

        def prompt(given: object, where: str) -> Named:
            if task is None and pooling.default_prompt:
                return with_default_prompt(given, pooling.default_prompt, as_message, where)
            return to_embed(given, task, where)

        prompts = [partial(prompt, each, place) for each, place in _each(inputs, "inputs")]

        def result(pool: EmbeddingPooler, usage: Usage, changes: Adjustments) -> Embedding:
            vector = pool.vector(size, pooling.normalize if unit is None else unit)
            return Embedding(vector, usage, **asdict(changes))

        return await self._run(
            prompts, options, partial(EmbeddingPooler, mode=pooling.mode), result
        )

    async def rerank(
        self, query: object, documents: object, instruction: object, options: Mapping[str, Any]
    ) -> list[Relevance]:
        if not self._model.pooling.has_head:
            raise InvalidRequestError("this model only embeds, as it has no lm_head")
        task = checked(instruction, str | None, "instruction")
        task = task or self._model.pooling.rerank_prompt
        write: Callable[[list[Piece], object, str | None, str], Named]
        if self._model.pair_template:
            write = to_text_pair
        elif self._model.family.placeholders:
            write = partial(to_judge, wording=VISION_WORDING)
        else:
            write = partial(to_judge, wording=TEXT_WORDING)
        pieces = read_query(query)
        prompts = [
            partial(write, pieces, each, task, place)
            for each, place in _each(documents, "documents")
        ]
        yes, no = self._answer_tokens()
        options = {"reasoning_effort": "none", **options}  # the answer has to come at once
        pooler = partial(YesNoPooler, yes=yes, no=no)
        verdicts = await self._run(prompts, options, pooler, lambda *a: a, media_parts(pieces))
        results = [
            Relevance(index, _sigmoid(verdict.logit), verdict.logit, usage, **asdict(changes))
            for index, (verdict, usage, changes) in enumerate(verdicts)
        ]
        return sorted(results, key=lambda each: -each.logit)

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

    async def _run(
        self,
        prompts: Sequence[Callable[[], Named]],
        options: Mapping[str, Any],
        pooler: Callable[[int], R],
        result: Callable[[R, Usage, Adjustments], T],
        shared_parts: int = 0,
    ) -> list[T]:
        """Return each prompt's result. The first error ends them all.

        The first input is prepared before any other, which then find what they share with it.
        """
        options = dict(options)
        limits = (checked(options.pop("timeout", None), Seconds | None, "timeout"), self._timeout)
        deadline = anyio.current_time() + min(filter(None, limits), default=math.inf)
        shared = Input(None, **options)
        left = iter(enumerate(prompts))
        results: dict[int, T] = {}
        errors: list[EngineError] = []
        loading = anyio.Semaphore(self._loads, fast_acquire=True)

        def start_others() -> None:
            siblings.keep_windows()
            for _ in range(min(self._at_once, len(prompts)) - 1):
                tasks.start_soon(work)

        async def work() -> None:
            try:
                for index, prompt in left:
                    then = None if index else start_others
                    results[index] = result(*await self._one(prompt(), pooler, call, then))
            except EngineError as error:
                errors.append(error)
                tasks.cancel_scope.cancel()

        with self._budget.input() as hold:
            siblings = Siblings(shared_parts, hold)
            call = _Call(shared, siblings, loading, deadline)
            with setting(current_siblings, siblings):
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(work)
        if errors:
            raise errors.pop(0)
        return [results[index] for index in range(len(prompts))]

    async def _one(
        self, named: Named, make: Callable[[int], R], call: _Call, then: Callable[[], None] | None
    ) -> tuple[R, Usage, Adjustments]:
        """Run one input, and call `then` as soon as it has been submitted."""
        given = msgspec.structs.replace(call.shared, prompt=named.prompt)
        if given.add_generation_prompt is None and not named.opens_turn:
            given = msgspec.structs.replace(given, add_generation_prompt=False)
        with ExitStack() as running:
            async with call.loading:
                await call.siblings.enter()
                running.callback(call.siblings.leave)
                inputs, [choice] = self._admit(None, call.seconds_left())
                running.callback(choice.abort)
                try:
                    work = partial(_prepare, inputs, given, call.siblings)
                    sequence = await self._requests.prepare([choice], work)
                except InvalidRequestError as error:
                    message = str(error).removeprefix(f"{error.param}: ")
                    raise type(error)(message, named.name(error.param or "") or None) from None
            assert sequence is not None  # nobody knows its id, so nobody can abort it
            sequence.pooler = pooler = make(len(sequence.token_ids))
            self._requests.submit(choice, sequence)
            if then:
                then()
            await choice.wait()
        choice.raise_error()
        changes = sequence.adjustments
        renamed = Adjustments(
            {named.name(place): size for place, size in changes.scaled_media.items()},
            {named.name(place): count for place, count in changes.dropped_frames.items()},
            tuple(named.name(place) for place in changes.ignored_fields),
        )
        return pooler, Usage(len(sequence.token_ids), 0, sequence.num_cached_tokens), renamed


async def _prepare(
    inputs: InputProcessor, given: Input, siblings: Siblings, held: ExitStack
) -> scheduler.Sequence:
    """Prepare an input. If memory is short, try once more while its siblings hold none."""
    try:
        return await inputs.without_reply(given, held)
    except OverloadedError:
        held.close()
    async with siblings.alone():
        return await inputs.without_reply(given, held)


def _each(given: object, param: str) -> list[tuple[object, str]]:
    """A string alone stands for a list of one."""
    items = [given] if isinstance(given, str) else checked(given, list[Any], param)
    return [(item, f"{param}[{index}]") for index, item in enumerate(items)]


def _sigmoid(logit: float) -> float:
    return math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit)))
