"""What generation_config.json does to a reply, against `transformers`."""

import pytest
import transformers

from engine import Engine, SamplingParams, Settings, StartupError
from engine._models import generation
from tests.engine.asking import greedy
from tests.engine.oracle import Oracle
from tests.engine.trained import PLAIN_HELLO, SMALL, copy_of, update_json


@pytest.fixture
def anyio_backend():
    return "asyncio"


def generate(reference, count, **options):
    inputs = reference.inputs(PLAIN_HELLO)
    tokens = reference.model.generate(**inputs, max_new_tokens=count, **options)
    return tokens[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.fixture(scope="module")
def ruled(tiny_llm, tmp_path_factory):
    """A model with rules that each change its reply, and that reply."""
    reference = Oracle(tiny_llm)
    last = int(reference.inputs(PLAIN_HELLO)["input_ids"][0, -1])
    options = {"do_sample": False}
    for name, value in [
        ("suppress_tokens", lambda reply: [reply[1], 10**6]),
        ("begin_suppress_tokens", lambda reply: reply[:1]),
        ("bad_words_ids", lambda reply: [[last, reply[0]]]),
        ("bad_words_ids", lambda reply: [*options["bad_words_ids"], reply[2:4], reply[5:6]]),
        ("no_repeat_ngram_size", lambda reply: 1),
    ]:
        before = generate(reference, 10, **options)
        options[name] = value(before)
        assert generate(reference, 10, **options) != before
    folder = copy_of(tiny_llm, tmp_path_factory.mktemp("ruled"))
    update_json(folder / generation.FILE, **options)
    return folder, generate(Oracle(folder), 10)


@pytest.mark.anyio
@pytest.mark.parametrize("uses_gpu", [False, True])
async def test_a_reply_is_that_of_transformers(ruled, request, uses_gpu):
    folder, expected = ruled
    make_engine = request.getfixturevalue("on_gpu") if uses_gpu else Engine
    small = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "enforce_eager": True}
    async with make_engine(folder, **SMALL, **small) as engine:
        output = await engine.generate(PLAIN_HELLO, SamplingParams(max_tokens=10))
    assert output.token_ids == expected


@pytest.mark.anyio
async def test_rules_hold_whatever_the_source_of_the_sampling_defaults(tiny_llm, tmp_path):
    folder = copy_of(tiny_llm, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    a, b, c = tokenizer.encode("abc")
    rules = {"suppress_tokens": [a], "stop_strings": "ccc", "min_new_tokens": 2, "num_beams": 4}
    update_json(folder / generation.FILE, **rules)
    async with Engine(folder, generation_config="vllm", **SMALL) as engine:

        async def reply(bias, **params):
            params = greedy(5, ignore_eos=False, logit_bias=bias, **params)
            return await engine.generate("Hi", params)

        assert (await reply({a: 100, b: 50})).text == "bbbbb"
        assert (await reply({}, regex="aa")).text == "aa"
        assert (await reply({c: 100}, stop="x")).stop_reason == "ccc"
        assert (await reply({tokenizer.eos_token_id: 100, b: 50})).text == "bb"
        assert (await reply({b: 100, c: 50}, no_repeat_ngram_size=2)).text.startswith("bbcb")


def resolve(options, **settings):
    settings = Settings(**settings)
    return generation.resolve_options(settings, options, generation.options_from_settings(settings))


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"sequence_bias": [[[1], 2.0]]},
        {"typical_p": 0.5, "do_sample": True},
        {"forced_eos_token_id": 0},
        {"suppress_tokens": ["a"]},
        {"top_p": 2},
    ],
)
def test_an_option_that_cannot_be_applied_is_named(options):
    with pytest.raises(StartupError, match=f"^model: .*{next(iter(options))}"):
        resolve(options)


def test_options_that_change_nothing_are_passed_over():
    old = {"model_type": "llama", "do_sample": False, "num_beams": 1, "min_length": 0}
    assert resolve(old | {"typical_p": 0.5, "no_repeat_ngram_size": 0})[0] == {}


def test_an_override_removes_a_rule():
    override = {"suppress_tokens": None}
    _, rules = resolve({"suppress_tokens": [1]}, override_generation_config=override)
    assert rules == generation.TokenRules()


def test_a_model_that_is_saved_as_greedy_is_greedy(tiny_llm, tmp_path):
    model = Oracle(tiny_llm).model
    model.save_pretrained(tmp_path)
    assert resolve(generation.read_generation(tmp_path))[0] == {}
    model.generation_config.do_sample = False
    model.save_pretrained(tmp_path)
    options = generation.read_generation(tmp_path)
    assert options["_from_model_config"]
    assert resolve(options)[0] == {"temperature": 0}
