"""The recipes of docs/gateways.md, with the real gateway in front of two replicas."""

import itertools
import shlex
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from bench.checkpoints import tiny
from tests.frontends.faulty import SLOW
from tests.frontends.peers import Gateway, Worker, png, question, said
from tests.frontends.smg.test_gateway import COMMAND, TENSORS, counted, with_plain_loop
from tests.frontends.wire import PATH, Http1
from tests.test_readme import block

PAGE = "docs/gateways.md"
MODEL = "qwen3-vl"
ROUTED_TO = "x-smg-routed-worker-id"
SUBSCRIPTIONS = "smg_kv_event_subscriptions_total"
SEEDS = itertools.count()  # No test may find an earlier one's image in a cache.


def documented_flags(scheme):
    """Return the flags of the page's command, without the addresses, which `Gateway` chooses."""
    command = block(PAGE, "sh", f"smg launch --worker-urls {scheme}:")
    words = shlex.split(command.replace("\\\n", ""))
    return words[words.index("--policy") :]


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    model = with_plain_loop(tiny.qwen_vl(tmp_path_factory.mktemp("qwen")))
    settings = {"model": model, "served_model_name": MODEL, "threads": 1}
    with Worker(COMMAND, settings) as first, Worker(COMMAND, settings) as second:
        yield [first.wait_until_ready(), second.wait_until_ready()]


@pytest.fixture(scope="module")
def gateways(replicas):
    """The page's two gateways, and its variations of them. They start together, to save time."""
    over_http = [replica.url for replica in replicas]
    over_grpc = [f"grpc://{replica.address}" for replica in replicas]
    hashing = " ".join(documented_flags("http")).replace("cache_aware", "consistent_hashing")
    by_name = {
        "http": Gateway(over_http, *documented_flags("http")),
        "grpc": Gateway(over_grpc, *documented_flags("grpc")),
        "tensors": Gateway(over_grpc, *documented_flags("grpc"), *TENSORS),
        "hashing": Gateway(over_http, *hashing.split()),
    }
    with ExitStack() as stack:
        for gateway in by_name.values():
            stack.enter_context(gateway)
        for gateway in by_name.values():
            gateway.wait_until_ready()
        yield by_name


def post(gateway, body, key=None):
    headers = {"x-smg-routing-key": key} if key else {}
    response = gateway.http.post(PATH, json=body, headers=headers)
    assert response.status_code == 200, response.text
    return response


def tiles_encoded(replicas):
    return [counted(replica, "encoder_tiles")[0] for replica in replicas]


@pytest.mark.parametrize(("name", "at_once"), [("http", 1), ("grpc", 1), ("hashing", 4)])
def test_an_image_with_a_key_is_encoded_on_one_replica(replicas, gateways, name, at_once):
    example = {}
    exec(block(PAGE, "python", "import hashlib"), example)
    client = openai.OpenAI(
        base_url=f"{gateways[name].url}/v1",
        api_key="none",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )
    questions = ["What is it?", "Is it red?", "Count the shapes.", "Name a title."]

    def ask_about_new_images(count):
        before = tiles_encoded(replicas)
        for seed in itertools.islice(SEEDS, count):
            arguments = [(client, MODEL, png(seed), text) for text in questions]
            list(pool.map(lambda each: example["ask"](*each), arguments))
        return [now - then for now, then in zip(tiles_encoded(replicas), before, strict=True)]

    with client, ThreadPoolExecutor(at_once) as pool:
        encoded = ask_about_new_images(12)
        assert sum(encoded) == 12  # This model takes an image as one tile.
        # Keys fall by chance, so once in 2,048 runs one replica gets all twelve.
        assert all(encoded) or all(ask_about_new_images(24))


@pytest.mark.parametrize("name", ["grpc", "tensors"])
def test_kv_events_take_a_chats_next_turn_to_its_image(replicas, gateways, name):
    """The chats differ only after their images, and only events can say where each has gone.

    Their first turns have routing keys, so the gateway's own record of prefixes never sees them.
    """
    gateway = gateways[name]

    def stored():
        return gateway.total("smg_kv_event_blocks_total", 'op="stored"')

    def event_hits():
        return gateway.total("smg_cache_aware_policy_branch_total", "event_hit")

    def first_turn():
        seed = next(SEEDS)
        body = question(f"{seed} is my number. " * 6, png(seed), model=MODEL, regex="[a-z]{12}")
        before = stored()
        response = post(gateway, body, key=str(seed))
        gateway.wait_until(lambda: stored() > before)
        return body, response

    gateway.wait_until(lambda: gateway.total(SUBSCRIPTIONS) == 2)
    chats = []
    while len(chats) < 6 or len({response.headers[ROUTED_TO] for _, response in chats}) < 2:
        chats.append(first_turn())
    first_turn()  # The last chat's remaining events arrive meanwhile.

    tiles_before = tiles_encoded(replicas)
    hits_before = event_hits()
    for body, first in chats:
        answer = {"role": "assistant", "content": said(first.json())}
        messages = [*body["messages"], answer, *question("Why?")["messages"]]
        second = post(gateway, body | {"messages": messages})
        assert second.headers[ROUTED_TO] == first.headers[ROUTED_TO]
        cached_tokens = second.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert cached_tokens > first.json()["usage"]["prompt_tokens"] - 16
    assert tiles_encoded(replicas) == tiles_before
    assert event_hits() == hits_before + len(chats)
    assert gateway.total("smg_kv_event_parentless_blocks_total") == 0


def test_what_the_page_says_that_http_loses_and_keeps(gateways):
    http = gateways["http"].http
    for path in ("/v1/files", "/tokenize", "/detokenize", "/v1/media/encode", "/v2/rerank"):
        assert http.post(path, json={"model": MODEL}).status_code == 404
    salted = {"model": MODEL, "input": "Hi", "max_output_tokens": 16, "cache_salt": "a"}
    assert "unknown field `cache_salt`" in http.post("/v1/responses", json=salted).text
    assert http.post("/v1/completions", json={"model": MODEL, "prompt": [1]}).status_code == 400

    def cached_tokens(name, salt):
        body = question(f"Whose text is this, over {name}?", model=MODEL, cache_salt=salt)
        usage = post(gateways[name], body, key="salted").json()["usage"]
        return (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)

    cached_tokens("http", "a")
    assert cached_tokens("http", "b") == 0 < cached_tokens("http", "a")
    cached_tokens("grpc", "a")
    assert cached_tokens("grpc", "b") > 16


def test_over_http_a_key_finds_a_stored_response_and_a_disconnect_aborts(replicas, gateways):
    gateway = gateways["http"]
    body = {"model": MODEL, "input": "Hi", "max_output_tokens": 16}
    for _ in range(4):
        response = gateway.http.post("/v1/responses", json=body, headers={"x-smg-routing-key": "c"})
        body["previous_response_id"] = response.raise_for_status().json()["id"]

    aborts = sum(replica.aborts() for replica in replicas)
    endless = question("Hi", model=MODEL, seed=SLOW, max_tokens=4000, ignore_eos=True)
    with Http1(gateway, endless).upload():
        gateway.wait_until(lambda: any(each.metrics()["requests_running"] for each in replicas))
    gateway.wait_until(lambda: sum(replica.aborts() for replica in replicas) == aborts + 1)


def test_a_rolling_restart_under_load_fails_no_request(replicas, gateways):
    # The steady load has slow replies, so that each signal finds some under way.
    slow = question("Well?", png(0), model=MODEL, seed=SLOW, regex="[a-z]{6}")
    quick = question("Well?", model=MODEL, regex="[a-z]")
    stop = threading.Event()

    def ask(name, body):
        """Return the replica that has answered."""
        response = post(gateways[name], body, key=str(next(SEEDS)))
        assert '"finish_reason":"stop"' in response.text, response.text
        return response.headers[ROUTED_TO]

    def keep_asking(name, stream):
        while not stop.is_set():
            ask(name, slow | {"stream": stream})

    def restart(replica):
        replica.wait_until(lambda: replica.metrics()["requests_running"])
        replica.process.send_signal(signal.SIGTERM)
        # This burst meets enough refusals to open the gateway's circuit breaker.
        list(pool.map(ask, ["http"] * 32 + ["grpc"] * 8, itertools.repeat(quick)))
        replica.start_again().wait_until_ready()
        gateways["http"].wait_until_ready()
        gateways["grpc"].wait_until_ready()

    with ThreadPoolExecutor(36) as pool:
        kinds = itertools.product(["http", "grpc"], [False, True])
        clients = [pool.submit(keep_asking, name, stream) for name, stream in kinds]
        try:
            for replica in replicas:
                restart(replica)
        finally:
            stop.set()
    for client in clients:
        client.result()

    # The first replica has served alone since its restart. The last one is back in use too.
    last = replicas[-1]
    grpc_url = f"grpc://{last.address}"
    last.wait_until(lambda: ask("http", quick) == last.url)
    last.wait_until(lambda: ask("grpc", quick) == grpc_url)
    last.wait_until(lambda: gateways["grpc"].total(SUBSCRIPTIONS, f'"{grpc_url}"') >= 2)
