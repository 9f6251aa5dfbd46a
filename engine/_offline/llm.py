"""The public `LLM`, whose methods block. They run on the caller's thread, which may be any."""

from __future__ import annotations

import os
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeAlias, TypeVar, Unpack

from engine._api.options import RequestOptions, UncheckedRequest
from engine._api.params import SamplingParams
from engine._api.preprocessed import Messages, Prompt
from engine._api.results import Embedding, ModelInfo, Output, Stats
from engine._api.settings import Settings
from engine._inputs.request import read_adapter_name, validate_request
from engine._offline.call import Call
from engine._offline.engine_thread import EngineThread
from engine._offline.failure import Failure
from engine._offline.prompts import (
    as_completion_prompt,
    as_items,
    count_items,
    read_prompt,
    with_params,
)
from engine._runtime.engine import Engine

Item = TypeVar("Item")
Result = TypeVar("Result")

# Beside the engine's prompts, an item may be token ids or one of vLLM's dictionaries.
_Prompt: TypeAlias = Prompt | Sequence[int] | Mapping[str, Any]
_Params: TypeAlias = SamplingParams | Iterable[SamplingParams] | None
_UseTqdm: TypeAlias = bool | Callable[..., Any]


class LLM:
    """Answers lists of prompts, for scripts and notebooks: `llm = LLM(model, **settings)`.

    Making it loads the model. `close`, the end of a `with` block, garbage collection and the
    program's exit all release it. Calls from several threads share batches.

    Each method takes one prompt or any number, and returns a list in their order. An item that
    fails is logged, and has a `Failure` in place of its result. `use_tqdm` is whether to draw a
    progress bar, or a function that makes one as `tqdm` does. The options are those of `Engine`.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        self._engine = Engine(model, **settings)
        self._thread = EngineThread(self._engine)
        # Nothing on the loop refers to this object between calls, so it can be collected.
        self._finalizer = weakref.finalize(self, self._thread.close_from_finalizer)

    @property
    def settings(self) -> Settings:
        """Return the settings, as resolved from keywords, variables and defaults."""
        return self._engine.settings

    @property
    def info(self) -> ModelInfo:
        """Return the model's description."""
        assert self._engine.info is not None
        return self._engine.info

    @property
    def adapters(self) -> Mapping[str, str]:
        """Return the folder or hub name of each LoRA adapter that a call can name now."""
        return self._engine.adapters

    def stats(self) -> Stats:
        """Return the engine's current counts."""
        return self._engine.stats()

    def generate(
        self,
        prompts: _Prompt | Iterable[_Prompt],
        sampling_params: _Params = None,
        *,
        use_tqdm: _UseTqdm = True,
        **options: Unpack[RequestOptions],
    ) -> list[Output | Failure]:
        """Continue each prompt. As in vLLM, a string gets no chat template.

        `sampling_params` is one for all prompts, or a list with one for each.
        """
        return self._generate(prompts, sampling_params, use_tqdm, options, raw_text=True)

    def chat(
        self,
        messages: Messages | Iterable[Messages],
        sampling_params: _Params = None,
        *,
        use_tqdm: _UseTqdm = True,
        **options: Unpack[RequestOptions],
    ) -> list[Output | Failure]:
        """Reply to each chat, which is a list of messages. A string is one user message.

        `sampling_params` is one for all chats, or a list with one for each.
        """
        return self._generate(messages, sampling_params, use_tqdm, options, raw_text=False)

    def embed(
        self,
        prompts: _Prompt | Iterable[_Prompt],
        *,
        instruction: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        use_tqdm: _UseTqdm = True,
        **options: Unpack[RequestOptions],
    ) -> list[Embedding | Failure]:
        """Return a vector for each prompt. The keywords are those of `Engine.embed`."""
        self._check_options(options)
        admission = self._thread.admission
        keywords = {"instruction": instruction, "dimensions": dimensions, "normalize": normalize}

        async def answer(index: int, item: object) -> Embedding:
            prompt, item_options = read_prompt(item, options)
            return await admission.embed(index, prompt, {**keywords, **item_options})

        items = as_items(prompts)
        return self._run(answer, items, count_items(items), use_tqdm)

    def load_lora_adapter(
        self, lora_name: str, lora_path: str | os.PathLike[str], *, load_inplace: bool = False
    ) -> None:
        """Load a LoRA adapter, as `Engine.load_lora_adapter` does."""
        load = self._engine.load_lora_adapter
        self._thread.start_task(
            partial(load, lora_name, lora_path, load_inplace=load_inplace)
        ).result()

    def unload_lora_adapter(self, lora_name: str) -> None:
        """Unload a LoRA adapter, as `Engine.unload_lora_adapter` does."""
        self._thread.start_task(partial(self._engine.unload_lora_adapter, lora_name)).result()

    def close(self) -> None:
        """Stop any call under way, and release the model. Calling it again does nothing."""
        self._thread.close()
        self._finalizer.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _generate(
        self,
        prompts: object,
        sampling_params: _Params,
        use_tqdm: _UseTqdm,
        options: RequestOptions,
        raw_text: bool,
    ) -> list[Output | Failure]:
        self._check_options(options)
        admission = self._thread.admission

        async def answer(index: int, pair: tuple[object, SamplingParams | None]) -> Output:
            item, params = pair
            prompt, item_options = read_prompt(item, options)
            if raw_text:
                prompt = as_completion_prompt(prompt)
            return await admission.generate(prompt, params, item_options)

        pairs, num_prompts = with_params(as_items(prompts), sampling_params)
        return self._run(answer, pairs, num_prompts, use_tqdm)

    def _check_options(self, options: RequestOptions) -> None:
        """Raise for an option that is wrong whatever the prompt, as every item would fail."""
        read_adapter_name(options, self._engine.adapters)
        request = UncheckedRequest("", {**options, "adapter": None})
        validate_request(request, tenant=None, adapters={})

    def _run(
        self,
        answer: Callable[[int, Item], Awaitable[Result]],
        items: Iterable[Item],
        num_items: int | None,
        use_tqdm: _UseTqdm,
    ) -> list[Result | Failure]:
        from tqdm.auto import tqdm  # In a notebook this imports its widgets, which takes a while.

        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        with make_bar(total=num_items, unit="prompt", disable=not use_tqdm) as bar:
            return Call(self._thread, answer, bar).run(items, self._thread.admission.max_running)
