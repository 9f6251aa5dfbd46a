"""Measures how near bf16 and quantised weights stay to fp32, on real weights.

The reference is fp32's own greedy reply. Every other arithmetic is made to follow that reply, and
gives its own log-probabilities at each position. `transformers` in bf16 is measured likewise.
"""

import statistics
from argparse import Namespace
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image

import media
from bench.harness import drawn_pages
from bench.harness.inputs import draw_image, user
from bench.harness.models import DOCLING, SMOLVLM
from bench.harness.report import Row, row
from engine import Engine, RawPrompt, SamplingParams

_QUESTIONS = (
    "Describe this picture in detail.",
    "What could this picture be used for?",
    "Write a story about this picture.",
    "Which shapes and colours are there, and where?",
)
_MAX_REPLY_TOKENS = 192
_PAGE_SIZE = (2048, 2048)
_SETTINGS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
}
_MIN_AGREEMENTS = {"bf16": 97, "int8": 97}


class _Subject(NamedTuple):
    """A model, and the questions about images that it is asked."""

    name: str
    model: str
    questions: list[tuple[Image.Image, str]]
    detail: str


class _Reply(NamedTuple):
    """A reply in fp32, with the log-probability of each of its tokens."""

    token_ids: list[int]
    logprobs: list[float]


class _Position(NamedTuple):
    """How another arithmetic differs from fp32 at one token of a reply."""

    logprob_error: float
    has_same_argmax: bool


async def run(options: Namespace) -> list[Row]:
    """Return the figures for photos and for pages. Exit if the processor has no bf16."""
    photos, pages = _read_inputs(options.files)
    photo_questions = [(photo, question) for photo in photos for question in _QUESTIONS]
    page_questions = [(page, "Convert this page to docling.") for page in pages]
    rows = []
    if photos:
        rows += await _compare(_Subject("photos", SMOLVLM, photo_questions, detail="low"))
    if pages:
        rows += await _compare(_Subject("pages", DOCLING, page_questions, detail="high"))
    return rows


def _read_inputs(files: list[Path]) -> tuple[list[Image.Image], list[Image.Image]]:
    """Return the images among the files, and each PDF's first page. With no files, draw some."""
    contents = [file.read_bytes() for file in files]
    photos = [media.decode_image(data) for data in contents if not media.is_pdf(data)]
    pdfs = [data for data in contents if media.is_pdf(data)]
    if not files:
        photos = [draw_image(seed) for seed in range(6)]
        pdfs = [drawn_pages.report([seed])[0] for seed in range(2)]
    with closing(media.PdfRenderer()) as renderer:
        return photos, [renderer.render(pdf, 0, _PAGE_SIZE) for pdf in pdfs]


async def _compare(subject: _Subject) -> list[Row]:
    processor = transformers.AutoProcessor.from_pretrained(subject.model)
    texts = []
    prompts = []
    for image, question in subject.questions:
        chat = user({"type": "image"}, question)
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        part = {"type": "image", "image": image, "detail": subject.detail}
        texts.append(text)
        prompts.append(
            RawPrompt(processor.tokenizer.encode(text, add_special_tokens=False), [part])
        )

    async with Engine(subject.model, device="cpu", dtype="float32") as engine:
        replies = [await _generate(engine, prompt) for prompt in prompts]
    positions = {}
    for name, settings in _SETTINGS.items():
        async with Engine(subject.model, device="cpu", dtype="bfloat16", **settings) as engine:
            if not engine.info or engine.info.dtype != "bfloat16":
                raise SystemExit("This processor has no AVX512-BF16.")
            positions[name] = await _follow_in_foveal(engine, prompts, replies)
    positions["transformers bf16"] = _follow_in_transformers(subject, processor, texts, replies)

    rows = [row(f"{subject.name}: positions", len(positions["bf16"]))]
    errors = {}
    for name, found in positions.items():
        errors[name] = statistics.mean(position.logprob_error for position in found)
        agreement = statistics.mean(position.has_same_argmax for position in found)
        rows.append(row(f"{subject.name}, {name}: mean error of a log-probability", errors[name]))
        label = f"{subject.name}, {name}: same next token, %"
        rows.append(row(label, 100 * agreement, at_least=_MIN_AGREEMENTS.get(name)))
    ratio = errors["bf16"] / errors["transformers bf16"]
    return [*rows, row(f"{subject.name}: bf16's error / transformers'", ratio, at_most=1)]


async def _generate(engine: Engine, prompt: RawPrompt) -> _Reply:
    params = SamplingParams(max_tokens=_MAX_REPLY_TOKENS, temperature=0, logprobs=0)
    output = await engine.generate(prompt, params)
    assert output.logprobs is not None
    return _Reply(output.token_ids, [token.logprob for token in output.logprobs])


async def _follow_in_foveal(
    engine: Engine, prompts: list[RawPrompt], replies: list[_Reply]
) -> list[_Position]:
    positions = []
    params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert isinstance(prompt.content, list)
        output = await engine.generate(
            RawPrompt(prompt.content + reply.token_ids, prompt.media), params
        )
        assert output.prompt_logprobs is not None
        tokens = output.prompt_logprobs[-len(reply.token_ids) :]
        for token, expected in zip(tokens, reply.logprobs, strict=True):
            positions.append(_Position(abs(token.logprob - expected), token.rank == 1))
    return positions


@torch.inference_mode()
def _follow_in_transformers(
    subject: _Subject, processor: Any, texts: list[str], replies: list[_Reply]
) -> list[_Position]:
    auto_model: Any = transformers.AutoModelForImageTextToText
    model = auto_model.from_pretrained(subject.model, dtype=torch.bfloat16)
    positions: list[_Position] = []
    for (image, _), text, reply in zip(subject.questions, texts, replies, strict=True):
        inputs = processor(
            text=text,
            images=[image],
            do_image_splitting=subject.detail == "high",
            add_special_tokens=False,
            return_tensors="pt",
        )
        token_ids = torch.tensor(reply.token_ids)
        logits = model(
            input_ids=torch.cat([inputs["input_ids"][0], token_ids[:-1]])[None],
            pixel_values=inputs["pixel_values"].bfloat16(),
            logits_to_keep=len(token_ids),
        ).logits[0]
        logprobs = logits.float().log_softmax(1).gather(1, token_ids[:, None])[:, 0]
        errors = (logprobs - torch.tensor(reply.logprobs)).abs()
        matches = logits.argmax(1) == token_ids
        positions += map(_Position, errors.tolist(), matches.tolist())
    return positions
