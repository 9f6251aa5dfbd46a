"""Triton's protocol, through `tritonclient`, and by hand where that has no call."""

import json
import queue
import struct
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from bench.harness.inputs import draw_image
from tests.frontends.faulty import SLOW
from tests.frontends.peers import chat, failure, png, question, said
from tests.frontends.wire import Http1

MODEL = "tensorrt_llm"
ROUTE = f"/v2/models/{MODEL}"
GREEDY = {
    "sampling_param_max_tokens": 12,
    "sampling_param_temperature": 0.0,
    "sampling_param_exclude_input_from_output": True,
}
LONG = GREEDY | {"text_input": "Hi", "sampling_param_max_tokens": 4000, "sampling_param_seed": SLOW}
DTYPES = {str: object, bytes: object, bool: bool, int: np.int32, float: np.float32}


class Client:
    def __init__(self, server, kind):
        self.grpc, self._binary = kind == "grpc", kind == "binary"
        self._module = tritonclient.grpc if self.grpc else tritonclient.http
        address = server.address if self.grpc else f"127.0.0.1:{server.port}"
        self.raw = self._module.InferenceServerClient(address)
        self._server = server

    @property
    def headers(self):
        return dict(self._server.headers)  # the HTTP client writes into what it is given

    def tensors(self, **values):
        tensors = []
        for name, value in (GREEDY | values).items():
            listed = value if isinstance(value, list) else [value]
            dtype = np.uint64 if name.endswith("seed") else DTYPES[type(next(iter(listed), ""))]
            tensor = self._module.InferInput(
                name, [len(listed)], np_to_triton_dtype(np.dtype(dtype))
            )
            options = {} if self.grpc else {"binary_data": self._binary}
            tensors.append(tensor.set_data_from_numpy(np.array(listed, dtype), **options))
        return tensors

    def infer(self, model=MODEL, request_id="", **values):
        tensors = self.tensors(**values)
        return self.raw.infer(model, tensors, request_id=request_id, headers=self.headers)

    def refusal(self, **values):
        with pytest.raises(InferenceServerException) as caught:
            self.infer(**values)
        return caught.value.status().removeprefix("StatusCode."), caught.value.message()

    @contextmanager
    def stream(self, **headers):
        events = queue.Queue()
        self.raw.start_stream(
            lambda result, error: events.put(error or result), headers=self.headers | headers
        )
        try:
            yield lambda: events.get(timeout=60)
        finally:
            self.raw.stop_stream(cancel_requests=True)

    def send(self, request_id, **values):
        self.raw.async_stream_infer(MODEL, self.tensors(**values), request_id=request_id)


@pytest.fixture(params=["grpc", "binary", "json"])
def client(request, server):
    client = Client(server, request.param)
    with client.raw:
        yield client


only_grpc = pytest.mark.parametrize("client", ["grpc"], indirect=True)


def value(result, name="text_output"):
    [one] = result.as_numpy(name)
    return one.decode() if isinstance(one, bytes) else one


def is_last(result):
    return result.get_response().parameters["triton_final_response"].bool_param


def test_images_get_the_chat_template(server, client, origin, media_folder):
    path = media_folder / "one.png"
    draw_image(1, 128, 96).save(path)
    answers = []
    for urls, same in (
        ([png(2)], [png(2)]),
        ([str(path), png(2), origin.serve(path.read_bytes())], [png(1), png(2), png(1)]),
    ):
        answers.append(value(client.infer(text_input="What?", image_url=urls)))
        assert answers[-1] == said(chat(server, question("What?", *same)))
    assert answers[0] != answers[1]


def test_text_alone_is_served_as_it_is_and_echoed_unless_excluded(server, client):
    prompt = "<|im_start|>user: Où?<end_of_utterance>\nassistant:"
    expected = said(chat(server, question("Où?")))
    assert value(client.infer(text_input=prompt)) == expected
    assert value(client.infer("tiny", text_input=prompt, image_url=[])) == expected
    echoed = client.infer(text_input=prompt, sampling_param_exclude_input_from_output=False)
    assert value(echoed) == prompt + expected


def test_reasons_and_the_log_probability_come_when_asked_for(server, client):
    prompt = "<|im_start|>user: Hi<end_of_utterance>\nassistant:"
    [choice] = chat(server, question("Hi", logprobs=True))["choices"]
    asks = {f"return_{name}": True for name in ("finish_reason", "stop_reason")}
    assert client.infer(text_input=prompt).as_numpy("finish_reason") is None
    full = client.infer(text_input=prompt, return_cumulative_logprob=True, **asks)
    assert (value(full, "finish_reason"), value(full, "stop_reason")) == ("length", "None")
    total = sum(token["logprob"] for token in choice["logprobs"]["content"])
    assert value(full, "cumulative_logprob") == pytest.approx(total, abs=1e-3)
    stop = next(letter for letter in value(full)[1:] if letter.isascii() and letter.isprintable())
    cut = client.infer(text_input=prompt, sampling_param_stop=["never", stop], **asks)
    assert value(cut) == value(full).partition(stop)[0]
    assert (value(cut, "finish_reason"), value(cut, "stop_reason")) == ("stop", stop)


@only_grpc
def test_best_of_gives_the_likeliest_sample(client):
    def sample(seed, best_of=1):
        result = client.infer(
            text_input="Hi",
            sampling_param_temperature=1.0,
            sampling_param_seed=seed,
            sampling_param_best_of=best_of,
            return_cumulative_logprob=True,
        )
        return value(result, "cumulative_logprob"), value(result)

    for seed in (5, 8):
        singles = [sample(seed + index) for index in range(3)]
        assert len(set(singles)) == 3
        assert sample(seed, best_of=3)[1] == max(singles)[1]


@pytest.mark.parametrize("client", ["grpc", "binary"], indirect=True)
def test_health_needs_no_key_and_metadata_does(client):
    raw = client.raw
    keyed = {"headers": client.headers, **({"as_json": True} if client.grpc else {})}
    assert raw.is_server_live()
    assert raw.is_server_ready()
    with pytest.raises(InferenceServerException, match="a valid API key is needed"):
        raw.get_server_metadata()
    assert raw.get_server_metadata(**keyed)["name"] == "foveal"
    assert raw.is_model_ready("tiny", "1", headers=client.headers)
    assert not raw.is_model_ready("other", headers=client.headers)
    assert not raw.is_model_ready("tiny", "2", headers=client.headers)
    inputs = {i["name"]: i["datatype"] for i in raw.get_model_metadata(MODEL, **keyed)["inputs"]}
    assert (inputs["image_url"], inputs["sampling_param_seed"]) == ("BYTES", "UINT64")
    config = raw.get_model_config(MODEL, **keyed)
    config = config.get("config", config)
    assert [i["name"] for i in config["input"] if not i.get("optional")] == ["text_input"]
    assert {i["name"]: i["data_type"] for i in config["input"]} == {
        name: f"TYPE_{kind}".replace("BYTES", "STRING") for name, kind in inputs.items()
    }
    index = raw.get_model_repository_index(**keyed)
    listed = [(m["name"], m["state"]) for m in (index["models"] if client.grpc else index)]
    assert listed == [("tiny", "READY"), (MODEL, "READY")]


def test_bad_input_is_an_invalid_argument(client):
    for values, words in (
        ({}, "text_input: is needed"),
        ({"text_input": ["a", "b"]}, "exactly one value"),
        ({"text_input": 3}, "the datatype must be BYTES"),
        ({"text_input": "a", "max_tokens": 3}, "there is no input 'max_tokens'"),
        ({"text_input": "a", "sampling_param_top_p": 7.0}, "sampling_param_top_p"),
        ({"text_input": "a", "sampling_param_best_of": 0}, "sampling_param_best_of: a request may"),
        ({"text_input": "a", "streaming": True}, "ModelStreamInfer"),
        ({"text_input": "a", "image_url": [png(1), "data:image/png;base64,AAAA"]}, "image_url[1]"),
        ({"text_input": "a", "image_url": __file__}, "image_url[0]"),
        ({"text_input": "a", "stop": True}, "needs the id"),
    ):
        status, message = client.refusal(**values)
        assert status in ("400", "INVALID_ARGUMENT")
        assert words in message
    assert client.refusal(model="other", text_input="a")[0] in ("404", "NOT_FOUND")


@pytest.mark.parametrize(
    ("shape", "data", "words"),
    [
        ([1], b"\x09\0\0\0Hi", "does not fit"),
        ([1], b"\x01\0\0\0Hi", "does not fit"),
        ([1], b"\x01", "does not fit"),
        ([1], b"\x01\0\0\0\xff", "UTF-8"),
        ([-1, -1], b"\x02\0\0\0Hi", "the shape must be"),
        ([2**40], b"", "the shape must be"),
    ],
)
def test_a_broken_binary_tensor_is_refused(server, shape, data, words):
    tensor = {"name": "text_input", "datatype": "BYTES", "shape": shape}
    text = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": len(data)}}]})
    headers = {"inference-header-content-length": str(len(text))}
    response = server.http.post(f"{ROUTE}/infer", content=text.encode() + data, headers=headers)
    assert response.status_code == 400
    assert words in response.json()["error"]
    request = service_pb2.ModelInferRequest(
        model_name=MODEL, inputs=[tensor], raw_input_contents=[data]
    )
    stub = service_pb2_grpc.GRPCInferenceServiceStub(server.channel)
    status = failure(lambda: stub.ModelInfer(request, **server.keyed))
    assert status == ("INVALID_ARGUMENT", response.json()["error"])


def test_binary_data_is_not_taken_for_json(server):
    data = struct.pack("<I", 100) + b"[" * 100
    tensor = {"name": "text_input", "datatype": "BYTES", "shape": [1]}
    text = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": len(data)}}]})
    for length, status in ((len(text), 200), (len(text) + 1, 400), (10**6, 400), ("x", 400)):
        headers = {"inference-header-content-length": str(length)}
        response = server.http.post(f"{ROUTE}/infer", content=text.encode() + data, headers=headers)
        assert response.status_code == status


def test_plain_json_and_typed_contents_give_the_same(server):
    tensors = [
        ({"name": "text_input", "datatype": "BYTES", "shape": [1]}, "bytes", "Hi"),
        ({"name": "sampling_param_top_k", "datatype": "INT32", "shape": [1]}, "int", 1),
    ]
    body = {"id": "7", "inputs": [tensor | {"data": [one]} for tensor, _, one in tensors]}
    reply = server.http.post(f"{ROUTE}/versions/1/infer", json=body).json()
    assert (reply["id"], reply["model_name"], reply["model_version"]) == ("7", MODEL, "1")
    request = service_pb2.ModelInferRequest(model_name=MODEL)
    for tensor, kind, one in tensors:
        contents = {f"{kind}_contents": [one.encode() if kind == "bytes" else one]}
        request.inputs.add(**tensor, contents=contents)
    stub = service_pb2_grpc.GRPCInferenceServiceStub(server.channel)
    [raw] = stub.ModelInfer(request, **server.keyed).raw_output_contents
    assert [output["data"] for output in reply["outputs"]] == [[raw[4:].decode()]]


def test_generate_whole_and_as_cumulative_events(server):
    expected = said(chat(server, question("What?", png(3))))
    body = {"text_input": "What?", "image_url": png(3), "parameters": GREEDY}
    assert server.http.post(f"{ROUTE}/generate", json=body).json()["text_output"] == expected
    for streaming in (False, True):
        fields = {"streaming": streaming, "sampling_param_seed": SLOW}
        response = server.http.post(f"{ROUTE}/generate_stream", json=body | fields)
        assert response.headers["content-type"].startswith("text/event-stream")
        events = response.text.removesuffix("\n\n").split("\n\n")
        texts = [json.loads(event.removeprefix("data: "))["text_output"] for event in events]
        assert (len(texts) > 1, texts[-1]) == (streaming, expected)
        assert all(map(expected.startswith, texts))
    for wrong in ({"max_tokens": 3}, {"parameters": {"temperature": 0}}, {"text_input": None}):
        response = server.http.post(f"{ROUTE}/generate_stream", json=body | wrong)
        assert (response.status_code, type(response.json()["error"])) == (400, str)


@only_grpc
def test_one_stream_carries_many_requests_and_outlives_a_bad_one(server, client):
    expected = said(chat(server, question("What?", png(3))))
    asked = {"text_input": "What?", "image_url": png(3), "sampling_param_seed": SLOW}
    with client.stream() as receive:
        client.send("bad", text_input=3)
        assert receive().message().startswith("INVALID_ARGUMENT: text_input")
        client.send("streamed", **asked, streaming=True)
        client.send("whole", **asked)
        texts, ended = {"streamed": [], "whole": []}, 0
        while ended < 2:
            result = receive()
            texts[result.get_response().id].append(value(result))
            ended += is_last(result)
    assert texts["whole"] == texts["streamed"][-1:] == [expected]
    assert len(texts["streamed"]) > 1
    with client.stream(triton_grpc_error="true") as receive:
        client.send("bad", text_input=3)
        assert receive().status() == "StatusCode.INVALID_ARGUMENT"


@only_grpc
def test_stop_cancels_the_request_sent_just_before_it(client, origin):
    with client.stream() as receive:
        client.send("7", **LONG, image_url=origin.hang(), streaming=True, return_finish_reason=True)
        client.send("7", text_input="", stop=True)
        error, result = sorted([receive(), receive()], key=lambda e: not isinstance(e, Exception))
    assert error.message() == "CANCELLED: Request cancelled by client"
    assert (value(result, "finish_reason"), is_last(result)) == ("cancelled", True)


def test_stop_cancels_only_its_own_request_on_any_connection(server, client):
    before = server.aborts()
    first, second = (Http1(server, LONG | {"id": id_}, f"{ROUTE}/generate") for id_ in "ab")
    with first.upload(), second.upload():
        server.wait_until_running(2)
        status, message = client.refusal(request_id="a", text_input="", stop=True)
        assert (status in ("400", "CANCELLED"), message) == (True, "Request cancelled by client")
        assert (first.status(), server.aborts()) == (400, before + 1)
    server.wait_until(lambda: server.aborts() == before + 2)


@only_grpc
def test_cancelling_a_call_or_a_stream_frees_the_request(server, client):
    before, tensors = server.aborts(), client.tensors(**LONG)
    call = client.raw.async_infer(
        MODEL, tensors, lambda result, error: None, headers=client.headers
    )
    server.wait_until_running()
    call.cancel()
    server.wait_until_idle()
    with client.stream() as receive:
        client.send("", **LONG, streaming=True)
        assert not is_last(receive())
    server.wait_until_idle()
    assert server.aborts() == before + 2


def test_overload_is_resource_exhausted(server, client):
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(Http1(server, LONG, f"{ROUTE}/generate")).upload()
        server.wait_until_running(4)
        assert client.refusal(text_input="Hi")[0] in ("429", "RESOURCE_EXHAUSTED")
