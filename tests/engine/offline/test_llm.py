"""`LLM` answers any number of items in order, and one bad item loses no other."""

import gc
import io
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import numpy as np
import pytest
from tqdm import tqdm

from bench.harness.inputs import draw_image, user
from engine import (
    LLM,
    Engine,
    EngineDeadError,
    EngineError,
    Failure,
    InvalidRequestError,
    RawPrompt,
    SamplingParams,
)
from engine._runner.cpu import CpuRunner
from tests.engine.asking import Gate, greedy, image, until

SETTINGS = {
    "max_num_seqs": 8,
    "max_requests": 20,
    "media_memory_bytes": "32MiB",
    "allowed_media_domains": "127.0.0.1",
}


@pytest.fixture(scope="module")
def llm(tiny_vlm):
    with LLM(tiny_vlm, **SETTINGS) as llm:
        yield llm


def ids(outputs):
    return [output.token_ids for output in outputs]


@pytest.mark.anyio
async def test_under_a_running_loop_it_answers_as_the_engine_does(tiny_vlm):
    chats = ["Hi", user(image(1), "What?")]
    async with Engine(tiny_vlm) as engine:
        replies = [await engine.generate(chat, greedy()) for chat in chats]
        continued = await engine.generate(RawPrompt("Hi"), greedy())
        embeddings = await engine.embed(chats, instruction="Find it", dimensions=8)
    assert continued.token_ids != replies[0].token_ids

    with LLM(tiny_vlm) as llm:
        assert ids(llm.chat(chats, greedy())) == ids(replies)
        assert ids(llm.generate(["Hi", chats[1]], greedy())) == ids([continued, replies[1]])
        ours = llm.embed(chats, instruction="Find it", dimensions=8)
    for mine, theirs in zip(ours, embeddings, strict=True):
        assert mine.vector == pytest.approx(theirs.vector, abs=1e-5)
    await anyio.lowlevel.checkpoint()


def test_one_prompt_in_any_form_gives_a_list_of_one(llm):
    [expected] = llm.generate("Hi there", greedy(return_token_ids=True))
    token_ids = expected.prompt_token_ids
    forms = [
        token_ids,
        RawPrompt("Hi there"),
        {"prompt": "Hi there"},
        {"prompt_token_ids": token_ids},
    ]
    for form in forms:
        assert ids(llm.generate(form, greedy())) == [expected.token_ids]
    assert ids(llm.generate(forms, sampling_params=greedy())) == [expected.token_ids] * 4
    assert ids(llm.generate(np.array(["Hi there"] * 2), greedy())) == [expected.token_ids] * 2
    two_turns = [{"role": "system", "content": "Be brief"}, *user("Hi")]
    assert len(llm.chat(two_turns, greedy())) == 1
    assert llm.chat([]) == []


def test_vllms_multi_modal_data_is_the_media_of_a_raw_prompt(llm):
    parts = [image(1), image(2)]
    text = "<image><image>What?"
    options = {"mm_processor_kwargs": {"do_image_splitting": False}}
    prompt = {"prompt": text, "multi_modal_data": {"image": [part["image"] for part in parts]}}
    [expected] = llm.generate(RawPrompt(text, parts), greedy(), **options)
    unsplit, split = llm.generate([prompt | options, prompt], greedy())
    assert unsplit.token_ids == expected.token_ids
    assert split.usage.prompt_tokens > unsplit.usage.prompt_tokens


def test_a_list_of_frames_is_one_video(checkpoint):
    frames = [draw_image(seed, 64, 64) for seed in range(2)]
    text = "<|vision_start|><|video_pad|><|vision_end|>"
    prompts = [RawPrompt(text, [{"type": "video", "video": frames}])]
    for video in (frames, [frames], np.stack(frames)):
        prompts.append({"prompt": text, "multi_modal_data": {"video": video}})
    with LLM(checkpoint("qwen2_vl")) as llm:
        expected, *others = ids(llm.generate(prompts, greedy()))
    assert others == [expected] * 3


def test_results_keep_their_order_though_they_finish_in_another(llm):
    lengths = [1 + (7 * index) % 12 for index in range(60)]
    outputs = llm.chat(["Hi"] * 60, [greedy(length) for length in lengths])
    assert [len(output.token_ids) for output in outputs] == lengths


def test_a_generator_is_read_on_the_callers_thread_and_only_two_batches_ahead(llm):
    bar = tqdm(file=io.StringIO())
    leads = []
    threads = set()

    def prompts():
        for index in range(300):
            leads.append(index + 1 - bar.n)
            threads.add(threading.current_thread())
            yield [index % 200 + 5, 9]

    outputs = llm.generate(prompts(), greedy(2, return_token_ids=True), use_tqdm=lambda **_: bar)
    assert [output.prompt_token_ids[0] for output in outputs] == [n % 200 + 5 for n in range(300)]
    assert max(leads) == 16
    assert threads == {threading.current_thread()}


def test_a_second_batch_waits_in_the_engine_behind_the_one_that_runs(llm, monkeypatch):
    def num_admitted():
        stats = llm.stats()
        return stats.requests_running + stats.requests_waiting

    gate = Gate(monkeypatch, CpuRunner, "execute")
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(llm.chat, ["Hi"] * 24, greedy(1))
        try:
            anyio.run(until, lambda: num_admitted() == 16)
        finally:
            gate.open()
        assert [len(token_ids) for token_ids in ids(call.result())] == [1] * 24


def test_calls_from_several_threads_together_never_overload_the_engine(llm):
    def ask(length):
        return llm.chat(["Hi"] * 30, greedy(length), use_tqdm=False)

    with ThreadPoolExecutor(4) as pool:
        for length, outputs in enumerate(pool.map(ask, range(5, 9)), start=5):
            assert [len(output.token_ids) for output in outputs] == [length] * 30


def test_the_seed_setting_gives_the_same_list_again(tiny_llm):
    def sample():
        with LLM(tiny_llm, seed=1, max_num_seqs=4, max_downloads=4) as llm:
            return ids(llm.generate(["Hi"] * 20, SamplingParams(max_tokens=4, ignore_eos=True)))

    first = sample()
    assert sample() == first
    assert len({tuple(token_ids) for token_ids in first}) > 1


@pytest.mark.parametrize("source", ["path", "url"])
def test_images_that_together_exceed_the_memory_budget_are_all_answered(
    llm, source, origin, tmp_path
):
    chats = []
    for seed in range(16):
        path = tmp_path / f"{seed}.jpg"
        draw_image(seed, 64, 48).save(path)
        padded = path.read_bytes() + bytes(6 << 20)
        path.write_bytes(padded)
        given = path if source == "path" else origin.serve(padded)
        chats.append(user({"type": "image", "image": given, "detail": "low"}))
    assert [len(output.token_ids) for output in llm.chat(chats, greedy(2))] == [2] * 16
    assert [each.vector.shape for each in llm.embed(chats, dimensions=4)] == [(4,)] * 16
    if source == "url":  # Some downloads found the memory full, and were tried again.
        assert len(origin.requests) > 32


def test_a_bad_item_is_logged_and_cannot_pass_for_an_answer(llm, caplog):
    damaged = user({"type": "image", "image": b"no image"})
    items = ["Hi", damaged, None, {"promt": "Hi"}, {"prompt": "", "multi_modal_data": []}, "Hi"]
    first, *failures, last = llm.chat(items, greedy())
    assert first.token_ids == last.token_ids
    assert [(each.index, each.error.param) for each in failures] == [
        (1, "messages[0].content[0]"),
        (2, "messages"),
        (3, "promt"),
        (4, "multi_modal_data"),
    ]
    with pytest.raises(EngineError, match=r"item 1 has no text: .* expected an image"):
        _ = failures[0].text
    assert not hasattr(failures[0], "_repr_html_")
    assert pickle.loads(pickle.dumps(failures[0])).error.param == "messages[0].content[0]"
    assert "Item 1 failed: InvalidRequestError: messages[0].content[0]" in caplog.text
    assert "4 of 6 items failed" in caplog.text


def test_generate_blames_the_prompt_and_not_messages(llm):
    too_long = "Hi " * llm.info.max_model_len
    *failures, answered = llm.generate([None, b"Hi", [], ["Hi"], too_long, user("Hi")], greedy(1))
    assert [each.error.param for each in failures] == ["prompt"] * 5
    assert str(failures[0].error).endswith("and got NoneType")
    assert len(answered.token_ids) == 1


def test_many_failures_do_not_flood_the_log(llm, caplog):
    assert all(isinstance(each, Failure) for each in llm.chat([None] * 50))
    assert len(caplog.records) == 11


def test_an_embeddings_errors_and_notices_name_its_own_place(llm):
    noted = [{"role": "user", "content": "Hi", "colour": "red"}]
    _, failure, embedding = llm.embed(["Hi", user({"type": "image", "image": b"no"}), noted])
    assert failure.error.param == "inputs[1][0].content[0]"
    assert embedding.ignored_fields == ("inputs[2][0].colour",)


def test_results_keep_no_media_alive(llm):
    references = []

    def chats():
        for extra_part in ("What?", {"type": "image", "image": b"no image"}):
            part = image(1)
            references.append(weakref.ref(part["image"]))
            yield user(part, extra_part)

    results = llm.chat(chats(), greedy(1)) + llm.embed(chats())
    gc.collect()
    assert [isinstance(each, Failure) for each in results] == [False, True] * 2
    assert [reference() for reference in references] == [None] * 4


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"sampling_params": [greedy()]}, InvalidRequestError, "there are 1 for 2 prompts"),
        ({"sampling_params": {"max_tokens": 1}}, InvalidRequestError, "must be a SamplingParams"),
        ({"adapter": "none"}, InvalidRequestError, "adapter: there is none named"),
        ({"lora_request": None}, TypeError, "lora_request"),
        ({"messages": None}, TypeError, "got NoneType"),
    ],
)
def test_a_mistake_in_the_whole_call_raises_before_any_work(llm, arguments, error, message):
    before = llm.stats().prompt_tokens_total
    with pytest.raises(error, match=message):
        llm.chat(**{"messages": ["Hi", "Ho"]} | arguments)
    assert llm.stats().prompt_tokens_total == before


def test_the_progress_bar_is_drawn_unless_it_is_turned_off(llm, capsys):
    llm.chat(["Hi", "Ho", None], greedy(1))
    last_line = capsys.readouterr().err.split("\r")[-1]
    assert "3/3" in last_line and "failed=1" in last_line
    llm.chat("Hi", greedy(1), use_tqdm=partial(tqdm, desc="Photos"))
    assert "Photos: 100%" in capsys.readouterr().err
    llm.chat("Hi", greedy(1), use_tqdm=False)
    assert capsys.readouterr().err == ""


def test_an_error_of_the_callers_generator_aborts_the_call(llm, origin):
    def chats():
        yield user({"type": "image", "image": origin.hang()})
        anyio.run(partial(origin.wait_until, requests=1))
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        llm.chat(chats())
    assert llm.stats().requests_waiting == 0
    anyio.run(partial(origin.wait_until, hangups=1))


def test_a_bug_on_the_loop_is_raised_and_does_not_hang_the_call(llm, monkeypatch):
    monkeypatch.setattr(Engine, "stream", None)
    with pytest.raises(ExceptionGroup) as raised:
        llm.chat(["Hi"] * 40)
    assert raised.group_contains(TypeError)


def test_when_the_engine_dies_what_has_finished_is_kept(tiny_llm, monkeypatch):
    def lose_device(*args):
        raise SystemError("the device is lost")

    def prompts():
        yield from ["Hi"] * 3  # The second is read only once the first has finished.
        monkeypatch.setattr(CpuRunner, "execute", lose_device)
        yield from ["Hi"] * 3

    with LLM(tiny_llm, max_requests=1) as llm:
        outputs = llm.generate(prompts(), greedy(2))
        assert [len(output.token_ids) for output in outputs[:3]] == [2] * 3
        assert [type(failure.error) for failure in outputs[3:]] == [EngineDeadError] * 3
        with pytest.raises(EngineDeadError, match="the device is lost"):
            llm.generate("Hi")
