"""The real `smg` gateway in front of real servers."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoTokenizer

from bench.checkpoints import tiny
from bench.harness.inputs import draw_image
from bench.harness.server import foveal
from engine import Settings
from engine._models.families.phi3_v import PHI3_V
from tests.frontends.faulty import SLOW
from tests.frontends.peers import Gateway, Worker, chat, png, question, said
from tests.frontends.smg.test_smg import request, tensor
from tests.frontends.wire import PATH, Http1

COMMAND = foveal("tests.frontends.faulty")
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TENSORS = ("--mm-processing", "router")


def in_front_of(*workers, flags=()):
    return Gateway([f"grpc://{worker.wait_until_ready().address}" for worker in workers], *flags)


def with_plain_loop(folder):
    """The gateway flattens content parts unless the template plainly loops over them."""
    path = folder / "chat_template.jinja"
    path.write_text(re.sub(r"for p in .*? %}", "for p in m.content %}", path.read_text()))
    return folder


@pytest.fixture(scope="module")
def qwen_settings(tmp_path_factory):
    model = with_plain_loop(tiny.qwen_vl(tmp_path_factory.mktemp("qwen")))
    prompts = {"prompts": {"default": "Describe it."}, "default_prompt_name": "default"}
    (model / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    return {"model": model, "served_model_name": "qwen3-vl"}


@pytest.fixture(scope="module")
def qwen(qwen_settings):
    with Worker(COMMAND, qwen_settings) as worker:
        yield worker
        assert "Traceback" not in worker.log()


@pytest.fixture(scope="module")
def gateway(qwen):
    with in_front_of(qwen, flags=TENSORS) as gateway:
        yield gateway.wait_until_ready()


def counted(worker, *names):
    worker.wait_until_idle()
    return [worker.metrics()[f"{name}_total"] for name in names]


def assert_same(ours, theirs):
    # A random model may end on half a character, which the gateway leaves out.
    assert said(ours).rstrip("\ufffd") == said(theirs).rstrip("\ufffd") != ""
    assert ours["usage"]["prompt_tokens"] == theirs["usage"]["prompt_tokens"]


def test_qwen_answers_from_tensors_as_over_http(qwen, gateway):
    bodies = [
        question("What?", *urls, model="qwen3-vl")
        for urls in ([], [png(1)], [png(2)], [png(3, (200, 90)), png(1)])
    ]
    decodes = counted(qwen, "media_decodes")
    replies = [chat(gateway, body) for body in bodies]
    assert counted(qwen, "media_decodes") == decodes
    assert len(set(map(said, replies))) == len(bodies)
    for body, reply in zip(bodies, replies, strict=True):
        assert_same(reply, chat(qwen, body))


def test_qwen_answers_from_references_as_over_http(qwen):
    body = question("What?", png(4), png(5), model="qwen3-vl")
    with in_front_of(qwen) as gateway:
        [decodes] = counted(qwen, "media_decodes")
        reply = chat(gateway.wait_until_ready(), body)
    assert counted(qwen, "media_decodes") == [decodes + 2]
    assert_same(reply, chat(qwen, body))


def test_a_video_batch_as_the_gateway_names_it(qwen, qwen_settings):
    """Sent by hand, as the gateway needs an ffmpeg program to decode one."""
    tokenizer = AutoTokenizer.from_pretrained(qwen_settings["model"])
    ids = tokenizer.encode("<|vision_start|>" + "<|video_pad|>" * 4 + "<|vision_end|>What?")
    others = {
        "video_grid_thw": tensor(torch.tensor([[1, 4, 4]])),
        "patches_per_video": tensor(torch.tensor([16])),
        "video_second_per_grid": tensor(torch.tensor([1.0])),
    }
    batch = {
        "modality": "VIDEO",
        "pixel_values": tensor(torch.zeros(16, 1536)),
        "model_specific_tensors": others,
        "batched_keys": list(others),
        "flat_keys": {"pixel_values": "patches_per_video"},
        "mm_placeholders": [{"offset": 1, "length": 4}],
    }
    [before] = counted(qwen.wait_until_ready(), "encoder_tiles")
    [reply] = qwen.smg("Generate", request(tokenized={"input_ids": ids}, extra_mm_inputs=[batch]))
    assert reply.complete.prompt_tokens == len(ids)
    assert counted(qwen, "encoder_tiles") > [before]


def test_a_stream_adds_up_to_the_whole_reply(gateway):
    body = question("What?", png(1), model="qwen3-vl", seed=SLOW, regex="[a-z]{12}")
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    events = gateway.http.post(PATH, json=streamed).text.split("\n\n")[:-2]
    *chunks, last = (json.loads(event.removeprefix("data: ")) for event in events)
    text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    whole = chat(gateway, body)
    assert (text, len(text)) == (said(whole), 12)
    assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]


def test_a_repeated_image_is_not_encoded_again(qwen, gateway):
    def tiles_after(text):
        images = question(text, png(6))["messages"]
        # The text comes first, so that the prefix cache cannot stand in for the encoder's.
        messages = [{"role": "system", "content": [{"type": "text", "text": text}]}, *images]
        chat(gateway, question("", model="qwen3-vl", messages=messages))
        return counted(qwen, "encoder_tiles")

    assert counted(qwen, "encoder_tiles") < tiles_after("One") == tiles_after("Another")


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_request(qwen, gateway, stream):
    before = qwen.aborts()
    body = question("Hi", model="qwen3-vl", seed=SLOW, max_tokens=4000, ignore_eos=True)
    with Http1(gateway, body | {"stream": stream}).upload():
        qwen.wait_until_running()
    qwen.wait_until_idle()
    assert qwen.aborts() == before + 1


def test_a_refusal_reaches_the_gateways_client(gateway):
    response = gateway.http.post(PATH, json=question("Hi", model="qwen3-vl", max_tokens=5000))
    assert (response.status_code, "length is 4096" in response.text) == (400, True)


def test_a_replica_joins_once_loaded_takes_load_and_may_die(qwen, qwen_settings, tmp_path):
    def ask_many(gateway):
        bodies = [question(f"{n}?", png(n), model="qwen3-vl") for n in range(8)]
        with ThreadPoolExecutor(4) as pool:
            return [said(reply) for reply in pool.map(lambda body: chat(gateway, body), bodies)]

    with Worker(COMMAND, qwen_settings | {"test_gate": tmp_path / "go"}) as second:
        urls = [f"grpc://{worker.address}" for worker in (qwen.wait_until_ready(), second)]
        with Gateway(urls, "--policy", "round_robin") as gateway:
            gateway.wait_until(lambda: "the engine is loading" in gateway.log())
            (tmp_path / "go").touch()
            second.wait_until_ready()
            before = counted(qwen, "generated_tokens")
            answers = ask_many(gateway.wait_until_ready())
            assert counted(qwen, "generated_tokens") > before
            assert counted(second, "generated_tokens") > [0]
            second.process.kill()
            second.process.wait()
            assert ask_many(gateway) == answers


@pytest.mark.parametrize(("build", "name"), [(tiny.llama4, "llama4"), (tiny.llava, "llava-1.5")])
def test_other_families_answer_from_tensors(tmp_path, build, name):
    settings = {"model": with_plain_loop(build(tmp_path)), "served_model_name": name}
    bodies = [question("What?", png(seed), png(3), model=name, logprobs=True) for seed in (1, 2)]
    with Worker(COMMAND, settings) as worker, in_front_of(worker, flags=TENSORS) as gateway:
        replies = [chat(gateway.wait_until_ready(), body) for body in bodies]
        assert counted(worker, "media_decodes") == [0]
        direct = [chat(worker, body) for body in bodies]
    # The gateway resizes by other code, so its pixels are close to ours but not the same.
    ours, theirs = (
        [reply["choices"][0]["logprobs"]["content"][0]["logprob"] for reply in each]
        for each in (direct, replies)
    )
    assert theirs == pytest.approx(ours, abs=abs(ours[0] - ours[1]) / 3)
    assert replies[0]["usage"]["prompt_tokens"] == direct[0]["usage"]["prompt_tokens"]


def test_phi3_v_answers_from_the_gateways_tensors_as_from_its_own(checkpoint):
    """The gateway cuts up to 16 crops whatever the checkpoint says, and writes no start tokens."""
    folder, size = checkpoint("phi3_v"), (200, 640)
    family = PHI3_V.build(folder, Settings())

    def from_ours(seed):
        done = family.image.process(draw_image(seed, *size), 16)
        pixels, sides = family.exported("image", done.tensors).values()
        text = f"<|user|>\n{done.text.removesuffix('<s>')}\nWhat?<|end|>\n<|assistant|>\n"
        ids = family.tokenizer.encode(text, add_special_tokens=False)
        batch = {
            "pixel_values": tensor(pixels[None]),
            "model_specific_tensors": {"image_sizes": tensor(sides)},
            "batched_keys": ["pixel_values", "image_sizes"],
            "mm_placeholders": [{"offset": 0, "length": len(ids)}],
        }
        once = {"logprobs": 0, "max_tokens": 1}
        given = request(False, once, tokenized={"input_ids": ids}, mm_inputs=batch)
        [reply] = worker.smg("Generate", given)
        return len(ids), pytest.approx(reply.complete.output_logprobs.token_logprobs[0], abs=0.002)

    body = question("What?", png(1, size), model="phi", logprobs=True, max_tokens=1)
    settings = {"model": folder, "served_model_name": "phi"}
    with Worker(COMMAND, settings) as worker, in_front_of(worker) as gateway:
        reply = chat(gateway.wait_until_ready(), body)
        [first] = reply["choices"][0]["logprobs"]["content"]
        assert from_ours(2) != (reply["usage"]["prompt_tokens"], first["logprob"]) == from_ours(1)
        assert counted(worker, "media_decodes") == [0]


def test_smolvlm_answers_from_references_as_over_http():
    one_tile = '{"do_image_splitting": false}'
    body = question("Describe this picture.", png(1, (640, 480)), model=SMOLVLM)
    with Worker(COMMAND, {"model": SMOLVLM, "mm_processor_kwargs": one_tile}) as worker:
        with in_front_of(worker) as gateway:
            reply = chat(gateway.wait_until_ready(), body)
        assert_same(reply, chat(worker, body))
        assert counted(worker, "media_decodes", "encoder_tiles") == [1, 1]


def test_a_gateway_over_grpc_embeds_one_text_with_the_checkpoints_prompt(qwen, gateway):
    def embed(server, given):
        response = server.http.post("/v1/embeddings", json={"model": "qwen3-vl", "input": given})
        [embedded] = response.raise_for_status().json()["data"]
        return embedded["embedding"], response.json()["usage"]["prompt_tokens"]

    vector, num_tokens = embed(qwen, "A dog")
    assert num_tokens > len("Describe it.A dog")
    assert embed(gateway, "A dog") == (pytest.approx(vector, abs=1e-4), num_tokens)
    # The manual warns that the gateway joins a list.
    assert embed(gateway, ["A", "dog"]) == (pytest.approx(vector, abs=1e-4), num_tokens)


def test_a_gateway_over_http_embeds_and_reranks(qwen):
    rerank = {"model": "qwen3-vl", "query": "A dog", "documents": ["A cat", "A puppy"]}
    embed = {"model": "qwen3-vl", "input": "A dog"}
    qwen.wait_until_ready()
    direct = qwen.http.post("/v1/rerank", json=rerank).json()["results"]
    [vector] = qwen.http.post("/v1/embeddings", json=embed).json()["data"]
    with Gateway([str(qwen.http.base_url).rstrip("/")]) as gateway:
        gateway.wait_until_ready()
        for path in ("/rerank", "/v1/rerank"):
            ranked = gateway.http.post(path, json=rerank).raise_for_status().json()["results"]
            for through, result in zip(ranked, direct, strict=True):
                assert through["document"] == result["document"]["text"]
                assert through["score"] == pytest.approx(result["relevance_score"], abs=1e-4)
        [embedded] = gateway.http.post("/v1/embeddings", json=embed).json()["data"]
        assert embedded["embedding"] == pytest.approx(vector["embedding"], abs=1e-4)
        chats = embed | {"input": None, "messages": question("A dog")["messages"]}
        assert "dropped messages" in gateway.http.post("/v1/embeddings", json=chats).text
