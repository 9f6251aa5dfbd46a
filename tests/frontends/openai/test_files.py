"""Tests `/v1/files`, and `file_id` on the routes that take files."""

import io
import resource
import socket

import numpy as np
import openai
import pytest

from bench.harness.inputs import draw_image, user
from bench.harness.server import Server, foveal, hypercorn
from tests.frontends.anthropic.test_messages import connect as connect_anthropic
from tests.frontends.openai.sdk import connect
from tests.frontends.wire import PATH, body
from tests.media.documents import drawing, pdf
from tests.media.samples import data_uri, make_audio, make_video, with_sound_track

PDF = pdf(drawing(1), drawing(2))
MP4_START = b"\0\0\0\x18ftypmp42"
OPTIONS = {"model": "tiny", "max_output_tokens": 4, "temperature": 0}


def png(seed=0):
    draw_image(seed, 96, 64).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def upload(server, data, **headers):
    return server.http.post("/v1/files", files={"file": ("a", data)}, headers=headers)


def stored_paths(folder):
    return list(folder.rglob("file-*"))


def test_a_file_is_listed_downloaded_and_deleted(server):
    with connect(server) as client:
        files = [
            client.files.create(file=(f"größe {n}.png", png(n)), purpose="vision") for n in range(3)
        ]
        assert (files[0].filename, files[0].bytes) == ("größe 0.png", len(png()))
        assert list(client.files.list(purpose="vision", limit=2)) == files[::-1]
        assert client.files.retrieve(files[1].id) == files[1]
        assert client.files.content(files[1].id).read() == png(1)
        for file in files:
            assert client.files.delete(file.id).deleted
        with pytest.raises(openai.NotFoundError):
            client.files.retrieve(files[0].id)
        with pytest.raises(
            openai.NotFoundError, match=r"input\[0\]\.content\[0\]: there is no file"
        ):
            client.responses.create(
                input=user({"type": "input_image", "file_id": files[0].id}), **OPTIONS
            )


@pytest.mark.parametrize("data", [png(), PDF], ids=["image", "pdf"])
def test_an_id_gives_the_reply_that_the_content_does(server, data):
    file_id = upload(server, data).json()["id"]

    def post(path, request):
        response = server.http.post(path, json=request)
        assert response.status_code == 200, response.text
        return response

    def replies(file, source):
        part = {"type": "file", "file": file, "detail": "low", "pages": "1"}
        block = {"type": "document", "source": source, "detail": "low"}
        return [
            post(PATH, body([part])).json()["choices"],
            post(
                "/v1/responses", {"input": user({"type": "input_file", **file}), **OPTIONS}
            ).json()["usage"]["total_tokens"],
            post(
                "/v1/messages", {"messages": user(block), "max_tokens": 4, "temperature": 0}
            ).json()["content"],
            post("/tokenize", body([part])).json(),
            len(post("/v1/media/encode", {"input": part}).content),
        ]

    inline = replies({"file_data": data_uri(data)}, {"type": "url", "url": data_uri(data)})
    assert replies({"file_id": file_id}, {"type": "file", "file_id": file_id}) == inline


@pytest.mark.parametrize(("format", "codec"), [("mp4", "aac"), ("webm", "libopus")])
def test_a_container_without_a_video_track_is_audio(server, format, codec):
    def stored_type(data):
        return upload(server, data, **{"anthropic-version": "2023-06-01"}).json()["mime_type"]

    assert stored_type(make_audio(format=format, codec=codec, rate=48000)) == "audio/*"
    talkie = with_sound_track(make_video(10, size=(640, 480)), np.zeros(16000, np.float32))
    assert stored_type(talkie) == "video/*"


def test_anthropics_client_gets_its_own_objects(server):
    with connect_anthropic(server) as client:
        file = client.beta.files.upload(file=("a.pdf", PDF, "application/pdf"))
        assert (file.mime_type, file.size_bytes) == ("application/pdf", len(PDF))
        assert client.beta.files.retrieve_metadata(file.id) == file
        assert file in list(client.beta.files.list())
        assert client.beta.files.delete(file.id).type == "file_deleted"


def test_both_clients_page_through_files_that_they_delete_meanwhile(server):
    with connect(server) as client, connect_anthropic(server) as anthropic_client:
        for files in (client.files, anthropic_client.files):
            ids = [upload(server, PDF).json()["id"] for _ in range(5)]
            chosen = anthropic_client.files.list(ids=[ids[1], "file-none"])
            assert [file.id for file in chosen] == [ids[1]]
            deleted = [files.delete(file.id).id for file in files.list(limit=2) if file.id in ids]
            assert deleted == ids[::-1]


def test_an_expired_file_does_not_count_against_the_quota(tiny_vlm):
    with Server(hypercorn(), {"model": tiny_vlm, "file_store_bytes": len(PDF)}) as server:
        http = server.wait_until_ready().http
        http.post("/v1/files", files={"file": PDF}, data={"expires_after[seconds]": "1"})
        server.wait_until(lambda: not http.get("/v1/files").json()["data"])
        assert upload(server, PDF).status_code == 200


@pytest.mark.parametrize(
    "data",
    [
        b"RF64\xff\xff\xff\xffWAVEds64",
        bytes(417) + b"\xff\xfb\x90\x00",
        ((b"G\x01\x00\x10" + b"\xff" * 184) * 20)[100:],
    ],
    ids=["a WAV of over 4 GB", "a padded MP3", "an MPEG-TS that starts in mid-packet"],
)
def test_a_recording_with_an_unusual_start_is_stored(server, data):
    assert upload(server, data).status_code == 200


@pytest.mark.parametrize(
    ("request_fields", "cause"),
    [
        ({"files": {"file": ("a.jsonl", b'{"a": 1}')}}, "the file is a JSON document"),
        ({"files": {"file": ("a", b"")}}, "the file is empty"),
        ({"files": {"data": ("a", b"x")}}, "file: this field is required"),
        ({"files": [("file", ("a", PDF)), ("file", ("b", PDF))]}, "only one"),
        ({"files": {"file": ("a", PDF)}, "data": {"purpose": "a" * 70_000}}, "beside its file"),
        ({"json": {"file": "a"}}, "multipart/form-data"),
        (
            {"content": b"junk", "headers": {"content-type": "multipart/form-data; boundary=b"}},
            "the form ends too soon",
        ),
    ],
)
def test_a_wrong_upload_names_its_cause(server, request_fields, cause):
    response = server.http.post("/v1/files", **request_fields)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize("worker", ["asyncio", "trio"])
def test_a_large_upload_streams_and_a_failed_one_leaves_nothing(tiny_vlm, tmp_path, worker):
    settings = {"model": tiny_vlm, "file_store_dir": tmp_path, "file_store_bytes": "200MiB"}
    with Server(hypercorn(worker), settings) as server:
        process = server.wait_until_ready().worker()
        with socket.create_connection(("127.0.0.1", server.port)) as client:
            client.sendall(
                b"POST /v1/files HTTP/1.1\r\nhost: a\r\ncontent-length: 9000000\r\n"
                b"content-type: multipart/form-data; boundary=b\r\n\r\n"
                b'--b\r\ncontent-disposition: form-data; name="file"\r\n\r\n'
                + MP4_START
                + bytes(3 << 20)
            )
            server.wait_until(lambda: stored_paths(tmp_path))
        server.wait_until(lambda: not stored_paths(tmp_path))

        # The system then refuses a write as it would on a full disk.
        limits = process.rlimit(resource.RLIMIT_FSIZE)
        process.rlimit(resource.RLIMIT_FSIZE, (2 << 20, limits[1]))
        refusal = upload(server, MP4_START + bytes(5 << 20))
        assert (refusal.status_code, stored_paths(tmp_path)) == (507, [])
        assert "cannot store the file" in refusal.json()["error"]["message"]
        process.rlimit(resource.RLIMIT_FSIZE, limits)

        resident_bytes = process.memory_info().rss
        assert upload(server, MP4_START + bytes(199 << 20)).status_code == 200
        assert process.memory_info().rss - resident_bytes < 40 << 20
        refusal = upload(server, MP4_START + bytes(2 << 20))
        assert refusal.status_code == 413
        assert "file_store_bytes" in refusal.json()["error"]["message"]
        assert len(stored_paths(tmp_path)) == 2


def test_files_in_a_folder_outlast_the_server_and_stay_with_their_key(tiny_vlm, tmp_path):
    settings = {"model": tiny_vlm, "file_store_dir": tmp_path}
    with Server([*foveal(), str(tiny_vlm), "--api-key", "a", "b"], settings) as server:
        file = upload(server.wait_until_ready(), PDF, authorization="Bearer a").json()
    [path, _] = sorted(stored_paths(tmp_path))
    path.with_name("file-halfwritten").write_bytes(b"x")
    with Server([*foveal(), str(tiny_vlm), "--api-key", "b", "a"], settings) as server:
        server.wait_until_ready()
        listed = [
            server.http.get("/v1/files", headers={"x-api-key": key, "authorization": ""}).json()
            for key in "ab"
        ]
    assert [page["data"] for page in listed] == [[file], []]
    assert len(stored_paths(tmp_path)) == 2


def test_other_files_are_removed_at_exit(tiny_vlm, tmp_path, monkeypatch, cold):
    (tmp_path / "foveal-files-killed" / "key").mkdir(parents=True)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with Server(hypercorn(), {"model": tiny_vlm}) as server:
        assert upload(server.wait_until_ready(), PDF).status_code == 200
        assert len(stored_paths(tmp_path)) == 2
        server.process.terminate()
        server.process.wait(60)
    assert not list(tmp_path.glob("foveal-files-*"))
