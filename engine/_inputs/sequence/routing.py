"""Decides what a request's KV events say of its prompt. It runs in a text worker."""

from engine._api.preprocessed import RawPrompt
from engine._inputs.request import ValidatedRequest
from engine._inputs.tokenization import TokenizedPrompt
from engine._scheduler.routed_prompt import RoutedPrompt


def routed_prompt(request: ValidatedRequest, prompt: TokenizedPrompt) -> RoutedPrompt | None:
    """Return the prompt as its sender knows it, or None if its blocks are not to be published."""
    # Blocks under a salt or an adapter are of no use to other requests with the same tokens.
    is_private = request.cache_salt is not None or request.adapter is not None
    if is_private or not request.publish_kv_events:
        return None

    unexpanded_ids = _unexpanded_ids(request)
    return relate_tokens(request.tenant, unexpanded_ids, prompt.token_ids)


def relate_tokens(
    tenant: str | None, unexpanded_ids: tuple[int, ...], token_ids: list[int]
) -> RoutedPrompt:
    """Return the routed prompt for ids that were expanded to `token_ids`, or for none that were."""
    if not unexpanded_ids:
        return RoutedPrompt(tenant)
    num_same_tokens = 0
    for given, expanded in zip(unexpanded_ids, token_ids, strict=False):
        if given != expanded:
            break
        num_same_tokens += 1
    return RoutedPrompt(
        tenant=tenant,
        unexpanded_ids=unexpanded_ids,
        num_same_tokens=num_same_tokens,
        num_added_tokens=len(token_ids) - len(unexpanded_ids),
    )


def _unexpanded_ids(request: ValidatedRequest) -> tuple[int, ...]:
    """Return the caller's token ids if they have placeholders, and the model gets all of them."""
    given = request.prompt
    if not isinstance(given, RawPrompt) or isinstance(given.content, str):
        return ()
    if not given.media or request.truncate_prompt_tokens is not None:
        return ()
    return tuple(map(int, given.content))
