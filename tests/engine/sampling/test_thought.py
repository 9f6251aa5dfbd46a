"""A reply's thought: where it goes, when it ends, and what waits for it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.checkpoints import tiny
from engine import InvalidRequestError, SamplingParams
from engine._api.params import constraints
from engine._api.results import join
from engine._grammars.compiler import GrammarCompiler
from engine._models.marks import find_marks
from engine._models.tokenizer import Tokenizer
from engine._outputs.reply import Reply
from engine._sampling.thought import Thinking
from frontends._server.tool_calls.format import Function, Offer
from frontends._server.tool_calls.formats import mistral, qwen
from frontends._server.tool_calls.grammar import with_grammar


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
        thought = self.thinking.follow(phase, params, grammar, self.tokenizer.added_token_id(call))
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
MISTRAL = Model("[THINK]", special=["[THINK]", "[/THINK]"])
OPENED, SCRIPT = "<turn><think>\n", "Hé.\n\nSo\n</think>\n\nRed."


@pytest.mark.parametrize(
    ("model", "prompt", "script"),
    [
        (QWEN, OPENED, SCRIPT),
        (QWEN, "<turn>", "<think>\n" + SCRIPT),
        (SPELT, OPENED, SCRIPT),
        (SPELT, "<turn>", "<think>\n" + SCRIPT),
        (MISTRAL, "Use [THINK]this[/THINK].<turn>", "[THINK]Hé.\n\nSo[/THINK]Red."),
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


CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'


@pytest.fixture(autouse=True)
def no_trial(monkeypatch):
    """Each large grammar would cost a process."""
    monkeypatch.setattr("engine._grammars.compiler._ALWAYS_SAFE", 1 << 20)


def with_tools(required=False, parallel=True):
    functions = [Function("f", {"properties": {"a": {"type": "integer"}}}, False, "f")]
    grammar = with_grammar(Offer(qwen.FORMAT, {}, functions, required, parallel)).grammar
    return {"call": "<tool_call>", "grammar": grammar, "max_tokens": 300}


@pytest.mark.parametrize("required", [False, True])
def test_calls_that_end_the_reply_end_a_thought_that_was_left_open(required):
    tools = with_tools(required)
    assert QWEN.says(OPENED, f"Hm\n{CALL}\n{CALL}", **tools) == ("Hm", f"{CALL}\n{CALL}")
    assert QWEN.says(OPENED, f"<tool_call>{CALL}", **tools) == ("<tool_call>", CALL)
    assert QWEN.says(OPENED, f"Hm\n{CALL}", **with_tools(required, False)) == ("Hm", CALL)


@pytest.mark.parametrize(
    "thought",
    [
        "Calls start with <tool_call> here.",
        "It is <tool_call>",
        "It is <tool_call>é",
        '<tool_call>\n{"name": <function-name>}\n</tool_call> is the form.',
        f"I could write {CALL} but need not.",
        f"I could write {CALL}",
    ],
)
def test_a_call_that_a_thought_mentions_or_drafts_stays_in_it(thought):
    script = f"{thought}</think>"
    assert QWEN.says(OPENED, script + "No.", **with_tools()) == (thought, "No.")
    assert QWEN.says(OPENED, script + CALL, **with_tools(required=True)) == (thought, CALL)
    without_grammar = {"call": "<tool_call>", "max_tokens": 300}
    assert QWEN.says(OPENED, script + "No.", **without_grammar) == (thought, "No.")


def test_a_tag_that_is_a_special_token_may_be_mentioned_or_start_a_call_in_a_thought():
    marks = ["[TOOL_CALLS]", "[ARGS]"]
    model = Model("[THINK]", special=["[THINK]", "[/THINK]", *marks])
    functions = [Function("f", {}, False, "f")]
    offer = Offer(mistral.FORMAT, model.tokenizer.specials(marks), functions, False, True)
    tools = {"call": marks[0], "grammar": with_grammar(offer).grammar, "skip_special_tokens": False}
    thought = "Is [TOOL_CALLS] due?"
    call = "[TOOL_CALLS]f[ARGS]{}"
    assert model.says("<turn>", f"[THINK]{thought}{call}", **tools) == (thought, call)


def test_a_thought_streams_on_after_a_mention():
    outputs = QWEN.outputs(OPENED, "a<tool_call> bc</think>d", **with_tools())
    thoughts = [output.reasoning for output in outputs if output.reasoning]
    assert thoughts == ["a", "<tool_call> ", "b", "c"]


def test_an_unfinished_call_in_a_thought_is_cut_off_as_a_thought():
    tools = with_tools() | {"max_tokens": 5}
    assert QWEN.says(OPENED, f"a{CALL}", **tools) == ('a<tool_call>\n{"', "")
    output = join(list(QWEN.outputs(OPENED, f"a{CALL}", **with_tools(), thinking_token_budget=5)))
    assert (output.reasoning, output.usage.reasoning_tokens) == ('a<tool_call>\n{"', 5)


def test_without_a_grammar_the_tag_ends_a_thought_that_is_never_closed():
    assert QWEN.says(OPENED, "Hm\n<tool_call>f", call="<tool_call>") == ("Hm", "<tool_call>f")


@pytest.mark.parametrize("fields", [{}, {"regex": "[A-Za-z.]+"}])
def test_glm_may_write_a_line_break_before_its_thought(fields):
    model = Model("[gMASK]<think>", added=["<think>", "</think>"])
    assert model.says("<turn>", "\n<think>Hm</think>\nRed.", **fields) == ("Hm", "Red.")
    assert model.says("<turn>", "\nRed.", **fields) == ("", "Red.")
