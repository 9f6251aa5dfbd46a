"""Embeds or scores many inputs. Each is a request of its own, so all share steps and caches."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import anyio
import msgspec

from engine._api.errors import EngineError, InvalidRequestError, checked
from engine._api.preprocessed import Input
from engine._api.results import Embedding, Relevance, Sizes, Usage
from engine._api.settings import Seconds, Settings
from engine._inputs.retrieval import Named, to_embed, to_judge
from engine._runtime.requests import Choice, Requests
from engine._sampling.readout import Readout
from engine._sampling.retrieval import Pool, Verdict

if TYPE_CHECKING:
    from engine._models.loader import Model
    from engine._runtime.input_processor import InputProcessor

R = TypeVar("R", bound=Readout)
T = TypeVar("T")
Admit = Callable[[None, float | None], tuple["InputProcessor", list[Choice]]]


class Retrieval:
    """Owned by the event loop."""

    def __init__(self, model: Model, settings: Settings, requests: Requests, admit: Admit) -> None:
        self._model, self._requests, self._admit = model, requests, admit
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
        prompts = [partial(to_embed, each, task, place) for each, place in _each(inputs, "inputs")]

        def result(pool: Pool, usage: Usage, scaled: Sizes) -> Embedding:
            vector = pool.vector(size, pooling.normalize if unit is None else unit)
            return Embedding(vector, usage, scaled)

        if options.get("add_generation_prompt") is None and not (task and task.strip()):
            options = {**options, "add_generation_prompt": False}
        return await self._run(prompts, options, partial(Pool, mode=pooling.mode), result)

    async def rerank(
        self, query: object, documents: object, instruction: object, options: Mapping[str, Any]
    ) -> list[Relevance]:
        if not self._model.pooling.has_head:
            raise InvalidRequestError("this model only embeds, as it has no lm_head")
        task = checked(instruction, str | None, "instruction")
        prompts = [
            partial(to_judge, query, each, task, place)
            for each, place in _each(documents, "documents")
        ]
        yes, no = (self._model.tokenizer.encode_inside(word)[0] for word in ("yes", "no"))
        options = {"reasoning_effort": "none", **options}  # the answer has to come at once
        verdicts = await self._run(prompts, options, partial(Verdict, yes=yes, no=no), lambda *a: a)
        results = [
            Relevance(index, _sigmoid(verdict.logit), verdict.logit, usage, scaled)
            for index, (verdict, usage, scaled) in enumerate(verdicts)
        ]
        return sorted(results, key=lambda each: -each.logit)

    async def _run(
        self,
        prompts: Sequence[Callable[[], Named]],
        options: Mapping[str, Any],
        readout: Callable[[int], R],
        result: Callable[[R, Usage, Sizes], T],
    ) -> list[T]:
        """The first error ends them all."""
        options = dict(options)
        limits = (checked(options.pop("timeout", None), Seconds | None, "timeout"), self._timeout)
        deadline = anyio.current_time() + min(filter(None, limits), default=math.inf)
        shared, left = Input(None, **options), iter(enumerate(prompts))
        results: dict[int, T] = {}
        loading, errors = anyio.Semaphore(self._loads, fast_acquire=True), list[EngineError]()

        async def work() -> None:
            try:
                for index, prompt in left:
                    read = await self._one(prompt(), shared, readout, loading, deadline)
                    results[index] = result(*read)
            except EngineError as error:
                errors.append(error)
                tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            for _ in range(min(self._at_once, len(prompts))):
                tasks.start_soon(work)
        if errors:
            raise errors.pop(0)
        return [results[index] for index in range(len(prompts))]

    async def _one(
        self,
        named: Named,
        shared: Input,
        make: Callable[[int], R],
        loading: anyio.Semaphore,
        deadline: float,
    ) -> tuple[R, Usage, Sizes]:
        given = msgspec.structs.replace(shared, prompt=named.prompt)
        async with loading:
            left = None if deadline == math.inf else max(deadline - anyio.current_time(), 1e-3)
            inputs, [choice] = self._admit(None, left)
            try:
                sequence = await self._requests.prepare(
                    [choice], partial(inputs.without_reply, given)
                )
            except InvalidRequestError as error:
                message = str(error).removeprefix(f"{error.param}: ")
                raise type(error)(message, named.name(error.param or "") or None) from None
        assert sequence is not None  # nobody knows its id, so nobody can abort it
        sequence.readout = readout = make(len(sequence.tokens))
        try:
            self._requests.submit(choice, sequence)
            await choice.wait()
        finally:
            choice.abort()
        choice.raise_error()
        scaled = {named.name(place): size for place, size in sequence.scaled.items()}
        return readout, Usage(len(sequence.tokens), 0, sequence.cached or 0), scaled


def _each(given: object, param: str) -> list[tuple[object, str]]:
    """A string alone stands for a list of one."""
    items = [given] if isinstance(given, str) else checked(given, list[Any], param)
    return [(item, f"{param}[{index}]") for index, item in enumerate(items)]


def _sigmoid(logit: float) -> float:
    return math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit)))
