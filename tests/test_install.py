"""What a user installs: a wheel built from the sdist, run outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from bench.harness.inputs import draw_image

ROOT = Path(__file__).parent.parent
ALONE = ("--no-deps", "--no-index", "--no-cache-dir", "--no-build-isolation")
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
    run(*pip, "wheel", *ALONE, sdist, cwd=tmp_path, **{} if compiler else {"CC": "false"})
    run(*pip, "install", *ALONE, "--target", site, *tmp_path.glob("*.whl"), cwd=tmp_path)
    for path in (*ROOT.glob("frontends/_playground/*.*"), *ROOT.glob("frontends/**/*.proto")):
        assert (site / path.relative_to(ROOT)).exists()
    assert (site / "bin" / "foveal").exists()
    draw_image(0, 64, 48).save(tmp_path / "a.png")
    done = run(sys.executable, "-c", ASK, tiny_vlm, cwd=tmp_path, PYTHONPATH=str(site))
    first, answer = done.stdout.split("\n", 1)
    assert first.startswith(str(site))
    assert answer.strip()
    assert first.endswith(" torch") == ("slower torch ops" in done.stderr) == (not compiler)


def test_an_editable_install_works_beside_plain_folders_of_our_names(sdist, tmp_path):
    site, source = tmp_path / "site", sdist.parent / "source"
    install = (sys.executable, "-m", "pip", "install", *ALONE, "--target", site, "--editable")
    run(*install, source, cwd=tmp_path, CC="false")
    for name in ("media", "engine", "frontends"):
        (tmp_path / name).mkdir()
    # Without -S, the environment's own install of Foveal would be found first.
    script = f"""import site, sys
site.addsitedir({str(site)!r})
sys.path.append({sysconfig.get_path("purelib")!r})
import frontends.asgi, media
print(media.__file__)"""
    done = run(sys.executable, "-S", "-c", script, cwd=tmp_path, PYTHONPATH="")
    assert done.stdout == f"{source / 'media' / '__init__.py'}\n"


@pytest.mark.parametrize(
    ("theirs", "imported"),
    [
        ("media/__init__.py", "engine"),
        ("media.py", "frontends.asgi"),
        ("engine.py", "frontends.asgi"),
    ],
)
def test_a_users_module_of_one_of_our_names_is_named(tmp_path, theirs, imported):
    (tmp_path / theirs).parent.mkdir(exist_ok=True)
    (tmp_path / theirs).write_text("print('it ran')")
    done = subprocess.run(
        [sys.executable, "-c", f"import {imported}"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert f"is hidden by {tmp_path / theirs.partition('/')[0]}," in done.stderr.splitlines()[-1]
