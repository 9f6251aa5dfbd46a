"""`foveal serve --data-parallel-size 2`, as a user starts it. The tests share two servers."""

import json
import shutil
import signal
import socket
import ssl
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

import anthropic
import h2.events
import httpx2
import openai
import psutil
import pytest

from bench.checkpoints import quantised_copies
from bench.harness.inputs import data_uri, draw_image, image_part, image_part_bytes, user
from bench.harness.server import Server, foveal
from tests.frontends.wire import PATH, Http1, Http2, Http2Reset, body

SETTINGS = {
    "served_model_name": "tiny",
    "api_key": "sesame",
    "max_body_bytes": "4MiB",
    "max_json_elements": 50_000,
    "allowed_origins": "http://app.example",
    "vllm_metrics": "true",
    "allowed_media_domains": "127.0.0.1",
    "fetch_timeout": 600,
    "max_requests": 64,
    "allow_runtime_lora": "true",
}
# The sockets' buffers hold a small part of this reply, so it runs until its client reads or leaves.
LONG = body(stream=True, max_tokens=1000, n=16, logprobs=True, top_logprobs=20)
seeds = count()


@contextmanager
def started(model, *flags, **settings):
    command = [*foveal(), "-dp", "2", *flags]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Server, "launch", psutil.Popen)  # A forked one would have torch already.
        with Server(command, {"model": model, **SETTINGS, **settings}) as server:
            yield server


@pytest.fixture(scope="module")
def running(tiny_vlm):
    with started(tiny_vlm) as server:
        yield server.wait_until_ready()


@pytest.fixture
def fleet(running):
    yield running
    if running.process.poll() is None:
        running.wait_until(lambda: states(running) == ["ready", "ready"])
        running.wait_until(lambda: loads(running) == [0, 0])
        running.wait_until_idle()
    assert "Traceback" not in running.log()


@pytest.fixture
def client(fleet):
    with openai.OpenAI(base_url=f"{fleet.url}/v1", api_key="sesame", max_retries=0) as client:
        yield client


def states(fleet):
    return fleet.http.get("/health").json()["replicas"]


def loads(fleet):
    metrics = fleet.metrics()
    return [metrics[f'replica_requests{{replica="{index}"}}'] for index in range(2)]


def process_of(fleet, index):
    _, _, rest = fleet.log().rpartition(f"Replica {index} is ready on cpu, as process ")
    return psutil.Process(int(rest.split()[0]))


def ask(fleet, messages, **fields):
    response = fleet.http.post(PATH, json=body(**fields) | {"messages": messages})
    return response.raise_for_status().json()


def new_image():
    return image_part(data_uri(draw_image(next(seeds), 96, 64)))


def start_conversations(client):
    """Return a stored response on each replica, as equal replicas take turns."""
    responses = [client.responses.create(input="Hi", max_output_tokens=4) for _ in range(2)]
    assert {response.id[-3:] for response in responses} == {"r0x", "r1x"}
    return responses


def test_the_parent_has_no_torch_and_each_replica_has(fleet):
    def has_torch(process):
        return any("libtorch" in mapping.path for mapping in process.memory_maps())

    assert not has_torch(fleet.process)
    assert not process_of(fleet, 0).net_connections("tcp")  # It would keep the port bound.
    assert has_torch(process_of(fleet, 0)) and has_torch(process_of(fleet, 1))


def test_twelve_images_with_four_questions_each_are_encoded_twelve_times(fleet):
    images = [new_image() for _ in range(12)]
    # The image comes after the text, so that no prefix is shared.
    chats = [user(f"Question {number}?", image) for image in images for number in range(4)]
    before = fleet.metrics()
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda chat: ask(fleet, chat), chats))
    after = fleet.metrics()
    assert after["encoder_tiles_total"] - before["encoder_tiles_total"] == 12
    assert after["generated_tokens_total"] - before["generated_tokens_total"] == 8 * len(replies)


def test_chats_with_one_system_prompt_spread_out_and_each_stays_where_it_began(fleet):
    system = {"role": "system", "content": "Be brief. " * 60}
    chats = [[system, *user(f"This is chat {number}. " * 20)] for number in range(5)]
    cached = [ask(fleet, chat)["usage"]["prompt_tokens_details"]["cached_tokens"] for chat in chats]
    assert [num_tokens >= 576 for num_tokens in cached] == [False, False, True, True, True]

    for chat in reversed(chats[:4]):
        later = [*chat, {"role": "assistant", "content": "Yes."}, *user("And then?")]
        assert ask(fleet, later)["usage"]["prompt_tokens_details"]["cached_tokens"] > 900


def test_the_clients_of_each_protocol_get_the_same_reply(fleet, client):
    chat = {"model": "tiny", "messages": user("Hi"), "max_tokens": 12, "temperature": 0}
    whole = client.chat.completions.create(**chat).choices[0].message.content
    chunks = client.chat.completions.create(**chat, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
    with anthropic.Anthropic(base_url=fleet.url, api_key="sesame") as claude:
        chat["extra_body"] = {"temperature": chat.pop("temperature")}
        with claude.messages.stream(**chat) as stream:
            assert stream.get_final_text() == whole
    with httpx2.Client(http1=False, http2=True, headers=fleet.headers, trust_env=False) as http2:
        response = http2.post(fleet.url + PATH, json=body(max_tokens=12, stream=True))
        assert response.http_version == "HTTP/2" and response.text.endswith("data: [DONE]\n\n")
    triton = {"text_input": "Hi", "sampling_param_max_tokens": 2}
    assert "text_output" in fleet.http.post("/v2/models/tiny/generate", json=triton).json()
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert fleet.http.head("/v1/models").status_code == 200
    assert "<html" in fleet.http.get("/").text
    assert fleet.http.get("/v2/health/ready").status_code == 200


def test_a_reply_has_each_header_once(fleet):
    headers = {"origin": "http://app.example", "x-request-id": "mine"}
    response = fleet.http.post(PATH, json=body(colour="red"), headers=headers)
    assert response.headers["x-ignored-fields"] == "colour"
    assert response.headers["x-request-id"] == "mine"
    assert response.headers["access-control-allow-origin"] == "http://app.example"
    assert "decode;dur=" in response.headers["server-timing"]
    names = [name for name, _ in response.headers.multi_items()]
    assert len(names) == len(set(names))
    request_id = fleet.http.post(PATH, json=body()).headers["x-request-id"]
    fleet.wait_until(lambda: fleet.log().count(request_id) == 1)


@pytest.mark.parametrize(
    ("content", "headers", "status", "message"),
    [
        (b"{}", {"authorization": "Bearer wrong"}, 401, "API key"),
        (b"{}", {"origin": "http://other.example"}, 403, "allowed_origins"),
        (b" " * (5 << 20), {}, 413, "max_body_bytes"),
        (b'{"a": [' + b"0," * 1_500_000 + b"0]}", {}, 400, "50,000 values"),
        (b"[" * 1000, {}, 400, "nests deeper"),
        (b'{"messages": ', {}, 400, "not a JSON object"),
        (b'{"messages": [1, {"role": []}, {"url": 1e999}]}', {}, 400, ""),
    ],
    ids=["key", "origin", "size", "values", "depth", "syntax", "shape"],
)
def test_a_bad_request_is_refused_as_one_server_does(fleet, content, headers, status, message):
    response = fleet.http.post(PATH, content=content, headers=headers)
    assert response.status_code == status
    assert message in response.json()["error"]["message"]


def test_a_large_body_in_chunks_arrives_whole(fleet):
    text = json.dumps(body([new_image()])).encode()
    chunks = iter([b" " * (2 << 20), text[:10], text[10:]])
    assert fleet.http.post(PATH, content=chunks).json()["usage"]["completion_tokens"] == 8


@pytest.fixture
def hung_url():
    """A request for this image runs until it is cancelled."""
    with socket.create_server(("127.0.0.1", 0)) as host:
        yield f"http://127.0.0.1:{host.getsockname()[1]}/a.png"


@pytest.mark.parametrize("wire", [Http1, Http2, Http2Reset])
def test_a_disconnect_reaches_the_replica(fleet, wire, hung_url):
    with wire(fleet, body([image_part(hung_url)])) as request:
        request.upload()
        fleet.wait_until(lambda: fleet.metrics()["requests_waiting"] == 1)
        request.hang_up()
        fleet.wait_until_idle()

    num_tokens = fleet.metrics()["generated_tokens_total"]
    with wire(fleet, LONG) as request:
        assert request.upload().status() == 200
        request.hang_up()
        fleet.wait_until_idle()
    assert fleet.metrics()["generated_tokens_total"] < num_tokens + 16 * 1000


def test_a_slow_reader_gets_every_event_in_order(fleet):
    request = LONG | {"max_tokens": 200, "return_token_ids": True}
    with fleet.http.stream("POST", PATH, json=request) as response:
        fleet.wait_until_idle()  # The buffers are full by now.
        events = [json.loads(line[6:]) for line in response.iter_lines() if line[6:7] == "{"]
    streamed = [
        token_id
        for event in events
        for choice in event["choices"]
        for token_id in choice.get("token_ids") or ()
        if choice["index"] == 15
    ]
    whole = ask(fleet, user("Hi"), max_tokens=200, return_token_ids=True)
    assert streamed == whole["choices"][0]["token_ids"]


def test_a_full_replica_leaves_its_image_to_the_other(fleet, hung_url):
    with ExitStack() as stack:
        for total in (64, 128):  # The choices fill a replica, but are one request to route.
            stack.enter_context(Http1(fleet, body([image_part(hung_url)], n=64))).upload()
            fleet.wait_until(lambda total=total: fleet.metrics()["requests_waiting"] == total)
        assert loads(fleet) == [1, 1]
        response = fleet.http.post(PATH, json=body())
        assert response.status_code == 429 and "holds 64 requests" in response.text


def test_a_slow_upload_counts_in_the_timing(fleet):
    def slowly():
        yield b" "
        time.sleep(0.3)
        yield json.dumps(body()).encode()

    response = fleet.http.post(PATH, content=slowly(), headers={"x-foveal-arrived-at": "x"})
    stage, milliseconds = response.headers["server-timing"].split(",")[0].split(";dur=")
    assert stage == "receive" and float(milliseconds) > 100


def test_tritons_stop_finds_its_request_on_either_replica(fleet, hung_url):
    def generate(**fields):
        return fleet.http.post("/v2/models/tiny/generate", json={"text_input": "Hi", **fields})

    with ThreadPoolExecutor() as pool:
        replies = {name: pool.submit(generate, id=name, image_url=hung_url + name) for name in "ab"}
        fleet.wait_until(lambda: fleet.metrics()["requests_waiting"] == 2)
        assert loads(fleet) == [1, 1]
        for name in "ab":  # The second stop would go to the replica that is idle by then.
            generate(id=name, stop=True)
            assert "cancelled" in replies[name].result(60).text


def test_stored_responses_reach_their_owner(client):
    for first in reversed(start_conversations(client)):
        for _ in range(2):
            assert client.responses.retrieve(first.id) == first
        own = {"id": f"mine{next(seeds)}", "role": "user", "content": "And?"}
        second = client.responses.create(
            previous_response_id=first.id, input=[own], max_output_tokens=4
        )
        assert second.usage.input_tokens > first.usage.input_tokens
        counted = client.responses.input_tokens.count(
            previous_response_id=first.id, input=user("And?")
        )
        assert counted.input_tokens == second.usage.input_tokens
        for item_id in (second.output[0].id, own["id"]):
            items = [{"type": "item_reference", "id": item_id}, *user("And?")]
            assert (
                client.responses.create(input=items, max_output_tokens=1).id[-3:] == first.id[-3:]
            )
        client.responses.delete(first.id)
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(first.id)
    with pytest.raises(openai.NotFoundError, match="there is no item"):
        client.responses.create(input=[{"type": "item_reference", "id": "unknown"}])


def test_every_replica_reads_the_uploaded_files(client):
    files = [
        client.files.create(file=("a.jpg", image_part_bytes(new_image())), purpose="vision")
        for _ in range(2)
    ]
    assert {file.id for file in client.files.list()} == {file.id for file in files}

    def ask_about(previous, file_ids):
        parts = [{"type": "input_image", "file_id": file_id} for file_id in file_ids]
        return client.responses.create(
            previous_response_id=previous.id, input=user(*parts), max_output_tokens=1
        )

    conversations = start_conversations(client)
    for previous in conversations:
        assert ask_about(previous, [file.id for file in files]).usage.input_tokens > 200
    client.files.delete(files[0].id)
    for previous, missing in zip(conversations, (files[0].id, "../x"), strict=True):
        with pytest.raises(openai.NotFoundError, match="there is no file"):
            ask_about(previous, [missing])


def test_metrics_are_those_of_one_server(fleet):
    replies = 'replies_total{route="/v1/chat/completions",status="200"}'
    ask(fleet, user("Hi"))
    fleet.wait_until(lambda: loads(fleet) == [0, 0])
    before = fleet.metrics()
    for _ in range(4):
        ask(fleet, user("Hi"))
    fleet.wait_until(lambda: fleet.metrics()[replies] == before[replies] + 4)
    lines = fleet.http.get("/metrics").text.splitlines()
    series = [line.rpartition(" ")[0] for line in lines if not line.startswith("#")]
    assert len(series) == len(set(series))
    assert sum(name.startswith("vllm:num_requests_running") for name in series) == 1
    assert any(f'num_gpu_blocks="{before["kv_blocks_capacity"]:.0f}"' in name for name in series)
    assert [line[-4:] for line in lines if line.startswith("vllm:engine_sleep_state")] == [" 1.0"]
    assert [value for name, value in before.items() if name.startswith("model_info")] == [1]
    assert fleet.metrics()["request_seconds_count"] == before["request_seconds_count"] + 4


def test_a_killed_replica_fails_only_the_replies_that_had_begun(fleet):
    expected = ask(fleet, user("Hi"))["choices"]
    victim = process_of(fleet, 0)
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        streams = [stack.enter_context(fleet.http.stream("POST", PATH, json=LONG)) for _ in "ab"]
        http2_streams = [stack.enter_context(Http2(fleet, LONG)).upload() for _ in "ab"]
        assert [stream.status() for stream in http2_streams] == [200, 200]
        num_tokens = fleet.metrics()["generated_tokens_total"]
        victim.suspend()
        replies = [pool.submit(ask, fleet, user("Hi")) for _ in range(2)]
        fleet.wait_until(lambda: any(reply.done() for reply in replies))
        victim.kill()
        assert [reply.result()["choices"] for reply in replies] == [expected] * 2
        assert fleet.http.get("/health").status_code == 200
        assert fleet.metrics()["generated_tokens_total"] > num_tokens

        def is_cut(stream):
            try:
                stream.read()
            except httpx2.RemoteProtocolError:
                return True
            return False

        def is_reset(stream):
            ends = (h2.events.StreamReset, h2.events.StreamEnded)
            stream.h2.increment_flow_control_window(1 << 30)
            stream.h2.increment_flow_control_window(1 << 30, stream_id=1)
            stream.flush()
            return isinstance(stream.wait_for(ends), h2.events.StreamReset)

        were_reset = pool.map(is_reset, http2_streams)
        assert sorted(pool.map(is_cut, streams)) == [False, True]
        assert sorted(were_reset) == [False, True]
    fleet.wait_until(lambda: states(fleet) == ["ready", "ready"])
    assert fleet.metrics()['replica_restarts_total{replica="0"}'] == 1


def test_a_hangup_restarts_each_replica_and_no_request_fails(fleet, client):
    old_processes = [process_of(fleet, index) for index in range(2)]
    conversations = start_conversations(client)
    num_tokens_before = fleet.metrics()["generated_tokens_total"]
    done = threading.Event()

    def chat():
        num_tokens = 0
        while not done.wait(0.05):
            num_tokens += ask(fleet, user(new_image()))["usage"]["completion_tokens"]
            assert fleet.http.get("/health").status_code == 200
        return num_tokens

    def converse(first):
        num_tokens = 0
        while not done.wait(0.05):
            response = client.responses.create(
                previous_response_id=first.id, input="And?", max_output_tokens=1
            )
            num_tokens += response.usage.output_tokens
        return num_tokens

    with ThreadPoolExecutor() as pool:
        users = [pool.submit(chat), *(pool.submit(converse, first) for first in conversations)]
        try:
            fleet.process.send_signal(signal.SIGHUP)
            fleet.wait_until(lambda: "All replicas have been restarted" in fleet.log())
        finally:
            done.set()
    num_tokens = sum(future.result() for future in users)
    assert not any(process.is_running() for process in old_processes)
    assert [client.responses.retrieve(first.id) for first in conversations] == conversations
    assert fleet.metrics()["generated_tokens_total"] == num_tokens_before + num_tokens


def test_adapters_reach_all_replicas_or_none_and_outlast_a_restart(
    fleet, client, tiny_vlm, tmp_path
):
    for seed, name in enumerate(["first", "second"]):
        quantised_copies.adapter(quantised_copies.read(tiny_vlm), tmp_path / name, 4, seed)

    def load(name, folder, **fields):
        fields |= {"lora_name": name, "lora_path": str(tmp_path / folder)}
        return fleet.http.post("/v1/load_lora_adapter", json=fields)

    def unload(name):
        return fleet.http.post("/v1/unload_lora_adapter", json={"lora_name": name})

    def reply_of_both(model):
        options = {"model": model, "input": "Hi", "max_output_tokens": 12, "temperature": 0}
        responses = [client.responses.create(**options) for _ in range(2)]
        assert {response.id[-3:] for response in responses} == {"r0x", "r1x"}
        [text] = {response.output_text for response in responses}
        return text

    def listed_by_both():
        first, second = ([card.id for card in client.models.list()] for _ in range(2))
        assert first == second
        return first

    assert load("a", "first").text == "Success: LoRA adapter 'a' added successfully."
    tuned = reply_of_both("a")
    assert tuned != reply_of_both("tiny")
    (tmp_path / "first/adapter_model.safetensors").write_text("The trainer is saving again.")
    damaged = load("a", "first", load_inplace=True)
    assert damaged.status_code == 400 and "no readable" in damaged.text
    refusals = [load("a", "second"), load("b", "missing"), unload("b")]
    assert [response.status_code for response in refusals] == [400, 404, 404]
    shutil.rmtree(tmp_path / "first")

    victim = process_of(fleet, 1)
    victim.suspend()
    with ThreadPoolExecutor() as pool:
        replacing = pool.submit(load, "a", "second", load_inplace=True)
        fleet.wait_until(lambda: fleet.log().count("/v1/load_lora_adapter' 200") == 4)
        fleet.http.get("/health")  # The parent has now turned to the second replica.
        victim.kill()
        assert replacing.result().status_code == 503
    fleet.wait_until(lambda: not victim.is_running() and states(fleet) == ["ready", "ready"])
    assert reply_of_both("a") == tuned

    assert load("a", "second", load_inplace=True).status_code == 200
    assert reply_of_both("a") != tuned and listed_by_both() == ["tiny", "a"]
    assert unload("a").text == "Success: LoRA adapter 'a' removed successfully."
    assert listed_by_both() == ["tiny"]


def test_a_signal_to_every_process_lets_running_requests_finish(fleet):
    """This ends the shared server, so it is the last test that uses it."""
    processes = fleet.processes()
    with fleet.http.stream("POST", PATH, json=LONG | {"max_tokens": 300}) as response:
        for process in processes:
            process.terminate()
        fleet.wait_until(lambda: fleet.http.get("/health").json()["status"] == "draining")
        assert fleet.http.post(PATH, json=body()).status_code == 503
        text = response.read()
    assert text.count(b'"finish_reason":"length"') == 16
    assert fleet.process.wait(60) == 0
    assert not any(process.is_running() for process in processes)


@pytest.fixture(scope="module")
def temporary_folder():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are too long for a socket.
        yield Path(folder)


@pytest.fixture(scope="module")
def strict(tiny_vlm, pem, temporary_folder):
    """A second server, with TLS, a root path and no patience."""
    flags = ["--ssl-certfile", pem[0], "--ssl-keyfile", pem[1], "--root-path", "/llm"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(temporary_folder))
        with started(tiny_vlm, *flags, client_timeout=1, media_memory_bytes="32MiB") as server:
            server.trust = ssl.create_default_context(cafile=pem[0])
            server.http.close()
            server.http = httpx2.Client(
                base_url=server.url.replace("http:", "https:"),
                headers=server.headers,
                verify=server.trust,
                trust_env=False,
                timeout=60,
            )
            yield server.wait_until_ready()


def test_tls_and_a_root_path(strict):
    for root in ("", "/llm"):
        response = strict.http.post(root + PATH, json=body(stream=True))
        assert response.text.endswith("data: [DONE]\n\n")


def test_running_requests_do_not_fill_the_parents_memory(strict):
    """Together their bodies are over its budget."""
    content = json.dumps(body(max_tokens=3900, temperature=1)).encode() + b" " * (4000 << 10)
    head = f"POST {PATH} HTTP/1.1\r\nhost: a\r\nx-api-key: sesame\r\ncontent-length: {len(content)}"
    with ExitStack() as stack:
        for _ in range(16):
            before = strict.metrics()["prompt_tokens_total"]
            plain = socket.create_connection(("127.0.0.1", strict.port))
            connection = strict.trust.wrap_socket(plain, server_hostname="127.0.0.1")
            stack.enter_context(connection).sendall(f"{head}\r\n\r\n".encode() + content)
            strict.wait_until(
                lambda before=before: strict.metrics()["prompt_tokens_total"] > before
            )
    strict.wait_until_idle()


def test_stalled_clients_are_dropped_and_hold_up_nobody(strict):
    def post(data, length):
        plain = socket.socket()
        plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        plain.settimeout(60)
        plain.connect(("127.0.0.1", strict.port))
        connection = strict.trust.wrap_socket(plain, server_hostname="127.0.0.1")
        head = f"POST {PATH} HTTP/1.1\r\nhost: a\r\nx-api-key: sesame\r\ncontent-length: {length}"
        connection.sendall(f"{head}\r\n\r\n{data}".encode())
        return connection

    long = json.dumps(LONG)
    with post(long, len(long)) as reader, post("{", 100) as uploader:
        assert reader.recv(12) == b"HTTP/1.1 200"
        assert ask(strict, user("Hi"))["usage"]["completion_tokens"] == 8
        assert uploader.recv(12) == b"HTTP/1.1 408"
        strict.wait_until(lambda: loads(strict) == [0, 0])
        strict.wait_until_idle()
    assert "Traceback" not in strict.log()


def test_no_process_or_socket_outlives_a_killed_parent(strict, temporary_folder):
    def sockets():
        return [path for path in temporary_folder.rglob("*") if path.is_socket()]

    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    parent, *others = strict.processes()
    assert len(others) >= 2 and len(sockets()) == 2
    others[0].suspend()
    parent.kill()
    deadline = time.monotonic() + 60
    while not all(map(has_ended, others)):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert not sockets()


def test_a_model_that_cannot_load_stops_the_server(tmp_path):
    with started(tmp_path) as fleet:
        assert fleet.process.wait(120) == 1
        assert "config.json" in fleet.log() and "before it was ready" in fleet.log()
        assert "Traceback" not in fleet.log()
