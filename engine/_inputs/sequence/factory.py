"""Checks a tokenised prompt against the model, and makes its sequences in a text worker."""

from engine._api.errors import ContextLengthError, InvalidRequestError
from engine._api.params import SamplingParams, with_changes, with_defaults
from engine._api.settings import Settings
from engine._inputs.length.token_budget import TokenBudget
from engine._inputs.sequence.build import build_sequence
from engine._inputs.tokenization import TokenizedPrompt
from engine._models.loader import Model
from engine._outputs.replies import ReplyFactory
from engine._scheduler.sequence import Sequence
from media import content_hash


class SequenceFactory:
    """Makes the last checks on a prompt. Every prompt reaches the scheduler through it."""

    def __init__(self, model: Model, settings: Settings, max_model_len: int) -> None:
        self._model = model
        self._enable_prefix_caching = settings.enable_prefix_caching
        self._max_model_len = max_model_len

    def for_choices(
        self,
        prompt: TokenizedPrompt,
        salt: object,
        params: SamplingParams,
        n: int,
        replies: ReplyFactory,
    ) -> list[Sequence]:
        """Return one sequence for each of `n` choices."""
        params = self._with_defaults(params, len(prompt.token_ids))
        shared = self.without_reply(prompt, salt)
        choices = replies.make_replies(shared.token_ids, prompt.output_mode, params, n)
        return [shared.as_choice(reply) for reply in choices]

    def without_reply(self, prompt: TokenizedPrompt, salt: object) -> Sequence:
        """Return a sequence that generates nothing. Its block hashes depend on `salt`."""
        refusal_without_media = self._model.family.needs_media
        if refusal_without_media and not prompt.spans:
            raise InvalidRequestError(refusal_without_media, "messages")
        info = self._model.info
        root_hash = None
        if self._enable_prefix_caching:
            root_hash = content_hash((info.folder, salt))
        decoder = self._model.decoder
        assert decoder is not None
        return build_sequence(
            token_ids=self._embeddable_ids(prompt),
            spans=prompt.spans,
            root_hash=root_hash,
            end_of_turn_ids=info.eos_token_ids,
            longrope_threshold=decoder.longrope_threshold,
            position_scheme=self._model.family.position_scheme,
        )

    def _with_defaults(self, params: SamplingParams, num_prompt_tokens: int) -> SamplingParams:
        """Fill in the checkpoint's defaults, and a `max_tokens` that fits the context."""
        defaults = self._model.info.sampling
        num_free_tokens = self._max_model_len - num_prompt_tokens
        operators_limit = int(defaults.get("max_tokens", 0))
        if operators_limit:
            max_tokens = min(operators_limit, params.max_tokens or num_free_tokens)
            params = with_changes(params, max_tokens=max_tokens)
        if (params.max_tokens or 0) > num_free_tokens:
            reason = f"it has {num_prompt_tokens} tokens and asks for {params.max_tokens} more"
            message = TokenBudget(self._max_model_len).overflow_message(reason)
            raise ContextLengthError(message, "max_tokens")
        if params.ngram_ban:  # The checkpoint's ban would undo its whitelist.
            params = with_defaults(params, {"no_repeat_ngram_size": 0})
        return with_defaults(params, {**defaults, "max_tokens": num_free_tokens})

    def _embeddable_ids(self, prompt: TokenizedPrompt) -> list[int]:
        """Return the prompt's ids, once each is known to have a row in the embedding table.

        A tokenizer may have more tokens than that, such as Gemma 3's `<image_soft_token>`. Where
        media takes the place of such a token, any id will do.
        """
        vocab_size = self._model.info.vocab_size
        if max(prompt.token_ids) < vocab_size:
            return prompt.token_ids
        token_ids = list(prompt.token_ids)
        for span in prompt.spans:
            for position in span.positions:
                if token_ids[position] >= vocab_size:
                    token_ids[position] = 0
        largest_id = max(token_ids)
        if largest_id >= vocab_size:
            text = self._model.tokenizer.token_bytes(largest_id).decode(errors="replace")
            message = f"the model has no embedding for its tokenizer's token {text[:100]!r}"
            raise InvalidRequestError(f"{message}; leave that out", "messages")
        return token_ids
