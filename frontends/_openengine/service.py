"""Serves OpenEngine's methods, on the event loop. LoRA and KV events answer UNIMPLEMENTED."""

import time
import uuid
from contextlib import AsyncExitStack, ExitStack
from typing import Any, NamedTuple

from cachetools import FIFOCache
from grpc import StatusCode

from engine import Engine, EngineError, InvalidRequestError, RawPrompt, SamplingParams
from frontends._openengine.events import GenerateEventWriter, pb
from frontends._openengine.request import read_request
from frontends._server.auth import current_tenant
from frontends._server.choices import Job, max_choices
from frontends._server.errors import UnknownModelError
from frontends._server.grpc.calls import Call, Method
from frontends._server.grpc.errors import Refusal
from frontends._server.running_jobs import RunningJobs
from frontends._server.status import VERSION, engine_state, model_info, served_name, state_message

_ROLE_UNSPECIFIED = 0
_ROLE_AGGREGATED = 1
_MAX_RECENT_IDS = 1 << 16
_HEALTH_STATES = {
    "loading": "STARTING",
    "ready": "READY",
    "draining": "DRAINING",
    "dead": "NOT_READY",
}
_GUIDED_DECODING_MODES = ("JSON_SCHEMA", "REGEX", "EBNF_GRAMMAR", "CHOICE", "JSON_OBJECT")


class _HealthCheck(NamedTuple):
    name: str
    state: str
    message: str


class OpenEngineService:
    """Presents the engine to Dynamo as one aggregated worker, which both prefills and decodes."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._running = RunningJobs(engine)
        # With these, an abort that comes too late can be told from one with a wrong id.
        self._recent_id_hashes = FIFOCache[int, None](_MAX_RECENT_IDS)
        self._instance_id = uuid.uuid4().hex

    def methods(self) -> dict[str, Method]:
        """Return the methods of both services by their paths."""
        return {
            "/openengine.v1.Inference/Generate": Method(self._generate),
            "/openengine.v1.Control/GetServerInfo": Method(self._server_info),
            "/openengine.v1.Control/GetModelInfo": Method(self._model_info),
            "/openengine.v1.Control/GetLoad": Method(self._load),
            "/openengine.v1.Control/Health": Method(self._health, probe=True),
            "/openengine.v1.Control/Abort": Method(self._abort),
        }

    def _check_model(self, name: str) -> None:
        """Refuse another model's name. Dynamo may name a model by where it was loaded from."""
        engine = self._engine
        settings = engine.settings
        accepted = ["", *settings.served_model_names, settings.model, model_info(engine).folder]
        if name not in accepted:
            raise UnknownModelError(f"this server has only {served_name(engine)!r}", "model")

    async def _generate(self, call: Call) -> None:
        if call.metadata.get("openengine-target-dp-rank", "0") != "0":
            raise InvalidRequestError("the only rank is 0", "openengine-target-dp-rank")
        async with AsyncExitStack() as stack:
            writer = await self._start(call, stack)
            await writer.write_all()

    async def _start(self, call: Call, stack: AsyncExitStack) -> GenerateEventWriter:
        """Read the call's request and start its job, which runs until `stack` closes."""
        info = model_info(self._engine)

        def read(message: Any) -> tuple[Job, str, str]:
            return read_request(message, info.max_model_len), message.request_id, message.model

        with ExitStack() as memory_scope:
            job, request_id, model = await call.read_inference(
                pb.GenerateRequest, read, memory_scope
            )
            self._check_model(model)
            if request_id:
                self._record_id(request_id)
            choices = await self._running.start(request_id, job, stack)
        return GenerateEventWriter(
            call,
            choices,
            request_id=request_id,
            eos_token_ids=info.eos_token_ids,
            include_stop_token=job.params.include_stop_str_in_output,
        )

    def _record_id(self, request_id: str) -> None:
        """Remember a new request's id, or refuse it if a running request has the same one."""
        if request_id in self._running:
            raise Refusal(StatusCode.ALREADY_EXISTS, "a request with this id is still running")
        self._recent_id_hashes[_hash_id(request_id)] = None

    async def _abort(self, call: Call) -> Any:
        request = await call.read(pb.AbortRequest)
        target = request.WhichOneof("target")
        if target is None:
            raise InvalidRequestError("an abort needs a target")
        if target == "all_requests":
            self._running.abort(None)
            return pb.AbortResponse(status="ABORT_STATUS_ABORTED")
        if target == "request_id":
            was_running = self._running.abort({request.request_id})
            if was_running:
                return pb.AbortResponse(status="ABORT_STATUS_ABORTED")
            if _hash_id(request.request_id) in self._recent_id_hashes:
                return pb.AbortResponse(status="ABORT_STATUS_ALREADY_FINISHED")
        # A KV session is never found, because we start none.
        raise Refusal(StatusCode.NOT_FOUND, "no such request is known")

    async def _health(self, call: Call) -> Any:
        request = await call.read(pb.HealthRequest)
        engine = self._engine
        requested_checks = []
        if request.include_inference_probe and engine.check_health():
            call.require_key()  # Unlike the rest of this method, the probe uses the model.
            self._check_model(request.model)
            requested_checks.append(await self._probe_inference())
        if request.role not in (_ROLE_UNSPECIFIED, _ROLE_AGGREGATED):
            role_check = _HealthCheck("role", "NOT_READY", "the only role is aggregated")
            requested_checks.append(role_check)
        model_state = _HEALTH_STATES[engine_state(engine)]
        model_check = _HealthCheck("model", model_state, state_message(engine))
        return _health_response([model_check, *requested_checks])

    async def _probe_inference(self) -> _HealthCheck:
        """Generate one token, and report whether that worked."""
        try:
            await self._engine.generate(RawPrompt("Hi"), SamplingParams(max_tokens=1))
        except EngineError as error:
            return _HealthCheck("inference_probe", "DEGRADED", str(error))
        return _HealthCheck("inference_probe", "READY", "")

    async def _server_info(self, call: Call) -> Any:
        info = model_info(self._engine)
        settings = self._engine.settings
        num_blocks = self._engine.stats().kv_blocks_capacity
        return pb.ServerInfo(
            engine_name="foveal",
            engine_version=VERSION,
            engine_role=_ROLE_AGGREGATED,
            instance_id=self._instance_id,
            supported_models=settings.served_model_names,
            schema_revision=1,
            minimum_client_revision=1,
            schema_release="v0.1.0",
            parallelism=pb.ParallelismInfo(
                tensor_parallel_size=1, pipeline_parallel_size=1, data_parallel_size=1
            ),
            capacity=pb.DeploymentCapacity(
                kv_block_size=info.kv_cache_tokens // num_blocks if num_blocks else None,
                total_kv_blocks=num_blocks,
                max_running_requests=settings.max_num_seqs,
                max_batched_tokens=settings.max_num_batched_tokens,
            ),
        )

    async def _model_info(self, call: Call) -> Any:
        request = await call.read(pb.GetModelInfoRequest)
        self._check_model(request.model)
        info = model_info(self._engine)
        return pb.ModelInfo(
            model_id=self._engine.settings.model,
            served_model_name=served_name(self._engine),
            max_context_length=info.max_model_len,
            max_output_tokens=info.max_model_len - 1,
            supports_text_input=True,
            supports_token_ids_input=True,
            supports_lora=False,
            supports_multimodal=bool(info.placeholder_token_ids),
            generation=pb.GenerationCapabilities(
                prompt_logprobs={"supported": False},
                output_logprobs={
                    "supported": True,
                    "candidate_selection_modes": ["CANDIDATE_TOKEN_SELECTION_MODE_TOP_N"],
                    "max_top_n": 20,
                },
                guided_decoding={
                    "supported": True,
                    "modes": [f"GUIDED_DECODING_MODE_{mode}" for mode in _GUIDED_DECODING_MODES],
                },
                max_num_sequences=max_choices(self._engine),
                supports_priority=False,
                supports_stop_in_output=False,
                supports_cache_salt=True,
                supports_prefix_cache_bypass=True,
            ),
        )

    async def _load(self, call: Call) -> Any:
        stats = self._engine.stats()
        return pb.LoadInfo(
            instance_id=self._instance_id,
            timestamp_unix_nanos=time.time_ns(),
            running_requests=stats.requests_running,
            queued_requests=stats.requests_waiting,
            used_kv_blocks=stats.kv_blocks_in_use,
            total_kv_blocks=stats.kv_blocks_capacity,
        )


def _hash_id(request_id: str) -> int:
    """Return a hash of the current tenant and an id, which may itself be too long to keep."""
    return hash((current_tenant.get(), request_id))


def _health_response(checks: list[_HealthCheck]) -> Any:
    """Return a response whose overall state is that of the first check that is not ready."""
    failed = [check for check in checks if check.state != "READY"]
    overall_state = failed[0].state if failed else "READY"
    response = pb.HealthResponse(state=f"HEALTH_STATE_{overall_state}")
    for check in checks:
        state = f"HEALTH_STATE_{check.state}"
        response.checks.add(name=check.name, state=state, message=check.message)
    return response
