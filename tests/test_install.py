"""What a user installs: a wheel built from the sdist, run outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bench.inputs import picture

ROOT = Path(__file__).parent.parent
ASK = """import sys, anyio, engine
async def main():
    async with engine.Engine(sys.argv[1]) as it:
        print(engine.__file__, it.info.kernels)
anyio.run(main)
from frontends.cli import main
sys.argv = ["foveal", "ask", "--model", sys.argv[1], "--max-tokens", "5", "a.png", "What?"]
main()"""


def run(*command, cwd, **variables):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    source = tmp_path_factory.mktemp("sdist") / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build"))
    build = "from setuptools.build_meta import build_sdist; build_sdist('..')"
    run(sys.executable, "-c", build, cwd=source)
    return next(source.parent.glob("*.tar.gz"))


@pytest.mark.parametrize("compiler", [True, False])
def test_an_install_answers_about_an_image(sdist, tiny_vlm, tmp_path, compiler):
    pip, site = (sys.executable, "-m", "pip"), tmp_path / "site"
    alone = ("--no-deps", "--no-index", "--no-cache-dir", "--no-build-isolation")
    run(*pip, "wheel", *alone, sdist, cwd=tmp_path, **{} if compiler else {"CC": "false"})
    run(*pip, "install", *alone, "--target", site, *tmp_path.glob("*.whl"), cwd=tmp_path)
    for path in (*ROOT.glob("frontends/**/page.*"), *ROOT.glob("frontends/**/*.proto")):
        assert (site / path.relative_to(ROOT)).exists()
    assert (site / "bin" / "foveal").exists()
    picture(0, 64, 48).save(tmp_path / "a.png")
    done = run(sys.executable, "-c", ASK, tiny_vlm, cwd=tmp_path, PYTHONPATH=str(site))
    first, answer = done.stdout.split("\n", 1)
    assert first.startswith(str(site))
    assert answer.strip()
    assert first.endswith(" torch") == ("slower torch ops" in done.stderr) == (not compiler)
