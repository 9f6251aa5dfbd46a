"""Measures `foveal convert`: its errors and speed against a `generate` loop, and its memory."""

import os
import re
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from docling_core.types.doc.doctags import DocTagsDocument
from docling_core.types.doc.document import DoclingDocument

import media
from bench.checkpoints import tiny
from bench.harness.baseline import TransformersBaseline
from bench.harness.drawn_pages import error_rate, report
from bench.harness.models import DOCLING
from bench.harness.report import Row, ratios, row

_PAGE_SIZE = (1536, 2048)  # These are the 3 by 4 tiles that the model makes of an A4 page.


class _Conversion(NamedTuple):
    """The result of one run of `foveal convert`."""

    pages: list[str]  # Each is in Markdown.
    peak_resident_bytes: int  # This includes the worker processes.


@dataclass
class _Measurements:
    """The pages that one converter has read, and its speed in each round."""

    pages: list[str] = field(default_factory=list)
    pages_per_second: list[float] = field(default_factory=list)
    cpu_seconds_per_page: list[float] = field(default_factory=list)

    @contextmanager
    def time_round(self, num_pages: int) -> Iterator[None]:
        """Record the speed of a block that converts `num_pages` pages."""
        start = time.monotonic()
        cpu_seconds_before = _cpu_seconds()
        yield
        self.pages_per_second.append(num_pages / (time.monotonic() - start))
        self.cpu_seconds_per_page.append((_cpu_seconds() - cpu_seconds_before) / num_pages)


async def run(options: Namespace) -> list[Row]:
    """Return the comparison with `generate`, unless `--pages` is 0, and then the peak memory."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        if options.pages:
            rows += _compare_with_generate(Path(folder), options.pages, options.rounds)
        rows += _measure_memory(Path(folder))
    return rows


def _convert(file: Path, *flags: str) -> _Conversion:
    """Run `foveal convert` on a PDF, and sample its memory until it exits."""
    command = [sys.executable, "-m", "frontends.cli", "convert", str(file), *flags]
    markdown_file = file.with_suffix(".md")
    peak_bytes = 0
    with tempfile.TemporaryFile("w+") as log:
        converter = psutil.Popen(command, stdout=log, stderr=log)
        while converter.poll() is None:
            with suppress(psutil.NoSuchProcess):
                processes = [converter, *converter.children()]
                resident_bytes = sum(process.memory_info().rss for process in processes)
                peak_bytes = max(peak_bytes, resident_bytes)
            with suppress(psutil.TimeoutExpired):
                converter.wait(0.2)
        if not markdown_file.exists():
            log.seek(0)
            raise subprocess.SubprocessError(log.read()[-4000:])
    before_first_marker, *pages = re.split(r"<!-- page \d+ -->", markdown_file.read_text())
    return _Conversion(pages or [before_first_marker], peak_bytes)


def _convert_with_generate(
    reference: TransformersBaseline, pdf: bytes, num_pages: int
) -> list[str]:
    """Return the Markdown of each page, from `transformers` and Docling, one page at a time."""
    processor = reference.processor
    content = [{"type": "image"}, {"type": "text", "text": "Convert this page to docling."}]
    chat = [{"role": "user", "content": content}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    pages = []
    with closing(media.PdfRenderer()) as renderer, torch.inference_mode():
        for index in range(num_pages):
            image = renderer.render(pdf, index, _PAGE_SIZE)
            inputs = processor(text=prompt, images=[image], return_tensors="pt")
            [token_ids] = reference.model.generate(
                **inputs, do_sample=False, use_cache=True, max_length=8192
            )
            num_prompt_tokens = inputs["input_ids"].shape[1]
            doctags = processor.decode(token_ids[num_prompt_tokens:])
            parsed = DocTagsDocument.from_doctags_and_image_pairs([doctags], None)
            pages.append(DoclingDocument.load_from_doctags(parsed).export_to_markdown())
    return pages


def _cpu_seconds() -> float:
    """Return the processor time of this process, and of those of its children that have ended."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def _compare_with_generate(folder: Path, num_pages: int, rounds: int) -> list[Row]:
    reference = TransformersBaseline(DOCLING)
    foveal = _Measurements()
    generate = _Measurements()
    true_pages = []
    for round_index in range(rounds):
        first_seed = round_index * num_pages
        pdf, page_texts = report(range(first_seed, first_seed + num_pages))
        true_pages += page_texts
        file = folder / f"round-{round_index}.pdf"
        file.write_bytes(pdf)
        with foveal.time_round(num_pages):
            foveal.pages += _convert(file, "--model", DOCLING).pages
        with generate.time_round(num_pages):
            generate.pages += _convert_with_generate(reference, pdf, num_pages)

    truth = " ".join(true_pages)
    foveal_error_rate = error_rate(" ".join(foveal.pages), truth)
    generate_error_rate = error_rate(" ".join(generate.pages), truth)
    page_pairs = zip(foveal.pages, generate.pages, strict=True)
    num_differing = sum(1 for ours, theirs in page_pairs if ours.split() != theirs.split())
    speedups = ratios(foveal.pages_per_second, generate.pages_per_second)
    cpu_ratios = ratios(generate.cpu_seconds_per_page, foveal.cpu_seconds_per_page)
    return [
        row("generate: character error rate", generate_error_rate),
        row("Foveal: character error rate", foveal_error_rate, at_most=generate_error_rate),
        row("pages whose Markdown differs", num_differing, at_most=0),
        row("Foveal: pages/s", foveal.pages_per_second),
        row("generate: pages/s", generate.pages_per_second),
        row("Foveal / generate", speedups, at_least=2),
        row("Foveal: processor time for a page, s", foveal.cpu_seconds_per_page),
        row("generate: processor time for a page, s", generate.cpu_seconds_per_page),
        row("generate / Foveal", cpu_ratios),
    ]


def _measure_memory(folder: Path) -> list[Row]:
    """Check that the peak memory does not grow with the number of pages."""
    model = tiny.smolvlm(folder / "tiny")
    short_peak = _peak_bytes(folder, model, num_pages=50)
    long_peak = _peak_bytes(folder, model, num_pages=500)
    return [
        row("tiny model, 50 pages: peak memory, MiB", short_peak / 2**20),
        row("500 pages / that", long_peak / short_peak, at_most=1.1),
    ]


def _peak_bytes(folder: Path, model: Path, num_pages: int) -> int:
    file = folder / f"{num_pages}.pdf"
    pdf, _ = report(range(num_pages))
    file.write_bytes(pdf)
    flags = ["--model", str(model), "--max-tokens", "16"]
    # This gives the most tiles that the tiny model takes, so that pages kept in memory would show.
    flags += ["--mm-processor-kwargs", '{"size": {"longest_edge": 288}}']
    conversion = _convert(file, *flags)
    has_failed = any(re.search("failed: (?!it was cut off)", page) for page in conversion.pages)
    if has_failed or len(conversion.pages) != num_pages:
        raise RuntimeError(f"the tiny model did not read all {num_pages} pages")
    return conversion.peak_resident_bytes
