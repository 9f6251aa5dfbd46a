"""What a request may hold, and how it is refused."""

import shutil
import threading

import anyio
import numpy as np
import pytest

from bench.harness.inputs import data_uri, draw_image, image_part, user
from engine import Engine, InvalidRequestError, OverloadedError, TooLargeError
from engine._inputs.media.processor import MediaProcessor
from engine._models.families.smolvlm import SmolVlmImageProcessor
from tests.engine.asking import Gate, assert_matches, greedy, image, together, until, until_idle
from tests.engine.oracle import oracle
from tests.media import samples

pytestmark = pytest.mark.anyio


TILE = 3 * 48 * 48


async def test_every_form_of_one_image_gives_one_answer(tiny_vlm, tmp_path, origin):
    original = draw_image(1, 90, 70)
    data, path = samples.encode(original), tmp_path / "a.png"
    path.write_bytes(data)
    sources = [data, bytearray(data), path, str(path), np.asarray(original), original]
    urls = [data_uri(original, "PNG"), origin.serve(data), path.as_uri()]
    parts = [{"type": "image", "image": source} for source in sources]
    parts += [{"type": "image_url", "image_url": url} for url in (*urls, {"url": urls[0]})]
    settings = {"allowed_local_media_path": tmp_path, "allowed_media_domains": ["127.0.0.1"]}
    async with Engine(tiny_vlm, **settings) as engine:
        outputs = await together(engine, [user(part, "What?") for part in parts], greedy())
    expected = oracle(tiny_vlm).greedy(user(parts[5], "What?"), 8)
    for output in outputs:
        assert_matches(output, expected)


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
async def test_typed_special_tokens_stay_text_and_the_image_keeps_its_place(tiny_vlm, role):
    typed = "<image><video><end_of_utterance><row_1_col_1><|im_start|><ima"
    chat = [{"role": role, "content": user(typed, "ge>", image(1, detail="low"))[0]["content"]}]
    async with Engine(tiny_vlm) as engine:
        prompt = await engine.preprocess(chat)
    tokenizer = oracle(tiny_vlm).tokenizer
    text = tokenizer.decode(prompt.token_ids, skip_special_tokens=True)
    assert text == f"{role}: {typed}ge>\nassistant:"
    [place] = prompt.media["image"].placeholders
    assert (place.offset, place.length) == (1 + len(f"{role}: {typed}ge>") + 2, 9)


async def test_null_and_empty_content_and_the_developer_role(tiny_vlm):
    chat = [{"role": "developer", "content": None}, {"role": "user", "content": []}]
    async with Engine(tiny_vlm) as engine:
        ids = (await engine.preprocess(chat)).token_ids
    text = oracle(tiny_vlm).tokenizer.decode(ids, skip_special_tokens=True)
    assert text == "system: \nuser: \nassistant:"


async def test_a_callers_mistake_is_named_and_leaves_nothing_behind(tiny_vlm, tmp_path):
    good, second = image(1), r"messages\[0\].content\[1\]"
    audio = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
    mistakes = [
        ([], {}, "^messages: "),
        (5, {}, "^messages: "),
        ([{"role": "king", "content": "x"}], {}, r"^messages\[0\].role"),
        (user("\ud800"), {}, "not valid Unicode"),
        (user("x", {"type": "text"}), {}, f"^{second}"),
        (user("x", {"type": "hologram"}), {}, f"^{second}: unknown part type 'hologram'"),
        (user("x", {"type": "image_url"}), {}, f"^{second}: .*needs a field"),
        (user("x", {"type": "image", "image": 5}), {}, f"^{second}"),
        (user("x", {"type": "video", "video": 5}), {}, f"^{second}"),
        (user("x", {"type": "video", "video": []}), {}, f"^{second}"),
        (user("x", image_part("data:,", "huge")), {}, f"^{second}.image_url.detail"),
        (user(good, image_part(samples.data_uri(b"%PDF-1.4"))), {}, f"^{second}: .*PDF"),
        (user(good, image_part(samples.data_uri(samples.make_image()[:90]))), {}, f"^{second}"),
        (user(good, image_part(str(tmp_path))), {}, f"^{second}: .*allowed_local_media_path"),
        (user("x", audio), {}, f"^{second}: this model does not take audio"),
        (user(good, good, good), {}, r"content\[2\]: a request may hold 2 image"),
        (user("x" * 10**7), {}, r"at least \d+ tokens"),
        (user("x" * 4070), {}, "^max_tokens: .* 4089 tokens and asks for 8 more.* 4096"),
        ("x", {"mm_processor_kwargs": {"do_resize": False}}, "'do_resize' is not allowed"),
        ("x", {"mm_processor_kwargs": {"size": {"longest_edge": 10**6}}}, "from 2 to 288"),
        ("x", {"mm_processor_kwargs": {"do_image_splitting": "no"}}, "do_image_splitting"),
        ("x", {"media_io_kwargs": {"video": {"num_frames": 0}}}, "video.num_frames"),
        ("x", {"media_io_kwargs": {"backend": "x"}}, "^media_io_kwargs"),
        ("x", {"cache_salt": 5}, "^cache_salt"),
        ("x", {"timeout": -1}, "^timeout"),
    ]
    async with Engine(tiny_vlm, limit_mm_per_prompt={"image": 2}) as engine:
        for chat, options, pattern in mistakes:
            with pytest.raises(InvalidRequestError, match=pattern):
                await engine.generate(chat, greedy(), **options)
        with pytest.raises(InvalidRequestError, match=r"^logit_bias"):
            await engine.generate("x", greedy(logit_bias={10**6: 1}))
        await until_idle(engine)
        assert_matches(
            await engine.generate(user(good), greedy()), oracle(tiny_vlm).greedy(user(good), 8)
        )


async def test_a_part_is_never_ignored(tiny_llm, tiny_vlm, tmp_path):
    async with Engine(tiny_llm) as engine:
        with pytest.raises(InvalidRequestError, match="does not take image"):
            await engine.generate(user(image(1)))
    folder = shutil.copytree(tiny_vlm, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content[0].text }}")
    async with Engine(folder) as engine:
        with pytest.raises(InvalidRequestError, match="no place for media"):
            await engine.generate(user("<image>", image(1)))


async def test_limits_refuse_before_anything_is_decoded(tiny_vlm, monkeypatch):
    gate = Gate(monkeypatch, SmolVlmImageProcessor, "process", after=100)
    bomb = {"type": "image", "image": samples.make_png(20_000, 20_000)}
    limits = {"max_model_len": 300, "max_media_items": 3, "max_media_bytes": 10_000}
    async with Engine(tiny_vlm, media_memory_bytes=48 * TILE, **limits) as engine:
        for chat, pattern in [
            (user("x" * 260) + user(image(1)), r"at least 3\d\d tokens.* length is 300"),
            (user(*[image(1, detail="low")] * 4), "may hold 3 media items"),
            (user(image(1), image(2)), "media_memory_bytes"),
            (user(bomb), "max_pixels"),
        ]:
            with pytest.raises(InvalidRequestError, match=pattern):
                await engine.generate(chat, greedy())
        with pytest.raises(TooLargeError):
            await engine.generate(user({"type": "image", "image": bytes(10_001)}))
        assert gate.calls == 0
        chat = user(image(1), "x")
        assert_matches(await engine.generate(chat, greedy()), oracle(tiny_vlm).greedy(chat, 8))


async def test_concurrent_requests_keep_their_own_options(tiny_vlm):
    chat = user(image(1), "What?")
    options = [{"size": {"longest_edge": edge}} for edge in (48, 96, 144, 192)]
    options += [{"do_image_splitting": False}]
    outputs = {}
    async with Engine(tiny_vlm) as engine, anyio.create_task_group() as tasks:

        async def ask(index):
            given = options[index % 5] | {"video_grid_thw": [[1, 2, 2]]}  # an output: dropped
            outputs[index] = await engine.generate(chat, greedy(), mm_processor_kwargs=given)

        for index in range(20):
            tasks.start_soon(ask, index)
    expected = [oracle(tiny_vlm).greedy(chat, 8, **each) for each in options]
    for index, output in outputs.items():
        assert_matches(output, expected[index % 5])


async def test_requests_wait_for_memory_and_text_waits_for_no_media(tiny_vlm, monkeypatch):
    gate = Gate(monkeypatch, SmolVlmImageProcessor, "process")
    chats = [user(image(n), image(n + 100)) for n in range(6)]
    async with Engine(tiny_vlm, media_memory_bytes=220 * TILE, cpu_workers=4) as engine:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(together, engine, chats, greedy())
            await until(lambda: gate.calls == 2 and engine.stats().media_jobs == 2)
            assert len((await engine.generate("Hi", greedy())).token_ids) == 8
            assert gate.calls == 2  # of one request: two workers are free, but the memory is not
            assert 26 * TILE <= engine.stats().media_bytes_held <= 110 * TILE
            gate.open()
        assert gate.calls == 12


async def test_text_is_served_while_every_media_worker_and_download_hangs(
    tiny_vlm, origin, monkeypatch
):
    gate = Gate(monkeypatch, MediaProcessor, "plan")
    chats = [user(image(n)) for n in range(4)] + [user(image_part(origin.hang()))] * 4
    async with Engine(tiny_vlm, cpu_workers=1, allowed_media_domains=["127.0.0.1"]) as engine:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(together, engine, chats, greedy())
            await gate.reached()
            await origin.wait_until(requests=4)
            assert len((await engine.generate("Hi", greedy())).token_ids) == 8
            tasks.cancel_scope.cancel()
        gate.open()


async def test_the_first_failure_cancels_the_other_parts(tiny_vlm, origin):

    hanging = threading.Event()
    chat = user(image_part(origin.hang()), image_part(origin.serve(b"", status=404, gate=hanging)))
    async with Engine(tiny_vlm, allowed_media_domains=["127.0.0.1"]) as engine:
        async with anyio.create_task_group() as tasks:

            async def release():
                await origin.wait_until(requests=2)  # so the parts load concurrently
                hanging.set()

            tasks.start_soon(release)
            with pytest.raises(InvalidRequestError, match=r"content\[1\]: .*404"):
                await engine.generate(chat)
        await origin.wait_until(hangups=1)


async def test_downloads_held_by_waiting_requests_are_bounded(tiny_vlm, origin, monkeypatch):
    gate = Gate(monkeypatch, MediaProcessor, "plan")
    part = image_part(origin.serve(samples.make_image() + bytes(600_000)))
    settings = {"media_memory_bytes": 10**6, "allowed_media_domains": ["127.0.0.1"]}
    async with Engine(tiny_vlm, **settings) as engine:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(engine.generate, user(part), greedy())
            await gate.reached()
            with pytest.raises(OverloadedError):
                await engine.generate(user(part))
            gate.open()
        with pytest.raises(TooLargeError):
            await engine.generate(user(part, part))
        assert (await engine.generate(user(part), greedy())).finish_reason == "length"


@pytest.mark.parametrize(("draft", "size"), [(True, (200, 150)), (False, (1600, 1200))])
async def test_a_huge_jpeg_is_decoded_small_but_at_twice_the_tile(
    tiny_vlm, monkeypatch, draft, size
):
    sizes, process = [], SmolVlmImageProcessor.process
    monkeypatch.setattr(
        SmolVlmImageProcessor, "process", lambda s, i, o: sizes.append(i.size) or process(s, i, o)
    )
    async with Engine(tiny_vlm, jpeg_draft=draft) as engine:
        await engine.preprocess(user(image_part(data_uri(draw_image(1, 1600, 1200)))))
    assert sizes == [size]
