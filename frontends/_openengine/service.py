"""OpenEngine's methods. Those for LoRA and KV events answer UNIMPLEMENTED."""

import time
import uuid
from contextlib import AsyncExitStack, ExitStack
from typing import Any

from cachetools import FIFOCache
from grpc import StatusCode

from engine import Engine, EngineError, InvalidRequestError, RawPrompt, SamplingParams
from frontends._openengine.events import Events, pb
from frontends._openengine.request import read_request
from frontends._server.auth import current_tenant
from frontends._server.choices import Job, NamedJobs, most_choices
from frontends._server.errors import UnknownModelError
from frontends._server.grpc.calls import Call, Method, Refusal
from frontends._server.status import VERSION, model_info, reason, served_name, state

_AGGREGATED = 1
_REMEMBERED = 1 << 16  # ids of requests, so that a late abort is told from a wrong one
_STATES = {"loading": "STARTING", "ready": "READY", "draining": "DRAINING", "dead": "NOT_READY"}
_GUIDES = ("JSON_SCHEMA", "REGEX", "EBNF_GRAMMAR", "CHOICE", "JSON_OBJECT")


class OpenEngine:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._running = NamedJobs(engine)
        self._seen = FIFOCache[int, None](_REMEMBERED)  # as hashes, since an id may be long
        self._instance = uuid.uuid4().hex

    def methods(self) -> dict[str, Method]:
        return {
            "/openengine.v1.Inference/Generate": Method(self._generate),
            "/openengine.v1.Control/GetServerInfo": Method(self._server_info),
            "/openengine.v1.Control/GetModelInfo": Method(self._model_info),
            "/openengine.v1.Control/GetLoad": Method(self._load),
            "/openengine.v1.Control/Health": Method(self._health, probe=True),
            "/openengine.v1.Control/Abort": Method(self._abort),
        }

    def _check_model(self, name: str) -> None:
        """Dynamo names a model by where it was loaded from."""
        engine = self._engine
        names = (*engine.settings.served_model_names, engine.settings.model)
        if name not in ("", *names, model_info(engine).folder):
            raise UnknownModelError(f"this server has only {served_name(engine)!r}", "model")

    async def _generate(self, call: Call) -> None:
        if call.metadata.get("openengine-target-dp-rank", "0") != "0":
            raise InvalidRequestError("the only rank is 0", "openengine-target-dp-rank")
        async with AsyncExitStack() as stack:
            await (await self._start(call, stack)).send_all()

    async def _start(self, call: Call, stack: AsyncExitStack) -> Events:
        info = model_info(self._engine)

        def read(given: Any) -> tuple[Job, str, str]:
            return read_request(given, info.max_model_len), given.request_id, given.model

        with ExitStack() as held:
            job, name, model = await call.read_work(pb.GenerateRequest, read, held)
            self._check_model(model)
            if name and name in self._running:
                raise Refusal(StatusCode.ALREADY_EXISTS, "a request with this id is still running")
            if name:
                self._seen[hash((current_tenant.get(), name))] = None
            choices = await self._running.start(name, job, stack)
        return Events(
            call, name, choices, info.eos_token_ids, job.params.include_stop_str_in_output
        )

    async def _abort(self, call: Call) -> Any:
        request = await call.read(pb.AbortRequest)
        if (target := request.WhichOneof("target")) is None:
            raise InvalidRequestError("an abort needs a target")
        if target == "all_requests":
            self._running.abort(None)
        elif target == "kv_session" or not self._running.abort({request.request_id}):
            if hash((current_tenant.get(), request.request_id)) in self._seen:
                return pb.AbortResponse(status="ABORT_STATUS_ALREADY_FINISHED")
            raise Refusal(StatusCode.NOT_FOUND, "no such request is known")
        return pb.AbortResponse(status="ABORT_STATUS_ABORTED")

    async def _health(self, call: Call) -> Any:
        request, engine = await call.read(pb.HealthRequest), self._engine
        checks = []
        if request.include_inference_probe and engine.check_health():
            call.require_key()  # unlike the rest of this method, it costs something
            self._check_model(request.model)
            checks.append(await self._probe())
        if request.role not in (0, _AGGREGATED):
            checks.append(("role", "NOT_READY", "the only role is aggregated"))
        checks.insert(0, ("model", _STATES[state(engine)], reason(engine)))
        worst = next((found for _, found, _ in checks if found != "READY"), "READY")
        return pb.HealthResponse(
            state=f"HEALTH_STATE_{worst}",
            checks=[{"name": n, "state": f"HEALTH_STATE_{s}", "message": m} for n, s, m in checks],
        )

    async def _probe(self) -> tuple[str, str, str]:
        try:
            await self._engine.generate(RawPrompt("Hi"), SamplingParams(max_tokens=1))
        except EngineError as error:
            return "inference_probe", "DEGRADED", str(error)
        return "inference_probe", "READY", ""

    async def _server_info(self, call: Call) -> Any:
        info, settings = model_info(self._engine), self._engine.settings
        blocks = self._engine.stats().kv_blocks_capacity
        return pb.ServerInfo(
            engine_name="foveal",
            engine_version=VERSION,
            engine_role=_AGGREGATED,
            instance_id=self._instance,
            supported_models=settings.served_model_names,
            schema_revision=1,
            minimum_client_revision=1,
            schema_release="v0.1.0",
            parallelism=pb.ParallelismInfo(
                tensor_parallel_size=1, pipeline_parallel_size=1, data_parallel_size=1
            ),
            capacity=pb.DeploymentCapacity(
                kv_block_size=info.kv_cache_tokens // blocks if blocks else None,
                total_kv_blocks=blocks,
                max_running_requests=settings.max_num_seqs,
                max_batched_tokens=settings.max_num_batched_tokens,
            ),
        )

    async def _model_info(self, call: Call) -> Any:
        self._check_model((await call.read(pb.GetModelInfoRequest)).model)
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
                    "modes": [f"GUIDED_DECODING_MODE_{mode}" for mode in _GUIDES],
                },
                max_num_sequences=most_choices(self._engine),
                supports_priority=False,
                supports_stop_in_output=False,
                supports_cache_salt=True,
                supports_prefix_cache_bypass=True,
            ),
        )

    async def _load(self, call: Call) -> Any:
        stats = self._engine.stats()
        return pb.LoadInfo(
            instance_id=self._instance,
            timestamp_unix_nanos=time.time_ns(),
            running_requests=stats.requests_running,
            queued_requests=stats.requests_waiting,
            used_kv_blocks=stats.kv_blocks_in_use,
            total_kv_blocks=stats.kv_blocks_capacity,
        )
