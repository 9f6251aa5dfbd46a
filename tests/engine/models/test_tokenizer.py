import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from bench.checkpoints.tiny import byte_tokenizer
from engine._models.tokenizer import Tokenizer

SPECIALS = ["<image>", "<|im_end|>", "[INST]", "☃"]
FRAGMENTS = st.sampled_from([*SPECIALS, "<", "<ima", "ge>", "image>", "|im_end|>", " ", "\n", "é"])
TEXTS = st.lists(FRAGMENTS, max_size=5).map("".join)


@pytest.fixture(scope="module")
def pair():
    return Tokenizer(byte_tokenizer(SPECIALS).backend_tokenizer), byte_tokenizer(SPECIALS)


@given(st.lists(TEXTS, max_size=3), st.booleans())
def test_typed_special_tokens_stay_text_even_across_parts(pair, parts, trim):
    ours, theirs = pair
    template = str.strip if trim else str
    ids = ours.encode("<image>" + "".join(template(ours.escape(part)) for part in parts) + "☃")
    plain = theirs("".join(map(template, parts)), split_special_tokens=True).input_ids
    assert ids == [theirs.convert_tokens_to_ids("<image>"), *plain, len(theirs) - 1]


@given(TEXTS)
def test_unescaped_text_gets_the_ids_of_transformers(pair, text):
    assert pair[0].encode(text) == pair[1](text).input_ids


def test_a_template_finds_ordinary_added_tokens_unless_they_may_start_a_special_one():
    theirs = byte_tokenizer(["<tts_pad>", "<tx>>", "<ty"])
    theirs.add_tokens(["<think>", "<tx>", "<ty>"])
    ours = Tokenizer(theirs.backend_tokenizer)
    assert ours.escape("<think>Hm") == "<think>Hm"
    for parts in (["<think><tts_pad>"], ["<tx>", ">"], ["<ty>"]):
        escaped = "".join(map(ours.escape, parts))
        assert not any(special in escaped for special in ("<tts_pad>", "<tx>>", "<ty"))


def test_spaces_around_special_tokens_are_treated_as_before():
    def make():
        vocabulary = {"▁": 0, "a": 1, "▁a": 2}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")]))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.add_special_tokens(["<s>", tokenizers.AddedToken("<m>", lstrip=True, rstrip=True)])
        return backend

    for text in ("a<s>a", "<s> a", "a  <m>  a"):
        assert Tokenizer(make()).encode(text) == make().encode(text).ids


def test_ids_past_the_vocabulary_reveal_nothing(pair):
    ours, theirs = pair
    beyond = list(range(len(theirs), len(theirs) + 9))
    assert not any(ours.has_text(id_, beyond) for id_ in beyond)
    assert not any(map(ours.token_bytes, beyond))


@given(st.text())
def test_token_bytes_are_exact(pair, text):
    assert b"".join(map(pair[0].token_bytes, pair[0].encode(text))) == text.encode()
