"""`foveal convert`: its errors and speed against a `generate` loop, and its peak memory."""

import os
import re
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from contextlib import closing, suppress
from pathlib import Path

import psutil
import torch
from docling_core.types.doc.doctags import DocTagsDocument
from docling_core.types.doc.document import DoclingDocument

import media
from bench.checkpoints import tiny
from bench.harness import baseline
from bench.harness.drawn_pages import error_rate, report
from bench.harness.report import Row, ratios, row

DOCLING = "ibm-granite/granite-docling-258M"
_DRAWN_AT = (1536, 2048)  # the 3 by 4 tiles that it makes of an A4 page


async def run(options: Namespace) -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        rows = _reading(Path(name), options.pages, options.rounds) if options.pages else []
        return rows + _memory(Path(name))


def _convert(file: Path, *flags: object) -> tuple[list[str], int]:
    """Each page's Markdown, and the peak of resident memory, with that of the workers."""
    command = [sys.executable, "-m", "frontends.cli", "convert", file, *flags]
    peak = 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen([*map(str, command)], stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children()]
                peak = max(peak, sum(each.memory_info().rss for each in family))
            with suppress(psutil.TimeoutExpired):
                process.wait(0.2)
        if not file.with_suffix(".md").exists():
            log.seek(0)
            raise subprocess.SubprocessError(log.read()[-4000:])
    pages = re.split(r"<!-- page \d+ -->", file.with_suffix(".md").read_text())
    return pages[1:] or pages, peak


def _generate(plain: baseline.Generate, file: bytes, count: int) -> list[str]:
    content = [{"type": "image"}, {"type": "text", "text": "Convert this page to docling."}]
    chat = [{"role": "user", "content": content}]
    prompt, pages = plain.processor.apply_chat_template(chat, add_generation_prompt=True), []
    with closing(media.PdfRenderer()) as renderer, torch.inference_mode():
        for index in range(count):
            picture = renderer.render(file, index, _DRAWN_AT)
            inputs = plain.processor(text=prompt, images=[picture], return_tensors="pt")
            [ids] = plain.model.generate(**inputs, do_sample=False, use_cache=True, max_length=8192)
            tags = plain.processor.decode(ids[inputs["input_ids"].shape[1] :])
            parsed = DocTagsDocument.from_doctags_and_image_pairs([tags], None)
            pages.append(DoclingDocument.load_from_doctags(parsed).export_to_markdown())
    return pages


def _processor_seconds() -> float:
    """Of this process, and of its children that have ended."""
    return sum(os.times()[:4])


def _reading(folder: Path, count: int, rounds: int) -> list[Row]:
    plain, truth = baseline.Generate(DOCLING), list[str]()
    read: dict[str, list[str]] = {"Foveal": [], "generate": []}
    rates: dict[str, list[float]] = {name: [] for name in read}
    spent: dict[str, list[float]] = {name: [] for name in read}
    for turn in range(rounds):
        data, texts = report(range(turn * count, (turn + 1) * count))
        (file := folder / f"round-{turn}.pdf").write_bytes(data)
        truth += texts
        for name, pages in read.items():
            start, before = time.monotonic(), _processor_seconds()
            ours = name == "Foveal"
            pages += (
                _convert(file, "--model", DOCLING)[0] if ours else _generate(plain, data, count)
            )
            rates[name].append(count / (time.monotonic() - start))
            spent[name].append((_processor_seconds() - before) / count)
    errors = {name: error_rate(" ".join(pages), " ".join(truth)) for name, pages in read.items()}
    differing = sum(a.split() != b.split() for a, b in zip(*read.values(), strict=True))
    return [
        row("generate: character error rate", errors["generate"]),
        row("Foveal: character error rate", errors["Foveal"], at_most=errors["generate"]),
        row("pages whose Markdown differs", differing, at_most=0),
        *(row(f"{name}: pages/s", each) for name, each in rates.items()),
        row("Foveal / generate", ratios(*rates.values()), at_least=2),
        *(row(f"{name}: processor time for a page, s", each) for name, each in spent.items()),
        row("generate / Foveal", ratios(spent["generate"], spent["Foveal"])),
    ]


def _memory(folder: Path) -> list[Row]:
    """With the most tiles that the tiny model takes, so that pages which stay would show."""
    flags = ["--model", tiny.smolvlm(folder / "tiny"), "--max-tokens", 16]
    flags += ["--mm-processor-kwargs", '{"size": {"longest_edge": 288}}']
    peaks = []
    for count in (50, 500):
        (file := folder / f"{count}.pdf").write_bytes(report(range(count))[0])
        pages, peak = _convert(file, *flags)
        if len(pages) != count or any(re.search("failed: (?!it was cut off)", p) for p in pages):
            raise RuntimeError(f"the tiny model did not read all {count} pages")
        peaks.append(peak)
    return [
        row("tiny model, 50 pages: peak memory, MiB", peaks[0] / 2**20),
        row("500 pages / that", peaks[1] / peaks[0], at_most=1.1),
    ]
