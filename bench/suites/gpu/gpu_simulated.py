"""Runs the engine's real start-up and one request about an image, on a simulated card.

Settings come from the `FOVEAL_*` variables, as a server's do. Every figure here is simulated.
"""

import logging
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from bench.checkpoints import random_model
from bench.harness.cards import CARDS
from bench.harness.inputs import draw_image, user
from bench.harness.report import Row, row
from bench.simulator import Arithmetic, simulate
from engine import Engine, EngineError, Output, SamplingParams, Settings

_PHOTO_WIDTH = 4032
_PHOTO_HEIGHT = 3024
_GREEDY = SamplingParams(max_tokens=24, temperature=0)
_MIB = 1 << 20


async def run(options: Namespace) -> list[Row]:
    """Simulate `--model`, or else the shape of Qwen3-VL-8B with no values, and print its log."""
    if Settings.resolve().encode_only:
        raise SystemExit("bench: --simulate asks for a reply, so unset FOVEAL_ENCODE_ONLY")
    log = logging.getLogger("foveal")
    log.addHandler(logging.StreamHandler(sys.stdout))
    log.setLevel(logging.INFO)
    if options.image and not options.image.is_file():
        raise SystemExit(f"bench: --image: there is no file {options.image}")
    source = options.image or draw_image(0, _PHOTO_WIDTH, _PHOTO_HEIGHT)
    image = {"type": "image", "image": source}
    if options.model:
        return await _simulate(options.simulate, options.model, image, Arithmetic.SERVING)
    with tempfile.TemporaryDirectory() as folder:
        model = random_model.describe(Path(folder), random_model.EIGHT_B)
        random_model.install_without_values()
        return await _simulate(options.simulate, str(model), image, Arithmetic.NEVER)


async def _simulate(card: str, model: str, image: Any, arithmetic: Arithmetic) -> list[Row]:
    """Ask about the image on the simulated card. In fp32, compare the reply with the CPU's."""
    has_values = arithmetic is not Arithmetic.NEVER
    subject = model if has_values else "the shape of Qwen3-VL-8B, with no values"
    print(f"Every figure below is simulated. Card: {CARDS[card].name}. Model: {subject}.")
    output = None
    with simulate(CARDS[card], arithmetic) as gpu:
        try:
            output = await _start_and_ask(Engine(model, device="cuda"), image)
        except EngineError as error:
            print(f"The simulated run failed: {error}")
    for violation, count in gpu.violations.items():
        print(f"Simulated violation: {violation} ({count} times)")

    rows = [
        row("simulated: failures", 1 if output is None else 0, at_most=0),
        row("simulated: violations", gpu.violations.total(), at_most=0),
        row("simulated: blocking calls with no work to wait for", gpu.brief_waits.total()),
        row("simulated: peak of the GPU's memory, MiB", gpu.allocator.peak_used_bytes / _MIB),
    ]
    if output is None:
        return rows
    rows.append(row("simulated: tokens in the prompt", output.usage.prompt_tokens))
    rows.append(row("simulated: tokens in the reply", len(output.token_ids), at_least=1))
    if has_values:
        print(f"Simulated reply: {output.text!r}", flush=True)
    if has_values and Settings.resolve().dtype == "float32":
        expected = await _start_and_ask(Engine(model, device="cpu"), image)
        is_same = output.token_ids == expected.token_ids
        rows.append(row("simulated: the tokens are the CPU's", 1 if is_same else 0, at_least=1))
    return rows


async def _start_and_ask(engine: Engine, image: Any) -> Output:
    async with engine:
        assert engine.info is not None
        if "image" not in engine.info.placeholder_token_ids:
            print("This model takes no images, so it gets only the question.")
            return await engine.generate("What is this?", _GREEDY)
        return await engine.generate(user(image, "What is this?"), _GREEDY)
