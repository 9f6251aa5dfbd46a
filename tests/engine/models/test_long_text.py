"""A long text is tokenised in windows, to the ids that one call gives."""

import json
from pathlib import Path

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from engine import InvalidRequestError
from engine._models.long_text import WINDOW, LongText, WindowCache
from engine._models.tokenizer import Tokenizer

PROSE = Path(json.decoder.__file__).read_text()
FRAGMENTS = [
    *("a", "ab", "1", "1234", " ", "\n", "\r\n", "\t", ".", "'s", "=", "é", "e\u0301", "漢", "😀"),
    *("<s>", "<|im_end|>", "\x02", "\u2581", "Hello", PROSE[:3000]),
]
RUNS = st.tuples(st.sampled_from(FRAGMENTS), st.sampled_from([1, 2, 7, 300, 1500]))
QWEN_WORDS = (
    r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


def sentencepiece(kind):
    """Returns a tokenizer that has no words, falls back to bytes, and adds tokens at both ends."""
    backend = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["<s>"], show_progress=False)
    backend.train_from_iterator([PROSE, "aaaaaaaa abababab " * 99], trainer)
    description = json.loads(backend.to_str())
    vocabulary = description["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    backend = tokenizers.Tokenizer.from_str(json.dumps(description))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    backend.post_processor = processors.TemplateProcessing("<s> $A <s>", None, [("<s>", 0)])
    backend.pre_tokenizer = None
    spaces = normalizers.Replace(" ", "\u2581")
    if kind == "llama2":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), spaces])
    elif kind == "gemma":
        backend.normalizer = spaces
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return backend


def published(kind):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    backend = transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer
    if kind == "qwen":
        words = pre_tokenizers.Split(tokenizers.Regex(QWEN_WORDS), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    return backend


@pytest.fixture(scope="module", params=["smollm", "qwen", "llama2", "gemma", "mistral"])
def pair(request):
    make = published if request.param in ("smollm", "qwen") else sentencepiece
    theirs = make(request.param)
    return Tokenizer(tokenizers.Tokenizer.from_str(theirs.to_str())), theirs


@settings(max_examples=12)
@given(st.lists(RUNS, min_size=60, max_size=90), st.booleans())
def test_any_mix_of_runs_gets_the_ids_of_one_call(pair, runs, special):
    ours, theirs = pair
    text = PROSE + "".join((fragment * count)[:6000] for fragment, count in runs) + PROSE
    assert ours.encode(text, special) == theirs.encode(text, add_special_tokens=special).ids


@pytest.mark.parametrize(
    "unit",
    [
        "a",
        "1",
        "😀",
        "\n",
        ".\n",
        "\u1112\u1161\u11ab\u1100\u1173\u11af ",
        "<s>" + " " * 1500 + "x",
    ],
)
def test_one_long_run_gets_the_ids_of_one_call(pair, unit):
    ours, theirs = pair
    length = 2 * WINDOW if unit.isspace() else 9 * WINDOW
    text = "." + unit * (length // len(unit)) + " \nend"
    assert ours.encode(text, True) == theirs.encode(text).ids


def test_a_run_that_no_window_can_hold_is_refused(pair):
    with pytest.raises(InvalidRequestError, match="blank characters in a row"):
        pair[0].encode(" " * 200_000)


def test_only_the_windows_that_are_needed_and_new_are_tokenised(pair, monkeypatch):
    ours, theirs = pair
    sizes = []
    tokenize = LongText._tokenize

    def spy(self, piece, first):
        sizes.append(len(piece))
        return tokenize(self, piece, first)

    monkeypatch.setattr(LongText, "_tokenize", spy)
    shared = "".join(f"{number}: {PROSE}" for number in range(12))
    assert len(ours.encode(shared, most=100)) > 100
    assert len(sizes) == 2

    cache = WindowCache()
    ours.encode(shared + "one", cache=cache)
    assert max(sizes) == WINDOW
    cache.recording = False
    sizes.clear()
    assert ours.encode(shared + "two", True, cache=cache) == theirs.encode(shared + "two").ids
    assert len(sizes) == 1
