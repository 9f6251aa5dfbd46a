"""What a start imports, and what it does meanwhile."""

import gc
import json
import os
import shutil
import subprocess
import sys
import threading

import pytest

from engine import Settings
from engine._runner.importing import importing

START = """
import gc, json, sys, anyio, frontends.cli
from engine import Engine

def between():
    return "torch" in sys.modules and "engine._models.families.family" not in sys.modules

async def main():
    async with Engine(sys.argv[1]):
        print(json.dumps([collections, gc.isenabled(), list(sys.modules)]))

collections = []
gc.callbacks.append(lambda *_: between() and collections.append(1))
anyio.run(main)
"""
UNNEEDED = (
    *("engine._models.general", "engine._ops.cuda.device", "engine._runner.ranks.leader"),
    *("docling_core", "grpc", "transformers.generation.utils"),
    *("transformers.models.idefics3.modeling", "transformers.models.smolvlm.modeling"),
    "transformers.models.llama.modeling",
)


def test_a_start_imports_only_its_own_family_and_collects_no_garbage_meanwhile(tiny_vlm):
    printed = subprocess.check_output([sys.executable, "-c", START, tiny_vlm])
    collections, collects_again, modules = json.loads(printed)
    assert (collections, collects_again) == ([], True)
    assert [name for name in modules if name.startswith(UNNEEDED)] == []
    families = {name.split(".")[-1] for name in modules if "_models.families." in name}
    assert families == {
        "encoder",
        "family",
        "llama",
        "processors",
        "qwen_experts",
        "smolvlm",
        "square_tiles",
    }


def test_the_collector_is_left_as_the_program_had_it(tmp_path):
    settings = Settings(model=str(tmp_path))
    with pytest.raises(ImportError), importing(settings):
        raise ImportError
    assert gc.isenabled()
    try:
        gc.freeze()
        with importing(settings):
            imported = [[] for _ in range(100_000)]
        assert imported and gc.get_freeze_count()
        gc.disable()
        with importing(settings):
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_a_later_start_does_not_walk_the_frozen_objects(tmp_path, monkeypatch):
    monkeypatch.setattr("gc.get_freeze_count", lambda: pytest.fail("they were counted"))
    gc.collect(0)
    with importing(Settings(model=str(tmp_path))):
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="others send files only to sockets")
@pytest.mark.parametrize("by_name", [False, True])
def test_the_weights_are_read_meanwhile(tiny_vlm, tmp_path, monkeypatch, by_name):
    cached = tmp_path / "models--org--name"
    folder = shutil.copytree(tiny_vlm, cached / "snapshots" / "abc")
    (cached / "refs").mkdir()
    (cached / "refs" / "v2").write_text("abc")
    size = (folder / "model.safetensors").stat().st_size
    counts, whole, sendfile = [], threading.Event(), os.sendfile

    def counted(*given):
        counts.append(sendfile(*given))
        if sum(counts) == size:
            whole.set()

    monkeypatch.setattr("os.sendfile", counted)
    monkeypatch.setattr("engine._runner.importing._CHUNK_BYTES", size // 3)
    model = "org/name" if by_name else str(folder)
    with importing(Settings(model=model, revision="v2", download_dir=str(tmp_path))):
        assert whole.wait(30)


def test_the_reading_ends_with_the_imports(tmp_path, monkeypatch):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(1 << 30)
    calls, begun = [], threading.Event()
    monkeypatch.setattr("os.sendfile", lambda *_: (calls.append(1), begun.set(), os.sched_yield()))
    monkeypatch.setattr("engine._runner.importing._CHUNK_BYTES", 64)
    threads = set(threading.enumerate())
    with importing(Settings(model=str(tmp_path))):
        assert begun.wait(30)
    assert set(threading.enumerate()) <= threads
    assert len(calls) < 1 << 24
