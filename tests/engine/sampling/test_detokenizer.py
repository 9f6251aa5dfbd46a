from hypothesis import example, given
from hypothesis import strategies as st

from engine._sampling.detokenizer import Detokenizer


def run(pieces, stops=()):
    """Each token is some bytes. As in SentencePiece, a leading space is dropped."""

    def decode(ids):
        return b"".join(pieces[id_] for id_ in ids).decode(errors="replace").removeprefix(" ")

    detokenizer, deltas = Detokenizer(decode, stops), []
    for id_ in range(len(pieces)):
        deltas.append(detokenizer.add(id_, last=id_ == len(pieces) - 1))
        if detokenizer.stop:
            break
    return deltas, decode(range(len(deltas)))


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
