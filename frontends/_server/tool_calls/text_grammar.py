"""The grammar of a reply that may be text, calls, or text and then calls.

A model may mention its own tag, or quote its instructions, so the tag alone commits it to nothing.
The text is cut after each cue, which is the tag or, where that is optional, the start of a head.
A call begins only if an offered function's name comes next. Anything else is more text.
"""

from collections.abc import Mapping

from frontends._server.tool_calls.format import Offer
from frontends._server.tool_calls.rules import ANYTHING, LarkRules, one_of
from frontends._server.tool_calls.values import quoted

# A reply that opens with the tag and then one of these means to call. It is held to a valid call.
_LIKE_A_CALL = r"/[\n{\[A-Za-z0-9_]|<[^\/]/"


def text_or_calls(rules: LarkRules, offer: Offer, bodies: Mapping[str, str], rest: str) -> str:
    """Return the whole reply's expression.

    `bodies` has the rule of each function's arguments, by its name. `rest` follows the first call.
    The rules are left-recursive, so that a token costs the same after any number of cues.
    """
    form = offer.format
    text = _text(rules, offer)
    named, names = _named(rules, offer, bodies)
    no_name = rules.rule(f"{text} & ~({names} {ANYTHING})", "TEXT")
    # `prose` is any text that is not empty, and `cued` is one that ends in a cue.
    prose = [rules.rule(f"{text} & /(?s:.+)/", "TEXT"), f"cued {no_name}?"]
    tag = rules.text(form.tag)
    if form.end_tag:
        cues = one_of([quoted(first + start) for first in form.firsts for start in form.starts])
        lead = _up_to(rules, cues, text)
        again = _up_to(rules, cues, text, without=names)
        cued = [lead, f"cued {again}"]
        if form.tag in offer.tokens:
            rules.lines.append(f"tagged: prose? {tag}")
            prose.append(f"tagged {text}?")
            cued.append(f"tagged {lead}")
        calling = "cued"
    else:
        call_like = f"({_LIKE_A_CALL} | {names})"
        no_call = rules.rule(f"{text} & ~({call_like} {ANYTHING})", "TEXT")
        if form.tag in offer.tokens:
            opened = tag
            cued = [f"prose {tag}"]
        else:
            opening = rf"/\s*/ {tag}"
            opened = rules.rule(opening, "lead", "[lazy]")
            cued = [
                _up_to(rules, tag, text, without=opening),
                f"cued {_up_to(rules, tag, text, without=names)}",
                f"{opened} {_up_to(rules, tag, text, without=call_like)}",
            ]
        prose.append(f"{opened} {no_call}?")
        calling = one_of([opened, "cued"])
    rules.lines.append(f"prose: {' | '.join(prose)}")
    rules.lines.append(f"cued: {' | '.join(cued)}")
    return f"prose? | {calling} {named} {rest}"


def _text(rules: LarkRules, offer: Offer) -> str:
    """Return a terminal for any text but one that spells a special tag.

    The parser sees only text, and would take that spelling for the token.
    """
    tag = offer.format.tag
    if tag not in offer.tokens:
        return rules.rule(ANYTHING, "TEXT")
    return rules.rule(f"{ANYTHING} & ~({ANYTHING} {quoted(tag)} {ANYTHING})", "TEXT")


def _up_to(rules: LarkRules, cue: str, text: str, without: str | None = None) -> str:
    """Return a lexeme for the text up to the first cue, unless that text starts with `without`."""
    body = f"({text} {cue})"
    if without:
        body += f" & ~({without} {ANYTHING})"
    return rules.rule(body, "lead", "[lazy]")


def _named(rules: LarkRules, offer: Offer, bodies: Mapping[str, str]) -> tuple[str, str]:
    """Return the rule of a call after its cue, and a terminal for the starts of all such calls.

    The lexer never goes back, so all that lies between the cue and the name's end is one lexeme.
    """
    form = offer.format
    leads = [""]
    if not form.end_tag:
        leads = [first + start for first in form.firsts for start in form.starts]
    lead = one_of(list(map(quoted, leads)))
    options = []
    for name, body in bodies.items():
        if form.after_name in offer.tokens:
            head = rules.rule(f"{lead} {quoted(name)}", "HEAD")
            options.append(f"{head} {rules.text(form.after_name)} {body}")
        else:
            head = rules.rule(f"{lead} {quoted(name + form.after_name)}", "HEAD")
            options.append(f"{head} {body}")
    names = one_of(list(map(quoted, bodies)))
    starts = rules.rule(f"{lead} {names} {quoted(form.after_name)}", "HEAD")
    return rules.rule(" | ".join(options)), starts
