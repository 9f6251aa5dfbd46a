"""SMG's methods. The gateway applies the chat template and detokenises."""

import json
import time
from contextlib import AsyncExitStack, ExitStack
from datetime import UTC, datetime
from typing import Any

import smg_grpc_proto
from smg_grpc_proto.generated import common_pb2

from engine import Engine, Output, UnavailableError
from frontends._server.choices import Choices, NamedJobs
from frontends._server.grpc.calls import Call, Method
from frontends._server.status import VERSION, model_info, reason, served_name, state
from frontends._smg.request import read_request
from frontends._smg.tokenizer import archive
from media import Pool

pb: Any = smg_grpc_proto.vllm_engine_pb2

_CHUNK = 1 << 16


class Smg:
    def __init__(self, engine: Engine, pool: Pool) -> None:
        self._engine = engine
        self._pool = pool
        self._running = NamedJobs(engine)
        self._started = time.monotonic()

    def methods(self) -> dict[str, Method]:
        methods = {
            "Generate": Method(self._generate),
            "Abort": Method(self._abort),
            "HealthCheck": Method(self._health, probe=True),
            "GetModelInfo": Method(self._model_info),
            "GetServerInfo": Method(self._server_info),
            "GetLoads": Method(self._loads),
            "GetTokenizer": Method(self._tokenizer),
        }
        return {f"/vllm.grpc.engine.VllmEngine/{name}": m for name, m in methods.items()}

    async def _generate(self, call: Call) -> None:
        async with AsyncExitStack() as stack:
            choices = await self._start(call, stack)
            ids: list[list[int]] = [[] for _ in choices.streams]

            async def send(index: int, output: Output) -> None:
                ids[index] += output.token_ids
                fields = {"index": index, **_counts(output), **_logprobs(output)}
                if choices.streamed and output.token_ids:
                    chunk = {"token_ids": output.token_ids, **fields}
                    await call.write(pb.GenerateResponse(chunk=chunk))
                    fields.pop("output_logprobs", None)  # the gateway would count them twice
                if output.finish_reason:
                    complete = {"output_ids": ids[index], **fields, **_ending(output)}
                    await call.write(pb.GenerateResponse(complete=complete))

            await choices.relay(send)

    async def _start(self, call: Call, stack: AsyncExitStack) -> Choices:
        context = model_info(self._engine).max_model_len
        with ExitStack() as held:
            job, name = await call.read_work(
                pb.GenerateRequest,
                lambda given: (read_request(given, context), given.request_id),
                held,
            )
            return await self._running.start(name, job, stack)

    async def _abort(self, call: Call) -> Any:
        self._running.abort(set((await call.read(pb.AbortRequest)).request_ids))
        return pb.AbortResponse()

    async def _health(self, call: Call) -> Any:
        engine = self._engine
        if state(engine) == "loading":
            # On any reply, even an unhealthy one, the gateway registers us. It asks for the model
            # only then, and would keep a worker without one for ever.
            raise UnavailableError("the engine is loading")
        return pb.HealthCheckResponse(healthy=engine.check_health(), message=reason(engine))

    async def _model_info(self, call: Call) -> Any:
        info = model_info(self._engine)
        return pb.GetModelInfoResponse(
            model_path=info.folder,
            tokenizer_path=info.folder,
            served_model_name=served_name(self._engine),
            is_generation=not self._engine.settings.encode_only,
            supports_vision=bool(info.placeholder_token_ids),
            model_type=info.model_type,
            architectures=info.architectures,
            vocab_size=info.vocab_size,
            max_context_length=info.max_model_len,
            max_req_input_len=info.max_model_len - 1,
            eos_token_ids=info.eos_token_ids,
            bos_token_id=info.bos_token_id,
            pad_token_id=info.pad_token_id,
            default_sampling_params_json=json.dumps(dict(info.sampling)),
        )

    async def _server_info(self, call: Call) -> Any:
        engine = self._engine
        info, settings, stats = model_info(engine), engine.settings, engine.stats()
        reply = pb.GetServerInfoResponse(
            server_type="vllm-grpc",
            active_requests=stats.requests_running + stats.requests_waiting,
            uptime_seconds=time.monotonic() - self._started,
            data_parallel_size=1,
            max_num_seqs=settings.max_num_seqs,
        )
        if info.placeholder_token_ids:  # the gateway may then leave the media to us
            reply.mm_processor = "inprocess"
            reply.mm_media_ref_schemes = "http,https,data" + (
                ",file" if settings.allowed_local_media_path else ""
            )
            most = settings.max_media_items
            reply.mm_item_limits = ",".join(
                f"{modality}={min(most, settings.limit_mm_per_prompt.get(modality, most))}"
                for modality in sorted(info.placeholder_token_ids)
            )
        return reply

    async def _loads(self, call: Call) -> Any:
        capacity, stats = model_info(self._engine).kv_cache_tokens, self._engine.stats()
        usage = stats.kv_blocks_in_use / max(1, stats.kv_blocks_capacity)
        load = pb.SchedulerLoad(
            num_running_reqs=stats.requests_running,
            num_waiting_reqs=stats.requests_waiting,
            num_total_reqs=stats.requests_running + stats.requests_waiting,
            num_used_tokens=round(usage * capacity),
            max_total_num_tokens=capacity,
            token_usage=usage,
            cache_hit_rate=stats.cached_tokens_total / max(1, stats.prompt_tokens_total),
            max_running_requests=self._engine.settings.max_num_seqs,
        )
        now = datetime.now(UTC).isoformat()
        return pb.GetLoadsResponse(timestamp=now, version=VERSION, dp_rank_count=1, loads=[load])

    async def _tokenizer(self, call: Call) -> None:
        data, digest = await self._pool.run(archive, model_info(self._engine).folder)
        for at in range(0, len(data), _CHUNK):
            sha256 = digest if at + _CHUNK >= len(data) else ""
            await call.write(
                common_pb2.GetTokenizerChunk(data=data[at : at + _CHUNK], sha256=sha256)
            )


def _counts(output: Output) -> dict[str, int]:
    usage = output.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "cached_tokens": usage.cached_tokens,
    }


def _ending(output: Output) -> dict[str, Any]:
    matched = "matched_stop_str" if isinstance(output.stop_reason, str) else "matched_token_id"
    return {"finish_reason": output.finish_reason, matched: output.stop_reason}


def _logprobs(output: Output) -> dict[str, Any]:
    if not output.logprobs:
        return {}
    logprobs = pb.OutputLogProbs()
    for token in output.logprobs:
        logprobs.token_ids.append(token.token_id)
        logprobs.token_logprobs.append(token.logprob)
        logprobs.top_logprobs.add(
            values=[other.logprob for other in token.top],
            token_ids=[other.token_id for other in token.top],
        )
    return {"output_logprobs": logprobs}
