"""Files, folders, failures and resuming in `foveal convert`, on a tiny model with no check."""

import io
import json
import os
import re
import subprocess
import sys
import time
from contextvars import ContextVar
from pathlib import Path

import anyio
import msgspec
import numpy as np
import psutil
import pytest
from PIL import Image

from bench.harness.inputs import draw_image
from engine import Engine, EngineDeadError, StartupError
from engine._runner.cpu import CpuRunner
from frontends._commands.convert.files import sources_by_target
from frontends._commands.convert.model.local import LocalModel
from frontends._commands.convert.model.reader import _trim_loop
from frontends._commands.convert.options import DEFAULTS, ConvertOptions
from frontends._commands.convert.output.publisher import Destination, write_atomically
from frontends._commands.convert.pipeline import PageConverter
from frontends._commands.convert.run import convert
from tests.engine.asking import until
from tests.frontends.commands.convert.steered import PATTERN
from tests.media.documents import absent_font, drawing, pdf, renderers, slow, text_page, tiff

THREE = pdf(*map(drawing, (1, 2, 3)))
SMALL = {"size": {"longest_edge": 48}}


def png(seed):
    draw_image(seed, 64, 48).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def read(target):
    """Return a Markdown file without its stamp."""
    return re.sub(r"\n<!-- foveal: source .* -->\n\Z", "", target.read_text())


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


class Run:
    """A grammar makes the random model's replies end. `steer` has other fields for some pages."""

    def __init__(self, model, monkeypatch, capsys):
        self.model, self.capsys, self.steer = model, capsys, {}
        self.together = 1  # no page is read until so many have been asked for at once
        self.asked, self.predicted = [], {}
        convert_page, answer, page_number = (
            PageConverter.convert,
            LocalModel.answer,
            ContextVar("page"),
        )

        async def numbered(converter, document, number, stored_markdown):
            page_number.set(number)
            return await convert_page(converter, document, number, stored_markdown)

        async def steered(model, question, should_end):
            self.asked.append(number := page_number.get())
            self.prompt, self.running = question.prompt, self.running + 1
            self.predicted[number] = question.params.prediction
            self.most = max(self.most, self.running)
            await until(lambda: self.most >= self.together)
            changes = self.steer.get(number, {"regex": PATTERN})
            params = msgspec.structs.replace(question.params, **changes)
            try:
                return await answer(model, question._replace(params=params), should_end)
            finally:
                self.running -= 1

        monkeypatch.setattr(PageConverter, "convert", numbered)
        monkeypatch.setattr(LocalModel, "answer", steered)

    def __call__(self, *given, backend="asyncio", settings=None, **options):
        self.asked, self.running, self.most = [], 0, 0
        own = {"model": self.model, "mm_processor_kwargs": SMALL, **(settings or {})}
        self.engine = Engine(**DEFAULTS | own)
        code = anyio.run(
            convert,
            self.engine,
            given,
            ConvertOptions(**{"no_check": True} | options),
            backend=backend,
        )
        self.out, self.err = self.capsys.readouterr()
        return code


@pytest.fixture
def run(tiny_vlm, monkeypatch, capsys):
    return Run(tiny_vlm, monkeypatch, capsys)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_the_pages_of_all_files_run_together_and_land_in_order(run, tmp_path, backend):
    scans = tiff(draw_image(1, 64, 48), draw_image(2, 64, 48))
    files = {"in/a.pdf": THREE, "in/sub/b.TIF": scans, "in/sub/c.png": png(2), "in/d.docx": b""}
    write(tmp_path, files | {"in/._a.pdf": b"junk", "two.pdf": pdf(drawing(2))})
    out, run.together = tmp_path / "out", 5
    given = (tmp_path / "in", tmp_path / "two.pdf", tmp_path / "in/a.pdf")
    assert run(*given, output=out, backend=backend, settings={"max_num_seqs": 5}) == 0
    assert listing(out) == ["a.md", "sub/b.md", "sub/c.md", "two.md"]
    assert sorted(run.out.split()) == [str(out / name) for name in listing(out)]
    assert run.err == "Passed over: 1 .docx\n7 pages converted in 4 files.\n"
    assert run.most == 5
    assert "Markdown" in run.prompt
    a, b, c, two = (read(out / name) for name in listing(out))
    pages = re.fullmatch("\n\n".join(f"<!-- page {n} -->\n\n({PATTERN})" for n in "123") + "\n", a)
    assert len(set(pages.groups())) == 3
    assert two == f"{pages[2]}\n"
    assert b.endswith(f"<!-- page 2 -->\n\n{c}")


def test_a_page_whose_font_is_missing_is_marked_as_failed_and_not_as_blank(run, tmp_path):
    lost = text_page("BT /F 40 Tf 50 400 Td <000100020003> Tj ET", "4 0 R")
    write(tmp_path, {"a.pdf": pdf("", lost, objects=absent_font())})
    assert run(tmp_path / "a.pdf") == 3
    first, second = (tmp_path / "a.md").read_text().split("<!-- page 2 -->")
    assert "<!-- blank -->" in first
    assert second.startswith(
        "\n\n\ua001\ua002\ua003\n\n<!-- foveal: page 2 failed: the page's text cannot be drawn"
    )
    assert run.asked == []


def test_a_pages_text_layer_is_its_prediction(run, tmp_path):
    font = "/Resources << /Font << /F << /Subtype /Type1 /BaseFont /Times-Roman >> >> >>"
    lines = "BT /F 12 Tf 30 700 Td (The read-) Tj 0 -14 Td (ing room) Tj 0 -14 Td (closes.) Tj ET"
    write(tmp_path, {"a.pdf": pdf((lines, font), drawing(1))})
    assert run(tmp_path / "a.pdf") == 0
    assert run.predicted == {1: "The reading room closes.", 2: ""}


@pytest.mark.parametrize("no_check", [False, True])
def test_a_blank_page_is_not_shown_to_the_model_but_the_least_print_is(run, tmp_path, no_check):
    def printed(colour, text):
        font = "/Resources << /Font << /F << /Subtype /Type1 /BaseFont /Times-Roman >> >> >>"
        return f"{colour} rg BT /F 8 Tf 300 30 Td ({text}) Tj ET", font

    grain = np.random.default_rng(0).normal(225, 5, (2200, 1700)).astype(np.uint8)
    grain[100::300, 100::300] = grain[101::300, 100::300] = 0  # dust
    pages = ["", printed("0 0 0", 1), printed("1 1 0", "pale"), printed("0.7 0.7 0.7", "pale")]
    write(tmp_path, {"a.pdf": pdf(*pages), "b.tif": tiff(Image.fromarray(grain))})
    assert (run(tmp_path, no_check=no_check), sorted(run.asked)) == (0, [2, 3, 4])
    assert (tmp_path / "a.md").read_text().startswith("<!-- page 1 -->\n\n<!-- blank -->\n")
    assert read(tmp_path / "b.md") == "<!-- blank -->\n"


def test_markdown_that_exists_is_kept_without_force(run, tmp_path):
    write(tmp_path, {"a.pdf": THREE, "a.md": b"mine"})
    assert (run(tmp_path), run.engine.info, (tmp_path / "a.md").read_text()) == (0, None, "mine")
    assert "1 file had Markdown already; --force" in run.err
    assert (run(tmp_path, force=True, prompt="Read."), run.prompt) == (0, "Read.")
    assert "<!-- page 3 -->" in (tmp_path / "a.md").read_text()
    assert listing(tmp_path) == ["a.md", "a.pdf"]


def test_what_fails_is_marked_and_the_rest_goes_on(run, tmp_path):
    five = slow(map(drawing, range(4)))
    write(
        tmp_path, {"a.pdf": five, "cut.pdf": THREE[:99], "word.pdf": b"PK\x03\x04", "z.png": png(1)}
    )
    run.steer = {2: {"regex": r"Read\.( and on)+!", "logit_bias": {0: -100}}}
    run.steer[3] = {"regex": "Half of it", "max_tokens": 4}
    assert run(tmp_path, settings={"page_timeout": 2, "mm_processor_kwargs": {}}) == 3
    causes = [
        "page 2 failed: the model began to repeat itself",
        "page 3 failed: it was cut off after 4 tokens",
        "page 5 failed: reading the PDF takes more than 2 seconds (page_timeout)",
    ]
    text = read(tmp_path / "a.md")
    assert re.findall("<!-- foveal: (.*) -->", text) == causes
    assert re.search(r"Read\. and on[ andon]{,7}\n", text)
    assert f"Half\n\n<!-- foveal: {causes[1]} -->\n\n<!-- page 4 -->" in text
    said = [cause.replace("page_timeout", "FOVEAL_PAGE_TIMEOUT") for cause in causes]
    assert all(f"a.pdf: {cause}\n" in run.err for cause in said)
    assert "cut.pdf: the PDF is truncated" in run.err
    assert "word.pdf: expected a PDF or an image, but the file is a ZIP" in run.err
    assert run.err.endswith("3 pages converted in 2 files, 3 pages failed, 2 files failed.\n")
    assert [name for name in listing(tmp_path) if name.endswith(".md")] == ["a.md", "z.md"]


def test_a_folder_that_cannot_be_read_stops_no_other(run, tmp_path, monkeypatch):
    def scandir(path, real=os.scandir):  # permissions would not stop root
        if str(path).endswith("lost+found"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    write(tmp_path, {"lost+found/a.pdf": b"", "z/b.tif": tiff(Image.new("1", (8, 8)))})
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        assert run(tmp_path) == 3
    assert "lost+found: cannot read the folder: Permission denied\n" in run.err
    assert run.err.endswith("1 page converted in 1 file, 1 folder failed.\n")


def test_only_the_pages_that_failed_are_read_again(run, tmp_path):
    write(tmp_path, {"a.pdf": THREE})
    run.steer = {2: {"max_tokens": 1, "ignore_eos": True}}
    assert run(tmp_path) == 3
    run.steer = {}
    assert (run(tmp_path), run.asked) == (3, [])
    assert "a.pdf: page 2 failed: it was cut off after 1 tokens (in an earlier run)" in run.err
    assert (run(tmp_path, force=True), run.asked) == (0, [2])
    assert listing(tmp_path) == ["a.md", "a.pdf"]


def test_a_dead_engine_leaves_no_file_and_a_changed_source_starts_anew(run, tmp_path, monkeypatch):
    write(tmp_path, {"a.pdf": THREE, "b.pdf": THREE})
    execute = CpuRunner.execute

    def die_at(count):
        def dying(self, step):
            if len(run.asked) == count:
                raise RuntimeError("the device is gone")
            return execute(self, step)

        monkeypatch.setattr(CpuRunner, "execute", dying)

    die_at(6)
    with pytest.raises(EngineDeadError):
        run(tmp_path, force=True, settings={"max_num_seqs": 1})
    assert not (tmp_path / "b.md").exists()
    die_at(None)
    write(tmp_path, {"b.pdf": pdf(drawing(4), drawing(5))})
    assert (run(tmp_path, force=True), sorted(run.asked)) == (0, [1, 2])
    assert listing(tmp_path) == ["a.md", "a.pdf", "b.md", "b.pdf"]


def test_a_killed_run_resumes(run, tiny_vlm, tmp_path):
    write(tmp_path, {"a.pdf": slow(map(drawing, range(3)))})
    command = [
        sys.executable,
        "-m",
        "tests.frontends.commands.convert.steered",
        "convert",
        "--no-check",
    ]
    command += ["--model", tiny_vlm, tmp_path / "a.pdf", "--page-timeout", "100"]
    command += ["--mm-processor-kwargs", json.dumps(SMALL)]
    with subprocess.Popen(command) as process:
        drafts = lambda: [path.read_text() for path in tmp_path.glob(".*")]  # noqa: E731
        while "".join(drafts()).count("markdown") < 3:
            assert process.poll() is None
            time.sleep(0.02)
        settings = {"page_timeout": 0.2}
        assert run(tmp_path, settings=settings) == 3
        assert "another run is writing" in run.err
        workers = renderers(psutil.Process(process.pid))
        process.kill()
    assert workers and not psutil.wait_procs(workers, 20)[1]
    [draft] = tmp_path.glob(".*")
    assert listing(tmp_path) == [draft.name, "a.pdf"]
    draft.write_bytes(draft.read_bytes() + b'\n{"key":"\xc3')
    run(tmp_path, settings=settings)
    assert (run.asked, "(3 by an earlier run), 1 page failed" in run.err) == ([], True)
    assert len(re.findall(f"^{PATTERN}$", (tmp_path / "a.md").read_text(), re.M)) == 3


def test_a_file_that_appears_meanwhile_is_not_overwritten(tmp_path):
    target = tmp_path / "a.md"
    target.write_text("theirs")
    for replaces, cause in [(None, "appeared meanwhile"), ("another hash", "changed meanwhile")]:
        destination = Destination(tmp_path, target, tmp_path / "part", None, replaces)
        with pytest.raises(OSError, match=cause):
            write_atomically(destination, b"ours", force=False)
    assert (target.read_text(), listing(tmp_path)) == ("theirs", ["a.md"])


def test_the_longest_name_can_be_converted(run, tmp_path):
    write(tmp_path, {"long" * 62 + ".png": png(1)})
    assert run(tmp_path) == 0


def test_no_two_files_get_one_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, dict.fromkeys(["x/a.pdf", "x/a.png", "x/v1.2.pdf", "y/a.pdf", "y/odd.md"], b""))

    def targets(*given, output=None):
        return sorted(map(str, sources_by_target([*map(Path, given)], output, ".md", print, print)))

    assert targets("x", "y/odd.md") == ["x/a.pdf.md", "x/a.png.md", "x/v1.2.md", "y/odd.md.md"]
    assert (targets("x/a.pdf"), targets("x/a.png")) == (["x/a.md"], ["x/a.png.md"])
    write(tmp_path, dict.fromkeys(["z/B.pdf", "z/b.tif"], b""))
    assert targets("z") == ["z/B.pdf.md", "z/b.tif.md"]
    assert targets("y", output=Path("b.md")) == ["b.md"]
    (tmp_path / "empty").mkdir()
    for given, output, cause in [
        (["x", "y"], "out", "would both become out/a.pdf.md"),
        (["x"], "b.md", "give a folder"),
        (["y/odd.md"], "y/odd.md", "give a folder"),
        (["x", "z.pdf"], "out", "z.pdf: no such file"),
        (["empty"], "out", "there is no PDF"),
    ]:
        with pytest.raises(StartupError, match=cause):
            targets(*given, output=Path(output))


def test_a_fence_around_the_whole_reply_is_taken_off_and_an_empty_reply_fails(run, tmp_path):
    write(tmp_path, {"a.pdf": pdf(drawing(1), drawing(2))})
    run.steer = {1: {"regex": "```markdown\n# Title\n```py\nx\n```\n```\n"}, 2: {"regex": " "}}
    assert run(tmp_path) == 3
    assert read(tmp_path / "a.md") == (
        "<!-- page 1 -->\n\n# Title\n```py\nx\n```\n\n"
        "<!-- page 2 -->\n\n<!-- foveal: page 2 failed: the model wrote nothing -->\n"
    )


def test_a_loop_is_trimmed_to_one_round_even_if_it_has_no_text():
    assert _trim_loop("Start. " + "Round and round. " * 30) == "Start. Round and round. "
    assert _trim_loop("") == ""


def test_a_model_that_would_think_is_told_not_to(run, tiny_vlm, tmp_path):
    write(tmp_path, {"a.png": png(1)})
    template = (tiny_vlm / "chat_template.jinja").read_text() + "{{ '<think>\\n' }}"
    assert run(tmp_path, max_tokens=20, settings={"chat_template": template}) == 0
    assert run.engine.info.thinks
    assert re.fullmatch(PATTERN, read(tmp_path / "a.md").strip())


def test_a_model_without_eyes_is_refused_before_any_file_is_written(run, tiny_llm, tmp_path):
    write(tmp_path, {"a.png": png(1)})
    with pytest.raises(StartupError, match="takes no images"):
        run(tmp_path, settings={"model": tiny_llm, "mm_processor_kwargs": {}})
    assert listing(tmp_path) == ["a.png"]
