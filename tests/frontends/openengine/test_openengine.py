"""OpenEngine, call by call. `test_dynamo.py` has its real client."""

import base64
import json

import pytest
from transformers import AutoProcessor

from bench.checkpoints import tiny
from bench.harness.inputs import user, video_uri
from bench.harness.server import foveal
from tests.frontends.faulty import SLOW
from tests.frontends.peers import Worker, chat, failure, pb, png, question, said
from tests.media.samples import data_uri, make_audio

STOP, LENGTH, CANCELLED = 1, 2, 3
READY, NOT_READY = 2, 5


def request(text="Hi", images=0, **fields):
    prompt = f"<|im_start|>user: {'<image>' * images}{text}<end_of_utterance>\nassistant:"
    usual = {"sampling": {"temperature": 0}, "stopping": {"max_tokens": 12}}
    return pb.GenerateRequest(
        **({} if "token_ids" in fields else {"prompt": prompt}) | usual | fields
    )


def long(id_="", **fields):
    stopping = {"max_tokens": 4000, "ignore_eos": True}
    return request(request_id=id_, sampling={"seed": SLOW}, stopping=stopping, **fields)


def text(events, index=0):
    return "".join(event.token.text for event in events if event.token.output_index == index)


def tokens(events):
    return [token for event in events for token in event.token.tokens]


def test_images_from_each_source_answer_as_a_chat_does(server, origin, tokenizer):
    first, second = (base64.b64decode(png(seed).partition(",")[2]) for seed in (1, 2))
    media = [
        {"modality": "MODALITY_IMAGE", "url": origin.serve(first), "uuid": "same"},
        {"mime_type": "image/png", "raw_bytes": second, "uuid": "same"},
        {"modality": "MODALITY_IMAGE", "data_uri": png(3)},
    ]
    expected = chat(server, question("What?", png(1), png(2), png(3)))
    as_text = request("What?", 3, media=media, request_id="r", model="tiny")
    ids = {"ids": tokenizer.encode(as_text.prompt)}
    for given in (as_text, request(token_ids=ids, media=media, request_id="r")):
        *deltas, last = server.generate(given)
        assert text(deltas) == said(expected)
        assert all(e.token.HasField("output_index") and not e.HasField("usage") for e in deltas)
        assert (last.request_id, last.finished.reason) == ("r", LENGTH)
        assert last.finished.HasField("output_index")
        assert last.usage.total_tokens == expected["usage"]["total_tokens"]
        assert len(tokens(deltas)) == last.usage.completion_tokens == 12


def test_video_and_processor_options(server):
    media = [{"modality": "MODALITY_VIDEO", "data_uri": video_uri(1)}]
    given = request(prompt="<video>Hi", media=media)
    whole = list(server.generate(given))[-1].usage.prompt_tokens
    given.extra.update({"media_io_kwargs": {"video": {"num_frames": 1}}, "unknown": 1})
    assert 9 < list(server.generate(given))[-1].usage.prompt_tokens < whole - 9


def test_audio_answers_as_a_chat_does(tmp_path):
    model, audio = tiny.qwen2_audio(tmp_path), make_audio()
    part = {"type": "audio_url", "audio_url": {"url": data_uri(audio, "audio/wav")}}
    with Worker(foveal(), {"model": model}) as server:
        messages = user({"type": "audio"}, "What?")
        prompt = AutoProcessor.from_pretrained(model).apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        expected = chat(server.wait_until_ready(), question("", messages=user(part, "What?")))
        media = [{"modality": "MODALITY_AUDIO", "raw_bytes": audio}]
        events = list(server.generate(request(prompt=prompt, media=media)))
    assert text(events) == said(expected)
    assert events[-1].usage.prompt_tokens == expected["usage"]["prompt_tokens"]


def test_several_sequences_share_one_usage(server):
    events = list(
        server.generate(request(sampling={"seed": 1, "num_sequences": 3, "temperature": 1}))
    )
    assert sorted(e.finished.output_index for e in events if e.HasField("finished")) == [0, 1, 2]
    assert len({text(events, index) for index in range(3)}) == 3
    assert [event.HasField("usage") for event in events].index(True) == len(events) - 1
    assert events[-1].usage.completion_tokens == len(tokens(events))


def test_log_probabilities_and_what_stopped_the_reply(server, tokenizer):
    response = {"return_output_logprobs": True, "output_candidates": {"top_n": 2}}
    full = list(server.generate(request(response=response)))
    for token in tokens(full):
        best, other = token.candidates
        assert (token.rank, token.token_id, token.logprob) == (1, best.token_id, best.logprob)
        assert (other.rank, other.logprob < best.logprob < 0) == (2, True)
    ids = [token.token_id for token in tokens(full)]
    cut = list(server.generate(request(stopping={"conditions": [{"stop_token_id": ids[3]}]})))
    assert [token.token_id for token in tokens(cut)] == ids[: ids.index(ids[3])]
    assert (cut[-1].finished.reason, cut[-1].finished.stop_match.stop_token_id) == (STOP, ids[3])
    stopping = {"conditions": [{"stop_text": "c"}]}
    cut = list(server.generate(request(guided={"regex": "abcde"}, stopping=stopping)))
    assert (text(cut), cut[-1].finished.stop_match.stop_text) == ("ab", "c")


@pytest.mark.parametrize(
    ("guided", "allowed"),
    [
        ({"choice": {"choices": ['a "b"', "é|\\"]}}, ['a "b"', "é|\\"]),
        ({"ebnf_grammar": 'root ::= "x" ("y" | "z")'}, ["xy", "xz"]),
        ({"ebnf_grammar": 'start: "lark"'}, ["lark"]),
        ({"json_schema": json.dumps({"const": "one"})}, ['"one"']),
    ],
)
def test_guided_decoding(server, guided, allowed):
    assert text(server.generate(request(guided=guided))) in allowed


def test_a_salt_or_a_bypass_keeps_a_prefix_from_being_reused(server):
    def cached(**kv):
        return list(server.generate(request("x" * 50, kv=kv)))[-1].usage.cached_prompt_tokens

    assert [cached(cache_salt=salt) > 0 for salt in "aab"] == [False, True, False]
    assert cached(cache_salt="a", bypass_prefix_cache=True) == 0


def test_a_refusal_is_a_status(server):
    image = {"modality": "MODALITY_IMAGE", "data_uri": png(1)}
    for given, words in (
        (pb.GenerateRequest(), "prompt or token_ids"),
        (request(token_ids={"ids": [10**6]}), "prompt"),
        (request(token_ids={"ids": [1] * 5000}), "the limit is 4,096"),
        (request(images=2, media=[image]), "placeholders"),
        (request(images=1, media=[{"modality": 1, "raw_bytes": b"text"}]), "media[0]"),
        (request(images=1, media=[{"modality": 1, "url": f"file://{__file__}"}]), "media[0]"),
        (request(images=1, media=[{"modality": 1}]), "needs url"),
        (request(images=1, media=[image | {"modality": 9}]), "modality"),
        (request(media=[{"modality": 3, "raw_bytes": make_audio()}]), "does not take audio"),
        (request(sampling={"num_sequences": 0}), "choices"),
        (request(sampling={"top_p": float("nan")}), "top_p"),
        (request(lora_name="a"), "lora_name: is not supported"),
        (request(kv={"session": {}}), "kv.session"),
        (request(response={"return_prompt_logprobs": True}), "return_prompt_logprobs"),
        (request(response={"output_candidates": {"all": {}}}), "output_candidates"),
        (request(guided={"structural_tag": "{}"}), "structural_tag: is not supported"),
        (request(guided={"json_schema": "{"}), "json_schema: is not valid"),
        (request(guided={"ebnf_grammar": "root ::= ("}), "ebnf_grammar: is not valid"),
    ):
        status, message = failure(lambda given=given: server.generate(given))
        assert (status, words in message) == ("INVALID_ARGUMENT", True), message
    assert failure(lambda: server.generate(request(model="other")))[0] == "NOT_FOUND"


def test_abort_overload_and_load(server):
    streams = [server.generate(long(id_)) for id_ in "abcd"]
    server.wait_until_running(4)
    load = server.control("GetLoad")
    assert (load.running_requests, 0 < load.used_kv_blocks < load.total_kv_blocks) == (4, True)
    assert failure(lambda: server.generate(request()))[0] == "RESOURCE_EXHAUSTED"
    assert failure(lambda: server.generate(long("a")))[0] == "ALREADY_EXISTS"
    assert failure(lambda: server.control("Abort", request_id="z"))[0] == "NOT_FOUND"
    assert failure(lambda: server.control("Abort"))[0] == "INVALID_ARGUMENT"
    assert server.control("Abort", request_id="a").status == 1
    assert list(streams[0])[-1].finished.reason == CANCELLED
    assert server.control("Abort", request_id="a").status == 2  # already finished
    server.wait_until_running(3)
    streams[1].cancel()
    server.wait_until_running(2)
    server.control("Abort", all_requests={})
    assert [list(stream)[-1].finished.reason for stream in streams[2:]] == [CANCELLED] * 2


def test_an_abort_during_a_download_ends_every_sequence(server, origin):
    media = [{"modality": "MODALITY_IMAGE", "url": origin.hang()}]
    stream = server.generate(
        request(images=1, media=media, request_id="a", sampling={"num_sequences": 2})
    )
    server.wait_until(lambda: origin.requests)
    server.control("Abort", request_id="a")
    assert [event.finished.reason for event in stream] == [CANCELLED] * 2
    server.wait_until(lambda: origin.hangups == len(origin.requests) == 1)


def test_information_and_health(server):
    info = server.control("GetServerInfo")
    assert (info.schema_revision, info.minimum_client_revision, info.engine_role) == (1, 1, 1)
    assert (info.supported_models, info.capacity.kv_block_size) == (["tiny"], 16)
    model = server.control("GetModelInfo", model="tiny")
    assert (model.max_context_length, model.supports_multimodal) == (4096, True)
    assert failure(lambda: server.control("GetModelInfo", model="other"))[0] == "NOT_FOUND"
    assert server.control("Health", keyed=False).state == READY
    assert server.control("Health", role="ENGINE_ROLE_PREFILL").state == NOT_READY
    probe = {"include_inference_probe": True}
    assert failure(lambda: server.control("Health", keyed=False, **probe))[0] == "UNAUTHENTICATED"
    before = server.metrics()["generated_tokens_total"]
    assert server.control("Health", **probe).checks[-1].name == "inference_probe"
    server.wait_until(lambda: server.metrics()["generated_tokens_total"] == before + 1)
