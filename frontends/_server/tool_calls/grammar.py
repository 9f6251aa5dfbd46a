r"""Writes the Lark grammar of a reply that may call functions.

It runs in the worker thread that reads the request. The grammar is built from the inside out:

1. Each function gets a *body*, which is the rule for all that follows its name. The arguments are
   either llguidance's `%json` or the rules of `argument_rules`.
2. A *call* is any function's name and then its body.
3. The *rest* is what may follow the first call: more calls, and the closing marks.
4. The start rule puts the tag before the first call. If the model is free to write text instead,
   `text_grammar` writes the start rule.

For example, take Mistral's format, `[TOOL_CALLS]zoom[ARGS]{...}`, with the functions `zoom` and
`clock`, of which one or more must be called. If the two marks are the tokens 9 and 32, the grammar
is this, less its empty strings and spare parentheses:

    start: <[9]> rule4 rule5
    json0: %json {the schema of zoom}
    rule1: json0                                          the body of zoom
    json2: %json {the schema of clock}
    rule3: json2                                          the body of clock
    rule4: "zoom" <[32]> rule1 | "clock" <[32]> rule3     a call
    rule5: (<[9]> rule4)*                                 the rest
"""

import json
import re
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from frontends._server.tool_calls.argument_rules import ArgumentRules
from frontends._server.tool_calls.format import CallFormat, Function, Notation, Offer
from frontends._server.tool_calls.rules import LarkRules, one_of
from frontends._server.tool_calls.schema import Schema, argument_types
from frontends._server.tool_calls.text_grammar import text_or_calls
from frontends._server.tool_calls.values import quoted

_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] |\w+|.', re.DOTALL)
_MAX_JSON_TYPES = 12_000  # Each takes a few of the 65,525 symbols that a grammar may have.


def with_grammar(offer: Offer) -> Offer:
    """Return the offer with its grammar, and with what a parser needs to know of its functions."""
    rules = LarkRules(offer.special_tokens)
    argument_rules = ArgumentRules(rules)
    bodies = _write_bodies(rules, argument_rules, offer)
    start = _write_start(rules, offer, bodies)
    functions = [
        _with_argument_types(function, offer.format.notation, argument_rules)
        for function in offer.functions
    ]
    return replace(
        offer,
        functions=functions,
        grammar="\n".join([f"start: {start}", *rules.lines]),
        names={"grammar": "tools"} | rules.schema_paths,
        ignored=argument_rules.ignored,
    )


def _write_bodies(rules: LarkRules, argument_rules: ArgumentRules, offer: Offer) -> dict[str, str]:
    """Return the rule for all that follows each function's name, by that name."""
    notation = offer.format.notation
    before_arguments = rules.literal(offer.format.before_arguments)
    after_arguments = rules.literal(offer.format.after_arguments)
    # `%json` enforces more keywords than `ArgumentRules` does, but it shares no rules between
    # schemas. So it serves only the functions that must be exact, and only if they are few enough.
    exact_functions = [function for function in offer.functions if _is_exact(function, offer)]
    can_use_json = notation == Notation() and _count_types(exact_functions) <= _MAX_JSON_TYPES

    bodies = {}
    for function in offer.functions:
        is_exact = _is_exact(function, offer)
        schema = _arguments_schema(function, is_exact)
        if is_exact and can_use_json:
            arguments = rules.add_json(schema, function.strict, function.path)
        else:
            arguments = argument_rules.add(replace(function, schema=schema), notation)
        bodies[function.name] = rules.add(f"{before_arguments} {arguments} {after_arguments}")
    return bodies


def _is_exact(function: Function, offer: Offer) -> bool:
    """Return whether the function's schema is to be enforced as exactly as is possible."""
    return offer.required or function.strict


def _count_types(functions: Iterable[Function]) -> int:
    """Return roughly how many values the functions' schemas describe."""
    return sum(json.dumps(function.schema).count('"type"') for function in functions)


def _arguments_schema(function: Function, is_exact: bool) -> Schema:
    """Return the function's schema with the keywords that are implied for arguments."""
    schema = {"type": "object", **function.schema}
    # A schema allows keys that it does not list, but a function does not take them.
    lists_keys = "properties" in schema or not function.schema
    is_composed = bool(schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"})
    if is_exact and lists_keys and not is_composed:
        return {"additionalProperties": False, **schema}
    return schema


def _write_start(rules: LarkRules, offer: Offer, bodies: Mapping[str, str]) -> str:
    """Return the expression for the whole reply."""
    call_format = offer.format
    # All ways to start a call share one list of names, as llguidance limits the open alternatives.
    named_bodies = [
        f"{rules.literal(name + call_format.after_name)} {body}" for name, body in bodies.items()
    ]
    name_and_body = rules.add(" | ".join(named_bodies))
    call = f"{rules.any_literal(call_format.before_name)} {name_and_body}"
    rest = _write_rest(rules, offer, call)
    if not offer.required and not offer.answer:
        return text_or_calls(rules, offer, bodies, rest)

    tag = rules.literal(call_format.tag)
    alternatives = [f"{tag} {rules.any_literal(call_format.after_tag)} {call} {rest}"]
    if call_format.end_tag:
        alternatives.append(f"{_write_untagged_call(rules, call_format, bodies)} {rest}")
    if offer.answer and not offer.required:
        answer = offer.answer
        alternatives.append(rules.add_json(answer.schema, answer.strict, answer.path))
    return " | ".join(alternatives)


def _write_rest(rules: LarkRules, offer: Offer, call: str) -> str:
    """Return the rule for all that may follow the first call."""
    call_format = offer.format
    more_calls = ""
    if offer.parallel:
        more_calls = f"({rules.any_literal(call_format.between_calls)} {call})*"
    end_tag = ""
    if call_format.end_tag and call_format.end_tag in offer.special_tokens:
        end_tag = f"{rules.literal(call_format.end_tag)}?"
    return rules.add(f"{more_calls} {rules.literal(call_format.after_calls)} {end_tag}")


def _write_untagged_call(
    rules: LarkRules, call_format: CallFormat, bodies: Mapping[str, str]
) -> str:
    """Return the expression for a first call that has no tag.

    A JSON answer may start like such a call. The lexer never goes back, so the call must be split
    into the same lexemes as JSON is.
    """
    # A JSON string is one lexeme, so a quote that opens the name goes with the name.
    quote = '"' if call_format.after_name.startswith('"') else ""
    leads = [_as_json_lexemes(lead.removesuffix(quote)) for lead in call_format.leads()]
    named_bodies = [
        f"{_as_json_lexemes(quote + name + call_format.after_name)} {body}"
        for name, body in bodies.items()
    ]
    return f"{one_of(leads)} {rules.add(' | '.join(named_bodies))}"


def _as_json_lexemes(text: str) -> str:
    """Return an expression for the text, with one literal for each lexeme that it has as JSON."""
    return " ".join(map(quoted, _JSON_LEXEME.findall(text)))


def _with_argument_types(
    function: Function, notation: Notation, argument_rules: ArgumentRules
) -> Function:
    """Add what a parser needs to tell 5 from "5", where the notation does not show that."""
    if not notation.before_key or function.name in argument_rules.unconstrained_functions:
        return function
    return replace(function, argument_types=argument_types(function, argument_rules.deadline))
