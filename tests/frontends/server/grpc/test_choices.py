"""Every protocol downloads a request's media once, however many choices it asks for."""

import pytest
from smg_grpc_proto import vllm_engine_pb2

from bench.harness.inputs import draw_image
from tests.frontends.peers import chat, pb, question
from tests.media.samples import encode

PROMPT = "<|im_start|>user: <image>What?<end_of_utterance>\nassistant:"


def openai(server, url, ids):
    chat(server, question("What?", url, n=4))


def triton(server, url, ids):
    fields = {"text_input": "What?", "image_url": url, "sampling_param_best_of": 4}
    assert server.http.post("/v2/models/tiny/generate", json=fields).status_code == 200


def smg(server, url, ids):
    request = vllm_engine_pb2.GenerateRequest(
        tokenized={"input_ids": ids},
        media_refs={"items": [{"modality": "IMAGE", "url": url}]},
        sampling_params={"n": 4, "max_tokens": 4},
    )
    list(server.smg("Generate", request))


def openengine(server, url, ids):
    fields = {"sampling": {"num_sequences": 4}, "stopping": {"max_tokens": 4}}
    media = [{"modality": "MODALITY_IMAGE", "url": url}]
    list(server.generate(pb.GenerateRequest(prompt=PROMPT, media=media, **fields)))


@pytest.mark.parametrize("ask", [openai, triton, smg, openengine])
def test_four_choices_make_one_download(server, origin, tokenizer, ask):
    def counts():
        metrics = server.metrics()
        ended = sum(value for name, value in metrics.items() if name.startswith("requests_total"))
        return ended, metrics["media_decodes_total"] + metrics["media_cache_hits_total"]

    ended, loads = counts()
    ask(server, origin.serve(encode(draw_image(90, 64, 48))), tokenizer.encode(PROMPT))
    assert (len(origin.requests), *counts()) == (1, ended + 4, loads + 1)
