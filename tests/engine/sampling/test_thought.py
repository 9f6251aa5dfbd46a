"""A reply's thought: where it goes, when it ends, and what waits for it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench import tiny
from engine import InvalidRequestError, SamplingParams
from engine._api.params import constraints
from engine._api.results import join
from engine._models.marks import find_marks
from engine._models.tokenizer import Tokenizer
from engine._sampling.grammar_compiler import GrammarCompiler
from engine._sampling.reply import Reply
from engine._sampling.thought import Thinking


class Model:
    """Wants to say a script, and goes on with it after whatever it is made to say instead."""

    def __init__(self, template, special=(), added=()):
        backend = tiny.byte_tokenizer(["<turn>", "<end>", *special]).backend_tokenizer
        backend.add_tokens(list(added))
        self.size = backend.get_vocab_size()
        self.tokenizer = Tokenizer(backend)
        self.eos = self.tokenizer.encode("<end>")
        self.grammars = GrammarCompiler(self.tokenizer, self.size, self.eos)
        self.thinking = Thinking(find_marks(template).thought, self.tokenizer)

    def outputs(self, prompt, script, inline=False, call=None, **fields):
        params = SamplingParams(**{"temperature": 0, "max_tokens": 60} | fields)
        grammar = self.grammars.compile(params) if constraints(params) else None
        prompt, wanted = self.tokenizer.encode(prompt), self.tokenizer.encode(script) + self.eos
        phase = self.thinking.phase_after(prompt)
        thought = self.thinking.follow(phase, params, grammar, self.tokenizer.mark_id(call))
        reply = Reply(params, prompt, self.tokenizer, self.eos, grammar, inline, thought, inline)
        while True:
            logits = np.zeros(self.size, np.float32)
            logits[self.eos], logits[wanted[0]] = 1, 2
            sample = reply.sampler.choose(logits)
            wanted = wanted[sample.token == wanted[0] :] or self.eos
            yield (output := reply.next(sample, 0))
            if output.finish_reason:
                return

    def says(self, prompt, script, **options):
        output = join(list(self.outputs(prompt, script, **options)))
        return output.reasoning, output.text


QWEN = Model("<think>", added=["<think>", "</think>", "<tool_call>"])
SPELT = Model("<think>")
GEMMA = Model("<|channel>", special=["<|channel>", "<channel|>"])
OPENED, SCRIPT = "<turn><think>\n", "Hé.\n\nSo\n</think>\n\nRed."


@pytest.mark.parametrize(
    ("model", "prompt", "script"),
    [
        (QWEN, OPENED, SCRIPT),
        (QWEN, "<turn>", "<think>\n" + SCRIPT),
        (SPELT, OPENED, SCRIPT),
        (SPELT, "<turn>", "<think>\n" + SCRIPT),
        (GEMMA, "<turn>", "<|channel>thought\nHé.\n\nSo\n<channel|>Red."),
        (GEMMA, "<turn><|channel>thought\n", "Hé.\n\nSo\n<channel|>Red."),
    ],
)
def test_a_thought_is_kept_apart_whoever_opens_it(model, prompt, script):
    assert model.says(prompt, script) == ("Hé.\n\nSo", "Red.")
    assert model.says(prompt, script, stop=".") == ("Hé.\n\nSo", "Red")
    assert model.says(prompt, script, stop="\n\n") == ("Hé.\n\nSo", "Red.")
    whole = {"inline": True, "skip_special_tokens": False}
    assert model.says(prompt, script, stop=[".", "\n\n"], **whole) == ("", script[:-1])


@pytest.mark.parametrize("model", [QWEN, SPELT])
@pytest.mark.parametrize(
    "prompt", ["<turn><think>\n\n</think>\n\n", "<turn>Is <think> a tag?<turn>", "<turn>"]
)
@pytest.mark.parametrize("script", ["<thing>a</think>b", "<thi", "\n\na<think>b"])
def test_a_reply_that_opens_no_thought_is_all_text(model, prompt, script):
    assert model.says(prompt, script) == model.says(prompt, script, inline=True) == ("", script)


def test_a_special_mark_that_is_only_spelt_is_text():
    spelt = GEMMA.tokenizer.escape("a<channel|>b")
    assert GEMMA.says("<turn><|channel>thought\n", spelt + "<channel|>c") == ("a<channel|>b", "c")


def test_usage_counts_the_thought_without_its_marks_as_it_grows():
    outputs = list(GEMMA.outputs("<turn>", "<|channel>thought\nabc<channel|>de"))
    assert [output.reasoning for output in outputs if output.reasoning] == ["a", "b", "c"]
    assert (outputs[-1].usage.reasoning_tokens, outputs[-1].usage.completion_tokens) == (3, 16)


@given(st.lists(st.sampled_from(["a", "é", "\n", "<", "</th", "</think>", "<think>"]), max_size=8))
def test_marks_of_one_token_or_many_give_the_same(pieces):
    script = "".join(pieces)
    thought, _, answer = script.partition("</think>")
    for model in (QWEN, SPELT):
        assert model.says(OPENED, script, max_tokens=99) == (
            thought.strip("\n"),
            answer.lstrip("\n"),
        )
        assert model.says(OPENED, script, max_tokens=99, inline=True) == ("", script)


@pytest.mark.parametrize(
    ("model", "prompt", "opening"),
    [(QWEN, OPENED, ""), (SPELT, "<turn>", "<think>"), (GEMMA, "<turn>", "<|channel>thought\n")],
)
@pytest.mark.parametrize("budget", [0, 1, 4])
def test_the_budget_forces_the_closing_mark(model, prompt, opening, budget):
    output = join(list(model.outputs(prompt, opening + "abcdef", thinking_token_budget=budget)))
    assert (output.reasoning, output.text) == ("abcdef"[:budget], "abcdef"[budget:])
    assert output.usage.reasoning_tokens == budget


@pytest.mark.parametrize(
    ("model", "prompt", "thought"),
    [
        (QWEN, OPENED, "Hm\n</think>\n\n"),
        (QWEN, OPENED, "Hm</think>"),
        (QWEN, OPENED, "Hm</think>\n"),
        (QWEN, "<turn>", "<think>Hm</think>\n\n"),
        (SPELT, OPENED, "Hm</think>\n\n"),
        (GEMMA, "<turn>", "<|channel>thought\nHm<channel|>"),
    ],
)
def test_a_grammar_starts_after_the_thought(model, prompt, thought):
    assert model.says(prompt, thought + "no", json_schema={"const": 7}) == ("Hm", "7")
    assert model.says(prompt, thought + "no", regex="(?s:.*)") == ("Hm", "no")
    assert model.says("<turn>", "no", regex="yes") == ("", "yes")


def test_a_thought_cannot_end_the_reply_while_a_grammar_waits():
    output = join(list(QWEN.outputs(OPENED, "a", regex="b", thinking_token_budget=3)))
    assert (len(output.reasoning), output.text, output.finish_reason) == (3, "b", "stop")


@pytest.mark.parametrize("model", [QWEN, SPELT])
def test_a_grammar_that_spells_the_closing_mark_holds_the_thought_too(model):
    assert model.says(OPENED, "x", regex="hm</think>Red") == ("hm", "Red")
    with pytest.raises(InvalidRequestError, match=r"^thinking_token_budget"):
        model.says(OPENED, "x", regex="hm</think>Red", thinking_token_budget=1)


def test_a_call_ends_a_thought_that_was_left_open():
    script = "Hm\n<tool_call>f"
    assert QWEN.says(OPENED, script, call="<tool_call>") == ("Hm", "<tool_call>f")
    assert QWEN.says(OPENED, script, call="<tool_call>", regex="<tool_call>g")[1] == "<tool_call>g"
    assert QWEN.says(OPENED, script + "</think>", call="<tool_call>", regex="g") == (script, "g")
