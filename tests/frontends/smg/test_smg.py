"""SMG's worker service, call by call. `test_gateway.py` has the gateway itself."""

import hashlib
import io
import zipfile
from functools import partial

import pytest
import torch
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.common_pb2 import (
    GetTokenizerRequest,
    KvCacheEvent,
    SubscribeKvEventsRequest,
)
from transformers import AutoProcessor

from bench.harness.inputs import draw_image
from tests.frontends.faulty import SLOW
from tests.frontends.peers import chat, failure, png, question, said

PROMPT = "<|im_start|>user: <image>What?<end_of_utterance>\nassistant:"


def request(stream=False, sampling=(), **fields):
    params = {"temperature": 0, "max_tokens": 12, **dict(sampling)}
    prompt = {} if "tokenized" in fields else {"text": "Hi"}
    return pb.GenerateRequest(stream=stream, sampling_params=params, **prompt, **fields)


def tensor(values):
    data = values.contiguous().view(torch.uint8).numpy().tobytes()
    return {
        "shape": values.shape,
        "dtype": str(values.dtype).removeprefix("torch."),
        "inline": data,
    }


@pytest.fixture(scope="module")
def with_tensors(tiny_vlm, tokenizer):
    """Makes the request of a gateway that has run the processor itself."""
    processor = AutoProcessor.from_pretrained(tiny_vlm)
    mark = tokenizer.convert_tokens_to_ids("<image>")

    def make(seed, dtype=torch.float32):
        inputs = processor(text=PROMPT, images=[draw_image(seed, 128, 96)], return_tensors="pt")
        ids, [pixels] = inputs["input_ids"][0].tolist(), inputs["pixel_values"]
        batch = {
            "pixel_values": tensor(pixels.to(dtype)),
            "model_specific_tensors": {
                "tiles": tensor(torch.tensor([len(pixels)], dtype=torch.uint32)),
            },
            "batched_keys": ["tiles"],
            "flat_keys": {"pixel_values": "tiles"},
            "im_token_id": mark,
            "mm_placeholders": [{"offset": 1, "length": len(ids) - 1}],
            "mm_hashes": ["the same for every image"],
        }
        return request(tokenized={"input_ids": ids}, mm_inputs=batch)

    return make


def test_tensors_are_used_without_decoding_and_whatever_their_hash(server, with_tensors, tokenizer):
    decodes = server.metrics()["media_decodes_total"]
    replies = [next(server.smg("Generate", with_tensors(seed))).complete for seed in (11, 12)]
    assert server.metrics()["media_decodes_total"] == decodes
    assert replies[0].output_ids != replies[1].output_ids
    for seed, reply in zip((11, 12), replies, strict=True):
        expected = said(chat(server, question("What?", png(seed))))
        assert tokenizer.decode(reply.output_ids, skip_special_tokens=True) == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats_are_read_as_such(server, with_tensors, dtype):
    def first_logprob(given):
        given.sampling_params.logprobs = 0
        return next(server.smg("Generate", given)).complete.output_logprobs.token_logprobs[0]

    exact = first_logprob(with_tensors(11))
    assert first_logprob(with_tensors(11, dtype)) == pytest.approx(exact, abs=0.02)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda r: r.mm_inputs.pixel_values.shm.SetInParent(), "shm, and only inline"),
        (lambda r: r.mm_inputs.pixel_values.remote.SetInParent(), "remote, and only inline"),
        (lambda r: r.mm_inputs.pixel_values.shape.append(2), "bytes do not make"),
        (lambda r: r.mm_inputs.pixel_values.ClearField("dtype"), "the dtype must be"),
        (lambda r: r.mm_inputs.ClearField("pixel_values"), "pixel_values"),
        (lambda r: r.mm_inputs.mm_placeholders.add(offset=0, length=2**31), "cover more"),
        (lambda r: r.mm_inputs.ClearField("mm_placeholders"), "0 places"),
        (lambda r: setattr(r.mm_inputs, "im_token_id", 0), "0 places"),
        (lambda r: setattr(r.mm_inputs, "modality", 7), "unknown modality"),
        (lambda r: r.extra_mm_inputs.append(r.mm_inputs), "second batch"),
        (lambda r: r.media_refs.items.add(url=png(1)), "together with mm_inputs"),
        (lambda r: r.ClearField("tokenized"), "tokenized: is needed"),
        (lambda r: setattr(r, "kv_transfer_params_json", "{}"), "prefill and decode"),
        (lambda r: setattr(r.sampling_params, "prompt_logprobs", 1), "prompt_logprobs"),
        (lambda r: setattr(r.sampling_params, "truncate_prompt_tokens", 5), "truncate"),
        (lambda r: setattr(r.sampling_params, "n", 1000), "choices"),
    ],
)
def test_bad_input_is_an_invalid_argument(server, with_tensors, spoil, words):
    spoil(given := with_tensors(11))
    status, message = failure(lambda: server.smg("Generate", given))
    assert (status, words in message) == ("INVALID_ARGUMENT", True), message


def test_references_go_through_the_media_policy(server, tokenizer, media_folder):
    draw_image(4, 128, 96).save(path := media_folder / "four.png")

    def ask(url):
        refs = {"items": [{"modality": "IMAGE", "url": url}]}
        ids = {"input_ids": tokenizer.encode(PROMPT)}
        return server.smg("Generate", request(tokenized=ids, media_refs=refs))

    text = tokenizer.decode(next(ask(path.as_uri())).complete.output_ids, skip_special_tokens=True)
    assert text == said(chat(server, question("What?", png(4))))
    assert failure(lambda: ask(f"file://{__file__}"))[0] == "INVALID_ARGUMENT"


def test_chunks_add_up_to_the_whole_for_each_sequence(server):
    sampling = {"n": 2, "temperature": 1, "seed": SLOW, "logprobs": 2, "ignore_eos": True}
    wholes = {
        r.complete.index: r.complete for r in server.smg("Generate", request(False, sampling))
    }
    assert wholes[0].output_ids != wholes[1].output_ids
    responses = list(server.smg("Generate", request(True, sampling)))
    for index, whole in wholes.items():
        *chunks, last = (
            part for r in responses if (part := getattr(r, r.WhichOneof("response"))).index == index
        )
        assert [id_ for c in chunks for id_ in c.token_ids] == whole.output_ids == last.output_ids
        assert (last.finish_reason, last.prompt_tokens, last.completion_tokens) == ("length", 2, 12)
        values = [value for c in chunks for value in c.output_logprobs.token_logprobs]
        assert values == pytest.approx(whole.output_logprobs.token_logprobs, abs=1e-3)
        assert [len(top.token_ids) for top in whole.output_logprobs.top_logprobs] == [2] * 12


def test_what_stopped_the_reply(server, tokenizer):
    [b] = tokenizer.encode("b")
    [by_text] = server.smg("Generate", request(sampling={"regex": "abcd", "stop": ["bc"]}))
    assert (by_text.complete.finish_reason, by_text.complete.matched_stop_str) == ("stop", "bc")
    sampling = {"logit_bias": {b: 100}, "stop_token_ids": [b], "min_tokens": 3}
    [by_id] = server.smg("Generate", request(sampling=sampling))
    assert (by_id.complete.matched_token_id, by_id.complete.completion_tokens) == (b, 4)


def test_abort_overload_and_load(server):
    sampling = {"seed": SLOW, "max_tokens": 4000, "ignore_eos": True}
    two = server.smg("Generate", request(True, sampling | {"n": 2}, request_id="two"))
    one = server.smg("Generate", request(False, sampling, request_id="one"))
    server.wait_until_running(3)
    [load] = server.smg("GetLoads", pb.GetLoadsRequest()).loads
    assert (load.num_running_reqs, 0 < load.token_usage < 1) == (3, True)
    too_many = request(False, sampling | {"n": 2})
    assert failure(lambda: server.smg("Generate", too_many))[0] == "RESOURCE_EXHAUSTED"
    server.smg("Abort", pb.AbortRequest(request_ids=["unknown", "two"]))
    assert [r.complete.finish_reason for r in two if r.HasField("complete")] == ["abort"] * 2
    server.wait_until_running(1)
    one.cancel()


def test_information_and_the_tokenizer(server, tiny_vlm, tokenizer):
    model = server.smg("GetModelInfo", pb.GetModelInfoRequest())
    assert (model.served_model_name, model.model_type) == ("tiny", "smolvlm")
    assert (model.supports_vision, model.eos_token_ids) == (True, [tokenizer.eos_token_id])
    info = server.smg("GetServerInfo", pb.GetServerInfoRequest())
    assert (info.mm_processor, info.mm_media_ref_schemes) == ("inprocess", "http,https,data,file")
    chunks = list(server.smg("GetTokenizer", GetTokenizerRequest()))
    data = b"".join(chunk.data for chunk in chunks)
    assert chunks[-1].sha256 == hashlib.sha256(data).hexdigest()
    archive = zipfile.ZipFile(io.BytesIO(data))
    assert archive.read("tokenizer.json") == (tiny_vlm / "tokenizer.json").read_bytes()
    assert {path.name for path in tiny_vlm.iterdir()} - {*archive.namelist()} == {
        "model.safetensors"
    }


def test_kv_events_have_the_gateways_tokens_and_no_other_protocols(server, tokenizer):
    subscription = SubscribeKvEventsRequest(start_sequence_number=41)
    assert failure(lambda: server.stub.SubscribeKvEvents(subscription))[0] == "UNAUTHENTICATED"
    batches = server.smg("SubscribeKvEvents", subscription)
    first = next(batches)
    assert (first.sequence_number, [*first.events]) == (42, [KvCacheEvent(cleared={})])

    chat(server, question("This came over HTTP, and fills several blocks."))
    prompt_ids = tokenizer.encode(PROMPT.replace("What?", "What is there to see in this?"))
    refs = {"items": [{"modality": "IMAGE", "url": png(21)}]}
    sampling = {"max_tokens": 40, "ignore_eos": True}
    given = request(False, sampling, tokenized={"input_ids": prompt_ids}, media_refs=refs)
    [reply] = server.smg("Generate", given)
    assert reply.complete.prompt_tokens > len(prompt_ids) + 100

    published = []
    parent = 0
    for number, batch in enumerate(batches, 43):
        assert batch.sequence_number == number
        for event in batch.events:
            [block] = event.stored.blocks
            assert (event.stored.parent_block_hash, block.block_size) == (parent, 16)
            published += block.token_ids
            parent = block.block_hash
        if len(published) > len(prompt_ids):
            break
    batches.cancel()
    assert published == [*prompt_ids, *reply.complete.output_ids][: len(published)]


def test_embed_goes_by_the_ids_whatever_the_text(server, tokenizer):
    def embed(**tokenized):
        return server.smg("Embed", pb.EmbedRequest(tokenized=tokenized))

    ids = tokenizer.encode("A dog")
    [expected] = server.http.post("/v1/embeddings", json={"input": "A dog"}).json()["data"]
    for label in ("", "A dog", "Only a label"):
        reply = embed(input_ids=ids, original_text=label)
        assert list(reply.embedding) == pytest.approx(expected["embedding"], abs=1e-5)
        assert (reply.prompt_tokens, reply.embedding_dim) == (len(ids), len(reply.embedding))
    for bad_ids in ([], [2**31], [1] * 20_000):
        assert failure(partial(embed, input_ids=bad_ids))[0] == "INVALID_ARGUMENT"
