"""Takes a caller's request to sequences for the scheduler. It runs on the event loop.

A request is validated, any grammar is compiled, `prompt_loader.py` renders it and loads its media,
and then it is tokenised. Text and grammars have pools of their own, which media cannot fill.

The methods that take `reservations` run inside `Requests.prepare`, which cancels them when the
request ends. They add the memory of the request's media to that stack.
"""

import logging
import random
from collections import ChainMap
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
import torch
from anyio.abc import TaskGroup
from msgspec.structs import replace

from engine._api.encoded import Encoded, Structure
from engine._api.errors import InvalidRequestError
from engine._api.options import UncheckedRequest
from engine._api.params import SamplingParams, constraints, with_changes
from engine._api.preprocessed import Preprocessed
from engine._api.results import Adjustments, ModelInfo, Tokens
from engine._api.settings import Settings
from engine._grammars.compiler import GrammarCompiler
from engine._inputs.chat.parts import Part, read_part
from engine._inputs.chat.unknown_keys import UnknownKeys
from engine._inputs.length.token_budget import TokenBudget
from engine._inputs.length.truncation import Truncation
from engine._inputs.media.limits import check_media_limits
from engine._inputs.media.options import MediaOptionsReader
from engine._inputs.media.plan import MediaItem
from engine._inputs.media.processor import MediaProcessor
from engine._inputs.preprocessed.converter import PreprocessedPrompts, bytes_to_accept
from engine._inputs.prompts import PromptRenderer
from engine._inputs.request import ValidatedRequest, may_be_large, validate_request
from engine._inputs.sequence.adapted_spans import adapted_spans
from engine._inputs.sequence.factory import SequenceFactory
from engine._inputs.sequence.routing import routed_prompt
from engine._inputs.tokenization import PromptTokenizer, TokenizedPrompt
from engine._models.adapter_identity import towers_fingerprint
from engine._models.chat_formats import ChatFormat
from engine._models.loader import Model
from engine._outputs.replies import ReplyFactory
from engine._runtime.adapter_registry import AdapterRegistry
from engine._runtime.chat_shortener import ChatShortener
from engine._runtime.documents import DocumentReader
from engine._runtime.jobs import ReservedJobs
from engine._runtime.media_decoder import MediaDecoder
from engine._runtime.media_fetcher import MediaFetcher
from engine._runtime.memory import MemoryBudget
from engine._runtime.metrics import Metrics
from engine._runtime.pools import Pools
from engine._runtime.prompt_loader import PromptLoader
from engine._runtime.scope import RequestScope, current_request, current_tenant
from engine._runtime.shared_cache import SharedCache
from engine._runtime.siblings import current_window_cache
from engine._runtime.stage_timer import in_stage
from engine._sampling.thought import Thinking
from engine._scheduler.sequence import Sequence, Span

_BYTES_PER_LOGPROB = 1024  # About a third of that is taken by its object, and by its JSON.

log = logging.getLogger("foveal")


class _Generation(msgspec.Struct, frozen=True):
    """What a prompt's sequences are to generate."""

    params: SamplingParams
    n: int
    replies: ReplyFactory


class InputProcessor:
    """Does everything for a request that comes before the scheduler."""

    def __init__(
        self,
        *,
        model: Model,
        info: ModelInfo,
        settings: Settings,
        pools: Pools,
        tasks: TaskGroup,
        metrics: Metrics,
        memory: MemoryBudget,
        adapters: AdapterRegistry,
    ) -> None:
        self._adapters = adapters
        self._model = model
        self._settings = settings
        self._pools = pools
        self._metrics = metrics
        self._max_model_len = info.max_model_len
        self._max_prompt_logprobs = settings.media_memory_bytes // _BYTES_PER_LOGPROB
        self._seeds = None if settings.seed is None else random.Random(settings.seed)

        self._grammar_compilers: dict[tuple[int, ...], GrammarCompiler] = {}  # by end tokens
        self._thinking = WeakKeyDictionary[ChatFormat, Thinking]()

        self._media_options = MediaOptionsReader(model.family, settings)
        ceiling_kwargs = self._media_options.defaults.processor_kwargs
        processor = MediaProcessor(model, settings, ceiling_kwargs, info.max_image_tokens)
        self._tokenizer = PromptTokenizer(model, info.max_model_len)
        self._preprocessed = PreprocessedPrompts(model, self._tokenizer, processor, settings)
        self._sequence_factory = SequenceFactory(model, settings, info.max_model_len)

        cache_bytes = int(settings.mm_processor_cache_gb * 2**30)
        self.media_cache = SharedCache(cache_bytes, MediaItem.num_bytes, tasks)
        self._jobs = ReservedJobs(memory, metrics)
        documents = DocumentReader(pools, self._jobs, memory.capacity)
        decoder = MediaDecoder(
            cache=self.media_cache,
            documents=documents,
            jobs=self._jobs,
            memory=memory,
            pools=pools,
            metrics=metrics,
        )
        fetcher = MediaFetcher(processor, documents, settings, pools, metrics)
        self._renderer = PromptRenderer(model, self._tokenizer, settings, info.max_model_len)
        for adapter in (None, *model.adapters):
            self.add_chat_format(model.chat_format(adapter))
        self._loader = PromptLoader(
            renderer=self._renderer,
            media_options=self._media_options,
            fetcher=fetcher,
            decoder=decoder,
            jobs=self._jobs,
            memory=memory,
            text_pool=pools.text,
        )
        self._shortener = ChatShortener(
            loader=self._loader,
            fetcher=fetcher,
            media_options=self._media_options,
            model=model,
            settings=settings,
            memory=memory,
            text_pool=pools.text,
        )

    def add_chat_format(self, chat_format: ChatFormat) -> None:
        """Make what the requests with this format share. A worker may call this."""
        tokenizer = self._model.tokenizer
        self._renderer.add_chat_format(chat_format)
        end_tokens = chat_format.eos_token_ids
        if end_tokens not in self._grammar_compilers:
            compiler = GrammarCompiler(tokenizer, self._model.info.vocab_size, end_tokens)
            self._grammar_compilers[end_tokens] = compiler
        if chat_format.marks.thought and chat_format not in self._thinking:
            self._thinking[chat_format] = Thinking(chat_format.marks.thought, tokenizer)

    async def for_generation(
        self, unchecked: UncheckedRequest, params: SamplingParams, n: int, reservations: ExitStack
    ) -> list[Sequence]:
        """Return a sequence for each of `n` choices. They share one copy of the media."""
        if not self._model.pooling.has_head:
            raise InvalidRequestError("this model only embeds, as it has no lm_head")
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError("must be a SamplingParams", "params")
        # The seed is drawn before the first wait, so that seeds go in order of arrival.
        seeded_params = params
        if self._seeds and params.seed is None:
            seeded_params = with_changes(params, seed=self._seeds.getrandbits(62))

        request = await self._validate(unchecked)
        scope = current_request.get() or RequestScope()
        replies = await self._replies(request, params, scope)
        budget = TokenBudget(self._max_model_len, max_tokens=params.max_tokens)
        generation = _Generation(seeded_params, n, replies)
        sequences = await self._make_sequences(request, budget, generation, reservations)
        scope.add_prompt(sequences, params, self._max_prompt_logprobs)
        return sequences

    async def for_pooling(self, unchecked: UncheckedRequest, reservations: ExitStack) -> Sequence:
        """Return a sequence that generates nothing, for an embedding or a score."""
        request = await self._validate(unchecked)
        budget = TokenBudget(self._max_model_len, min_reply_tokens=0)
        [sequence] = await self._make_sequences(request, budget, None, reservations)
        return sequence

    async def for_encoding(
        self, unchecked: UncheckedRequest, reservations: ExitStack
    ) -> tuple[Sequence, Structure]:
        """Return a sequence that asks only for the embeddings of a content part or an image."""
        keys = UnknownKeys()
        if isinstance(unchecked.prompt, dict):
            part = read_part(unchecked.prompt, "item", keys)
        else:
            part = Part("image", unchecked.prompt, "item")
        if part.embedded:
            raise InvalidRequestError("it is encoded already", "item")
        check_media_limits([(part.modality, part.where)], self._model, self._settings)
        request = await self._validate(unchecked)
        options = self._media_options.read(
            request.mm_processor_kwargs, request.media_io_kwargs, request.salt, request.tower_key
        )
        if part.wants_sound_track(options.use_audio_in_video):
            message = "an item has one modality; set this to false, and encode the audio by itself"
            raise InvalidRequestError(message, "item.use_audio_in_video")
        # It is never scaled down, as the embeddings would not say so to those who use them.
        budget = TokenBudget(self._max_model_len)
        item = await self._loader.load_part(part, options, budget, reservations)

        spans = [Span(tile.mm_hash, list(range(tile.tokens)), tile) for tile in item.tiles]
        adjustments = Adjustments(ignored_fields=keys.ignored)
        sequence = Sequence(
            token_ids=[],
            spans=adapted_spans(spans, request.adapter),
            root_hash=None,
            adapter=request.adapter,
            adjustments=adjustments,
        )
        structure = Structure(
            modality=item.modality,
            towers=towers_fingerprint(self._model.fingerprint, request.tower_key),
            text=item.text,
            tiles=[(tile.tokens, tile.grid) for tile in item.tiles],
        )
        return sequence, structure

    async def collect_embeddings(self, sequence: Sequence, structure: Structure) -> Encoded:
        """Return the embeddings of a finished sequence from `for_encoding`, joined on the CPU."""
        tiles = [span.embeddings for span in sequence.spans if span.embeddings is not None]
        joined = await self._pools.cpu.run(lambda: torch.cat([tile[:].cpu() for tile in tiles]))
        return Encoded(joined, structure.dump(), sequence.adjustments.ignored_fields)

    async def preprocess(
        self, unchecked: UncheckedRequest, reservations: ExitStack
    ) -> Preprocessed:
        """Return the prompt's expanded token ids and the tensors of its media."""
        request = await self._validate(unchecked)
        truncation = Truncation.for_request(request, TokenBudget(self._max_model_len))
        rendered, loaded = await self._shortener.load(request, truncation, reservations)
        pool = self._pools.cpu if loaded.items_by_part else self._pools.text
        exported = await pool.run(self._preprocessed.export, rendered, loaded.items)
        self._report_scaling(loaded.adjustments)
        return replace(
            exported,
            scaled_media=loaded.adjustments.scaled_media,
            dropped_frames=loaded.adjustments.dropped_frames,
            dropped_input=loaded.adjustments.dropped_input,
        )

    async def tokenize(
        self, unchecked: UncheckedRequest, max_tokens: int | None, reservations: ExitStack
    ) -> Tokens:
        """Return the prompt's tokens, even if they do not fit the context."""
        request = await self._validate(unchecked)
        budget = TokenBudget(self._max_model_len, max_tokens=max_tokens, count_only=True)
        truncation = Truncation.for_request(request, budget)
        rendered, loaded = await self._shortener.load(request, truncation, reservations)
        prompt = await self._pools.text.run(self._tokenizer.expand, rendered, loaded.items)
        return Tokens(
            token_ids=prompt.token_ids,
            media_tokens=[sum(item.num_tokens for item in part) for part in loaded.items_by_part],
            page_counts=loaded.page_counts,
            scaled_media=loaded.adjustments.scaled_media,
            dropped_frames=loaded.adjustments.dropped_frames,
            ignored_fields=rendered.ignored_fields,
            dropped_input=loaded.adjustments.dropped_input,
        )

    async def detokenize(self, token_ids: object, reservations: ExitStack) -> str:
        """Return the text of a caller's token ids. It reserves nothing."""
        return await self._pools.text.run(self._tokenizer.decode, token_ids)

    def tokenizer_info(self) -> dict[str, Any]:
        """Return the chat template, and the special tokens by their roles."""
        tokenizer = self._model.family.tokenizer
        processor = self._model.family.hf_processor
        return {
            **tokenizer.special_tokens_map,
            "chat_template": processor.chat_template,
            "model_max_length": self._max_model_len,
            "tokenizer_class": type(tokenizer).__name__,
        }

    async def _validate(self, unchecked: UncheckedRequest) -> ValidatedRequest:
        """Validate the options. Only a few scalars are checked on the loop, which spares a job."""
        tenant = current_tenant.get()
        scope = current_request.get() or RequestScope()
        adapters = ChainMap(scope.adapters, self._adapters.by_name)
        if may_be_large(unchecked):
            request = await self._pools.text.run(validate_request, unchecked, tenant, adapters)
        else:
            request = validate_request(unchecked, tenant, adapters)
        if request.adapter:
            scope.adapters[request.adapter.name] = request.adapter
        return request

    async def _replies(
        self, request: ValidatedRequest, params: SamplingParams, scope: RequestScope
    ) -> ReplyFactory:
        """Compile any grammar, unless an earlier prompt of the same request has done so."""
        chat_format = self._model.chat_format(request.adapter)
        earlier = scope.replies
        if earlier and earlier.params is params and earlier.chat_format is chat_format:
            return earlier
        grammar = None
        if constraints(params):
            compiler = self._grammar_compilers[chat_format.eos_token_ids]
            grammar = await self._pools.grammar.run(compiler.compile, params, request.salt)
        thinking = self._thinking.get(chat_format)
        scope.replies = ReplyFactory(self._model, chat_format, thinking, params, grammar)
        return scope.replies

    async def _make_sequences(
        self,
        request: ValidatedRequest,
        budget: TokenBudget,
        generation: _Generation | None,
        reservations: ExitStack,
    ) -> list[Sequence]:
        """Return the sequences of `generation`, or without one, a sequence that has no reply."""
        if self._model.decoder is None:
            raise InvalidRequestError("this engine only encodes media (encode_only)")
        truncation = Truncation.for_request(request, budget)

        if isinstance(request.prompt, Preprocessed):
            prompt = await self._accept(request, truncation, reservations)
            adjustments = Adjustments()
            sequences = await self._pools.text.run(self._build, request, prompt, generation)
        else:
            rendered, loaded = await self._shortener.load(request, truncation, reservations)
            adjustments = replace(loaded.adjustments, ignored_fields=rendered.ignored_fields)
            cache = current_window_cache()

            def tokenize_and_build() -> list[Sequence]:
                prompt = self._tokenizer.expand(rendered, loaded.items, cache)
                return self._build(request, prompt, generation)

            sequences = await self._pools.text.run(tokenize_and_build)
            self._report_scaling(adjustments)

        if generation and generation.replies.grammar:
            ignored_fields = (*adjustments.ignored_fields, *generation.replies.grammar.ignored)
            adjustments = replace(adjustments, ignored_fields=ignored_fields)
        for sequence in sequences:
            sequence.adjustments = adjustments
            sequence.priority = request.priority
            sequence.adapter = request.adapter
        return sequences

    def _build(
        self, request: ValidatedRequest, prompt: TokenizedPrompt, generation: _Generation | None
    ) -> list[Sequence]:
        """Build the sequences, with their block hashes. This runs in a text worker."""
        adapter = request.adapter
        salt = (request.salt, adapter.content_key if adapter else None)
        prompt = replace(prompt, spans=adapted_spans(prompt.spans, adapter))
        if generation is None:
            sequences = [self._sequence_factory.without_reply(prompt, salt)]
        else:
            sequences = self._sequence_factory.for_choices(
                prompt, salt, generation.params, generation.n, generation.replies
            )
        routed = routed_prompt(request, prompt)
        for sequence in sequences:
            sequence.routed_prompt = routed
        return sequences

    async def _accept(
        self, request: ValidatedRequest, truncation: Truncation, reservations: ExitStack
    ) -> TokenizedPrompt:
        """Check and copy a caller's `Preprocessed`, with memory reserved for its tensors."""
        preprocessed = request.prompt
        assert isinstance(preprocessed, Preprocessed)
        # The media options have no effect on this prompt, but wrong ones are still refused.
        options = self._media_options.read(
            request.mm_processor_kwargs, request.media_io_kwargs, request.salt, request.tower_key
        )
        accept = partial(self._preprocessed.accept, preprocessed, options.salt, truncation)
        if not preprocessed.media:
            return await self._pools.text.run(accept)

        hold = await self._jobs.reserve(bytes_to_accept(preprocessed), reservations)
        with in_stage("preprocess"):
            prompt = await self._jobs.run(accept, hold, self._pools.cpu)
        tiles = [span.tile for span in prompt.spans if span.tile]
        kept_bytes = sum(tensor.nbytes for tile in tiles for tensor in tile.tensors.values())
        if kept_bytes <= hold.size:
            hold.resize(kept_bytes)
        else:  # The tensors came as lists, whose size was not known.
            hold.release()
            await self._jobs.reserve(kept_bytes, reservations)
        return prompt

    def _report_scaling(self, adjustments: Adjustments) -> None:
        """Count and log the parts that were scaled down."""
        if not adjustments.scaled_media:
            return
        self._metrics.observe_scaling(adjustments)
        notes = []
        for where, (width, height) in adjustments.scaled_media.items():
            note = f"{where} to {width}x{height}"
            num_dropped = adjustments.dropped_frames.get(where)
            if num_dropped:
                note += f" with {num_dropped} frames dropped"
            notes.append(note)
        log.info("Scaled down to fit: %.500s", ", ".join(notes))
