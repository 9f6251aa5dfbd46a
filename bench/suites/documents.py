"""Measures `foveal convert`: its errors and speed on a folder of real PDFs, and its memory."""

import json
import shlex
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Container, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from bench.checkpoints import tiny
from bench.harness import drawn_pages, page_scores
from bench.harness.page_scores import count_numbers
from bench.harness.report import Row, row

_FOVEAL = "Foveal"


class _Conversion(NamedTuple):
    """The result of one run of `foveal convert`."""

    pages: list[dict[str, Any]]  # These are the lines of its report.
    seconds: float
    peak_resident_bytes: int  # This includes the worker processes.


async def run(options: Namespace) -> list[Row]:
    """Return the figures of Foveal and its peers on `--folder`, or without one the peak memory."""
    with tempfile.TemporaryDirectory() as output:
        if options.folder is None:
            return _measure_memory(Path(output))
        pdfs = sorted(options.folder.glob("*.pdf"))
        if not pdfs:
            raise SystemExit(f"There is no PDF in {options.folder}.")
        return _compare(pdfs, options.peer, Path(output))


def _convert(files: list[Path], output: Path, *flags: str) -> _Conversion:
    """Run `foveal convert`, and sample its memory until it exits."""
    report = output / f"{files[0].stem}.jsonl"
    command = [sys.executable, "-m", "frontends.cli", "convert", *map(str, files), *flags]
    command += ["--output", str(output), "--report", str(report)]
    peak_bytes = 0
    start = time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        converter = psutil.Popen(command, stdout=log, stderr=log)
        while converter.poll() is None:
            with suppress(psutil.NoSuchProcess):
                processes = [converter, *converter.children()]
                resident_bytes = sum(process.memory_info().rss for process in processes)
                peak_bytes = max(peak_bytes, resident_bytes)
            with suppress(psutil.TimeoutExpired):
                converter.wait(0.2)
        if not all((output / f"{file.stem}.md").exists() for file in files):
            log.seek(0)
            raise subprocess.SubprocessError(log.read()[-4000:])
    pages = [json.loads(line) for line in report.read_bytes().splitlines()]
    return _Conversion(pages, time.monotonic() - start, peak_bytes)


def _compare(pdfs: list[Path], peers: list[str], output: Path) -> list[Row]:
    truths = {pdf: page_scores.true_text(pdf) for pdf in pdfs}
    conversion = _convert(pdfs, output)
    num_pages = len(conversion.pages)
    texts = {pdf: (output / f"{pdf.stem}.md").read_text(encoding="utf-8") for pdf in pdfs}
    marked = {Path(page["file"]) for page in conversion.pages if page["failure"]}
    rows = [row("files", len(pdfs)), row("pages", num_pages)]
    rows += _score_rows(_FOVEAL, truths, texts, marked, conversion.seconds / num_pages)

    for peer in peers:
        name, _, command = peer.partition("=")
        start = time.monotonic()
        texts = {pdf: _run_peer(command, pdf) for pdf in pdfs}
        rows += _score_rows(name, truths, texts, (), (time.monotonic() - start) / num_pages)
    return rows


def _run_peer(command: str, pdf: Path) -> str:
    """Return what a converter prints for a file."""
    words = [word.replace("{file}", str(pdf)) for word in shlex.split(command)]
    return subprocess.run(words, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout


def _score_rows(
    name: str,
    truths: Mapping[Path, str],
    texts: Mapping[Path, str],
    marked: Container[Path],
    seconds_per_page: float,
) -> list[Row]:
    verdicts = Counter[str]()
    true = Counter[str]()
    lost = Counter[str]()
    invented = Counter[str]()
    for pdf, truth in truths.items():
        score = page_scores.score(truth, texts[pdf])
        verdict = "right" if score.is_right else "wrong"
        if pdf in marked:
            verdict = "marked"
        verdicts[verdict] += 1
        true += score.true
        lost += score.lost
        invented += score.invented
        counts = f"{score.lost.total()} lost and {score.invented.total()} invented"
        print(f"{name}, {pdf.name}: {verdict}, {counts} of {score.true.total()}", file=sys.stderr)

    is_foveal = name == _FOVEAL
    num_numbers = max(1, count_numbers(true))
    return [
        row(
            f"{name}: files right",
            verdicts["right"],
            at_least=0.9 * len(truths) if is_foveal else None,
        ),
        row(f"{name}: files marked", verdicts["marked"]),
        row(
            f"{name}: files wrong with no mark", verdicts["wrong"], at_most=0 if is_foveal else None
        ),
        row(f"{name}: tokens lost, %", 100 * lost.total() / max(1, true.total())),
        row(
            f"{name}: numbers lost, %",
            100 * count_numbers(lost) / num_numbers,
            at_most=1 if is_foveal else None,
        ),
        row(f"{name}: numbers in excess, %", 100 * count_numbers(invented) / num_numbers),
        row(f"{name}: time for a page, s", seconds_per_page),
    ]


def _measure_memory(folder: Path) -> list[Row]:
    """Check that the peak memory does not grow with the number of pages."""
    model = tiny.smolvlm(folder / "tiny")
    short_peak = _peak_bytes(folder, model, num_pages=30)
    long_peak = _peak_bytes(folder, model, num_pages=200)
    return [
        row("tiny model, 30 pages: peak memory, MiB", short_peak / 2**20),
        row("200 pages / that", long_peak / short_peak, at_most=1.1),
    ]


def _peak_bytes(folder: Path, model: Path, num_pages: int) -> int:
    file = folder / f"{num_pages}.pdf"
    pdf, _ = drawn_pages.report(range(num_pages))
    file.write_bytes(pdf)
    flags = ["--model", str(model), "--max-tokens", "16"]
    # This gives the most tiles that the tiny model takes, so that pages kept in memory would show.
    flags += ["--mm-processor-kwargs", '{"size": {"longest_edge": 288}}']
    conversion = _convert([file], folder, *flags)
    if sum("model" in page["steps"] for page in conversion.pages) != num_pages:
        raise RuntimeError(f"the tiny model did not read all {num_pages} pages")
    return conversion.peak_resident_bytes
