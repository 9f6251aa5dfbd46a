"""Finds and reads lines of text with PP-OCR, whose weights come inside the `rapidocr` package.

It runs in a worker thread. A line is a quad: four corners, clockwise from its text's top left.
"""

import os
import re
from functools import cached_property
from importlib.resources import files
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

import media
from frontends._commands.convert.boxes import Box
from frontends._commands.convert.witness.words import Word

Pixels = NDArray[np.uint8]
Quad = NDArray[np.float32]

_LINES_PER_CALL = 24  # A cancelled job stops between two calls.
_MAX_LINES = 10_000
# The network gives the middle of each character. More empty steps than this are a gap in a table.
_MAX_LETTER_STEPS = 9


class Line(NamedTuple):
    """What OCR has read in one quad."""

    words: list[Word]
    confidence: float

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)


class LineOcr:
    """Holds the two networks, which are loaded when they are first needed."""

    def __init__(self, num_threads: int) -> None:
        self._num_threads = num_threads

    @cached_property
    def _rapidocr(self) -> Any:
        # ONNX Runtime would otherwise report its use to its makers.
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        from rapidocr import RapidOCR

        models = files("rapidocr") / "models"
        return RapidOCR(
            params={
                "Global.log_level": "critical",
                "Global.use_cls": False,
                "Global.use_rec": False,
                "Global.use_preprocess_img": False,
                "Global.use_vertical_padding": False,
                "Global.return_word_box": True,
                # With a path, it never downloads a model.
                "Det.model_path": str(models / "PP-OCRv6_det_small.onnx"),
                "Rec.model_path": str(models / "PP-OCRv6_rec_small.onnx"),
                "Det.limit_side_len": 32,
                "Det.max_candidates": _MAX_LINES,
                "Rec.rec_batch_num": 1,
                "EngineConfig.onnxruntime.intra_op_num_threads": self._num_threads,
            }
        )

    def knows_letters_of(self, text: str) -> bool:
        """Say whether the text is mostly in the scripts that OCR reads: Latin, Han and kana."""
        letters = re.findall(r"[^\W\d_]", text)
        known = re.findall("[A-Za-z\u00c0-\u024f\u3040-\u30ff\u4e00-\u9fff]", text)
        return len(known) >= len(letters) / 2

    def find_lines(self, image: Pixels) -> list[Quad]:
        """Return the lines in an image. A quad starts at its top left, however its text runs."""
        quads = self._rapidocr(image).boxes
        return [] if quads is None else list(quads.astype(np.float32))

    def read_lines(self, image: Pixels, quads: list[Quad]) -> list[Line]:
        """Return the text in each quad."""
        lines = []
        for start in range(0, len(quads), _LINES_PER_CALL):
            media.check_cancelled()
            batch = quads[start : start + _LINES_PER_CALL]
            result = self._rapidocr.recognize_txt([_cut_out(image, quad) for quad in batch])
            for quad, text, confidence, steps in zip(
                batch, result.txts, result.scores, result.word_results, strict=True
            ):
                lines.append(Line(_words(quad, text, steps), confidence))
        return lines


def quad_of(box: Box) -> Quad:
    """Return the quad of an upright box."""
    left, top, right, bottom = box
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)], np.float32)


def box_of(quad: Quad) -> Box:
    """Return the box around a quad."""
    return Box(*quad.min(axis=0).tolist(), *quad.max(axis=0).tolist())


def side_lengths(quad: Quad) -> tuple[float, float]:
    """Return the quad's length along its text, and its height across it."""
    return float(np.linalg.norm(quad[1] - quad[0])), float(np.linalg.norm(quad[3] - quad[0]))


def _cut_out(image: Pixels, quad: Quad) -> Pixels:
    width, height = (max(2, round(side)) for side in side_lengths(quad))
    matrix = cv2.getPerspectiveTransform(quad, quad_of(Box(0, 0, width, height)))
    line = cv2.warpPerspective(
        image, matrix, (width, height), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
    )
    return np.asarray(line, np.uint8)


def _words(quad: Quad, text: str, steps: Any) -> list[Word]:
    """Split a line into words. `steps` says at which step of the network each character came."""
    positions = [index for index, character in enumerate(text) if not character.isspace()]
    step_at = dict(zip(positions, (step for word in steps.word_cols for step in word), strict=True))
    groups: list[list[int]] = []
    for index in positions:
        if index - 1 in step_at and step_at[index] - step_at[index - 1] <= _MAX_LETTER_STEPS:
            groups[-1].append(index)
        else:
            groups.append([index])

    # The detector leaves a margin above and below the text, which would make lines overlap.
    margin = 0.12 * (quad[3] - quad[0])
    along = quad[1] - quad[0]
    words = []
    for group in groups:
        start = max(0, (step_at[group[0]] - 0.7) / steps.line_txt_len)
        end = min(1, (step_at[group[-1]] + 1.7) / steps.line_txt_len)
        edges = (quad[0] + margin, quad[3] - margin)
        corners = np.array([edge + share * along for edge in edges for share in (start, end)])
        word_text = text[group[0] : group[-1] + 1]
        # Punctuation is often uncertain only between two forms of one mark.
        significant = [index for index in group if text[index].isalnum()] or group
        confidence = min(steps.confs[index] for index in significant)
        words.append(Word(word_text, box_of(corners), "ocr", confidence))
    return words
