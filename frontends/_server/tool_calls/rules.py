"""Writes the rules of a Lark grammar that hold a value to a schema, in any notation.

llguidance does this only for JSON, and fixes the order of an object's keys. Here any order is
allowed, since a model that wants a later key first would otherwise lose the earlier ones.
"""

import json
import re
import time
from collections.abc import Mapping
from itertools import islice
from types import MappingProxyType

from llguidance import LLMatcher, regex_to_lark
from msgspec.structs import replace

from engine import InvalidRequestError
from frontends._server.tool_calls.format import Function, Notation
from frontends._server.tool_calls.schema import (
    NUMBER_KEYWORDS,
    STRING_KEYWORDS,
    Schema,
    SchemaExpander,
    without_annotations,
)
from frontends._server.tool_calls.values import PYTHON_WORDS, quoted

ANYTHING = "/(?s:.*)/"
_JSON_STRING = r'/"([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/'
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_DAY = r"\d\d(0[48]|[2468][048]|[13579][26])-02-29"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMATS = MappingProxyType(
    {
        "date": f"{_DATE}|{_LEAP_DAY}",
        "time": _TIME,
        "date-time": f"({_DATE}|{_LEAP_DAY})T{_TIME}",
        "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
        "email": r"[\w.+-]+@[A-Za-z\d-]+(\.[A-Za-z\d-]+)+",
    }
)
_TRACKED = 63  # keys of an object. A rule's parameter has a bit for each, and one for the rest
_EXACT = 1 << 53  # the integers up to here are all floats
_LONGEST_PATTERN = 2048  # characters. A longer one could overflow the compiler's stack
_MOST_CHARACTERS = 1 << 22  # of all the schemas that references lead to
_UP_TO_THE_ENGINE = ("pattern", "format", "multipleOf")  # It knows which values it can enforce.
_MOST_SECONDS = 5  # of processor time


class LarkRules:
    """Methods return an expression, and add the rules that it needs."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self.lines: list[str] = []
        self.places: dict[str, str] = {}  # from the engine's name for a schema to the caller's
        self.unchecked: set[str] = set()  # functions that may get any object
        self.ignored: list[str] = []  # the places of the keywords that are not enforced
        self.deadline = time.thread_time() + _MOST_SECONDS
        self._tokens = tokens
        self._names: dict[object, str] = {}
        self._ignored_in: dict[str, tuple[str, list[str]]] = {}  # a value's first place, and those
        self._left = _MOST_CHARACTERS

    def text(self, text: str) -> str:
        """Only a special token's id matches it."""
        pieces = re.split(f"({'|'.join(map(re.escape, self._tokens)) or '(?!)'})", text)
        ids = self._tokens
        return " ".join(f"<[{ids[p]}]>" if p in ids else quoted(p) for p in pieces if p) or '""'

    def json(self, schema: Schema, strict: bool, where: str) -> str:
        """Return a rule of its own for the schema, so that the engine can name places in it."""
        self._names[object()] = name = f"json{len(self._names)}"
        self.lines.append(f"{name}: {_json(without_annotations(schema), strict)}")
        self.places[f"grammar.{name}."] = f"{where}."
        return name

    def rule(self, body: str, kind: str = "rule", options: str = "") -> str:
        """A `kind` in capitals makes a terminal."""
        if (kind, body) not in self._names:
            self._names[kind, body] = name = f"{kind}{len(self._names)}"
            self.lines.append(f"{name}{options}: {body}")
        return self._names[kind, body]

    def arguments(self, function: Function, notation: Notation) -> str:
        """Unless the function is strict, a schema that cannot be followed allows any object."""
        lines, names = len(self.lines), len(self._names)
        try:
            return self._arguments(function, notation)
        except RecursionError:
            error = InvalidRequestError("it is nested too deeply", function.where)
        except InvalidRequestError as refusal:
            error = refusal
        if function.strict or self._left < 0:
            raise error
        del self.lines[lines:]
        self.unchecked.add(function.name)
        self.ignored.append(function.where)
        self._names = dict(islice(self._names.items(), names))
        return self._arguments(replace(function, schema={}), notation)

    def _arguments(self, function: Function, notation: Notation) -> str:
        branches = SchemaExpander(function, self.deadline)
        found = branches.of(function.schema, function.where)
        objects = [each for each in found if each[0]["type"] == "object"]
        if not objects:
            raise InvalidRequestError("must allow an object", function.where)
        rule = one_of([self._object(branches, *each, notation) for each in objects])
        self.ignored += branches.ignored
        return rule

    def _value(
        self, branches: SchemaExpander, schema: Schema | bool, where: str, how: Notation
    ) -> str:
        source = json.dumps(without_annotations(schema, depth=1))
        self._left -= len(source) + 100
        if self._left < 0:
            raise InvalidRequestError("it is too large to compile", branches.function.where)
        function = branches.function
        # Equal schemas share a rule, unless the engine may have to name a place in each.
        place = None
        if '"$ref"' in source:
            place = function.where
        elif any(f'"{keyword}"' in source for keyword in _UP_TO_THE_ENGINE):
            place = where
        key = (source, how, function.strict, place)
        if key in self._names:
            name = self._names[key]
            first, places = self._ignored_in.get(name, (where, []))
            inside = [place.removeprefix(first) for place in places if place.startswith(first)]
            for rest in inside:
                branches.refuse(where + rest)
            return name
        self._names[key] = name = f"value{len(self._names)}"  # first, as it may refer to itself
        self._ignored_in.pop(name, None)
        ignored_before = len(branches.ignored)
        found = branches.of(schema, where)
        if not found:
            raise InvalidRequestError("no value fits this", where[:200])
        if any(each["type"] == "number" for each, _ in found):  # as pydantic's Decimal does
            found = [each for each in found if "(?" not in each[0].get("pattern", "")] or found
        options = [self._branch(branches, *each, how) for each in found]
        self.lines.append(f"{name}: {one_of(options)}")
        self._ignored_in[name] = where, branches.ignored[ignored_before:]
        return name

    def _branch(self, branches: SchemaExpander, schema: Schema, where: str, how: Notation) -> str:
        branches.check_size()
        kind, inner = schema["type"], how.inner or how
        if kind == "string" and how.quotes:
            return self._bare_string(branches, schema, where, how.quotes)
        if "const" in schema or kind in ("boolean", "null"):
            every = (None,) if kind == "null" else (True, False)
            values = [schema["const"]] if "const" in schema else every
            words = [json.dumps(value, ensure_ascii=False) for value in values]
            words += [word for word, same in PYTHON_WORDS.items() if same in words]
            body = one_of(list(map(quoted, words)))
        elif kind == "object":
            body = self._object(branches, schema, where, inner)
        elif kind == "array":
            body = self._array(branches, schema, where, inner)
        elif kind == "string":
            own = {key: schema[key] for key in ("type", *STRING_KEYWORDS) if key in schema}
            body = self._scalar(own, branches.function.strict, where)
        else:
            body = self._scalar(_number(branches, schema, where), branches.function.strict, where)
        return f"{body} {self.text(how.after_value)}" if how.after_value else body

    def _scalar(self, schema: Schema, strict: bool, where: str) -> str:
        if schema.keys() & _UP_TO_THE_ENGINE:
            return self.json(schema, strict, where)
        return self.rule(_json(schema, strict))

    def _bare_string(
        self, branches: SchemaExpander, schema: Schema, where: str, quotes: tuple[str, str]
    ) -> str:
        opening, closing = quotes
        # The parser sees only text, so the string may not spell its own end.
        terms = [ANYTHING, f"~({ANYTHING} {quoted(closing.strip())} {ANYTHING})"]
        if "const" in schema:
            if closing.strip() in schema["const"]:
                raise InvalidRequestError("this model's calls cannot hold that text", where[:200])
            terms = [quoted(schema["const"])]
        if schema.keys() & {"minLength", "maxLength"}:
            terms.append(f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/")
        if "pattern" in schema:
            if term := _pattern(schema["pattern"]):
                terms.append(term)
            else:
                branches.refuse(f"{where}.pattern")
        if schema.get("format") in _FORMATS:
            terms.append(f"/{regex_to_lark(_FORMATS[schema['format']], 'dw')}/")
        elif "format" in schema and "pattern" not in schema:
            branches.refuse(f"{where}.format")
        body = " & ".join(terms)
        if closing.rstrip() in self._tokens:
            return f"{self.text(opening)} {self.rule(body, 'STRING')} {self.text(closing)}"
        # With its end, or the lexer would take that for more of the string.
        # Any text may end in a line break, so there the one that starts the end can be left out.
        end = quoted(closing.lstrip() if len(terms) == 2 and "const" not in schema else closing)
        return f"{self.text(opening)} {self.rule(f'({body}) {end}', 'STRING')}"

    def _array(self, branches: SchemaExpander, schema: Schema, where: str, how: Notation) -> str:
        keyword = "items" if isinstance(schema.get("items"), list) else "prefixItems"
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        firsts = [
            self._value(branches, each, f"{where}.{keyword}[{index}]", how)
            for index, each in enumerate(schema.get(keyword, [])[:most])
        ]
        rest = True if keyword == "items" else schema.get("items", True)
        separator, count = _loose(how.separator), len(firsts)
        if rest is False and least > count:
            branches.refuse(f"{where}.minItems")
        if rest is False or most == count:
            return f'"[" {f" {separator} ".join(firsts)} "]"'
        item = self._value(branches, rest, f"{where}.items", how)
        start, count = f" {separator} ".join(firsts or [item]), count or 1
        bounds = f"{max(least - count, 0)},{'' if most is None else most - count}"
        items = start if most == count else f"{start} ({separator} {item}){{{bounds}}}"
        return f'"[" ({items}){"" if least or firsts else "?"} "]"'

    def _object(self, branches: SchemaExpander, schema: Schema, where: str, how: Notation) -> str:
        required = list(dict.fromkeys(schema.get("required", ())))
        listed = schema.get("properties", {})
        # A schema allows keys that it does not list, but a function does not take them.
        others = schema.get("additionalProperties", not listed)
        known = dict.fromkeys(required, others or True) | listed
        pairs = [
            f"{self._key(branches, key, where, how)} "
            + self._value(branches, inner, f"{where}.properties.{key}", how)
            for key, inner in known.items()
            if key in required or inner not in (False, {"not": {}})
        ]
        if others is not False:
            value = self._value(branches, others, f"{where}.additionalProperties", how)
            pairs.append(f"{self._other_key(list(known), how)} {value}")
        if not pairs:
            return self.text(how.opening + how.closing)
        if len(required) > _TRACKED:
            branches.refuse(f"{where}.required")

        self._names[object()] = name = f"members{len(self._names)}"
        gap = self.rule(
            f'"" %if is_zeros(_) | {_loose(how.separator)} %if not(is_zeros(_))', "gap", "::_"
        )
        needed = min(len(required), _TRACKED)
        options = [self.text(how.closing) + (f" %if is_ones([0:{needed}])" if needed else "")]
        once = min(len(pairs) - (others is not False), _TRACKED)
        for bit, pair in enumerate(pairs):
            then = f"set_bit({bit}) %if bit_clear({bit})" if bit < once else f"set_bit({_TRACKED})"
            options.append(f"{gap}::_ {self.rule(pair)} {name}::{then}")
        self.lines.append(f"{name}::_: {' | '.join(options)}")
        return f"{self.text(how.opening)} {name}::0x0"

    def _key(self, branches: SchemaExpander, key: str, where: str, how: Notation) -> str:
        if how.bare_key and re.fullmatch(how.bare_key, key):
            if how.before_key:
                return self.text(how.before_key + key + how.after_key)
            return _loose(key + how.after_key)
        if how.before_key:
            raise InvalidRequestError("this model's calls cannot hold such a key", where[:200])
        if how.quotes:
            string = self._bare_string(branches, {"const": key}, where, how.quotes)
            return f"{string} {_loose(how.after_key)}"
        return _loose(quoted(key) + how.after_key)

    def _other_key(self, known: list[str], how: Notation) -> str:
        key = f"/{regex_to_lark(how.bare_key, '')}/" if how.bare_key else _JSON_STRING
        if known:
            key += f" & ~{one_of([quoted(k if how.bare_key else quoted(k)) for k in known])}"
        if how.before_key in self._tokens:
            key = self.rule(key, "KEY")
            return f"{self.text(how.before_key)} {key} {self.text(how.after_key)}"
        after = how.after_key.removesuffix(" ")
        terminal = self.rule(f"{quoted(how.before_key)} ({key}) {quoted(after)}", "KEY")
        return terminal + ' " "?' * (after != how.after_key)


def _json(schema: Schema, strict: bool) -> str:
    # It allows no line breaks, as a small model can get lost in white space.
    options = {
        "whitespace_flexible": False,
        "item_separator": ", ?",
        "key_separator": ": ?",
        "json_allow_general_unicode_escapes": True,
        "lenient": not strict,
    }
    return "%json " + json.dumps({**schema, "x-guidance": options})


def _compiles(schema: Schema) -> bool:
    return not LLMatcher.validate_grammar(f"start: {_json(schema, strict=True)}")


def _number(branches: SchemaExpander, schema: Schema, where: str) -> Schema:
    """llguidance refuses the extremes of 64 bits, which generators give as bounds."""
    bounds = {key: schema[key] for key in NUMBER_KEYWORDS if key in schema}
    for key in bounds.keys() & {"minimum", "exclusiveMinimum"}:
        bounds[key] = max(bounds[key], -_EXACT)
    for key in bounds.keys() & {"maximum", "exclusiveMaximum"}:
        bounds[key] = min(bounds[key], _EXACT)
    plain = {"type": schema["type"]}
    if bounds and not _compiles(plain | bounds):
        for key in sorted(bounds):
            branches.refuse(f"{where}.{key}")
        return plain
    return plain | bounds


def one_of(options: list[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def _loose(text: str) -> str:
    return quoted(text.removesuffix(" ")) + ' " "?' * text.endswith(" ")


def _pattern(pattern: str) -> str | None:
    """A terminal for texts in which it is found. None if llguidance cannot follow it."""
    if len(pattern) > _LONGEST_PATTERN:
        return None
    ends = pattern.endswith("$") and not pattern.endswith("\\$")
    middle = regex_to_lark(pattern[pattern.startswith("^") : len(pattern) - ends], "dw")
    term = f"/{'' if pattern.startswith('^') else '(?s:.*)'}({middle}){'' if ends else '(?s:.*)'}/"
    return None if LLMatcher.validate_grammar(f"start: {term}") else term
