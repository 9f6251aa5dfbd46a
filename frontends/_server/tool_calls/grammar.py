"""The grammar of a reply that may call functions."""

import json
import re
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from frontends._server.tool_calls.format import Function, Notation, Offer
from frontends._server.tool_calls.rules import LarkRules, one_of
from frontends._server.tool_calls.schema import argument_types
from frontends._server.tool_calls.text_grammar import text_or_calls
from frontends._server.tool_calls.values import quoted

_LEXEME = re.compile(r'"[^"]*"|[:,] |\w+|.', re.DOTALL)  # as JSON is cut up
_MOST_JSON_TYPES = 12_000  # Each takes a few of the 65,525 symbols that a grammar may have.


def with_grammar(offer: Offer) -> Offer:
    form = offer.format
    rules = LarkRules(offer.tokens)
    before = rules.text(form.before_arguments)
    tail = rules.text(form.tail)
    # For JSON, llguidance enforces more keywords than `LarkRules` does, but it shares no rules.
    exact = [each for each in offer.functions if offer.required or each.strict]
    as_json = form.notation == Notation() and _count_types(exact) <= _MOST_JSON_TYPES
    bodies = {
        function.name: rules.rule(f"{before} {_arguments(rules, function, offer, as_json)} {tail}")
        for function in offer.functions
    }
    # All ways to start a call share one list of names, as llguidance limits the open alternatives.
    named = rules.rule(
        " | ".join(f"{rules.text(name + form.after_name)} {body}" for name, body in bodies.items())
    )
    call = f"{_any_of(rules, form.starts)} {named}"
    more = f"({_any_of(rules, form.between)} {call})*" if offer.parallel else ""
    end = f"{rules.text(form.end_tag)}?" if form.end_tag in offer.tokens and form.end_tag else ""
    rest = rules.rule(f"{more} {rules.text(form.last)} {end}")

    if offer.required or offer.answer:
        starts = [f"{rules.text(form.tag)} {_any_of(rules, form.firsts)} {call} {rest}"]
        if form.end_tag:
            starts.append(f"{_untagged(rules, offer, bodies)} {rest}")
        if offer.answer and not offer.required:
            starts.append(rules.json(offer.answer.schema, offer.answer.strict, offer.answer.where))
    else:
        starts = [text_or_calls(rules, offer, bodies, rest)]
    return replace(
        offer,
        functions=[_for_parser(each, form.notation, rules) for each in offer.functions],
        grammar="\n".join([f"start: {' | '.join(starts)}", *rules.lines]),
        names={"grammar": "tools"} | rules.places,
        ignored=rules.ignored,
    )


def _for_parser(function: Function, notation: Notation, rules: LarkRules) -> Function:
    """Add what a parser needs to tell 5 from "5", where the notation does not show that."""
    if not notation.before_key or function.name in rules.unchecked:
        return function
    return replace(function, argument_types=argument_types(function, rules.deadline))


def _any_of(rules: LarkRules, texts: Iterable[str]) -> str:
    return one_of(list(map(rules.text, texts)))


def _untagged(rules: LarkRules, offer: Offer, bodies: Mapping[str, str]) -> str:
    """Return the expression of a first call that has no tag.

    The lexer never goes back, so an answer that starts like a call must be cut up like it.
    """
    form = offer.format
    # A JSON string is one lexeme, so a quote that opens the name goes with the name.
    quote = '"' if form.after_name.startswith('"') else ""
    leads = [first + start.removesuffix(quote) for first in form.firsts for start in form.starts]
    names = [f"{_cut_up(quote + name + form.after_name)} {body}" for name, body in bodies.items()]
    return f"{one_of(list(map(_cut_up, leads)))} {rules.rule(' | '.join(names))}"


def _cut_up(text: str) -> str:
    return " ".join(map(quoted, _LEXEME.findall(text)))


def _count_types(functions: Iterable[Function]) -> int:
    """Return roughly how many values the functions' schemas describe."""
    return sum(json.dumps(function.schema).count('"type"') for function in functions)


def _arguments(rules: LarkRules, function: Function, offer: Offer, as_json: bool) -> str:
    notation, schema = offer.format.notation, {"type": "object", **function.schema}
    if offer.required or function.strict:
        # A schema allows keys that it does not list, but a function does not take them.
        listed = "properties" in schema or not function.schema
        if listed and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
            schema = {"additionalProperties": False, **schema}
        if as_json:
            return rules.json(schema, function.strict, function.where)
    return rules.arguments(replace(function, schema=schema), notation)
