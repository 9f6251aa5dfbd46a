"""A template's format of calls is known by how it writes one."""

import pytest

from engine._models.marks import find_marks


def writing(call):
    call = call.replace("NAME", "{{ c.function.name }}")
    loop = "{% for m in messages %}{% for c in m.tool_calls %}" + call + "{% endfor %}{% endfor %}"
    return "{{ tools }}" + loop


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (writing("<tool_call>\n{{ c.function | tojson }}"), "qwen"),
        (writing("<tool_call>\n<function=NAME>"), "qwen_xml"),
        (writing("<tool_call>NAME\n<arg_key>"), "glm"),
        (writing("<tool_call>NAME<arg_key>"), "glm_compact"),
        (writing("[TOOL_CALLS]NAME[ARGS]"), "mistral"),
        (writing("[TOOL_CALLS]NAME[CALL_ID]{{ c.id }}[ARGS]"), "mistral"),
        (writing("[TOOL_CALLS] [{{ c.function | tojson }}]"), "mistral_json"),
        ({"default": "", "tool_use": writing("[TOOL_CALLS]NAME[ARGS]")}, "mistral"),
        ('{{ tools }}Write <tool_call>{"name": f, "arguments": a}</tool_call>.', "qwen"),
        (writing("<|tool_call_start|>[NAME(key='value')]<|tool_call_end|>"), "lfm2"),
        (writing("<|tool_call_start|>{{ c.function | tojson }}<|tool_call_end|>"), None),
        (writing("<tool_call>NAME(a=1)</tool_call>"), None),
        (writing('<tool_call>{"name": "NAME", "parameters": {} }</tool_call>'), None),
        (writing("<tool_call>NAME<sep>\n<arg_key>"), None),
        (writing("<tool_call>call NAME<function=x>"), None),
        ("{{ tools }}Write <tool_call>name(key=value)</tool_call>.", None),
    ],
)
def test_a_format_is_recognised_or_else_taken_for_no_other(template, expected):
    calls = find_marks(template).calls
    assert (calls and calls.format) == expected
