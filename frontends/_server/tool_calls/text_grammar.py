"""Writes the start rule of a reply that may be text, calls, or text and then calls.

A model may mention its own tag, or quote its instructions, so the tag alone commits it to nothing.
The text is cut after each *cue*. That is the tag or, in a format whose tag is optional, the text
just before the first name. A call begins only if an offered function's name comes next, and
anything else is more text. With the function `zoom` on offer, a reply divides like this:

    Calls start with [TOOL_CALLS]  , like so: [TOOL_CALLS]  zoom[ARGS]  {"area": "top"}
    up to a cue, and no name next  up to a cue              a head      its body

Two rules describe the text: `prose` is any text that is not empty, and `cued` is a text that ends
in a cue. They are left-recursive, so that a token costs the same after any number of cues.

After its calls, a reply may go on in text, and then call again. Otherwise a model that wrote a line
break and meant to go on in words would be forced into a call that it never wanted.

This runs in the worker thread that reads the request.
"""

from collections.abc import Mapping

import msgspec

from frontends._server.tool_calls.format import Offer
from frontends._server.tool_calls.rules import ANYTHING, LarkRules, one_of
from frontends._server.tool_calls.values import quoted

# A reply that opens with the tag and then one of these means to call. It is held to a valid call.
_LIKE_A_CALL = r"/\s*([{\[]|<[^\/])/"
_LIKE_A_NAME = "/[A-Za-z0-9_]/"  # This counts too, in a format where a word follows the tag.


class _CueRules(msgspec.Struct, frozen=True, kw_only=True):
    """The parts of the grammar that depend on what the format's cue is."""

    prose: list[str]  # These are further alternatives of the rule `prose`.
    cued: list[str]  # These are the alternatives of the rule `cued`.
    before_call: str  # This is the expression for all that precedes the first call's head.


def text_or_calls(rules: LarkRules, offer: Offer, bodies: Mapping[str, str], rest: str) -> str:
    """Return the expression for the whole reply.

    `bodies` has the rule for all that follows each function's name. `rest` follows the first call.
    """
    text = _write_text(rules, offer)
    first_call, any_head = _write_first_call(rules, offer, bodies)
    text_without_head = rules.add(_not_starting_with(text, any_head), "TEXT")
    nonempty_text = rules.add(f"{text} & /(?s:.+)/", "TEXT")
    if offer.format.end_tag:
        cue_rules = _write_lead_as_cue(rules, offer, text, any_head)
    else:
        cue_rules = _write_tag_as_cue(rules, offer, text, any_head)
    prose = [nonempty_text, f"cued {text_without_head}?", *cue_rules.prose]
    rules.define("prose", " | ".join(prose))
    rules.define("cued", " | ".join(cue_rules.cued))
    calls = f"{cue_rules.before_call} {first_call} {rest}"
    if not offer.parallel or offer.format.is_list:
        return f"prose? | {calls}"
    # White space must come first. The engine tells a call's end from prose by that, in a thought.
    rules.define("reply", rf"prose | {calls} (/\s+/ reply)?")
    return "reply?"


def _write_lead_as_cue(rules: LarkRules, offer: Offer, text: str, any_head: str) -> _CueRules:
    """Write the rules for a format whose tag is optional, so that the cue is one of its leads."""
    cue = one_of(map(quoted, offer.format.leads()))
    to_first_cue = _write_up_to(rules, cue, text)
    to_next_cue = _write_up_to(rules, cue, text, unless_starting_with=any_head)
    prose = []
    cued = [to_first_cue, f"cued {to_next_cue}"]
    if offer.format.tag in offer.special_tokens:
        # No terminal for text matches a special token, so the tag needs a rule.
        rules.define("tagged", f"prose? {rules.literal(offer.format.tag)}")
        prose.append(f"tagged {text}?")
        cued.append(f"tagged {to_first_cue}")
    return _CueRules(prose=prose, cued=cued, before_call="cued")


def _write_tag_as_cue(rules: LarkRules, offer: Offer, text: str, any_head: str) -> _CueRules:
    """Write the rules for a format whose calls always follow the tag.

    A tag that opens the reply is kept out of `cued`, because fewer texts may follow it.
    """
    tag = rules.literal(offer.format.tag)
    call_starts = [_LIKE_A_CALL, any_head]
    if any(not lead or lead[0].isalpha() for lead in offer.format.leads()):
        call_starts.append(_LIKE_A_NAME)
    like_a_call = one_of(call_starts)
    # A line break alone is not text yet, as a call may still follow it.
    text_unlike_a_call = rules.add(rf"{_not_starting_with(text, like_a_call)} & ~/\n/", "TEXT")
    if offer.format.tag in offer.special_tokens:
        opening_tag = tag
        cued = [f"prose {tag}"]
    else:
        space_and_tag = rf"/\s*/ {tag}"
        opening_tag = rules.add(space_and_tag, "lead", "[lazy]")
        from_start = _write_up_to(rules, tag, text, unless_starting_with=space_and_tag)
        from_cue = _write_up_to(rules, tag, text, unless_starting_with=any_head)
        from_opening_tag = _write_up_to(rules, tag, text, unless_starting_with=like_a_call)
        cued = [from_start, f"cued {from_cue}", f"{opening_tag} {from_opening_tag}"]
    return _CueRules(
        prose=[f"{opening_tag} {text_unlike_a_call}?"],
        cued=cued,
        before_call=one_of([opening_tag, "cued"]),
    )


def _write_text(rules: LarkRules, offer: Offer) -> str:
    """Return a terminal for any text but one that spells a special tag.

    The parser sees only text, and would take that spelling for the token.
    """
    tag = offer.format.tag
    if tag not in offer.special_tokens:
        return rules.add(ANYTHING, "TEXT")
    return rules.add(f"{ANYTHING} & ~({ANYTHING} {quoted(tag)} {ANYTHING})", "TEXT")


def _write_up_to(
    rules: LarkRules, cue: str, text: str, unless_starting_with: str | None = None
) -> str:
    """Return a lazy lexeme for the text up to and including the first cue."""
    expression = f"({text} {cue})"
    if unless_starting_with:
        expression = _not_starting_with(expression, unless_starting_with)
    return rules.add(expression, "lead", "[lazy]")


def _not_starting_with(expression: str, prefix: str) -> str:
    return f"{expression} & ~({prefix} {ANYTHING})"


def _write_first_call(rules: LarkRules, offer: Offer, bodies: Mapping[str, str]) -> tuple[str, str]:
    """Return the rule for a call after its cue, and a terminal for the heads of all such calls.

    A head is all that lies between the cue and the end of the name. It is one lexeme, because the
    lexer never goes back.
    """
    after_name = offer.format.after_name
    # Where the tag is optional, the lead is the cue, and so is no part of the head.
    leads = [""] if offer.format.end_tag else offer.format.leads()
    lead = one_of(map(quoted, leads))
    calls = []
    for name, body in bodies.items():
        if after_name in offer.special_tokens:
            head = rules.add(f"{lead} {quoted(name)}", "HEAD")
            calls.append(f"{head} {rules.literal(after_name)} {body}")
        else:
            head = rules.add(f"{lead} {quoted(name + after_name)}", "HEAD")
            calls.append(f"{head} {body}")
    any_name = one_of(map(quoted, bodies))
    any_head = rules.add(f"{lead} {any_name} {quoted(after_name)}", "HEAD")
    return rules.add(" | ".join(calls)), any_head
