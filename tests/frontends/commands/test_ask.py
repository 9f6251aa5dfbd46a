"""`foveal ask`, and the command's help."""

import base64
import subprocess
import sys

import anyio
import pytest

from bench.checkpoints import tiny
from bench.harness.inputs import draw_image, user, video_uri
from engine import Engine, InvalidRequestError, SamplingParams, Settings
from frontends._commands.ask import ask
from tests.engine.oracle import oracle
from tests.media.documents import drawing, pdf


def foveal(*words, flags=()):
    command = [sys.executable, *flags, "-m", "frontends.cli", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_only_the_answer_goes_to_standard_output(tiny_vlm, tmp_path):
    image = draw_image(1, 128, 96)
    image.save(tmp_path / "a photo.png")
    options = ["--model", tiny_vlm, "--detail", "low", "--max-tokens", 12]
    done = foveal("ask", tmp_path / "a photo.png", *options, "What?")
    chat = user({"type": "image", "image": image}, "What?")
    _, tokens, _ = oracle(tiny_vlm).greedy(chat, 12, do_image_splitting=False)
    expected = oracle(tiny_vlm).tokenizer.decode(tokens, skip_special_tokens=True)
    assert (done.returncode, done.stdout) == (0, expected.lstrip().replace("\r", "\n") + "\n")
    assert done.stderr == "(cut off after 12 tokens)\n"


def test_a_thought_goes_to_standard_error(tiny_llm, capsys):
    engine = Engine(tiny_llm, chat_template=tiny.CHATML + "<think>")
    anyio.run(ask, engine, [], "What?", "auto", SamplingParams(regex="Hm</think>Red"))
    assert capsys.readouterr() == ("Red\n", "Hm\n\n")


def test_videos_documents_and_urls_are_read_and_a_bad_file_is_named(tiny_vlm, tmp_path, origin):
    clip = base64.b64decode(video_uri(1).partition(",")[2])
    (tmp_path / "CLIP.MP4").write_bytes(clip)
    good, bad = str(tmp_path / "CLIP.MP4"), origin.serve(b"%PDF-1.7")

    def run(*media, pages=None):
        engine = Engine(tiny_vlm, allowed_media_domains="127.0.0.1")
        anyio.run(ask, engine, media, "What?", "auto", SamplingParams(max_tokens=1), pages)
        return engine.stats().encoder_tiles_total

    assert run(good) > 1
    with pytest.raises(InvalidRequestError, match=f"^{bad}: the PDF is truncated"):
        run(good, bad)
    (tmp_path / "a.pdf").write_bytes(pdf(*map(drawing, (1, 2, 3))))
    (tmp_path / "2.pdf").write_bytes(pdf(drawing(2)))
    draw_image(1, 64, 48).save(photo := str(tmp_path / "b.png"))
    assert run(str(tmp_path / "a.pdf"), photo, pages="2") == run(str(tmp_path / "2.pdf"), photo)
    with pytest.raises(InvalidRequestError, match=r"^--pages: must be like"):
        run(bad, pages="x")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["missing.jpg", "What?"], "missing.jpg: no such file"),
        ([__file__], "put a question after it"),
        (["What?", "--max-tokens", "0"], "--max-tokens: "),
    ],
)
def test_a_mistake_gets_one_line_before_any_model_loads(tmp_path, words, cause):
    done = foveal("ask", *words, "--model", tmp_path)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (1, "", 1)
    assert cause in done.stderr


def test_help_shows_every_setting_without_importing_torch():
    done = foveal("serve", "--help", flags=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "engine" in imported
    assert not imported & {"torch", "transformers"}
    text = " ".join(done.stdout.split())
    for name in Settings.descriptions():
        assert f"--{name.replace('_', '-')}" in text
    for shown in ("--max-body-bytes SIZE", "(default: 128MiB)", "--threads N", "--dtype {auto,"):
        assert shown in text
