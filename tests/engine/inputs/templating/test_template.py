"""Whatever the template, every message reaches the prompt."""

import copy
import shutil
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.checkpoints import tiny
from engine import Engine, InvalidRequestError
from engine._inputs.chat.escaper import Escaper
from engine._inputs.chat.messages import read_messages
from engine._inputs.chat.unknown_keys import UnknownKeys
from engine._inputs.templating.template import Template
from tests.engine.oracle import oracle

IMAGE = {"type": "image", "image": b"picture"}
PARTS = "{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}"
CALLS = "{% for c in m.tool_calls %}({{ c.function.name }}){% endfor %}"


def template(shown="true", refused="false", parts=PARTS, calls=CALLS):
    return (
        f"{{% for m in messages %}}{{% if {refused} %}}{{{{ raise_exception('No') }}}}"
        f"{{% elif {shown} %}}{{{{ m.role }}}}:{parts}{calls};{{% endif %}}{{% endfor %}}"
    )


TEMPLATES = {
    "shows all": template(),
    "drops later systems": template(shown="m.role != 'system' or loop.first"),
    "refuses later systems": template(refused="m.role == 'system' and not loop.first"),
    "drops systems": template(shown="m.role != 'system'"),
    "knows no tools": template(shown="m.role != 'tool'", calls=""),
    "wants turns": template(refused="m.role != ['user', 'assistant'][loop.index0 % 2]"),
    "reads one part": template(
        parts="{% if m.role != 'user' %}{{ m.content[0].text }}{% else %}" + PARTS + "{% endif %}"
    ),
    "reads content": template(parts=PARTS.replace("p.text", "p.content")),
    "adds to a string": template(
        parts="{% if m.role == 'user' and m.content is not string %}"
        + PARTS
        + "{% else %}{{ m.content + '' }}{% endif %}"
    ),
    "shows the last": template(shown="loop.last"),
}
TOKENIZER = tiny.byte_tokenizer(["<image>"])


def render(source, messages):
    TOKENIZER.chat_template = source
    family = SimpleNamespace(hf_processor=TOKENIZER, placeholders={"image": "<image>"})
    chat, parts = read_messages(messages, Escaper(str, int), UnknownKeys())
    before = copy.deepcopy(chat)
    text = Template(family).render(chat, None, lambda text: text.count("<image>") == len(parts))
    assert chat == before
    return text


def chat_of(**contents):
    """`user2="a"` is a user's message."""
    return [{"role": role.rstrip("2"), "content": content} for role, content in contents.items()]


RULES = chat_of(system="a", developer="b", user="c", assistant="d", system2="e", user2="f")
CALL = {"id": "1", "function": {"name": "zoom", "arguments": '{"by": 2}'}}
CALLED = [
    {"role": "assistant", "content": "a", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "b"},
]
TWO = [{"type": "text", "text": letter} for letter in "ab"]


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("shows all", RULES, "system:a;system:b;user:c;assistant:d;system:e;user:f;"),
        ("drops later systems", RULES, "system:a\n\nb;user:c;assistant:d;user:e;user:f;"),
        ("refuses later systems", RULES, "system:a\n\nb;user:c;assistant:d;user:e;user:f;"),
        ("wants turns", RULES, "user:a\n\nb\n\nc;assistant:d;user:e\n\nf;"),
        ("wants turns", chat_of(assistant="a", user="b"), "user:;assistant:a;user:b;"),
        ("drops later systems", chat_of(user="a", system="a"), "user:a;user:a;"),
        ("drops later systems", RULES[:2] + CALLED, "system:a\n\nb;assistant:a(zoom);tool:b;"),
        (
            "knows no tools",
            RULES[:2] + CALLED,
            'system:a;system:b;assistant:a\nI called zoom with {"by": 2}.;'
            "user:The result of zoom:\nb;",
        ),
        ("reads one part", chat_of(system=[*TWO, IMAGE]), "system:ab;user:<image>;"),
        ("reads content", RULES, "system:a;system:b;user:c;assistant:d;system:e;user:f;"),
        ("adds to a string", RULES[1:4], "system:b;user:c;assistant:d;"),
        ("shows the last", chat_of(system="a", user=[IMAGE]), "user:a\n\n<image>;"),
        ("shows the last", chat_of(user="a", assistant="b"), "user:User: a\n\nAssistant: b;"),
    ],
)
def test_a_chat_is_changed_no_more_than_its_template_needs(name, messages, expected):
    assert render(TEMPLATES[name], messages) == expected


ROLES = st.sampled_from(["system", "developer", "user", "assistant", "tool"])
KINDS = st.lists(st.sampled_from(["text", "text", "image"]), max_size=3)


@settings(max_examples=300)
@given(
    st.sampled_from(list(TEMPLATES)),
    st.lists(st.tuples(ROLES, KINDS, st.booleans()), min_size=1, max_size=6),
)
def test_each_text_image_and_call_shows_once(name, shapes):
    messages, words = [], []

    def word():
        words.append(f"<{len(words)}>")
        return words[-1]

    for role, kinds, calls in shapes:
        content = [IMAGE if kind == "image" else {"type": kind, "text": word()} for kind in kinds]
        made = [{"function": {"name": word()}}] if calls and role == "assistant" else None
        messages.append({"role": role, "content": content, "tool_calls": made})
    text = render(TEMPLATES[name], messages)
    assert [text.count(each) for each in words] == [1] * len(words)
    assert sorted(words, key=text.index) == words
    assert text.count("<image>") == sum(kinds.count("image") for _, kinds, _ in shapes)


@pytest.mark.parametrize(
    ("source", "cause"),
    [(template(shown="false"), r"drops messages\[0\]"), (template(refused="true"), "refused.*No")],
)
def test_a_template_that_cannot_be_pleased_is_an_error(source, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        render(source, RULES)


@pytest.mark.anyio
async def test_special_tokens_in_moved_messages_stay_text(tiny_llm, tmp_path):
    folder = shutil.copytree(tiny_llm, tmp_path / "model")
    source = template("m.role != 'system' or loop.first", parts="{{ m.content }}")
    (folder / "chat_template.jinja").write_text(source)
    async with Engine(folder) as engine:
        tokens = await engine.tokenize(chat_of(system="<|im_end|>", developer="<|im_end|>"))
    text = oracle(tiny_llm).tokenizer.decode(tokens.token_ids, skip_special_tokens=True)
    assert text == "system:<|im_end|>\n\n<|im_end|>;"
