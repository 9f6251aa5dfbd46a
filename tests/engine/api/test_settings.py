import os
from pathlib import Path

import pytest

from engine import Engine, Settings, StartupError
from engine._runtime.pools import usable_cores


def test_a_keyword_beats_a_variable_which_beats_the_default(monkeypatch):
    monkeypatch.setenv("FOVEAL_MAX_NUM_SEQS", "3")
    monkeypatch.setenv("FOVEAL_MAX_REQUESTS", "4")
    settings = Engine(Path("folder"), max_requests=5).settings
    assert (settings.max_num_seqs, settings.max_requests, settings.max_redirects) == (3, 5, 5)
    assert settings.model == "folder"


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("allowed_media_domains", "a.example, b.example", ("a.example", "b.example")),
        ("limit_mm_per_prompt", '{"image": 2}', {"image": 2}),
        ("limit_mm_per_prompt", "image=2,video=0", {"image": 2, "video": 0}),
        ("kv_cache_memory_bytes", "1.5GiB", 3 << 29),
        ("kv_cache_memory_bytes", "2M", 2_000_000),
        ("enable_prefix_caching", "False", False),
        ("jpeg_draft", "0", False),
        ("request_timeout", "2.5", 2.5),
        ("allowed_origins", '["https://a.example", "null"]', ("https://a.example", "null")),
        ("allowed_origins", "http://[::1]:3000/", ("http://[::1]:3000/",)),
        ("allowed_media_domains", "[::1]", ("[::1]",)),
        ("max_num_batched_tokens", "25.6k", 25_600),
        ("api_key", "1234", "1234"),
        ("api_key", "null", "null"),
    ],
)
def test_values_as_people_type_them(name, text, value):
    assert getattr(Settings.resolve(**{name: text}), name) == value


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_num_seqs", "many"),
        ("max_num_seqs", 0),
        ("device", "tpu"),
        ("limit_mm_per_prompt", "{oops"),
        ("limit_mm_per_prompt", "smell=1"),
        ("allowed_local_media_path", "/no/such/folder"),
        ("device", "cuda:one"),
        ("allowed_origins", "app.example"),
        ("allowed_origins", "https://app.example/chat"),
        ("allowed_origins", "https://*.example"),
        ("allowed_origins", "['*']"),
        ("max_seqs", 1),
    ],
)
def test_a_wrong_value_gets_one_line_that_names_the_setting(name, value):
    with pytest.raises(StartupError, match=rf"\A{name}: .*\Z"):
        Engine(**{name: value})


def test_the_api_key_is_not_shown():
    assert "secret" not in repr(Settings.resolve(api_key="secret"))


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"fs/cgroup/cpu.max": "250000 100000"}, 3),
        ({"fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "fs/cgroup/cpu/cpu.cfs_period_us": "10"}, 8),
        ({"fs/cgroup/cpu/cpu.cfs_quota_us": "20", "fs/cgroup/cpu/cpu.cfs_period_us": "10"}, 2),
        ({f"devices/system/cpu/cpu{n}/topology/thread_siblings_list": n % 4 for n in range(8)}, 4),
    ],
)
def test_threads_follow_the_cores_that_can_be_used(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(tmp_path) == cores


def test_vllms_key_is_used_unless_there_is_another(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    monkeypatch.setenv("FOVEAL_API_KEY", "")
    assert Settings.resolve().api_key == "theirs"
    monkeypatch.setenv("FOVEAL_API_KEY", '["a","b"]')
    assert Settings.resolve().api_key == '["a","b"]'


def test_an_unknown_variable_gets_a_warning_with_the_nearest_name(monkeypatch, caplog):
    monkeypatch.setenv("FOVEAL_APIKEY", "secret")
    for name in ("SERVICE_HOST", "PORT", "PORT_8000_TCP_ADDR", "API_SERVICE_PORT_HTTP"):
        monkeypatch.setenv(f"FOVEAL_{name}", "tcp://127.0.0.1:8000")
    Settings.resolve()
    assert caplog.messages == [
        "FOVEAL_APIKEY is no setting, and is ignored. Did you mean FOVEAL_API_KEY?"
    ]
