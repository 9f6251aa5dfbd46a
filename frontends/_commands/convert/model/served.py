"""Asks running servers, or their gateway, through OpenAI's chat API. It runs on the event loop."""

from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeVar, cast

import anyio
import httpx2
import msgspec
import pybase64

from engine import EngineError, Settings, StartupError, UnavailableError, summarise
from frontends._commands.convert.model.protocol import Question, Reply
from frontends._commands.convert.options import DEFAULTS

T = TypeVar("T")

_RETRY_SECONDS = (0, 0.5, 1, 2, 4, 8, 15, 30)  # A page waits this long before each further try.
_REST_SECONDS = 5.0  # A server that has failed gets no page for this long, if another is well.
_TIMEOUT = httpx2.Timeout(10, read=600, write=120, pool=None)
_MAX_PAGES_PER_SERVER = 32
_PAGE_FAULTS = (400, 413, 422)  # These statuses blame one page, and not the server.
_NO_ROUTE_STATUSES = (404, 405, 501)
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


class _TryAgain(Exception):
    """A server has failed in a way that may pass."""


class _ListedModel(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _ModelList(msgspec.Struct):
    data: list[_ListedModel]


class _Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Delta(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    delta: _Delta = msgspec.field(default_factory=_Delta)
    finish_reason: str | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


@asynccontextmanager
async def connect(urls: Sequence[str], settings: Settings) -> AsyncIterator["ServedModel"]:
    """Yield the model that these servers serve. Each must answer now, and have the same one."""
    keys = [settings.api_key] if isinstance(settings.api_key, str) else settings.api_key
    headers = {"authorization": f"Bearer {keys[0]}"} if keys else {}
    limits = httpx2.Limits(max_connections=None)
    async with httpx2.AsyncClient(headers=headers, timeout=_TIMEOUT, limits=limits) as client:
        roots = [url.rstrip("/").removesuffix("/v1") + "/v1" for url in urls]
        models = [await _choose_model(client, root, settings.model) for root in roots]
        names = sorted({model.id for model in models})
        if len(names) > 1:
            raise StartupError(f"--server: the servers have different models: {', '.join(names)}")
        yield ServedModel(client, roots, models[0], settings.max_num_seqs)


async def _choose_model(client: httpx2.AsyncClient, root: str, wanted: str) -> _ListedModel:
    """Return the server's model of that name, or its first one if no model was named."""
    try:
        response = await client.get(f"{root}/models")
        if response.status_code == 401:
            raise StartupError(f"--server {root} needs a valid key; set FOVEAL_API_KEY")
        listed = msgspec.json.decode(response.raise_for_status().content, type=_ModelList).data
    except (httpx2.HTTPError, httpx2.InvalidURL, msgspec.DecodeError) as error:
        raise StartupError(f"--server {root} lists no models: {summarise(error)}") from None
    for model in listed:
        if model.id == wanted:
            return model
    if wanted == DEFAULTS["model"] and listed:
        return listed[0]
    names = ", ".join(model.id for model in listed) or "none"
    raise StartupError(f"--server {root} has no model {wanted!r}; it has {names}")


class ServedModel:
    """Is the `Model` of several servers. Each page goes to the one with the fewest under way."""

    def __init__(
        self, client: httpx2.AsyncClient, roots: list[str], model: _ListedModel, max_num_seqs: int
    ) -> None:
        self.name = model.id
        self.max_model_len = model.max_model_len
        self.max_concurrent_pages = min(max_num_seqs, _MAX_PAGES_PER_SERVER * len(roots))
        self._client = client
        self._roots = roots
        self._num_running = Counter[str]()
        self._resting_until = dict.fromkeys(roots, float("-inf"))

    async def count_tokens(self, text: str) -> int:
        # A gateway need not have `/tokenize`, but every reply has its usage. Foveal reads special
        # tokens in a chat as plain text, so a chat is used only where there are no completions.
        body = {"model": self.name, "max_tokens": 1}
        messages = [{"role": "user", "content": text}]

        async def ask(root: str) -> int:
            response = await self._client.post(f"{root}/completions", json=body | {"prompt": text})
            if response.status_code in _NO_ROUTE_STATUSES:
                url = f"{root}/chat/completions"
                response = await self._client.post(url, json=body | {"messages": messages})
            await _check_status(response)
            usage = msgspec.json.decode(response.content, type=_Chunk).usage
            return usage.prompt_tokens if usage else len(text)

        return await self._with_retries(ask)

    async def answer(self, question: Question, should_end: Callable[[str], bool]) -> Reply:
        body = msgspec.json.encode(_request(self.name, question))
        headers = {"content-type": "application/json"}

        async def ask(root: str) -> Reply:
            url = f"{root}/chat/completions"
            async with self._client.stream("POST", url, content=body, headers=headers) as response:
                await _check_status(response)
                return await _read_reply(response, should_end)

        return await self._with_retries(ask)

    async def _with_retries(self, ask: Callable[[str], Awaitable[T]]) -> T:
        waits = iter(_RETRY_SECONDS)
        while True:
            now = anyio.current_time()
            root = min(
                self._roots,
                key=lambda root: (self._resting_until[root] > now, self._num_running[root]),
            )
            self._num_running[root] += 1
            try:
                return await ask(root)
            except (_TryAgain, httpx2.TransportError, msgspec.DecodeError) as error:
                cause = str(error) if isinstance(error, _TryAgain) else summarise(error)
            finally:
                self._num_running[root] -= 1
            self._resting_until[root] = anyio.current_time() + _REST_SECONDS
            seconds = next(waits, None)
            if seconds is None:
                raise UnavailableError(f"the server {root} keeps failing: {cause}")
            await anyio.sleep(seconds)


def _request(model: str, question: Question) -> dict[str, Any]:
    """Return the body of a chat request, with the extensions that vLLM and Foveal share."""
    url = f"data:image/png;base64,{pybase64.b64encode_as_string(question.png)}"
    parts = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": question.prompt},
    ]
    messages: list[dict[str, Any]] = [{"role": "user", "content": parts}]
    params = question.params
    body = {
        "model": model,
        "messages": messages,
        "stream": True,
        "stream_options": {"include_usage": True},
        "reasoning_effort": "none",
        "temperature": params.temperature,
        "seed": params.seed,
        "max_tokens": params.max_tokens,
        "stop": params.stop or None,
        "skip_special_tokens": params.skip_special_tokens,
        "repetition_detection": params.repetition_detection,
        "vllm_xargs": params.ngram_ban,
    }
    if params.prediction:
        body["prediction"] = {"type": "content", "content": params.prediction}
    return {name: value for name, value in body.items() if value is not None}


async def _check_status(response: httpx2.Response) -> None:
    if response.is_success:
        return
    body = await response.aread()
    try:
        message = str(msgspec.json.decode(body)["error"]["message"])
    except (msgspec.DecodeError, LookupError, TypeError):
        message = response.text
    message = " ".join(message.split())[:300]
    if response.status_code in _PAGE_FAULTS:
        raise EngineError(message)
    cause = f"status {response.status_code}, {message}"
    if response.status_code in _TRANSIENT_STATUSES:
        raise _TryAgain(cause)
    raise UnavailableError(f"the server {response.url} refuses: {cause}")


async def _read_reply(response: httpx2.Response, should_end: Callable[[str], bool]) -> Reply:
    text = ""
    finish_reason = None
    num_tokens = 0
    stream = cast(AsyncGenerator[httpx2.ServerSentEvent], aiter(httpx2.EventSource(response)))
    async with aclosing(stream) as events:
        async for event in events:
            if event.data in ("", "[DONE]"):
                continue
            chunk = msgspec.json.decode(event.data, type=_Chunk)
            if chunk.error:
                raise _TryAgain(f"{chunk.error!s:.300}")
            if chunk.usage:
                num_tokens = chunk.usage.completion_tokens
            for choice in chunk.choices:
                text += choice.delta.content or ""
                finish_reason = choice.finish_reason or finish_reason
            if finish_reason is None and should_end(text):
                return Reply(text, None, num_tokens)
    if finish_reason is None:
        raise _TryAgain("its reply broke off")
    return Reply(text, finish_reason, num_tokens)
