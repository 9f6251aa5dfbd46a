"""Writes the grammar rules that hold a function's arguments to its schema, in any notation.

llguidance does this only for JSON, and fixes the order of an object's keys. Here any order is
allowed, since a model that wants a later key first would otherwise lose the earlier ones.

This runs in the worker thread that reads the request.
"""

import json
import re
import time

from llguidance import regex_to_lark
from msgspec.structs import replace

from engine import InvalidRequestError
from frontends._server.tool_calls.format import Function, Notation
from frontends._server.tool_calls.rules import LarkRules, one_of, with_optional_space
from frontends._server.tool_calls.scalar_rules import (
    ENGINE_CHECKED_KEYWORDS,
    constant_expression,
    write_bare_string,
    write_json_string,
    write_number,
)
from frontends._server.tool_calls.schema import (
    MAX_PATH_LENGTH,
    Branch,
    Schema,
    SchemaExpander,
    without_annotations,
)
from frontends._server.tool_calls.values import quoted

_JSON_STRING = r'/"([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/'
# A rule's parameter has 64 bits: one for each of this many keys of an object, and one for the rest.
_MAX_TRACKED_KEYS = 63
# This bounds the total length of all the schemas that references lead to.
_MAX_SCHEMA_CHARACTERS = 1 << 22
_MAX_CPU_SECONDS = 5


class ArgumentRules:
    """A writer of the arguments' rules for all of an offer's functions, which share one budget."""

    def __init__(self, rules: LarkRules) -> None:
        # These are the functions whose schemas could not be followed, so they may get any object.
        self.unconstrained_functions: set[str] = set()
        # These are the paths of the keywords that are not enforced.
        self.ignored: list[str] = []
        self.deadline = time.thread_time() + _MAX_CPU_SECONDS
        self._rules = rules
        self._remaining_characters = _MAX_SCHEMA_CHARACTERS
        # For each value's rule, this has the path that it was written for, and the paths of the
        # keywords that it does not enforce.
        self._ignored_by_rule: dict[str, tuple[str, list[str]]] = {}

    def add(self, function: Function, notation: Notation) -> str:
        """Return the expression for a function's arguments.

        If the schema cannot be followed, a strict function is refused, and another gets any object.
        """
        savepoint = self._rules.savepoint()
        try:
            return self._write_arguments(function, notation)
        except RecursionError:
            error = InvalidRequestError("it is nested too deeply", function.path)
        except InvalidRequestError as refusal:
            error = refusal
        if function.strict or self._remaining_characters < 0:
            raise error
        self._rules.roll_back(savepoint)
        self.unconstrained_functions.add(function.name)
        self.ignored.append(function.path)
        return self._write_arguments(replace(function, schema={}), notation)

    def _write_arguments(self, function: Function, notation: Notation) -> str:
        expander = SchemaExpander(function, self.deadline)
        objects = [
            self._write_object(expander, schema, path, notation)
            for schema, path in expander.expand(function.schema, function.path)
            if schema["type"] == "object"
        ]
        if not objects:
            raise InvalidRequestError("must allow an object", function.path)
        self.ignored += expander.ignored
        return one_of(objects)

    def _write_value(
        self, expander: SchemaExpander, schema: Schema | bool, path: str, notation: Notation
    ) -> str:
        """Return the rule for any value that fits the schema. Equal schemas share a rule."""
        source = json.dumps(without_annotations(schema, depth=1))
        self._remaining_characters -= len(source) + 100
        if self._remaining_characters < 0:
            raise InvalidRequestError("it is too large to compile", expander.function.path)

        scope = _sharing_scope(source, expander.function, path)
        key = (source, notation, expander.function.strict, scope)
        name = self._rules.find(key)
        if name is not None:
            self._report_ignored_again(expander, name, path)
            return name

        # The name is made first, as the schema may refer to itself.
        name = self._rules.new_name("value", key)
        self._ignored_by_rule.pop(name, None)  # A rule that was rolled back may have had the name.
        num_ignored_before = len(expander.ignored)
        branches = expander.expand(schema, path)
        if not branches:
            raise InvalidRequestError("no value fits this", path[:MAX_PATH_LENGTH])
        alternatives = [
            self._write_branch(expander, branch_schema, branch_path, notation)
            for branch_schema, branch_path in _without_decimal_strings(branches)
        ]
        self._rules.define(name, one_of(alternatives))
        self._ignored_by_rule[name] = (path, expander.ignored[num_ignored_before:])
        return name

    def _report_ignored_again(self, expander: SchemaExpander, name: str, path: str) -> None:
        """Report the keywords that a shared rule does not enforce, under another `path`."""
        if name not in self._ignored_by_rule:
            return  # The rule is still being written, and refers to itself.
        first_path, ignored_paths = self._ignored_by_rule[name]
        for ignored_path in ignored_paths:
            if ignored_path.startswith(first_path):
                expander.report_unenforced(path + ignored_path.removeprefix(first_path))

    def _write_branch(
        self, expander: SchemaExpander, schema: Schema, path: str, notation: Notation
    ) -> str:
        """Return the expression for a value of one type, with the mark that follows it."""
        expander.check_budget()
        json_type = schema["type"]
        if json_type == "string" and notation.quotes:
            return write_bare_string(self._rules, expander, schema, path, notation.quotes)
        if "const" in schema or json_type in ("boolean", "null"):
            value = constant_expression(schema)
        elif json_type == "object":
            value = self._write_object(expander, schema, path, notation.inner or notation)
        elif json_type == "array":
            value = self._write_array(expander, schema, path, notation.inner or notation)
        elif json_type == "string":
            value = write_json_string(self._rules, expander, schema, path)
        else:
            value = write_number(self._rules, expander, schema, path)
        if notation.after_value:
            return f"{value} {self._rules.literal(notation.after_value)}"
        return value

    def _write_array(
        self, expander: SchemaExpander, schema: Schema, path: str, notation: Notation
    ) -> str:
        """Return the expression for an array: its prefix items, and then any further items."""
        if isinstance(schema.get("items"), list):  # Older drafts write `prefixItems` like this.
            prefix_keyword = "items"
            item_schema = True
        else:
            prefix_keyword = "prefixItems"
            item_schema = schema.get("items", True)
        min_items = schema.get("minItems", 0)
        max_items = schema.get("maxItems")
        prefix = [
            self._write_value(expander, inner, f"{path}.{prefix_keyword}[{index}]", notation)
            for index, inner in enumerate(schema.get(prefix_keyword, [])[:max_items])
        ]
        separator = with_optional_space(notation.separator)
        if item_schema is False and min_items > len(prefix):
            expander.report_unenforced(f"{path}.minItems")
        if item_schema is False or max_items == len(prefix):
            items = f" {separator} ".join(prefix)
            return f'"[" {items} "]"'

        item = self._write_value(expander, item_schema, f"{path}.items", notation)
        # The first item has no separator before it, so it is written out even without a prefix.
        leading = prefix or [item]
        items = f" {separator} ".join(leading)
        if max_items != len(leading):
            min_repeats = max(min_items - len(leading), 0)
            max_repeats = "" if max_items is None else max_items - len(leading)
            items += f" ({separator} {item}){{{min_repeats},{max_repeats}}}"
        if min_items or prefix:
            return f'"[" ({items}) "]"'
        return f'"[" ({items})? "]"'

    def _write_object(
        self, expander: SchemaExpander, schema: Schema, path: str, notation: Notation
    ) -> str:
        """Return the expression for an object, whose keys may come in any order."""
        required = list(dict.fromkeys(schema.get("required", ())))
        properties = schema.get("properties", {})
        # A schema allows keys that it does not list, but a function does not take them.
        additional = schema.get("additionalProperties", not properties)
        # The required keys come first, so that they get the lowest bits.
        schemas_by_key = dict.fromkeys(required, additional or True) | properties

        members = []
        for key, inner in schemas_by_key.items():
            is_forbidden = inner in (False, {"not": {}})
            if is_forbidden and key not in required:
                continue
            key_expression = self._write_key(expander, key, path, notation)
            value = self._write_value(expander, inner, f"{path}.properties.{key}", notation)
            members.append(f"{key_expression} {value}")
        num_listed = len(members)
        if additional is not False:
            additional_path = f"{path}.additionalProperties"
            value = self._write_value(expander, additional, additional_path, notation)
            members.append(f"{self._write_unlisted_key(list(schemas_by_key), notation)} {value}")

        if not members:
            return self._rules.literal(notation.opening + notation.closing)
        if len(required) > _MAX_TRACKED_KEYS:
            expander.report_unenforced(f"{path}.required")
        return self._write_members(
            members, notation, num_required=len(required), num_listed=num_listed
        )

    def _write_members(
        self, members: list[str], notation: Notation, *, num_required: int, num_listed: int
    ) -> str:
        """Return the expression for an object with these members, in any order.

        The first `num_listed` members may each come once, and the first `num_required` must come.
        Listing every order would take too many rules. So one rule has a parameter, `_`, with a bit
        for each key that has been written. For a required `a` and an optional `b`, it is:

            members::_: "}"                                    %if is_ones([0:1])
                      | gap::_ member_a members::set_bit(0)    %if bit_clear(0)
                      | gap::_ member_b members::set_bit(1)    %if bit_clear(1)

        The object starts as `"{" members::0x0`. `gap` is empty while no bit is set, and after that
        it is the separator. Any member without a bit sets the last one, only for the sake of `gap`.
        """
        rules = self._rules
        name = rules.new_name("members")
        separator = with_optional_space(notation.separator)
        gap = rules.add(f'"" %if is_zeros(_) | {separator} %if not(is_zeros(_))', "gap", "::_")

        closing = rules.literal(notation.closing)
        if num_required:
            closing += f" %if is_ones([0:{min(num_required, _MAX_TRACKED_KEYS)}])"
        alternatives = [closing]
        num_tracked = min(num_listed, _MAX_TRACKED_KEYS)
        for bit, member in enumerate(members):
            if bit < num_tracked:
                next_state = f"set_bit({bit}) %if bit_clear({bit})"
            else:
                next_state = f"set_bit({_MAX_TRACKED_KEYS})"
            alternatives.append(f"{gap}::_ {rules.add(member)} {name}::{next_state}")
        rules.define(f"{name}::_", " | ".join(alternatives))
        return f"{rules.literal(notation.opening)} {name}::0x0"

    def _write_key(self, expander: SchemaExpander, key: str, path: str, notation: Notation) -> str:
        """Return the expression for a key that the schema lists, with the marks around it."""
        if notation.bare_key and re.fullmatch(notation.bare_key, key):
            if notation.before_key:
                return self._rules.literal(notation.before_key + key + notation.after_key)
            return with_optional_space(key + notation.after_key)
        if notation.before_key:
            raise InvalidRequestError(
                "this model's calls cannot hold such a key", path[:MAX_PATH_LENGTH]
            )
        if notation.quotes:
            string = write_bare_string(self._rules, expander, {"const": key}, path, notation.quotes)
            return f"{string} {with_optional_space(notation.after_key)}"
        return with_optional_space(quoted(key) + notation.after_key)

    def _write_unlisted_key(self, listed_keys: list[str], notation: Notation) -> str:
        """Return the expression for any key but the listed ones, with the marks around it."""
        rules = self._rules
        if notation.bare_key:
            key = f"/{regex_to_lark(notation.bare_key, '')}/"
            spellings = listed_keys
        else:
            key = _JSON_STRING
            spellings = [quoted(listed_key) for listed_key in listed_keys]
        if spellings:
            key += f" & ~{one_of(map(quoted, spellings))}"

        if notation.before_key in rules.special_tokens:
            terminal = rules.add(key, "KEY")
            before_key = rules.literal(notation.before_key)
            return f"{before_key} {terminal} {rules.literal(notation.after_key)}"
        after_key = notation.after_key.removesuffix(" ")
        terminal = rules.add(f"{quoted(notation.before_key)} ({key}) {quoted(after_key)}", "KEY")
        if notation.after_key.endswith(" "):
            return f'{terminal} " "?'
        return terminal


def _sharing_scope(source: str, function: Function, path: str) -> str | None:
    """Return the path within which equal schemas may share a rule, or None for the whole grammar.

    A reference means something else in each function. And the engine can name a keyword that it
    does not enforce only if that keyword's rule is not shared.
    """
    if '"$ref"' in source:
        return function.path
    if any(f'"{keyword}"' in source for keyword in ENGINE_CHECKED_KEYWORDS):
        return path
    return None


def _without_decimal_strings(branches: list[Branch]) -> list[Branch]:
    """Drop the branches whose patterns have `(?`, if the value may be a number instead.

    pydantic describes a Decimal as a number, or a string with such a pattern.
    """
    if not any(schema["type"] == "number" for schema, _ in branches):
        return branches
    kept = [(schema, path) for schema, path in branches if "(?" not in schema.get("pattern", "")]
    return kept or branches
