import pytest

from engine._drafting.drafter import Drafter, Source


def guessed(drafter, text, most=5):
    return "".join(chr(guess.token) for guess in drafter.propose(list(map(ord, text)), most, None))


@pytest.mark.parametrize(
    ("text", "following"),
    [
        ("a red fox ran; a grey fox sat; a red fox", " ran;"),  # the longest match
        ("say: hello one, say: hello two, say: hello ", "two, "),  # and of those, the latest
        ("abcabcabcabcabcabcabcabc", "abcab"),
        ("abcdefg", ""),
    ],
)
def test_the_text_goes_on_as_it_did_before(text, following):
    assert guessed(Drafter(), text) == following


def test_a_prediction_is_taken_up_again_where_the_reply_left_it():
    drafter = Drafter("total: 1111; first total: 2222; second total: 3333")
    assert guessed(drafter, "?first") == " tota"
    assert guessed(drafter, "?first<tag>total: ", 4) == "2222"


def test_the_heads_guess_holds_for_its_position_and_is_trusted_as_it_deserves():
    drafter, tokens = Drafter(), [0]
    for token in range(1, 20):
        drafter.suggest(len(tokens), 999)
        [guess] = drafter.propose(tokens, 5, None)
        assert (guess.token, guess.source) == (999, Source.HEAD)
        tokens.append(token)
    assert drafter.propose(tokens, 5, None) == [] and (low := drafter.head_rate) < 0.2
    for token in range(20, 300):
        drafter.propose(tokens := [*tokens, token], 5, None)
    assert low + 0.4 < drafter.head_rate < 0.8
