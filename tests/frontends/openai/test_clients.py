"""Tests the requests that real agents and OCR pipelines send."""

import json

import pytest

from bench.harness.inputs import data_uri, draw_image, image_part, user
from bench.harness.server import Server, foveal
from tests.engine.templates import STRINGS
from tests.frontends.openai.sdk import connect, refusal

RESPONSES = "/v1/responses"
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
QUERY = {"properties": {"query": {"const": "cats"}}, "required": ["query"], "type": "object"}


def function(name, **more):
    return {"type": "function", "name": name, "strict": False, "parameters": NO_ARGUMENTS, **more}


PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "description": "Edits files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /.+/'},
}
GOALS = {"type": "namespace", "name": "goals", "description": "Goals.", "tools": [function("get")]}
SEARCH = {
    "type": "tool_search",
    "execution": "client",
    "description": "Finds.",
    "parameters": QUERY,
}
CODEX = {
    "input": [
        {"type": "message", "id": "m", "role": "developer", "content": "Be brief."},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    ],
    "tools": [function("run"), PATCH, GOALS, SEARCH, {"type": "web_search", "external": False}],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"effort": "medium", "summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread",
    "text": {"verbosity": "low"},
    "client_metadata": {"turn_id": "1"},
}


@pytest.fixture(scope="module")
def agent(checkpoint):
    """Start a server whose template shows tools, calls and results."""
    settings = {"model": checkpoint("qwen3_moe"), "served_model_name": "tiny"}
    with Server(foveal(), settings | {"chat_template": STRINGS}) as server:
        yield server.wait_until_ready()


def ignored(response):
    return set(response.raise_for_status().headers["x-ignored-fields"].split(", "))


def prompt_tokens(agent, **fields):
    reply = agent.http.post(RESPONSES, json=CODEX | {"max_output_tokens": 1} | fields)
    return reply.raise_for_status().json()["usage"]["input_tokens"]


def test_codex_is_answered_and_told_what_has_no_effect(agent):
    assert ignored(agent.http.post(RESPONSES, json=CODEX | {"max_output_tokens": 1})) == {
        *("client_metadata", "prompt_cache_key", "text.verbosity", "reasoning.summary"),
        *("include[0]", "reasoning.effort", "tools[1].format", "tools[4]"),
    }
    for tools, choice in (
        (CODEX["tools"], {"type": "web_search"}),
        ([{"type": "web_search"}], "required"),
    ):
        fields = {"tools": tools, "tool_choice": choice}
        assert refusal(agent, RESPONSES, CODEX | fields) == "tool_choice"


def test_each_kind_of_tool_gets_its_kind_of_call_and_takes_it_back(agent):
    [quote] = agent.http.post("/tokenize", json={"prompt": '"'}).json()["tokens"]
    [brace] = agent.http.post("/tokenize", json={"prompt": "}"}).json()["tokens"]
    [letter] = agent.http.post("/tokenize", json={"prompt": "x"}).json()["tokens"]
    writes_x = {"logit_bias": {letter: 100, quote: 99, brace: 90}, "frequency_penalty": 2}
    items = list(CODEX["input"])
    with connect(agent) as client:
        for choice, result in (
            ({"type": "function", "name": "get", "namespace": "goals"}, "function_call_output"),
            ({"type": "custom", "name": "apply_patch"}, "custom_tool_call_output"),
            ({"type": "tool_search"}, "tool_search_output"),
        ):
            options = {"input": items, "tools": CODEX["tools"], "tool_choice": choice}
            options |= {"model": "tiny", "temperature": 0, "max_output_tokens": 90}
            reply = agent.http.post(RESPONSES, json=options | writes_x | {"stream": True})
            events = [json.loads(line[6:]) for line in reply.iter_lines() if line[:5] == "data:"]
            [call] = events[-1]["response"]["output"]
            assert (events[-2]["item"], call["status"]) == (call, "completed")
            before = prompt_tokens(agent, input=items)
            answer = {"tools": []} if call["type"] == "tool_search_call" else {"output": "Done"}
            items += [call, {"type": result, "call_id": call["call_id"], **answer}]
            assert prompt_tokens(agent, input=items) > before + 30
        patch = {"tools": [PATCH], "tool_choice": "required", "parallel_tool_calls": False}
        [typed] = client.responses.create(
            model="tiny", input="Hi", extra_body=writes_x, **patch
        ).output
    member, custom, search = items[2::2]
    assert (member["type"], member["name"], member["namespace"]) == (
        "function_call",
        "get",
        "goals",
    )
    assert (custom["type"], custom["name"]) == ("custom_tool_call", "apply_patch")
    assert custom["input"].startswith("x") and typed.input.startswith("x")
    assert (search["execution"], search["arguments"]) == ("client", {"query": "cats"})


def test_a_deferred_tool_is_shown_once_it_is_loaded_or_nothing_could_load_it(agent):
    deferred = function("later", description="x" * 500, defer_loading=True)
    without = prompt_tokens(agent, tools=[SEARCH])
    assert prompt_tokens(agent, tools=[SEARCH, deferred]) == without
    assert prompt_tokens(agent, tools=[deferred, {"type": "tool_search"}]) > 500
    for kind in ("tool_search_output", "additional_tools"):
        items = [*CODEX["input"], {"type": kind, "tools": [GOALS | {"tools": [deferred]}]}]
        assert prompt_tokens(agent, tools=[SEARCH], input=items) > without + 500


def test_claude_code_loads_and_removes_tools_in_mid_conversation(agent):
    def count(*blocks, tools=()):
        call = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
        messages = [*user("Hi"), {"role": "assistant", "content": [call]}, *user(*blocks)]
        request = {"messages": messages, "tools": [search, later, *tools]}
        request["thinking"] = {"type": "between_tools"}
        return agent.http.post("/v1/messages/count_tokens", json=request).json()["input_tokens"]

    def result(block):
        return {"type": "tool_result", "tool_use_id": "a", "content": [block]}

    def change(kind, **tool):
        return {"type": kind, "tool": {"type": "tool_reference", **tool}}

    search = {"name": "search", "input_schema": {"type": "object"}}
    later = search | {"name": "later", "description": "x" * 500, "defer_loading": True}
    nothing = result({"type": "text", "text": "None"})
    loading = result({"type": "tool_reference", "tool_name": "later"})
    hosted = {"type": "tool_search_tool_bm25", "name": "tool_search_tool_bm25"}
    hidden = [count(nothing), count(loading, change("tool_removal", name="later"))]
    shown = [
        count(loading),
        count(nothing, change("tool_addition", name="later")),
        count(nothing, change("tool_addition", type="tool_definition", definition=later)),
        count(nothing, tools=[hosted]),
    ]
    assert max(hidden) + 400 < min(shown)


def test_claude_code_warms_the_cache_with_no_tokens(agent):
    request = {"messages": user("A long system prompt. " * 9), "max_tokens": 0}
    request |= {"thinking": {"type": "adaptive", "display": "updates"}}
    request["tools"] = [{"type": "web_search_20260209", "name": "web_search"}]
    response = agent.http.post("/v1/messages", json=request)
    assert ignored(response) == {"thinking.display", "tools[0]"}
    reply = response.json()
    assert (reply["content"], reply["stop_reason"]) == ([], "max_tokens")
    assert reply["usage"]["output_tokens"] == 0
    again = agent.http.post("/v1/messages", json=request | {"max_tokens": 1}).json()
    assert again["usage"]["cache_read_input_tokens"] > 180
    forced = request | {"tool_choice": {"type": "tool", "name": "web_search"}}
    assert agent.http.post("/v1/messages", json=forced).status_code == 400


def test_a_request_may_have_1024_tools(agent):
    tools = [{"name": f"t{number}", "input_schema": NO_ARGUMENTS} for number in range(1025)]
    request = {"messages": user("Hi"), "max_tokens": 60, "truncate_prompt_tokens": 50}
    functions = [{"type": "function", "function": {"name": tool["name"]}} for tool in tools]
    request |= {"tools": functions[:-1], "tool_choice": "required", "parallel_tool_calls": False}
    [choice] = agent.http.post("/v1/chat/completions", json=request).json()["choices"]
    assert choice["message"]["tool_calls"][0]["function"]["name"].startswith("t")
    assert refusal(agent, "/v1/chat/completions", request | {"tools": functions}) == "tools"
    counted = {"messages": user("Hi"), "tools": tools[:-1]}
    assert agent.http.post("/v1/messages/count_tokens", json=counted).json()["input_tokens"] > 9999


def test_mineru_bans_repeated_ngrams(server):
    image = image_part(data_uri(draw_image(1, 64, 48)))
    request = {"messages": user(image, "\nLayout Detection:"), "temperature": 0.0, "top_p": 0.01}
    request |= {"top_k": 1, "presence_penalty": 0.0, "repetition_penalty": 1.0}
    request |= {"max_tokens": 12, "max_completion_tokens": 12, "skip_special_tokens": False}
    request |= {"logit_bias": {"200": 100}, "return_token_ids": True, "ignore_eos": True}
    extra = {"vllm_xargs": {"no_repeat_ngram_size": 4, "debug": False}}
    looping = server.http.post("/v1/chat/completions", json=request)
    banned = server.http.post("/v1/chat/completions", json=request | extra)
    assert looping.json()["choices"][0]["token_ids"] == [200] * 12
    tokens = banned.json()["choices"][0]["token_ids"]
    assert tokens[:4] == [200] * 4 and tokens[4] != 200
    assert ignored(banned) == {"vllm_xargs.debug"}


def test_lm_eval_and_rerank_clients_find_their_routes(server):
    info = server.http.get("/tokenizer_info").json()
    end = {"prompt": info["eos_token"], "add_special_tokens": False}
    assert len(server.http.post("/tokenize", json=end).json()["tokens"]) == 1
    assert "add_generation_prompt" in info["chat_template"]

    request = {"query": "A dog", "documents": ["A cat", "A puppy"], "top_n": 1}
    expected = server.http.post("/v1/rerank", json=request).json()["results"]
    [result] = server.http.post("/v2/rerank", json=request | {"model": "tiny"}).json()["results"]
    assert result["index"] == expected[0]["index"]
    assert refusal(server, "/v2/rerank", {"query": "A dog"}) == "documents"
