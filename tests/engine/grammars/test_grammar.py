import json
import re
import shutil
import threading

import pytest

from engine import Engine, InvalidRequestError, SamplingParams
from engine._grammars.compiler import GrammarCompiler
from tests.engine.asking import greedy, together, until_idle

pytestmark = pytest.mark.anyio

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "kind": {"enum": ["cat", "é"]}},
    "required": ["name", "kind"],
    "additionalProperties": False,
}


async def test_a_random_model_is_held_to_each_form(tiny_llm, monkeypatch):
    threads, compile_ = set(), GrammarCompiler.compile
    monkeypatch.setattr(
        GrammarCompiler,
        "compile",
        lambda *a: threads.add(threading.current_thread()) or compile_(*a),
    )
    forms = [{"json_schema": SCHEMA}, {"regex": r"\d{3}-<\|im_end\|>"}]
    forms.append({"grammar": 'start: "<tool_call>" %json {"type": "boolean"} "!"'})
    params = [SamplingParams(max_tokens=99, seed=n, **forms[n % 3]) for n in range(12)]
    async with Engine(tiny_llm) as engine:
        outputs = await together(engine, ["Hi"] * 12, params)
    assert {output.finish_reason for output in outputs} == {"stop"}
    for first, second, third in zip(*[iter(outputs)] * 3, strict=True):
        assert json.loads(first.text)["kind"] in ("cat", "é")
        assert re.fullmatch(forms[1]["regex"], second.text)
        assert third.text in ("<tool_call>true!", "<tool_call>false!")
    assert all(thread.name.startswith("foveal-grammar") for thread in threads)


async def test_a_bad_form_is_refused_by_name(tiny_llm):
    async with Engine(tiny_llm) as engine:
        for form in (
            {"json_schema": {"type": "colour"}},
            {"json_schema": {"$ref": "https://example.com/schema"}},
            {"json_schema": {"enum": [object()]}},
            {"regex": "("},
            {"grammar": "start: missing"},
        ):
            with pytest.raises(InvalidRequestError) as caught:
                await engine.generate("Hi", SamplingParams(**form))
            assert [caught.value.param] == list(form)
        await until_idle(engine)
    with pytest.raises(InvalidRequestError, match="together"):
        SamplingParams(regex="a", grammar="start: /a/")


async def test_a_chain_that_would_crash_or_hang_the_compiler_is_refused(tiny_llm, monkeypatch):
    def schema(length):
        links = {f"a{n}": {"$ref": f"#/$defs/a{n + 1}"} for n in range(length)}
        return {"$ref": "#/$defs/a0", "$defs": links | {f"a{length}": {"type": "null"}}}

    lark = "start: A0\n" + "".join(f'A{n}: A{n + 1} "x"\n' for n in range(10000)) + 'A10000: "x"'
    async with Engine(tiny_llm) as engine:
        assert (await engine.generate("Hi", greedy(json_schema=schema(100)))).text == "null"
        monkeypatch.setattr("engine._grammars.compiler._TRIAL_SECONDS", 2)
        remainders = r'start: %json {"multiple\u004ff": 2147483648} "."'
        for form in ({"json_schema": schema(20000)}, {"grammar": lark}, {"grammar": remainders}):
            with pytest.raises(InvalidRequestError, match="too deep"):
                await engine.generate("Hi", greedy(**form))


async def test_stop_reason_and_min_tokens(tiny_llm):
    async with Engine(tiny_llm) as engine:
        [a], [eos] = (
            (await engine.generate("Hi", greedy(1, regex="a"))).token_ids,
            engine.info.eos_token_ids,
        )
        for changes, reason, count in [
            ({"stop": ["x", "aa"]}, "aa", 2),
            ({"stop": "a", "min_tokens": 3}, "a", 3),
            ({"stop_token_ids": [a]}, a, 1),
            ({"logit_bias": {eos: 100}, "ignore_eos": False, "min_tokens": 4}, None, 5),
        ]:
            output = await engine.generate("Hi", greedy(9, **{"logit_bias": {a: 100}} | changes))
            assert (output.finish_reason, output.stop_reason) == ("stop", reason)
            assert len(output.token_ids) == count


async def test_tools_reach_a_template_that_takes_them(tiny_llm, tmp_path):
    tools = [{"type": "function", "function": {"name": "f", "description": "<|im_end|>"}}]
    async with Engine(tiny_llm) as engine:
        with pytest.raises(InvalidRequestError, match="takes no tools"):
            await engine.generate("Hi", tools=tools)
    folder = shutil.copytree(tiny_llm, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{{ tools | tojson }}<tool_call>{{ messages[0].tool_calls[0].function.arguments.x }}"
    )
    call = {"function": {"name": "f", "arguments": '{"x": 7}'}}
    async with Engine(folder) as engine:
        assert engine.info.tool_call_format == "qwen"
        tokens = await engine.tokenize([{"role": "assistant", "tool_calls": [call]}], tools=tools)
        call["function"]["arguments"] = "[" * 600 + "]" * 600
        with pytest.raises(InvalidRequestError, match="nested too deeply"):
            await engine.tokenize([{"role": "assistant", "tool_calls": [call]}])
    assert len(tokens.token_ids) == len(json.dumps(tools) + "<tool_call>7")
