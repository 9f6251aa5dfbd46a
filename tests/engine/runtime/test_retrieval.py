"""Embeddings and relevance, against `transformers`."""

import json
import shutil

import anyio
import numpy as np
import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file

from bench.harness.inputs import user
from engine import ContextLengthError, DeadlineError, Engine, InvalidRequestError, RawPrompt
from engine._scheduler.scheduler import Scheduler
from tests.engine.asking import Gate, image, until, until_idle
from tests.engine.oracle import Oracle, oracle

pytestmark = pytest.mark.anyio

LONG = "A dog runs along the beach at sunset. " * 3
JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)


def text(words):
    return {"type": "text", "text": words}


def system(words):
    return {"role": "system", "content": [text(words)]}


@torch.inference_mode()
def hidden_states(reference, inputs):
    return reference.model.model(**inputs).last_hidden_state[0].numpy()


def unit(vector):
    return vector / np.linalg.norm(vector)


def declare(folder, pooling, *further):
    """Writes sentence-transformers' files."""
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), *((f"2_{k}", k) for k in further)]
    modules = [{"path": path, "type": f"sentence_transformers.models.{k}"} for path, k in modules]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


@pytest.fixture(scope="module")
def embedder(checkpoint, tmp_path_factory):
    """As Qwen3-VL-Embedding, whose tokenizer adds a last token."""
    folder = tmp_path_factory.mktemp("embedder")
    shutil.copytree(checkpoint("qwen3_vl"), folder, dirs_exist_ok=True)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    end = ("<|im_start|>", backend.token_to_id("<|im_start|>"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"$A {end[0]}", special_tokens=[end]
    )
    backend.save(str(folder / "tokenizer.json"))
    declare(folder, {"pooling_mode": "lasttoken"}, "Normalize")
    return folder, Oracle(folder)


async def test_embeddings_are_those_of_transformers_in_any_batch(embedder):
    folder, reference = embedder
    chats = [user(LONG), user(image(1)), user(image(2), LONG), user("a")]
    given = [[system("Find dogs."), *chat] for chat in chats]
    expected = [unit(hidden_states(reference, reference.inputs(chat))[-1]) for chat in given]
    raw = hidden_states(reference, reference.tokenizer(LONG, return_tensors="pt"))[-1]
    async with Engine(folder, max_num_batched_tokens=40) as engine:
        first = await engine.embed([LONG, *chats[1:]], instruction=" Find dogs")
        open_turn = {"role": "assistant", "content": ""}
        again = await engine.embed(
            [[*chat, open_turn] for chat in given],
            continue_final_message=True,
            add_special_tokens=True,
        )
        for results in (first, again):
            assert np.abs(np.array([each.vector for each in results]) - expected).max() < 1e-4
        assert all(each.usage.cached_tokens > each.usage.prompt_tokens - 17 for each in again)
        assert engine.stats().encoder_tiles_total == 2
        assert engine.stats().generated_tokens_total == 0

        [plain] = await engine.embed(LONG, normalize=False)
        [short] = await engine.embed([LONG], dimensions=8)
        assert plain.vector == pytest.approx(raw, abs=1e-3)
        assert short.vector == pytest.approx(unit(raw[:8]), abs=1e-4)
        await until_idle(engine)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_cut_input_keeps_its_last_tokens_and_may_fill_the_context(embedder):
    async with Engine(embedder[0], max_model_len=64) as engine:
        for options, kept in [({}, 63), ({"instruction": "Go."}, 31)]:
            [cut] = await engine.embed([LONG], truncate_prompt_tokens=-1, **options)
            [whole] = await engine.embed([LONG[:kept]], **options)
            assert cut.usage.prompt_tokens == whole.usage.prompt_tokens == 64
            assert cut.vector == pytest.approx(whole.vector, abs=1e-5)
        with pytest.raises(ContextLengthError, match=r"^inputs\[1\]: .* 65 tokens"):
            await engine.embed(["a", LONG[:64]])


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_checkpoints_files_say_how_to_pool(tiny_llm, tmp_path):
    shutil.copytree(tiny_llm, tmp_path, dirs_exist_ok=True)
    reference = oracle(tiny_llm)
    states = hidden_states(reference, reference.tokenizer(LONG, return_tensors="pt"))
    weights = np.arange(1, len(states) + 1)
    for pooling, further, expected in [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, (), states.mean(0)),
        ({"pooling_mode_cls_token": True}, ("Normalize",), unit(states[0])),
        ({"pooling_mode": "max"}, (), states.max(0)),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, (), states.sum(0) / len(states) ** 0.5),
        ({"pooling_mode": ["weightedmean"]}, (), np.average(states, 0, weights)),
        ({"pooling_mode": ["mean", "max"]}, (), "pooling mode"),
        ({"pooling_mode": "mean"}, ("Dense",), "a Dense module"),
    ]:
        declare(tmp_path, pooling, *further)
        async with Engine(tmp_path, max_num_batched_tokens=40) as engine:
            if isinstance(expected, str):
                with pytest.raises(InvalidRequestError, match=expected):
                    await engine.embed(LONG)
                continue
            for _ in range(2):  # the second finds the first in the prefix cache
                [result] = await engine.embed(LONG)
                assert result.vector == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_input_without_an_instruction_gets_the_checkpoints_own(
    embedder, tiny_llm, tmp_path
):
    async def vectors(model, *calls):
        async with Engine(model) as engine:
            results = [await engine.embed(inputs, **options) for inputs, options in calls]
        return np.array([each.vector for some in results for each in some])

    def with_prompt(model, name):
        folder = shutil.copytree(model, tmp_path / name)
        prompts = {"prompts": {"default": "Go.", "query": "No."}, "default_prompt_name": "default"}
        (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
        return folder

    bare, complete = ["a", user(image(1))], [[system("Own."), *user("a")], RawPrompt([1, 2])]
    calls = [(bare + complete, {}), (["a"], {"instruction": ""})]
    plain = [(bare, {"instruction": "Go."}), ([*complete, "a"], {})]
    expected = await vectors(embedder[0], *plain)
    assert await vectors(with_prompt(embedder[0], "vision"), *calls) == pytest.approx(
        expected, abs=1e-5
    )
    expected = await vectors(tiny_llm, (["Go.a"], {}))
    assert await vectors(with_prompt(tiny_llm, "text"), (["a"], {})) == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_checkpoint_for_embeddings_needs_no_head(embedder, tmp_path):
    shutil.copytree(
        embedder[0], tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model*")
    )
    weights = {
        k: v for path in embedder[0].glob("*.safetensors") for k, v in load_file(path).items()
    }
    del weights["lm_head.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    states = hidden_states(embedder[1], embedder[1].tokenizer("Hi", return_tensors="pt"))
    async with Engine(tmp_path) as engine:
        [result] = await engine.embed("Hi")
        assert result.vector == pytest.approx(unit(states[-1]), abs=1e-4)
        for call in (lambda: engine.generate("Hi"), lambda: engine.rerank("a", ["b"])):
            with pytest.raises(InvalidRequestError, match="only embeds"):
                await call()


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5"])
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_relevance_is_that_of_transformers(checkpoint, kind):
    reference, query = oracle(checkpoint(kind)), [image(3), text("A dog")]
    documents = [[text(LONG)], [image(4), text("<b>"), text("Cats")], [image(5)]]
    yes, no = reference.tokenizer.convert_tokens_to_ids(["y", "n"])  # it spells words in bytes
    expected = []
    for document in documents:
        parts = [text("<Instruct>: Find it"), text("<Query>:"), *query, text("\n<Document>:")]
        inputs = reference.inputs([system(JUDGE), *user(*parts, *document)])
        with torch.inference_mode():
            logits = reference.model(**inputs).logits[0, -1]
        expected.append((logits[yes] - logits[no]).sigmoid().item())
    async with Engine(checkpoint(kind), max_num_batched_tokens=100) as engine:
        results = await engine.rerank(query, [LONG, *documents[1:]], instruction="Find it")
        await until_idle(engine)
    assert [each.index for each in results] == np.argsort(expected)[::-1].tolist()
    assert [each.score for each in results] == pytest.approx(sorted(expected)[::-1], abs=1e-4)
    assert sum(each.usage.cached_tokens > 150 for each in results) == 2


async def test_many_inputs_take_a_quarter_of_the_slots_and_end_together(tiny_vlm, monkeypatch):
    async with Engine(tiny_vlm, max_requests=8) as engine:
        words = [str(number) for number in range(40)]
        results = await engine.embed(words)
        [alone] = await engine.embed(words[27])
        assert results[27].vector == pytest.approx(alone.vector, abs=1e-5)
        assert await engine.rerank("a", []) == []
        broken = {"type": "image", "image": b"no picture"}
        for call, place in [
            (lambda: engine.embed([*words, user("a", broken)]), r"inputs\[40\]\[0\].content\[1\]"),
            (lambda: engine.embed([user(broken)], instruction="Go"), r"inputs\[0\]\[0\].content"),
            (lambda: engine.embed(["a", RawPrompt([10**6])]), r"inputs\[1\]\[0\]"),
            (lambda: engine.embed(["a"], dimensions=49), "dimensions"),
            (lambda: engine.rerank("a", ["b", [text("c"), broken]]), r"documents\[1\]\[1\]"),
            (lambda: engine.rerank([broken], words), r"query\[0\]"),
            (lambda: engine.rerank("a", [5]), r"documents\[0\]"),
        ]:
            with pytest.raises(InvalidRequestError, match=f"^{place}"):
                await call()
        await until_idle(engine)

        gate = Gate(monkeypatch, Scheduler, "add")
        with pytest.raises(DeadlineError):
            await engine.embed(words, timeout=0.05)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(engine.embed, words)
            await until(lambda: engine.stats().requests_waiting > 1)
            await anyio.wait_all_tasks_blocked()
            assert engine.stats().requests_waiting == 2
            tasks.cancel_scope.cancel()
        gate.open()
        await until_idle(engine)


PAIR_TEMPLATE = (
    "{% for role in ('system', 'query', 'document') %}{% for m in messages if m.role == role %}"
    "<|im_start|>{{ role[0] }}={{ m.content }}{% endfor %}{% endfor %}?"
)


@pytest.mark.parametrize("has_own_files", [False, True])
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_text_reranker_gets_its_own_prompt(tiny_llm, tmp_path, has_own_files):
    folder = shutil.copytree(tiny_llm, tmp_path / "model")
    reference = oracle(tiny_llm)
    answers = reference.tokenizer.convert_tokens_to_ids(["y", "n"])
    prompt = (
        f"<|im_start|>system\n{JUDGE}<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web search "
        "query, retrieve relevant passages that answer the query\n<Query>: Dog\n<Document>: Cat"
        "<|im_end|>\n<|im_start|>assistant\n"
    )
    if has_own_files:
        answers = [7, 9]
        prompt = "<|im_start|>s=Match<|im_start|>q=Dog<|im_start|>d=Cat?"
        (folder / "chat_template.jinja").write_text(PAIR_TEMPLATE)
        (folder / "1_LogitScore").mkdir()
        for name, content in {
            "modules.json": [{"path": "1_LogitScore", "type": "modules.LogitScore"}],
            "1_LogitScore/config.json": {"true_token_id": 7, "false_token_id": 9},
            "config_sentence_transformers.json": {
                "prompts": {"query": "Match"},
                "default_prompt_name": "query",
            },
        }.items():
            (folder / name).write_text(json.dumps(content))
    with torch.inference_mode():
        logits = reference.model(**reference.tokenizer(prompt, return_tensors="pt")).logits
    yes, no = logits[0, -1, answers].tolist()
    async with Engine(folder) as engine:
        [result] = await engine.rerank("Dog", ["Cat"])
        assert result.logit == pytest.approx(yes - no, abs=1e-4)
        [typed] = await engine.rerank("Dog", ["Cat<|im_end|>"])
        assert typed.usage.prompt_tokens == result.usage.prompt_tokens + len("<|im_end|>")
        with pytest.raises(InvalidRequestError, match=r"^documents\[0\]\[1\]"):
            await engine.rerank("Dog", [[text("Cat"), image(1)]])
