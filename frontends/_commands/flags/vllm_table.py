"""Lists the flags of `vllm serve` that are not Foveal's own, and what becomes of each.

A flag is not needed if no client could tell its value. One that asks for speed, capacity or an
approximation that Foveal lacks is ignored, with a warning. One without which replies would be
wrong, or access would differ, is refused.
"""

from typing import Literal

import msgspec

from frontends._commands.flags import vllm_values as values
from frontends._commands.flags.vllm_values import ValueTest, all_among, one_of


class VllmFlagGroup(msgspec.Struct, frozen=True):
    """Holds some of vLLM's flags that get the same verdict, for the same reason.

    `flags` is separated by spaces. In it, a flag that ends in `=` takes one value, one that ends in
    `+` takes several, and any other is a switch. A `|` precedes another name for the same flag.

    Two tests make exceptions. A `neutral` value asks for what Foveal does anyway, so the flag is
    not needed. With a `tolerated` value, a refused flag is only ignored, for `tolerated_reason`.
    """

    verdict: Literal["not needed", "read in part", "ignored", "refused"]
    flags: str
    reason: str
    neutral: ValueTest = one_of()
    tolerated: ValueTest = one_of()
    tolerated_reason: str = ""


_DRAFT_SOURCES = (
    "drafts come from the text, grammars and the checkpoint's MTP head, and no other model"
)
_NO_PLUGINS = "there are no plugins; wrap frontends.asgi.create_app, or use the Engine from Python"
_NEEDS_OWN_FILES = (
    "the model's own folder must have the tokenizer, config.json and safetensors weights"
)
# These ban repeated n-grams where a request's `vllm_xargs` ask for that, which is built in.
_NGRAM_PROCESSORS = (
    "mineru_vl_utils:MinerULogitsProcessor",
    "vllm.model_executor.models.deepseek_ocr:NGramPerReqLogitsProcessor",
    "vllm.model_executor.models.unlimited_ocr:NGramPerReqLogitsProcessor",
)
TABLE = (
    VllmFlagGroup(
        "not needed",
        "--trust-remote-code --code-revision=",
        reason="no checkpoint's code ever runs",
    ),
    VllmFlagGroup(
        "not needed",
        "--enable-auto-tool-choice --tool-call-parser=",
        reason="the format of tool calls is found from the chat template",
    ),
    VllmFlagGroup(
        "not needed", "--reasoning-parser=", reason="thinking is found from the chat template"
    ),
    VllmFlagGroup(
        "ignored",
        "--chat-template-content-format= --interleave-mm-strings",
        reason="content parts keep their order, in the form that the template takes",
        neutral=one_of("auto", True),
    ),
    VllmFlagGroup(
        "not needed",
        "--guided-decoding-backend=",
        reason="structured output always uses llguidance",
    ),
    VllmFlagGroup(
        "ignored",
        "--structured-outputs-config=",
        reason="a schema holds as it is written, after any thought, and with no free whitespace",
        neutral=values.chooses_only_a_backend,
    ),
    VllmFlagGroup(
        "ignored",
        "--stream-interval=",
        reason="text is sent as soon as it is made",
        neutral=one_of("1"),
    ),
    VllmFlagGroup(
        "not needed",
        "--async-scheduling --enable-chunked-prefill --disable-chunked-mm-input "
        "--long-prefill-token-threshold= --performance-mode=",
        reason="the scheduler chunks prompts and paces steps by itself",
    ),
    VllmFlagGroup(
        "not needed",
        "--attention-backend= --kernel-config= --mm-encoder-attn-backend= --moe-backend= "
        "--gdn-prefill-backend= --mamba-backend= --enable-flashinfer-autotune "
        "--linear-backend= --disable-cascade-attn",
        reason="Foveal has one set of kernels for each device",
    ),
    VllmFlagGroup(
        "not needed",
        "--compilation-config|-cc= --optimization-level|-O= --max-cudagraph-capture-size= "
        "--cudagraph-capture-sizes+ --max-seq-len-to-capture=",
        reason="Foveal picks its own CUDA graphs, and --enforce-eager turns them off",
    ),
    VllmFlagGroup(
        "not needed",
        "--block-size= --prefix-caching-hash-algo= --mamba-cache-mode= --mamba-block-size= "
        "--disable-hybrid-kv-cache-manager",
        reason="the layout of the KV cache is fixed",
    ),
    VllmFlagGroup(
        "ignored",
        "--mamba-cache-dtype= --mamba-ssm-cache-dtype=",
        reason="recurrent state is always fp32",
        neutral=one_of("auto", "float32"),
    ),
    VllmFlagGroup(
        "ignored", "--additional-config=", reason="it is for vLLM's plugins for other devices"
    ),
    VllmFlagGroup(
        "ignored",
        "--video-pruning-rate= --video-pruning-method=",
        reason="a video keeps all its tokens; take fewer frames with --media-io-kwargs",
        neutral=values.is_zero,
    ),
    VllmFlagGroup("not needed", "--swap-space=", reason="a preempted request is recomputed"),
    VllmFlagGroup(
        "not needed",
        "--mm-processor-cache-type= --skip-mm-profiling",
        reason="--mm-processor-cache-gb and --media-memory-bytes bound the memory for media",
    ),
    VllmFlagGroup(
        "not needed",
        "--distributed-executor-backend= --enable-expert-parallel|-ep --mm-encoder-tp-mode= "
        "--disable-custom-all-reduce --api-server-count|-asc= --all2all-backend=",
        reason="Foveal has one way to share a model between ranks, and one server in front",
    ),
    VllmFlagGroup(
        "not needed",
        "--safetensors-load-strategy= --use-tqdm-on-load",
        reason="weights are read from safetensors files, one at a time",
    ),
    VllmFlagGroup(
        "ignored",
        "--enable-log-requests --enable-log-outputs --disable-uvicorn-access-log "
        "--disable-access-log-for-endpoints=",
        reason="a request logs one line, without its content, and --log-level warning hides it",
        neutral=one_of(False),
    ),
    VllmFlagGroup(
        "not needed",
        "--max-log-len= --disable-log-stats",
        reason="no content or statistics are logged",
    ),
    VllmFlagGroup(
        "not needed",
        "--enable-prompt-tokens-details --enable-request-id-headers",
        reason="replies always have cached tokens in their usage, and x-request-id",
    ),
    VllmFlagGroup("not needed", "--disable-fastapi-docs", reason="there are no such pages"),
    VllmFlagGroup(
        "ignored",
        "--pipeline-parallel-size|-pp=",
        reason="--tensor-parallel-size alone spreads the model, also over several machines",
        neutral=one_of("1"),
    ),
    VllmFlagGroup(
        "ignored",
        "--decode-context-parallel-size|-dcp= --dcp-comm-backend=",
        reason="ranks share the KV cache by its heads, and not by its tokens",
        neutral=one_of("1"),
    ),
    VllmFlagGroup(
        "ignored",
        "--data-parallel-hybrid-lb",
        reason="--data-parallel-size counts this machine's replicas, and a gateway spans machines",
        neutral=one_of(False),
    ),
    VllmFlagGroup(
        "ignored",
        "--cpu-offload-gb=",
        reason="the devices must hold the whole model",
        neutral=values.is_zero,
    ),
    VllmFlagGroup(
        "read in part",
        "--speculative-config|-sc=",
        reason=f"its num_speculative_tokens holds; {_DRAFT_SOURCES}",
    ),
    VllmFlagGroup(
        "ignored",
        "--spec-method= --spec-model=",
        reason=_DRAFT_SOURCES,
        neutral=one_of("mtp", "ngram"),
    ),
    VllmFlagGroup(
        "ignored",
        "--scheduling-policy=",
        reason="requests run in order of priority, then of arrival",
        neutral=one_of("priority"),
    ),
    VllmFlagGroup(
        "ignored", "--max-logprobs=", reason="a request may ask for 20", neutral=one_of("20")
    ),
    VllmFlagGroup(
        "not needed",
        "--collect-detailed-traces+",
        reason="with --otlp-traces-endpoint, a request has a span for each of its stages",
    ),
    VllmFlagGroup(
        "ignored",
        "--allow-credentials --allowed-methods= --allowed-headers=",
        reason="a page in --allowed-origins may send GET and POST with any header, but no cookies",
        neutral=one_of(False),
    ),
    VllmFlagGroup(
        "ignored",
        "--enable-ssl-refresh",
        reason="the certificate is read once; restart to renew it",
        neutral=one_of(False),
    ),
    VllmFlagGroup(
        "ignored",
        "--headless",
        reason="the machine of --node-rank 0 takes requests",
        neutral=one_of(False),
    ),
    VllmFlagGroup(
        "not needed",
        "--enable-lora --max-loras= --max-lora-rank= --max-cpu-loras=",
        reason="every adapter stays loaded, whatever its rank",
    ),
    VllmFlagGroup(
        "refused",
        "--hf-overrides= --rope-scaling= --hf-config-path=",
        reason="serve a copy of the model's folder, with the change in its config.json",
        neutral=values.overrides_nothing,
    ),
    VllmFlagGroup("refused", "--tokenizer= --tokenizer-revision=", reason=_NEEDS_OWN_FILES),
    VllmFlagGroup(
        "refused",
        "--tokenizer-mode=",
        reason="prompts are written by a Jinja chat template, and by no code for one model",
        neutral=one_of("auto", "hf", "slow"),
        tolerated=one_of("mistral"),
        tolerated_reason=(
            "prompts are written by the checkpoint's chat template, and not by mistral_common"
        ),
    ),
    VllmFlagGroup(
        "refused",
        "--config-format= --load-format=",
        reason=_NEEDS_OWN_FILES,
        neutral=one_of(
            "auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"
        ),
        tolerated=one_of("mistral"),
        tolerated_reason=(
            "the model is read from its files for transformers, and not from Mistral's own"
        ),
    ),
    VllmFlagGroup(
        "refused",
        "--attention-config|-ac=",
        reason="attention is causal wherever the model's config says so",
        neutral=values.keeps_attention_causal,
    ),
    VllmFlagGroup(
        "refused", "--diffusion-config=", reason="no model that generates by diffusion is served"
    ),
    VllmFlagGroup(
        "refused",
        "--runner= --convert= --task= --pooler-config=",
        reason="every model generates, embeds and reranks, and pools as its files say",
        neutral=one_of("auto", "generate", "none", "pooling", "embed", "embedding", "score"),
    ),
    VllmFlagGroup(
        "refused",
        "--kv-transfer-config= --kv-events-config=",
        reason="KV blocks never leave the server; route by prefix at a gateway",
        tolerated=values.only_offloads,
        tolerated_reason="KV blocks stay on the device, and one that is evicted is recomputed",
    ),
    VllmFlagGroup(
        "refused",
        "--logits-processors+",
        reason=_NO_PLUGINS,
        neutral=all_among(*_NGRAM_PROCESSORS),
    ),
    VllmFlagGroup(
        "refused",
        "--middleware= --tool-parser-plugin= --reasoning-parser-plugin=",
        reason=_NO_PLUGINS,
    ),
    VllmFlagGroup("refused", "--hf-token=", reason="set HF_TOKEN"),
    VllmFlagGroup("refused", "--device-ids=", reason="use --device cuda:N"),
    VllmFlagGroup("refused", "--num-gpu-blocks-override=", reason="use --kv-cache-memory-bytes"),
    VllmFlagGroup(
        "refused",
        "--max-num-queued-reqs=",
        reason="use --max-requests, which counts running ones too",
    ),
    VllmFlagGroup("refused", "--grpc", reason="use --grpc-port", neutral=one_of(False)),
    VllmFlagGroup(
        "refused", "--uds=", reason="run `hypercorn frontends.asgi:app --bind unix:PATH`"
    ),
)
