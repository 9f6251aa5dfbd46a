"""How the metrics of replicas are merged, where a sum would be wrong."""

from types import SimpleNamespace

import pytest

from frontends._replicas.metrics import FleetMetrics

pytestmark = pytest.mark.anyio

TEXT = """\
# TYPE vllm:kv_cache_usage_perc gauge
vllm:kv_cache_usage_perc {usage}
# TYPE vllm:lora_requests_info gauge
vllm:lora_requests_info{{running_lora_adapters="{adapters}",waiting_lora_adapters=""}} {usage}
# TYPE foveal_replies_total counter
foveal_replies_total{{route="/v1/models",status="200"}} 5
foveal_replies_total{{route="/grpc.health.v1.Health/Check",status="OK"}} 5
"""


class Reporter(SimpleNamespace):
    """Stands in for a replica whose process reports these values."""

    __hash__ = object.__hash__
    state, requests, num_starts, pid = "ready", (), 1, 1

    async def get(self, path):
        return 200, TEXT.format(**vars(self)).encode()


async def test_shares_are_averaged_adapters_joined_and_only_grpc_replies_added():
    replicas = [
        Reporter(index=0, usage=0.25, adapters="a,b"),
        Reporter(index=1, usage=0.75, adapters="b,c"),
    ]
    lines = (await FleetMetrics().render_all(replicas)).decode().splitlines()
    assert [line for line in lines if line.startswith(("vllm:", "foveal_replies"))] == [
        'foveal_replies_total{route="/grpc.health.v1.Health/Check",status="OK"} 10.0',
        "vllm:kv_cache_usage_perc 0.5",
        'vllm:lora_requests_info{running_lora_adapters="a,b,c",waiting_lora_adapters=""} 0.75',
    ]
