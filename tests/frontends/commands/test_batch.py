"""`foveal batch`."""

import fcntl
import json
import os
import shutil
import signal
import sys
from base64 import b64encode
from pathlib import Path

import anyio
import pytest

from bench.checkpoints import quantised_copies
from bench.harness.inputs import data_uri, draw_image, image_part
from bench.harness.server import Server, foveal
from engine import Engine, EngineDeadError, Settings, StartupError
from engine._runner.cpu import CpuRunner
from frontends import cli
from frontends._commands.batch.lines import read_lines
from frontends._commands.batch.run import run_batch
from frontends._commands.batch.stamps import ModelFiles
from tests.frontends.faulty import SLOW
from tests.frontends.wire import PATH, body
from tests.media.documents import drawing, pdf
from tests.media.samples import make_image

DEFAULTS = Settings()


def line(custom_id, request=None, url=PATH):
    fields = {"custom_id": custom_id, "method": "POST", "url": url, "body": request or body("Ça?")}
    return json.dumps(fields, ensure_ascii=False)


class Files:
    def __init__(self, folder, model):
        self.source, self.output = folder / "in.jsonl", folder / "in.results.jsonl"
        self.model = model

    def write(self, *lines):
        self.source.write_text("\n".join(lines) + "\n", "utf-8")

    def run(self, **settings):
        anyio.run(run_batch, Engine(self.model, **settings), self.source, self.output)
        return self.results()

    def results(self):
        return [json.loads(text) for text in self.output.read_bytes().splitlines()]


@pytest.fixture
def files(tmp_path, tiny_vlm):
    return Files(tmp_path, tiny_vlm)


def test_each_route_gives_what_the_server_gives(files, server):
    page = {"type": "file", "file": {"file_data": b64encode(pdf(drawing(1))).decode()}}
    requests = {
        PATH: body([image_part(data_uri(draw_image(51, 64, 48))), page], n=2),
        "/v1/completions": {"prompt": "Hi", "temperature": 0},
        "/v1/responses": {"input": "Hi", "temperature": 0, "max_output_tokens": 4},
        "/v1/embeddings": {"input": ["a", "b", "c"], "dimensions": 4},
        "/v1/rerank": {"query": "a", "documents": ["b", {"content": [page]}]},
    }
    files.write(*(line(url, request, url) for url, request in requests.items()))
    results = files.run(max_requests=2)  # fewer than the choices, which must wait their turn
    assert sorted(result["custom_id"] for result in results) == sorted(requests)
    for result in results:
        url, reply = result["custom_id"], result["response"]["body"]
        served = server.http.post(url, json=requests[url]).json()
        assert (result["response"]["status_code"], result["error"]) == (200, None)
        for key in ("choices", "data", "results"):
            assert reply.get(key) == served.get(key)
        assert reply["usage"]["total_tokens"] == served["usage"]["total_tokens"]


def test_a_result_says_what_was_scaled_down_or_ignored(files):
    parts = [image_part(data_uri(draw_image(1, 128, 96)), "high")] * 40
    form = {"type": "json_object", "schema": {"type": "array", "uniqueItems": True}}
    files.write(line("large", body(parts, response_format=form, user="me")), line("plain"))
    files.source.write_text(files.source.read_text("utf-8").replace("{", '{"tag": 1, ', 1), "utf-8")
    responses = {result["custom_id"]: result["response"] for result in files.run()}
    assert "notices" not in responses["plain"]
    notices = responses["large"]["notices"]
    assert [entry.partition("=")[0] for entry in notices["x-scaled-media"]] == [
        f"messages[0].content[{number}]" for number in range(40)
    ]
    assert notices["x-ignored-fields"] == ["line.tag", "user", "response_format.schema.uniqueItems"]
    assert len(files.run()) == 2  # Such results resume like any other.


def test_failures_can_be_retried_and_an_edit_undone(files):
    first, second = line("a", body(model="m")), line("a", body("Other"))
    files.write("torn", first)
    assert len(files.run()) == 2
    files.write("", "", "torn", first)
    assert len(files.run()) == 2
    files.write(first)
    anyio.run(
        run_batch, Engine(files.model, served_model_name="m"), files.source, files.output, True
    )
    answer = files.results()[-1]["response"]["body"]["choices"]
    for text in (second, first):
        files.write(text)
        results = files.run(served_model_name="m")
    assert (len(results), results[-1]["response"]["body"]["choices"]) == (5, answer)


def test_a_bad_line_is_reported_once_and_the_rest_go_on(files, capsys, monkeypatch):
    files.write(
        '{"custom_id": "torn',
        "",
        line("good"),
        line("good"),
        line("route", url="/v1/moderations"),
        line(7),
        line("image", body([image_part("data:,")])),
        line("stream", body(stream=True)),
        line("model", body(model="other")),
        "[" * 100_000,
    )
    results = files.run()
    invalid = {r["error"]["line"]: r["custom_id"] for r in results if r["error"]}
    assert invalid == {1: None, 4: None, 5: "route", 6: None, 10: None}
    statuses = {r["custom_id"]: r["response"]["status_code"] for r in results if r["response"]}
    assert statuses == {"good": 200, "image": 400, "stream": 400, "model": 404}
    said = capsys.readouterr().err
    assert "line 4: custom_id: line 3 already has 'good'" in said
    assert "line 7: messages[0].content[0]: " in said
    assert "1 answered, 8 failed" in said

    monkeypatch.delattr(Engine, "__aenter__")  # with nothing left to do, no model is loaded
    assert files.run() == results


def test_a_line_has_the_limits_of_a_body(files):
    lines = [
        line("a", body("x" * 3 * 2**20)),
        line("b", body("é" * 600)),
        line("c", body([{}] * 99)),
    ]
    files.write(*lines, line("d"))
    *refused, good = files.run(max_body_bytes=1000, max_json_elements=100)
    errors = [(each["error"]["line"], each["error"]["message"]) for each in refused]
    large = "the line is larger than 1,000 bytes (max_body_bytes)"
    assert errors == [(1, large), (2, large), (3, "the JSON has over 100 values")]
    assert (good["custom_id"], good["response"]["status_code"]) == ("d", 200)


def test_no_line_fails_for_the_memory_that_others_hold(files, origin):
    url = origin.serve(make_image() + bytes(12 * 2**20))
    files.write(*(line(name, body([image_part(url)])) for name in "abcd"))
    results = files.run(media_memory_bytes="32MiB", allowed_media_domains="127.0.0.1")
    assert [result["response"]["status_code"] for result in results] == [200] * 4
    assert len(origin.requests) > 4  # some were turned away at first


def test_a_line_that_was_corrected_is_run_again(files):
    files.write(line("a"), line("b", body(temperature=-1)))
    files.run()
    files.write(line("b"), line("a"))
    *_, third = results = files.run()
    assert (len(results), third["custom_id"], third["response"]["status_code"]) == (3, "b", 200)


@pytest.mark.parametrize(
    ("encoding", "ending"),
    [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r"), ("utf-8", " \n\t\n\ufeff")],
)
def test_a_file_is_read_however_it_was_saved(files, encoding, ending):
    lines = [line("a"), line("b", body("one\u2028line"))]
    files.write(*lines)
    expected = [(read.id, read.body, None) for read in read_lines(files.source, DEFAULTS)]
    files.source.write_bytes(ending.join(lines).encode(encoding))
    assert [
        (read.id, read.body, read.problem) for read in read_lines(files.source, DEFAULTS)
    ] == expected
    assert len(expected) == 2


def test_another_encoding_is_not_guessed(files):
    files.source.write_bytes(f"{line('a')}\n{line('b', body())}".encode("cp1252"))
    assert [read.problem for read in read_lines(files.source, DEFAULTS)] == [
        "the line is not in UTF-8",
        None,
    ]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_loses_and_repeats_nothing(files, how):
    slow = line("slow", body(seed=SLOW, max_tokens=1000))  # only in the process that is stopped
    files.write(line("a"), line("b"), slow, line("c"))
    command = [*foveal("tests.frontends.faulty")[:3], "batch", str(files.source)]
    with Server(command, {"model": files.model, "max_num_seqs": 1}) as run:
        run.wait_until(
            lambda: files.output.exists() and files.output.read_bytes().count(b"\n") == 2
        )
        run.process.send_signal(how)
        assert run.process.wait(60) == (130 if how == signal.SIGINT else -how)
        assert "Traceback" not in run.log()
    before = files.results()
    results = files.run()
    assert results[:2] == before
    assert sorted(result["custom_id"] for result in results) == ["a", "b", "c", "slow"]


@pytest.mark.parametrize("kept", [3, 80, -1])
def test_a_result_that_was_half_written_is_made_again(files, kept):
    files.write(line("a"))
    files.run()
    files.output.write_bytes(files.output.read_bytes()[:kept])
    files.write(line("a"), line("b"))
    assert sorted(result["custom_id"] for result in files.run()) == ["a", "b"]


def test_lines_that_a_dead_engine_did_not_answer_are_left_for_the_next_run(files, monkeypatch):
    files.write(line("a"), line("b"))
    monkeypatch.setattr(CpuRunner, "execute", None)
    with pytest.raises(EngineDeadError):
        files.run()
    assert files.results() == []


@pytest.mark.parametrize("content", ["my notes", '{"a": 1}\n'])
def test_no_other_file_is_written_to(files, content):
    files.write(line("a"))
    files.output.write_text(content)
    with pytest.raises(StartupError, match="not a batch result"):
        files.run()
    assert files.output.read_text() == content
    with files.output.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(StartupError, match="another run"):
            files.run()
    files.output = files.source
    with pytest.raises(StartupError, match="a file of their own"):
        files.run()


def test_a_released_result_file_is_resumed(files, tmp_path, capsys):
    """Commit 65fff60 wrote it. Never write it again."""
    shutil.copytree(Path(__file__).with_name("released"), tmp_path, dirs_exist_ok=True)
    earlier = files.results()
    files.write(*files.source.read_text("utf-8").splitlines(), line("new"))
    *kept, new = files.run()
    assert (kept, new["custom_id"]) == (earlier, "new")
    assert "answers of 'tiny' from an earlier release are kept" in capsys.readouterr().err


def test_the_exit_code_tells_of_a_failed_line_even_from_an_earlier_run(files, monkeypatch):
    def exit_code(*lines):
        files.write(*lines)
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        return exit_.value.code

    monkeypatch.setattr(os, "_exit", sys.exit)
    words = ["foveal", "batch", str(files.source), "--model", str(files.model)]
    monkeypatch.setattr(sys, "argv", words)
    refused = line("b", body(temperature=-1))
    assert exit_code(line("a"), refused) == 3
    assert exit_code(line("a"), refused) == 3
    assert exit_code(line("a")) == 0
    assert len(files.results()) == 2


def change_one_weight(folder):
    path = min(folder.glob("*.safetensors"))
    data = bytearray(path.read_bytes())
    data[-4] ^= 1
    path.write_bytes(data)


def test_a_checkpoint_is_known_by_its_contents_and_not_by_its_name(files, tmp_path):
    files.write(line("a"))
    [result] = files.run(served_model_name="m")
    assert result.keys() == {"id", "custom_id", "response", "error"}
    assert result["response"].keys() == {"status_code", "request_id", "body"}

    cached = tmp_path / "hub/models--some--model"
    snapshot = shutil.copytree(files.model, cached / "snapshots" / ("0" * 40))
    files.model = "some/model"
    hub = {"download_dir": tmp_path / "hub", "revision": "0" * 40}
    assert files.run(**hub) == [result]
    files.model = snapshot
    assert files.run() == [result]
    with pytest.raises(StartupError, match="another model"):
        files.run(quantization="int8")

    change_one_weight(snapshot)
    for lines in ([line("a")], [line("b")]):
        files.write(*lines)
        with pytest.raises(StartupError, match=r"another model.* 'm'; choose another --output"):
            files.run(served_model_name="m")
    assert files.results() == [result]


def test_an_adapter_may_be_added_but_not_exchanged(files, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    for seed, folder in enumerate([first, second]):
        quantised_copies.adapter(quantised_copies.read(files.model), folder, 2, seed)
    files.write(line("base"), line("tuned", body(model="tuned")))
    files.run()
    results = files.run(lora_modules={"tuned": first})  # the 404 was another model's
    assert sorted(result["response"]["status_code"] for result in results) == [200, 200, 404]
    assert files.run(lora_modules={"tuned": first, "more": second}) == results
    for settings in ({"lora_modules": {"tuned": second}}, {"served_model_name": "tuned"}):
        with pytest.raises(StartupError, match=r"another model.* 'tuned'"):
            files.run(**settings)


def test_a_stamp_stays_the_same_between_releases(tmp_path):
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (tmp_path / name).write_text(json.dumps({"file": name}))
    stamps = ModelFiles(Settings(model=str(tmp_path))).read_stamps()
    assert stamps.base.request_id("line") == "line-b9ad8161cd26e01d"
