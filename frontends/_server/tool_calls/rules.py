"""Collects the rules of a grammar in llguidance's dialect of Lark.

An *expression* is anything that may stand on the right of a rule, such as a rule's name. Beyond
Lark, the dialect has `<[7]>` for the token with the id 7, `%json {...}` for a JSON schema, and `&`
and `~` for the intersection and the complement of terminals.

This runs in the worker thread that reads the request.
"""

import json
import re
from collections.abc import Iterable, Mapping

from frontends._server.tool_calls.schema import Schema, without_annotations
from frontends._server.tool_calls.values import quoted

ANYTHING = "/(?s:.*)/"


class LarkRules:
    """The rules of one grammar. A method adds the rules that it needs and returns an expression."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self.special_tokens = special_tokens
        self.lines: list[str] = []
        # This maps the engine's path of each `%json` schema to its path in the request.
        self.schema_paths: dict[str, str] = {}
        # Equal rules are shared, so each name is kept under a key that describes its rule.
        self._names: dict[object, str] = {}

    def literal(self, text: str) -> str:
        """Return an expression for the text, in which only its id matches a special token."""
        any_special_token = "|".join(map(re.escape, self.special_tokens)) or "(?!)"
        terms = []
        for segment in re.split(f"({any_special_token})", text):
            if segment in self.special_tokens:
                terms.append(f"<[{self.special_tokens[segment]}]>")
            elif segment:
                terms.append(quoted(segment))
        return " ".join(terms) or '""'

    def any_literal(self, texts: Iterable[str]) -> str:
        """Return an expression for any one of the texts."""
        return one_of(map(self.literal, texts))

    def add(self, expression: str, prefix: str = "rule", suffix: str = "") -> str:
        """Return the name of a rule for the expression, and add the rule unless it exists.

        The name starts with `prefix`, which makes a terminal if it is in capitals. `suffix` follows
        the name in its definition, as `[lazy]` does.
        """
        key = (prefix, expression)
        name = self.find(key)
        if name is None:
            name = self.new_name(prefix, key)
            self.define(name + suffix, expression)
        return name

    def add_json(self, schema: Schema, strict: bool, path: str) -> str:
        """Add a `%json` rule that is never shared, so that the engine can name paths inside it."""
        name = self.new_name("json")
        self.define(name, json_expression(without_annotations(schema), strict))
        self.schema_paths[f"grammar.{name}."] = f"{path}."
        return name

    def find(self, key: object) -> str | None:
        """Return the name that was made with this key, if there is one."""
        return self._names.get(key)

    def new_name(self, prefix: str, key: object = None) -> str:
        """Return an unused name for a rule. If it has a key, `find` returns it from now on."""
        name = f"{prefix}{len(self._names)}"
        self._names[object() if key is None else key] = name
        return name

    def define(self, name: str, expression: str) -> None:
        """Add the definition of a rule."""
        self.lines.append(f"{name}: {expression}")

    def savepoint(self) -> tuple[int, int]:
        """Return the present state, for `roll_back`."""
        return len(self.lines), len(self._names)

    def roll_back(self, savepoint: tuple[int, int]) -> None:
        """Forget the rules and the names that were added since the savepoint."""
        num_lines, num_names = savepoint
        del self.lines[num_lines:]
        while len(self._names) > num_names:
            self._names.popitem()


def json_expression(schema: Schema, strict: bool) -> str:
    """Return the `%json` expression for a schema."""
    options = {
        # No line breaks are allowed, as a small model can get lost in white space.
        "whitespace_flexible": False,
        "item_separator": ", ?",
        "key_separator": ": ?",
        "json_allow_general_unicode_escapes": True,
        "lenient": not strict,
    }
    return "%json " + json.dumps({**schema, "x-guidance": options})


def one_of(expressions: Iterable[str]) -> str:
    """Return an expression for any one of the expressions, without repeats."""
    return f"({' | '.join(dict.fromkeys(expressions))})"


def with_optional_space(text: str) -> str:
    """Return an expression for the text, in which a final space may be left out."""
    if text.endswith(" "):
        return f'{quoted(text[:-1])} " "?'
    return quoted(text)
