"""The flags of `vllm serve` that are not Foveal's own, and what becomes of each.

A flag that bears only on speed or capacity is accepted. One without which replies or access
would differ is refused.
"""

import logging
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Literal

import msgspec

from frontends._commands.flags.spelling import UsageError


class Row(msgspec.Struct, frozen=True):
    """In `flags`, `=` marks one that takes a value, `+` several, and `|` another name for it."""

    verdict: Literal["not needed", "read in part", "ignored", "refused"]
    flags: str
    why: str
    neutral: tuple[str, ...] = ()  # values that ask for what Foveal does anyway
    neutral_keys: tuple[str, ...] = ()  # and the keys of a JSON object that do

    def asks_nothing(self, value: Any) -> bool:
        if self.neutral_keys and isinstance(value, str):
            with suppress(msgspec.DecodeError):
                keys = msgspec.json.decode(value, type=dict[str, Any]).keys()
                return keys <= set(self.neutral_keys) and keys != {"architectures"}
        return value in self.neutral


_DRAFTS = "drafts come from the text, grammars and the checkpoint's MTP head, and no other model"
TABLE = (
    Row("not needed", "--trust-remote-code --code-revision=", "no checkpoint's code ever runs"),
    Row(
        "not needed",
        "--enable-auto-tool-choice --tool-call-parser=",
        "the format of tool calls is found from the chat template",
    ),
    Row("not needed", "--reasoning-parser=", "thinking is found from the chat template"),
    Row(
        "not needed",
        "--chat-template-content-format= --interleave-mm-strings",
        "content parts keep their order, in the form that the template takes",
    ),
    Row(
        "not needed",
        "--guided-decoding-backend= --structured-outputs-config=",
        "structured output always uses llguidance",
    ),
    Row(
        "not needed",
        "--async-scheduling --enable-chunked-prefill --disable-chunked-mm-input "
        "--long-prefill-token-threshold= --stream-interval= --performance-mode=",
        "the scheduler chunks prompts and paces steps by itself",
    ),
    Row(
        "not needed",
        "--attention-backend= --attention-config|-ac= --mm-encoder-attn-backend= --moe-backend= "
        "--gdn-prefill-backend= --mamba-backend= --enable-flashinfer-autotune "
        "--linear-backend= --additional-config=",
        "Foveal has one set of kernels for each device",
    ),
    Row(
        "not needed",
        "--compilation-config|-cc= --optimization-level|-O= --max-cudagraph-capture-size= "
        "--cudagraph-capture-sizes+ --max-seq-len-to-capture=",
        "Foveal picks its own CUDA graphs, and --enforce-eager turns them off",
    ),
    Row(
        "not needed",
        "--block-size= --prefix-caching-hash-algo= --mamba-cache-mode= --mamba-block-size= "
        "--mamba-cache-dtype= --mamba-ssm-cache-dtype= --disable-hybrid-kv-cache-manager",
        "the layout of the KV cache is fixed",
    ),
    Row("not needed", "--swap-space=", "a preempted request is recomputed"),
    Row(
        "not needed",
        "--mm-processor-cache-type= --skip-mm-profiling",
        "--mm-processor-cache-gb and --media-memory-bytes bound the memory for media",
    ),
    Row(
        "not needed",
        "--distributed-executor-backend= --enable-expert-parallel|-ep --mm-encoder-tp-mode= "
        "--disable-custom-all-reduce --api-server-count|-asc= --all2all-backend=",
        "Foveal has one way to share a model between ranks, and one server in front",
    ),
    Row(
        "not needed",
        "--safetensors-load-strategy= --use-tqdm-on-load",
        "weights are read from safetensors files, one at a time",
    ),
    Row(
        "not needed",
        "--enable-log-requests --enable-log-outputs --max-log-len= --disable-log-stats "
        "--disable-uvicorn-access-log --disable-access-log-for-endpoints=",
        "a request logs one line, without its content, and --log-level warning hides it",
    ),
    Row(
        "not needed",
        "--enable-prompt-tokens-details --enable-request-id-headers",
        "replies always have cached tokens in their usage, and x-request-id",
    ),
    Row("not needed", "--disable-fastapi-docs", "there are no such pages"),
    Row(
        "ignored",
        "--pipeline-parallel-size|-pp=",
        "--tensor-parallel-size alone spreads the model, also over several machines",
        ("1",),
    ),
    Row(
        "ignored",
        "--data-parallel-size|-dp=",
        "start a server for each replica, with --device cuda:N, behind a gateway",
        ("1",),
    ),
    Row("ignored", "--cpu-offload-gb=", "the devices must hold the whole model", ("0",)),
    Row(
        "read in part", "--speculative-config|-sc=", f"its num_speculative_tokens holds; {_DRAFTS}"
    ),
    Row("not needed", "--spec-method= --spec-model=", _DRAFTS),
    Row("not needed", "--scheduling-policy=", "requests run in order of priority, then of arrival"),
    Row("ignored", "--max-logprobs=", "a request may ask for 20", ("20",)),
    Row("ignored", "--otlp-traces-endpoint=", "there are no traces; see /metrics"),
    Row(
        "ignored",
        "--allow-credentials --allowed-methods= --allowed-headers=",
        "a page in --allowed-origins may send GET and POST with any header, but no cookies",
    ),
    Row("ignored", "--enable-ssl-refresh", "the certificate is read once; restart to renew it"),
    Row("not needed", "--headless", "only the machine of --node-rank 0 takes requests"),
    Row(
        "not needed",
        "--enable-lora --max-loras= --max-lora-rank= --max-cpu-loras=",
        "all adapters in --lora-modules are loaded at the start, whatever their rank",
    ),
    Row(
        "refused",
        "--hf-overrides= --rope-scaling= --hf-config-path=",
        "serve a copy of the model's folder, with the change in its config.json",
        # Those that make vLLM rerank with a language model, or let it shorten embeddings.
        neutral_keys=(
            *("architectures", "classifier_from_token", "is_original_qwen3_reranker"),
            *("is_matryoshka", "matryoshka_dimensions"),
        ),
    ),
    Row(
        "refused",
        "--tokenizer= --tokenizer-revision= --tokenizer-mode= --config-format= --load-format=",
        "the model's own folder must have the tokenizer, config.json and safetensors weights",
        ("auto", "hf", "safetensors", "fastsafetensors"),
    ),
    Row(
        "refused",
        "--runner= --convert= --task= --pooler-config=",
        "every model generates, embeds and reranks, and pools as its files say",
        ("auto", "generate", "none", "pooling", "embed", "embedding", "score"),
    ),
    Row(
        "refused",
        "--kv-transfer-config= --kv-events-config=",
        "KV blocks never leave the server; route by prefix at a gateway",
    ),
    Row(
        "refused",
        "--middleware= --logits-processors+ --tool-parser-plugin= --reasoning-parser-plugin=",
        "there are no plugins; wrap frontends.asgi.create_app, or use the Engine from Python",
    ),
    Row("refused", "--hf-token=", "set HF_TOKEN"),
    Row("refused", "--device-ids=", "use --device cuda:N"),
    Row("refused", "--num-gpu-blocks-override=", "use --kv-cache-memory-bytes"),
    Row("refused", "--max-num-queued-reqs=", "use --max-requests, which counts running ones too"),
    Row("refused", "--grpc", "use --grpc-port"),
    Row("refused", "--uds=", "run `hypercorn frontends.asgi:app --bind unix:PATH`"),
)


def _flags() -> Iterator[tuple[Row, list[str], str]]:
    for row in TABLE:
        for word in row.flags.split():
            yield row, word.rstrip("=+").split("|"), word[-1]


def add_flags(command: ArgumentParser) -> None:
    for _, names, mark in _flags():
        shapes: dict[str, dict[str, Any]] = {"=": {}, "+": {"nargs": "+"}}
        shape = shapes.get(mark, {"action": BooleanOptionalAction})
        command.add_argument(*names, help=SUPPRESS, **shape)


def verdicts(arguments: Namespace) -> list[tuple[int, str]]:
    """A level and a line of the log for each flag that was given, unless one is refused."""
    lines, refusals = [], []
    for row, [flag, *_], _ in _flags():
        if (value := getattr(arguments, flag[2:].replace("-", "_"))) is None:
            continue
        if row.asks_nothing(value) or (value is False and row.verdict != "not needed"):
            lines.append((logging.INFO, f"{flag} is not needed: Foveal runs that way already"))
        elif row.verdict == "refused":
            refusals.append(f"{flag} is refused: {row.why}")
        else:
            level = logging.WARNING if row.verdict == "ignored" else logging.INFO
            lines.append((level, f"{flag} is {row.verdict}: {row.why}"))
    if refusals:
        raise UsageError("\n".join(refusals))
    return lines


def speculative_tokens(arguments: Namespace) -> object:
    """As Foveal's own flag gives them, or else `--speculative-config`."""
    try:
        config = msgspec.json.decode(arguments.speculative_config or "{}", type=dict[str, Any])
    except msgspec.DecodeError:
        raise UsageError("--speculative-config must be a JSON object") from None
    own = arguments.num_speculative_tokens
    return config.get("num_speculative_tokens") if own is None else own


def unused_variables(names: Iterable[str]) -> list[tuple[int, str]]:
    unused = sorted(name for name in names if name.startswith("VLLM_") and name != "VLLM_API_KEY")
    return (
        [(logging.INFO, f"These variables have no effect: {', '.join(unused)}")] if unused else []
    )
