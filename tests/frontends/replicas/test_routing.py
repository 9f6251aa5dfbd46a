"""Where replicas run, and which of them gets a request. No process is started."""

from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.harness.inputs import image_part, user
from engine import Settings, StartupError
from frontends._replicas.config import ReplicaConfig
from frontends._replicas.fingerprint import fingerprint
from frontends._replicas.placement import place_replicas
from frontends._replicas.replica import Replica
from frontends._replicas.routing import Router


def place(num_replicas, num_gpus, **settings):
    return place_replicas(Settings(**settings), num_replicas, num_gpus)


@pytest.mark.parametrize(
    ("num_replicas", "num_gpus", "settings", "expected"),
    [
        (2, 0, {}, [("cpu", 2)] * 2),
        (2, 8, {"device": "cpu"}, [("cpu", 2)] * 2),
        (2, 8, {}, [("cuda:0", 1), ("cuda:1", 1)]),
        (3, 1, {}, [("cuda:0", 3)] * 3),
        (2, 8, {"device": "cuda:4", "tensor_parallel_size": 2}, [("cuda:4", 1), ("cuda:6", 1)]),
        (3, 5, {"tensor_parallel_size": 2}, [("cuda:0", 2), ("cuda:2", 1), ("cuda:0", 2)]),
    ],
)
def test_replicas_take_gpus_in_turn(num_replicas, num_gpus, settings, expected):
    placed = place(num_replicas, num_gpus, **settings)
    assert [(each.device, each.engines_per_device) for each in placed] == expected


@pytest.mark.parametrize(
    ("num_gpus", "settings"),
    [(0, {"device": "cuda"}), (2, {"device": "cuda:2"}), (1, {"tensor_parallel_size": 2})],
)
def test_too_few_gpus_are_an_error(num_gpus, settings):
    with pytest.raises(StartupError, match=f"torch sees {num_gpus}"):
        place(2, num_gpus, **settings)


def test_replicas_divide_the_threads_and_take_their_own_ports_and_seeds():
    placed = place(3, 0, threads=8, grpc_port=5000, seed=7)
    assert [(each.threads, each.grpc_port, each.seed) for each in placed] == [
        (3, 5000, 7),
        (3, 5001, 8),
        (2, 5002, 9),
    ]
    assert [each.threads for each in place(3, 0, threads=2)] == [1, 1, 1]


class Fleet:
    """Routes requests that run until the end of the test."""

    def __init__(self, num_replicas):
        fields = {"flags": frozenset(), "socket_path": "", "root_path": "", "files_folder": ""}
        self.replicas = [
            Replica(
                ReplicaConfig(index=index, settings=Settings(), handover_descriptor=0, **fields),
                int,
            )
            for index in range(num_replicas)
        ]
        self.router = Router()
        self.running = ExitStack()

    def send(self, body, tenant=""):
        hashes = fingerprint(body, tenant)
        replica = self.router.choose(self.replicas, hashes)
        replica.recent.add(hashes)
        self.running.enter_context(replica.counting_request())
        return replica.index

    def loads(self):
        return [len(replica.requests) for replica in self.replicas]


def about(url, question="What is it?"):
    return {"messages": user(question, image_part(url))}


def test_one_popular_image_spills_over_at_the_bound_on_load():
    fleet = Fleet(4)
    for number in range(200):
        fleet.send(about("http://host/a.png", f"Question {number}"))
        assert max(fleet.loads()) - min(fleet.loads()) <= 17
    assert fleet.loads() == [50] * 4


def test_a_long_system_prompt_attracts_nothing():
    fleet = Fleet(4)
    system = {"role": "system", "content": "Be brief. " * 5000}
    for number in range(8):
        fleet.send({"messages": [system, *user(f"Chat {number}. " * 100)]})
    assert fleet.loads() == [2] * 4


def test_an_image_is_the_same_on_every_route_and_a_video_in_every_range():
    fleet = Fleet(8)
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    url = "data:image/png;base64,AAAA"
    bodies = [
        about(url),
        {"input": user({"type": "input_image", "image_url": url})},
        {"messages": user({"type": "image", "source": source})},
        {"text_input": "Hi", "image_url": [url]},
    ]
    assert len({fleet.send(body) for body in bodies}) == 1
    assert fleet.send(about("http://host/a.mp4#t=0,9")) == fleet.send(
        about("http://host/a.mp4#t=5")
    )


@pytest.mark.parametrize("prompt", ["A long text. " * 100, list(range(300))], ids=["text", "ids"])
def test_a_prefix_attracts_only_within_one_tenant_salt_and_adapter(prompt):
    fleet = Fleet(4)
    first = fleet.send({"prompt": prompt})
    assert fleet.send({"max_tokens": 1, "prompt": prompt + prompt[:9]}) == first
    assert fleet.send({"prompt": prompt}, tenant="other") != first
    assert fleet.send({"prompt": prompt, "cache_salt": "a"}) != first
    assert fleet.send({"prompt": prompt, "model": "adapter"}) != first


def test_a_huge_prompt_has_few_hashes():
    assert len(fingerprint({"prompt": "a" * (16 << 20)}, "")) < 100


KEYS = st.sampled_from(["messages", "input", "prompt", "role", "content", "url", "tools", "data"])
LEAVES = st.none() | st.booleans() | st.integers() | st.text() | st.just("system")
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=8
)


@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_json_has_a_fingerprint_that_no_other_tenant_shares(body):
    assert set(fingerprint(body, "a")).isdisjoint(fingerprint(body, "b"))
