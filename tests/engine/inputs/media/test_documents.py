"""A PDF or a TIFF in a prompt is an image for each of its pages."""

import base64

import anyio
import pytest

import media
from bench.harness.inputs import draw_image, user
from engine import Engine, InvalidRequestError, RawPrompt
from engine._inputs.chat.page_ranges import chosen, read_ranges
from tests.engine.asking import greedy, image, logprobs, until, until_idle
from tests.media.documents import drawing, greedy_for, pdf, renderers, slow, tiff
from tests.media.samples import data_uri

pytestmark = pytest.mark.anyio
one_backend = pytest.mark.parametrize("anyio_backend", ["asyncio"])

THREE = pdf(*map(drawing, (1, 2, 3)))
LARGE = {"size": {"longest_edge": 288}}


def file(data, **options):
    return {"type": "file", "file": {"file_data": data, **options}}


def drawn(data, size):
    renderer = media.PdfRenderer()
    pages = [renderer.render(data, index, size) for index in range(len(renderer.probe(data)))]
    renderer.close()
    return [{"type": "image", "image": page} for page in pages]


@one_backend
@pytest.mark.parametrize(
    ("kind", "size"),
    [("smolvlm", (144, 192)), ("qwen2_5_vl", None), ("llava", None), ("llama4", None)],
)
async def test_pages_are_what_images_of_them_would_be(checkpoint, monkeypatch, kind, size):
    sizes, render = [], media.PdfRenderer.render
    monkeypatch.setattr(
        media.PdfRenderer, "render", lambda *a, **k: sizes.append(a[3]) or render(*a, **k)
    )
    async with Engine(checkpoint(kind), enable_prefix_caching=False) as engine:
        ours = await engine.generate(user("See", file(THREE), image(0), "What?"), greedy())
        [(width, height)] = set(sizes)
        pages = drawn(THREE, (width, height))
        theirs = await engine.generate(user("See", *pages, image(0), "What?"), greedy())
        blank = await engine.tokenize(user(image(0, (1200, 1600))))
        counted = await engine.tokenize(user(file(THREE), image(0)))
    assert (ours.usage, ours.token_ids) == (theirs.usage, theirs.token_ids)
    assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=1e-5)
    assert (counted.media_tokens[0], counted.page_counts) == (3 * blank.media_tokens[0], [3, None])
    assert size in (None, (width, height))
    assert width / height == pytest.approx(3 / 4, rel=0.2)
    assert not renderers()


@one_backend
async def test_every_way_to_give_a_document_and_to_choose_its_pages(tiny_vlm, tmp_path, origin):
    (path := tmp_path / "a.pdf").write_bytes(THREE)
    pictures = [draw_image(seed, 64 + 32 * seed, 64) for seed in range(3)]

    async def ask(*parts):
        return logprobs(await engine.generate(user(*parts), greedy(2)))

    async with Engine(tiny_vlm, allowed_media_domains="127.0.0.1") as engine:
        expected = pytest.approx(await ask(file(pdf(drawing(1), drawing(3)))), abs=1e-5)
        for part in (
            file(data_uri(THREE), pages="1,3", filename="a.pdf"),
            file(base64.b64encode(THREE).decode(), pages=" 3-, 1, 1-1"),
            {"type": "file", "file": {"url": origin.serve(THREE), "pages": "1,3"}},
            {"type": "file", "file": path, "pages": "1,3"},
            {"type": "image", "image": b"HTTP/1.1 200 OK\r\n\r\n" + THREE, "pages": "1,3"},
            {"type": "image_url", "image_url": {"url": data_uri(THREE), "pages": "1,3"}},
        ):
            assert await ask(part) == expected
        assert await ask(file(THREE)) != expected
        low = await engine.tokenize(user(file(THREE, detail="low"), image(0, detail="low")))
        assert low.media_tokens[0] == 3 * low.media_tokens[1]

        images = [{"type": "image", "image": each} for each in pictures]
        assert await ask(file(tiff(*pictures))) == pytest.approx(await ask(*images), abs=1e-5)
        second = pytest.approx(await ask(images[1]), abs=1e-5)
        assert await ask(file(tiff(*pictures), pages=2)) == second

        assert len((await engine.encode(file(THREE, pages="2", detail="low"))).embeddings) == 9
        await engine.tokenize(RawPrompt("<image>", [file(THREE, pages="2")]))
        for call in (
            lambda: engine.encode(file(THREE)),
            lambda: engine.tokenize(RawPrompt("<image>", [file(THREE)])),
        ):
            with pytest.raises(InvalidRequestError, match=r"has 3 pages.*`pages`"):
                await call()


@one_backend
async def test_a_changed_page_costs_one_page(tiny_vlm):
    async with Engine(tiny_vlm) as engine:
        costs = []
        for data in (THREE, THREE, pdf(drawing(9), drawing(2), drawing(3))):
            await engine.generate(user(file(data, detail="low")), greedy(1))
            await until_idle(engine)
            costs.append((engine.stats().encoder_tiles_total, engine.stats().media_decodes_total))
    assert costs == [(3, 3), (3, 3), (4, 6)]


@one_backend
async def test_refusals_give_the_cause(tiny_vlm):
    many, scans = pdf(*[drawing(1)] * 300), tiff(draw_image(0, 32, 32), draw_image(1, 32, 32))
    holed = THREE.replace(b"/Kids [4 0 R 6 0 R", b"/Kids [4 0 R 9 0 R")
    settings = {"max_model_len": 400, "limit_mm_per_prompt": {"image": 20}}
    async with Engine(tiny_vlm, **settings) as engine:
        for parts, cause in [
            ([file(many, pages="1-9")], r"\[0\]: .* 300 pages \(9 are chosen\).*context.*`pages`"),
            ([image(0), file(many)], r"\[1\]: .* 300 pages.* may hold 20 images.*`pages`"),
            ([file(many, pages="1-11")] * 2, "may hold 20 images"),
            ([file(THREE, pages="2-4")], "asks for page 4, but the file has 3"),
            ([image(0) | {"pages": "2"}], "asks for page 2, but the file has 1"),
            ([file(THREE, pages="0")], r"\.file\.pages: must be like"),
            ([file(THREE, page="1")], r"\.file\.page: .*did you mean pages"),
            ([file(None, file_id="file-1")], "only a server has stored files"),
            ([file(None)], "either file_data or a URL"),
            ([file(b"PK\x03\x04")], "expected a PDF or an image, but the file is a ZIP"),
            ([file(THREE[:200])], "truncated or damaged"),
            ([file(holed)], "page 2: the page is missing or damaged"),
            ([{"type": "video", "video": [scans]}], "the TIFF has several pages"),
            ([{"type": "video", "video": THREE, "pages": "1"}], r"\.pages: .*not supported"),
        ]:
            with pytest.raises(InvalidRequestError, match=cause):
                await engine.generate(user(*parts), greedy())
        assert engine.stats().media_decodes_total == 0
        # Only the marks around the embeddings, or the reply, are too much.
        for part, count in [(file(THREE), 8), (file(THREE, pages="1-2"), 250)]:
            with pytest.raises(InvalidRequestError, match=r"3 pages.*context.*`pages`"):
                await engine.generate(user(part), greedy(count))
        await engine.generate(user(file(holed, pages="3")), greedy(1))
        output = await engine.generate(user(*[file(THREE, pages="1")] * 3), greedy(1))
        assert "messages[0].content[0]" in output.scaled_media  # as an image is
        await until_idle(engine)


def test_ranges():
    def pages(text):
        return chosen(read_ranges(text, "pages"), 9)

    assert [pages("1-3,7"), pages("8-,2-4,3-5"), pages(9)] == [
        [1, 2, 3, 7],
        [2, 3, 4, 5, 8, 9],
        [9],
    ]
    for bad in ("", "3-1", "-2", "1,,2", "a", "1.5", "٢", True, [1], "1," * 2000 + "1"):
        with pytest.raises(InvalidRequestError, match=r"^pages"):
            pages(bad)


async def test_slow_pages_hold_up_no_image_and_end_with_their_requests(tiny_vlm):
    async with Engine(tiny_vlm, cpu_workers=1, mm_processor_kwargs=LARGE) as engine:
        async with anyio.create_task_group() as tasks:
            for count in range(12):  # whose memory, all reserved, would be the whole budget
                data = slow([drawing(1)] * count)
                tasks.start_soon(engine.generate, user(file(data, pages=count + 1)), greedy())
            await until(lambda: sum(sum(c.cpu_times()[:2]) > 0.6 for c in renderers()) == 2)
            await engine.generate(user(image(0, (2000, 1500))), greedy(1))
            assert 2 * (96 << 20) < engine.stats().media_bytes_held < 3 * (96 << 20)
            assert len(renderers()) == 2
            tasks.cancel_scope.cancel()
        await until_idle(engine)
        assert not renderers()
        await engine.generate(user(file(THREE)), greedy(1))
    assert not renderers()


@one_backend
async def test_a_page_gets_more_memory_up_to_a_third_of_the_budget(tiny_vlm):
    async with Engine(tiny_vlm, media_memory_bytes=600 << 20) as engine:
        plain = await engine.generate(user(file(pdf(drawing(1)))), greedy())
        heavy = await engine.generate(user(file(greedy_for(70))), greedy())
        assert logprobs(heavy) == pytest.approx(logprobs(plain), abs=1e-5)
        with pytest.raises(InvalidRequestError, match=r"page 1: .* 209,715,200 bytes of memory"):
            await engine.generate(user(file(greedy_for(210))), greedy())
        await until_idle(engine)
