"""Serves SMG's methods, on the event loop. The gateway applies the template and detokenises."""

import json
import time
from contextlib import AsyncExitStack, ExitStack
from datetime import UTC, datetime
from functools import partial
from typing import Any

import smg_grpc_proto
from smg_grpc_proto.generated import common_pb2

from engine import Engine, Output, Settings, UnavailableError
from frontends._server.choices import Choices, Job
from frontends._server.grpc.calls import Call, Method, with_service_path
from frontends._server.running_jobs import RunningJobs
from frontends._server.status import VERSION, engine_state, model_info, served_name, state_message
from frontends._smg.embed import embed
from frontends._smg.kv_events import stream_kv_events
from frontends._smg.request import read_request
from frontends._smg.tokenizer import build_archive
from media import Pool

pb: Any = smg_grpc_proto.vllm_engine_pb2

_TOKENIZER_CHUNK_BYTES = 1 << 16


class SmgService:
    """Presents the engine to the SMG gateway as a vLLM gRPC worker."""

    def __init__(self, engine: Engine, pool: Pool) -> None:
        self._engine = engine
        self._pool = pool
        self._running = RunningJobs(engine)
        self._start_time = time.monotonic()

    def methods(self) -> dict[str, Method]:
        """Return the service's methods by their paths."""
        methods = {
            "Generate": Method(self._generate),
            "Embed": Method(partial(embed, self._engine)),
            "Abort": Method(self._abort),
            "HealthCheck": Method(self._health, probe=True),
            "GetModelInfo": Method(self._model_info),
            "GetServerInfo": Method(self._server_info),
            "GetLoads": Method(self._loads),
            "GetTokenizer": Method(self._tokenizer),
            "SubscribeKvEvents": Method(partial(stream_kv_events, self._engine)),
        }
        return with_service_path("vllm.grpc.engine.VllmEngine", methods)

    async def _generate(self, call: Call) -> None:
        async with AsyncExitStack() as stack:
            choices = await self._start(call, stack)
            output_ids: list[list[int]] = [[] for _ in choices.streams]

            async def write_output(index: int, output: Output) -> None:
                output_ids[index] += output.token_ids
                fields = {"index": index, **_usage_fields(output), **_logprob_fields(output)}
                if choices.streamed and output.token_ids:
                    chunk = {"token_ids": output.token_ids, **fields}
                    await call.write(pb.GenerateResponse(chunk=chunk))
                    # If `complete` had these too, the gateway would count them twice.
                    fields.pop("output_logprobs", None)
                if output.finish_reason:
                    complete = {"output_ids": output_ids[index], **fields, **_finish_fields(output)}
                    await call.write(pb.GenerateResponse(complete=complete))

            await choices.relay(write_output)

    async def _start(self, call: Call, stack: AsyncExitStack) -> Choices:
        """Read the call's request and start its job, which runs until `stack` closes."""
        max_model_len = model_info(self._engine).max_model_len

        def read(message: Any) -> tuple[Job, str]:
            return read_request(message, max_model_len), message.request_id

        with ExitStack() as memory_scope:
            job, request_id = await call.read_inference(pb.GenerateRequest, read, memory_scope)
            return await self._running.start(request_id, job, stack)

    async def _abort(self, call: Call) -> Any:
        request = await call.read(pb.AbortRequest)
        self._running.abort(set(request.request_ids))
        return pb.AbortResponse()

    async def _health(self, call: Call) -> Any:
        engine = self._engine
        if engine_state(engine) == "loading":
            # On any reply, even an unhealthy one, the gateway registers us. It asks for the model
            # only then, and would keep a worker without one for ever.
            raise UnavailableError("the engine is loading")
        return pb.HealthCheckResponse(healthy=engine.check_health(), message=state_message(engine))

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
        info = model_info(self._engine)
        settings = self._engine.settings
        stats = self._engine.stats()
        reply = pb.GetServerInfoResponse(
            server_type="vllm-grpc",
            active_requests=stats.requests_running + stats.requests_waiting,
            uptime_seconds=time.monotonic() - self._start_time,
            data_parallel_size=1,
            max_num_seqs=settings.max_num_seqs,
        )
        if info.placeholder_token_ids:
            # With these fields set, the gateway may leave the media's processing to us.
            reply.mm_processor = "inprocess"
            schemes = ["http", "https", "data"]
            if settings.allowed_local_media_path:
                schemes.append("file")
            reply.mm_media_ref_schemes = ",".join(schemes)
            reply.mm_item_limits = ",".join(
                f"{modality}={_max_items(settings, modality)}"
                for modality in sorted(info.placeholder_token_ids)
            )
        return reply

    async def _loads(self, call: Call) -> Any:
        capacity = model_info(self._engine).kv_cache_tokens
        stats = self._engine.stats()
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
        """Stream the tokenizer's archive. Only the last chunk carries its SHA-256."""
        data, digest = await self._pool.run(build_archive, model_info(self._engine).folder)
        for start in range(0, len(data), _TOKENIZER_CHUNK_BYTES):
            end = start + _TOKENIZER_CHUNK_BYTES
            sha256 = digest if end >= len(data) else ""
            await call.write(common_pb2.GetTokenizerChunk(data=data[start:end], sha256=sha256))


def _max_items(settings: Settings, modality: Any) -> int:
    """Return how many items of this modality one prompt may have."""
    modality_limit = settings.limit_mm_per_prompt.get(modality, settings.max_media_items)
    return min(settings.max_media_items, modality_limit)


def _usage_fields(output: Output) -> dict[str, int]:
    usage = output.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "cached_tokens": usage.cached_tokens,
    }


def _finish_fields(output: Output) -> dict[str, Any]:
    stop_field = "matched_stop_str" if isinstance(output.stop_reason, str) else "matched_token_id"
    return {"finish_reason": output.finish_reason, stop_field: output.stop_reason}


def _logprob_fields(output: Output) -> dict[str, Any]:
    if not output.logprobs:
        return {}
    logprobs = pb.OutputLogProbs()
    for token in output.logprobs:
        logprobs.token_ids.append(token.token_id)
        logprobs.token_logprobs.append(token.logprob)
        logprobs.top_logprobs.add(
            values=[candidate.logprob for candidate in token.top],
            token_ids=[candidate.token_id for candidate in token.top],
        )
    return {"output_logprobs": logprobs}
