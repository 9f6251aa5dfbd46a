"""A few types of the sweep that differ in kind. `python -m bench sweep` tries all."""

import pytest
import transformers
from packaging.version import Version

from bench.checkpoints.any_type.checkpoints import build
from bench.suites.sweep.comparison import Verdict, compare, expected_replies
from bench.suites.sweep.survey import markdown

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif(
        Version(transformers.__version__) < Version("5.27"), reason="the recipes are for 5.27"
    ),
]


@pytest.fixture
def anyio_backend():  # this is about numbers
    return "asyncio"


@pytest.mark.parametrize(
    "kind",
    [
        # On our layers
        "gemma3",  # an image attends both ways, within windows
        "glm_ocr",  # M-RoPE
        "lfm3_vl",  # convolutions beside windows
        "lighton_ocr",  # a side may have an odd number of patches
        "minicpm_ocr",  # images are numbered
        "ovis2",  # the marks between tiles have embeddings of the tower's
        # On `transformers`' text model
        "aya_vision",  # windows
        "ernie4_5_vl_moe",  # M-RoPE, and images have experts of their own
        "granite4_vision",  # images are added to deeper layers
    ],
)
async def test_a_type_is_exact(tmp_path, kind):
    assert await compare(build(tmp_path, kind), expected_replies(tmp_path)) == Verdict("Exact")


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("mllama", "uses cross-attention"),
        ("molmo2", "bidirectional attention"),
        ("nemotron_h_omni", "layers of the type linear_attention"),
        ("minicpmv4_7", "positions are neither"),
        ("paligemma", "adds to the text"),
        ("diffusion_gemma", "one token after another"),
        ("idefics2", "by its neighbours"),
    ],
)
async def test_a_type_is_refused_with_the_cause(tmp_path, kind, cause):
    verdict = await compare(build(tmp_path, kind), [])
    assert verdict.kind == "Refused" and cause in verdict.reason and "\n" not in verdict.reason


async def test_a_small_difference_is_wrong(tmp_path):
    """The template of this type writes a placeholder that is not the processor's image token."""
    expected = expected_replies(build(tmp_path, "qianfan_ocr"))
    expected[-1].logprobs[-1] += 0.002
    assert await compare(tmp_path, expected) == Verdict("Wrong", "Chat 4, whole, is off by 0.002")


def test_the_table_has_a_row_for_each_result():
    exact, refused = Verdict("Exact"), Verdict("Refused", "It has no head")
    assert markdown({"c": refused, "b": exact, "a": exact}).splitlines()[2:] == [
        "| **Exact.** | `a`, `b` |",
        "| **Refused.** It has no head | `c` |",
    ]
