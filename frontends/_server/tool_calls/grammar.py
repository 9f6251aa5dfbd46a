"""The grammar of a reply that may call functions."""

import re

from msgspec.structs import replace

from frontends._server.tool_calls.format import Function, Notation, Offer
from frontends._server.tool_calls.rules import ANYTHING, Rules
from frontends._server.tool_calls.schema import argument_types
from frontends._server.tool_calls.values import quoted

_LEXEME = re.compile(r'"[^"]*"|[:,] |\w+|.', re.DOTALL)  # as JSON is cut up


def with_grammar(offer: Offer) -> Offer:
    form, rules = offer.format, Rules(offer.tokens)
    tail = rules.text(form.tail)
    bodies = {
        head % function.name: rules.rule(f"{arguments} {tail}")
        for function in offer.functions
        for arguments in [_arguments(rules, function, offer)]
        for head in form.heads
    }
    call = rules.rule(" | ".join(f"{rules.text(head)} {body}" for head, body in bodies.items()))
    more = f"(({' | '.join(map(rules.text, form.between))}) {call})*" if offer.parallel else ""
    end = f"{rules.text(form.end_tag)}?" if form.end_tag in offer.tokens and form.end_tag else ""
    rest = rules.rule(f"{more} {rules.text(form.last)} {end}")
    # What shows that calls have begun, and what follows it.
    openings = {form.tag: f"{rules.text(form.first)} {call}"}
    if form.end_tag:
        openings |= {form.first + head: body for head, body in bodies.items()}

    free = not (offer.required or offer.answer)
    starts = [f"{_opening(rules, offer, text)} {then} {rest}" for text, then in openings.items()]
    if free:
        starts.append(_text(rules, offer))
    elif offer.answer and not offer.required:
        starts.append(rules.json(offer.answer.schema, offer.answer.strict, offer.answer.where))
    return replace(
        offer,
        functions=[_for_parser(each, form.notation, rules) for each in offer.functions],
        grammar="\n".join([f"start: {' | '.join(starts)}", *rules.lines]),
        names={"grammar": "tools"} | rules.places,
        ignored=rules.ignored,
    )


def _for_parser(function: Function, notation: Notation, rules: Rules) -> Function:
    """Add what a parser needs to tell 5 from "5", where the notation does not show that."""
    if not notation.before_key or function.name in rules.unchecked:
        return function
    return replace(function, argument_types=argument_types(function, rules.deadline))


def _text(rules: Rules, offer: Offer) -> str:
    """Any text but one that spells a special tag, which the parser would take for that token."""
    tag = offer.format.tag
    spelt = f" & ~({ANYTHING} {quoted(tag)} {ANYTHING})" if tag in offer.tokens else ""
    return rules.rule(ANYTHING + spelt, "TEXT")


def _opening(rules: Rules, offer: Offer, text: str) -> str:
    if not (offer.required or offer.answer):
        if text in offer.tokens:
            return f"{_text(rules, offer)}? {rules.text(text)}"
        return rules.rule(f"{_text(rules, offer)} {quoted(text)}", "lead", "[lazy]")
    if text == offer.format.tag:
        return rules.text(text)
    # The lexer never goes back, so an answer that starts like a call must be cut up like it.
    return " ".join(map(quoted, _LEXEME.findall(text)))


def _arguments(rules: Rules, function: Function, offer: Offer) -> str:
    notation, schema = offer.format.notation, {"type": "object", **function.schema}
    if offer.required or function.strict:
        # A schema allows keys that it does not list, but a function does not take them.
        listed = "properties" in schema or not function.schema
        if listed and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
            schema = {"additionalProperties": False, **schema}
        if notation == Notation():  # for JSON, llguidance enforces more keywords than `Rules` does
            return rules.json(schema, function.strict, function.where)
    return rules.arguments(replace(function, schema=schema), notation)
