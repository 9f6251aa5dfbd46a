"""The flags of `vllm serve` that are not Foveal's own, and what becomes of each.

A flag is not needed if no client could tell its value. One that asks for speed, capacity or an
approximation that Foveal lacks is ignored, with a warning. One without which replies would be
wrong, or access would differ, is refused.
"""

import logging
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec

from frontends._commands.flags import vllm_values as values
from frontends._commands.flags.model import given_model
from frontends._commands.flags.spelling import UsageError
from frontends._commands.flags.vllm_values import ValueTest, all_among, one_of


class Row(msgspec.Struct, frozen=True):
    """In `flags`, `=` marks one that takes a value, `+` several, and `|` another name for it."""

    verdict: Literal["not needed", "read in part", "ignored", "refused"]
    flags: str
    why: str
    neutral: ValueTest = one_of()  # finds the values that ask for what Foveal does anyway
    tolerated: ValueTest = one_of()  # and those of a refused flag that are only ignored
    why_tolerated: str = ""


_DRAFTS = "drafts come from the text, grammars and the checkpoint's MTP head, and no other model"
_NO_PLUGINS = "there are no plugins; wrap frontends.asgi.create_app, or use the Engine from Python"
_OWN_FILES = "the model's own folder must have the tokenizer, config.json and safetensors weights"
_MINERU_BAN = "mineru_vl_utils:MinerULogitsProcessor"
# They do nothing until a request sends `ngram_size`, and such a request is refused.
_WINDOWED_BANS = (
    "vllm.model_executor.models.deepseek_ocr:NGramPerReqLogitsProcessor",
    "vllm.model_executor.models.unlimited_ocr:NGramPerReqLogitsProcessor",
)
TABLE = (
    Row("not needed", "--trust-remote-code --code-revision=", "no checkpoint's code ever runs"),
    Row(
        "not needed",
        "--enable-auto-tool-choice --tool-call-parser=",
        "the format of tool calls is found from the chat template",
    ),
    Row("not needed", "--reasoning-parser=", "thinking is found from the chat template"),
    Row(
        "ignored",
        "--chat-template-content-format= --interleave-mm-strings",
        "content parts keep their order, in the form that the template takes",
        one_of("auto", True),
    ),
    Row("not needed", "--guided-decoding-backend=", "structured output always uses llguidance"),
    Row(
        "ignored",
        "--structured-outputs-config=",
        "a schema holds as it is written, after any thought, and with no free whitespace",
        values.chooses_only_a_backend,
    ),
    Row("ignored", "--stream-interval=", "text is sent as soon as it is made", one_of("1")),
    Row(
        "not needed",
        "--async-scheduling --enable-chunked-prefill --disable-chunked-mm-input "
        "--long-prefill-token-threshold= --performance-mode=",
        "the scheduler chunks prompts and paces steps by itself",
    ),
    Row(
        "not needed",
        "--attention-backend= --kernel-config= --mm-encoder-attn-backend= --moe-backend= "
        "--gdn-prefill-backend= --mamba-backend= --enable-flashinfer-autotune "
        "--linear-backend= --disable-cascade-attn",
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
        "--disable-hybrid-kv-cache-manager",
        "the layout of the KV cache is fixed",
    ),
    Row(
        "ignored",
        "--mamba-cache-dtype= --mamba-ssm-cache-dtype=",
        "recurrent state is always fp32",
        one_of("auto", "float32"),
    ),
    Row("ignored", "--additional-config=", "it is for vLLM's plugins for other devices"),
    Row(
        "ignored",
        "--video-pruning-rate= --video-pruning-method=",
        "a video keeps all its tokens; take fewer frames with --media-io-kwargs",
        values.is_zero,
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
        "ignored",
        "--enable-log-requests --enable-log-outputs --disable-uvicorn-access-log "
        "--disable-access-log-for-endpoints=",
        "a request logs one line, without its content, and --log-level warning hides it",
        one_of(False),
    ),
    Row("not needed", "--max-log-len= --disable-log-stats", "no content or statistics are logged"),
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
        one_of("1"),
    ),
    Row(
        "ignored",
        "--decode-context-parallel-size|-dcp= --dcp-comm-backend=",
        "ranks share the KV cache by its heads, and not by its tokens",
        one_of("1"),
    ),
    Row(
        "ignored",
        "--data-parallel-size|-dp= --data-parallel-hybrid-lb",
        "start a server for each replica, with --device cuda:N, behind a gateway",
        one_of("1", False),
    ),
    Row("ignored", "--cpu-offload-gb=", "the devices must hold the whole model", values.is_zero),
    Row(
        "read in part", "--speculative-config|-sc=", f"its num_speculative_tokens holds; {_DRAFTS}"
    ),
    Row("ignored", "--spec-method= --spec-model=", _DRAFTS, one_of("mtp", "ngram")),
    Row(
        "ignored",
        "--scheduling-policy=",
        "requests run in order of priority, then of arrival",
        one_of("priority"),
    ),
    Row("ignored", "--max-logprobs=", "a request may ask for 20", one_of("20")),
    Row("ignored", "--otlp-traces-endpoint=", "there are no traces; see /metrics"),
    Row(
        "ignored",
        "--allow-credentials --allowed-methods= --allowed-headers=",
        "a page in --allowed-origins may send GET and POST with any header, but no cookies",
        one_of(False),
    ),
    Row(
        "ignored",
        "--enable-ssl-refresh",
        "the certificate is read once; restart to renew it",
        one_of(False),
    ),
    Row("ignored", "--headless", "the machine of --node-rank 0 takes requests", one_of(False)),
    Row(
        "not needed",
        "--enable-lora --max-loras= --max-lora-rank= --max-cpu-loras=",
        "all adapters in --lora-modules are loaded at the start, whatever their rank",
    ),
    Row(
        "refused",
        "--hf-overrides= --rope-scaling= --hf-config-path=",
        "serve a copy of the model's folder, with the change in its config.json",
        values.overrides_nothing,
    ),
    Row("refused", "--tokenizer= --tokenizer-revision=", _OWN_FILES),
    Row(
        "refused",
        "--tokenizer-mode=",
        "prompts are written by a Jinja chat template, and by no code for one model",
        one_of("auto", "hf", "slow"),
        one_of("mistral"),
        "prompts are written by the checkpoint's chat template, and not by mistral_common",
    ),
    Row(
        "refused",
        "--config-format= --load-format=",
        _OWN_FILES,
        one_of("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
        one_of("mistral"),
        "the model is read from its files for transformers, and not from Mistral's own",
    ),
    Row(
        "refused",
        "--attention-config|-ac=",
        "attention is causal wherever the model's config says so",
        values.keeps_attention_causal,
    ),
    Row("refused", "--diffusion-config=", "no model that generates by diffusion is served"),
    Row(
        "refused",
        "--runner= --convert= --task= --pooler-config=",
        "every model generates, embeds and reranks, and pools as its files say",
        one_of("auto", "generate", "none", "pooling", "embed", "embedding", "score"),
    ),
    Row(
        "refused",
        "--kv-transfer-config= --kv-events-config=",
        "KV blocks never leave the server; route by prefix at a gateway",
        tolerated=values.only_offloads,
        why_tolerated="KV blocks stay on the device, and one that is evicted is recomputed",
    ),
    Row(
        "refused",
        "--logits-processors+",
        _NO_PLUGINS,
        all_among(_MINERU_BAN),
        all_among(_MINERU_BAN, *_WINDOWED_BANS),
        "a request with ngram_size is refused; send no_repeat_ngram_size, which has no window",
    ),
    Row("refused", "--middleware= --tool-parser-plugin= --reasoning-parser-plugin=", _NO_PLUGINS),
    Row("refused", "--hf-token=", "set HF_TOKEN"),
    Row("refused", "--device-ids=", "use --device cuda:N"),
    Row("refused", "--num-gpu-blocks-override=", "use --kv-cache-memory-bytes"),
    Row("refused", "--max-num-queued-reqs=", "use --max-requests, which counts running ones too"),
    Row("refused", "--grpc", "use --grpc-port", one_of(False)),
    Row("refused", "--uds=", "run `hypercorn frontends.asgi:app --bind unix:PATH`"),
)


def _flags() -> Iterator[tuple[Row, list[str], str]]:
    for row in TABLE:
        for word in row.flags.split():
            yield row, word.rstrip("=+").split("|"), word[-1]


def refused_flags() -> set[str]:
    """Return the flags that are refused, at least with some value."""
    return {name for row, names, _ in _flags() if row.verdict == "refused" for name in names}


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
        if row.neutral(value) or (flag == "--tokenizer" and value == given_model(arguments)):
            lines.append((logging.INFO, f"{flag} is not needed: Foveal runs that way already"))
        elif row.tolerated(value):
            lines.append((logging.WARNING, f"{flag} is ignored: {row.why_tolerated}"))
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
