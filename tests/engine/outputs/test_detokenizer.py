import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import decoders

from bench.checkpoints import tiny
from engine import Engine, RawPrompt
from engine._models.tokenizer import Tokenizer, _byte_level_alphabet
from engine._outputs.detokenizer import Detokenizer
from tests.engine.asking import greedy

CHARACTERS = {byte[0]: character for character, byte in _byte_level_alphabet().items()}


def tokenizer_of(words, *decoding):
    """As in SentencePiece, a leading space is dropped. The last id is a special token."""
    vocabulary = {word: id_ for id_, word in enumerate(dict.fromkeys(words))}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, words[0]))
    backend.decoder = decoders.Sequence([*decoding, decoders.Fuse(), decoders.Strip(" ", 1)])
    backend.add_special_tokens(["<s>"])
    return Tokenizer(backend), [vocabulary[word] for word in words]


def of_bytes(pieces):
    words = ["".join(map(CHARACTERS.get, piece)) for piece in pieces]
    return tokenizer_of(words, decoders.ByteLevel())


def sentencepiece(*words):
    return tokenizer_of(words, decoders.Replace("▁", " "), decoders.ByteFallback())


def read(detokenizer, ids):
    deltas = []
    for count, id_ in enumerate(ids, 1):
        deltas.append(detokenizer.add(id_, last=count == len(ids)))
        if detokenizer.stop:
            break
    return deltas


def run(pieces, stops=()):
    """Each token is some bytes."""
    tokenizer, ids = of_bytes(pieces)
    deltas = read(Detokenizer(tokenizer, stops), ids)
    return deltas, b"".join(pieces[: len(deltas)]).decode(errors="replace").removeprefix(" ")


BYTES = st.lists(st.sampled_from([*"ab é€😀".encode(), 0xFF]), max_size=3).map(bytes)


@given(st.lists(BYTES, min_size=1, max_size=20), st.lists(st.text("ab é", min_size=1, max_size=3)))
@example([b"a", b"", b" b", b" ", b" a"], [])
@example([b"a", b"b\xe2", b"\x82", b"\xac"], ["ab"])
def test_joined_deltas_equal_the_whole_text_up_to_the_first_stop(pieces, stops):
    deltas, whole = run(pieces, stops)
    found = [whole.index(stop) for stop in stops if stop in whole]
    assert "".join(deltas) == whole[: min(found, default=None)]
    assert found or len(deltas) == len(pieces)


def test_a_split_character_comes_whole():
    assert run([bytes([byte]) for byte in "a€b".encode()])[0] == ["a", "", "", "€", "b"]


def test_only_what_could_become_a_stop_string_is_held():
    pieces = [b"one E", b"N", b"x EN", b"D more", b"never"]
    assert run(pieces, ["END"])[0] == ["one ", "", "ENx ", ""]


@pytest.mark.parametrize(
    "pieces",
    [
        [b"a", *[b"\xff"] * 500, b"b"],
        [b"\xf0", *[b"\x9f", b"\x98", b"\x80\xf0"] * 200, b"\x9f\x98\x80"],
        [b"a\xe2", *[b"\x82\xac\xe2"] * 500],
    ],
)
def test_a_long_run_of_unfinished_characters_is_read_in_linear_time(pieces, monkeypatch):
    lengths, decode = [], Tokenizer.decode
    monkeypatch.setattr(Tokenizer, "decode", lambda *a: lengths.append(len(a[1])) or decode(*a))
    deltas, whole = run(pieces)
    assert "".join(deltas) == whole
    assert max(lengths) <= 20
    assert any(deltas[10:30])


def test_tokens_without_text_never_reach_the_decoder(monkeypatch):
    tokenizer, [a, b] = sentencepiece("▁a", "▁b")
    detokenizer = Detokenizer(tokenizer, ())
    monkeypatch.setattr(Tokenizer, "decode", None)
    assert "".join(read(detokenizer, [a, *[2, 3, 999] * 500, b])) == "a b"


def test_a_stray_byte_after_a_character_of_bytes_loses_no_text():
    tokenizer, ids = sentencepiece("a", "<0xC3>", "<0xA9>", "<0xFF>", "▁b", "▁c")
    assert "".join(read(Detokenizer(tokenizer, ()), ids)).replace("\ufffd", "") == "aé b c"


def test_a_text_that_goes_on_keeps_its_first_space():
    tokenizer, [verb, city] = sentencepiece("▁is", "▁Paris")
    texts = [read(Detokenizer(tokenizer, (), before), [city]) for before in ([2, verb], [2], [])]
    assert texts == [[" Paris"], ["Paris"], ["Paris"]]


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_completion_keeps_its_first_space_and_a_chat_reply_has_none(tmp_path):
    folder = tiny.text_model(tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", 1)])
    backend.save(str(folder / "tokenizer.json"))
    params = greedy(2, logit_bias={backend.token_to_id("Ġ"): 100})
    async with Engine(folder) as engine:
        assert (await engine.generate(RawPrompt("France is"), params)).text == "  "
        assert (await engine.generate("France is", params)).text == " "
