"""Seeded makers of arbitrary JSON, and of JSON that is nearly a schema or a request."""

import copy
import os

ROUNDS = int(os.environ.get("FOVEAL_TEST_ROUNDS", 120))  # A longer search may ask for more.
SCALARS = [
    *(None, True, False, 0, 1, -1, 2, 7, 255, 10**4, 2**31, 2**63, -(2**63) - 1, 10**30, 10**400),
    *(0.0, 0.5, -0.5, 8.0, 1e-320, 1e30, 1.7e308),
    *("", " ", "a", "0", "é😀", "\0", "\n", "#", "(", "[", "{", "%s", "\\", '"', "a" * 300),
    *("<|im_end|>", "<image>", "</think>", "<tool_call>", "data:,", "data:image/png;base64,AAAA"),
    *("text", "image_url", "function", "assistant", "tool", "auto", "required", "json_schema"),
    *("object", "array", "string", "integer", "number", "null", "date", "^a+$", "(?=a)"),
    *("#/$defs/a", "#/properties/a", "#/anyOf/0", '{"type": "object"}', "start: /a*/"),
]
KEYWORDS = [
    *("type", "properties", "required", "additionalProperties", "patternProperties", "items"),
    *("prefixItems", "additionalItems", "anyOf", "oneOf", "allOf", "not", "if", "$ref", "$defs"),
    *("enum", "const", "pattern", "format", "minLength", "maxLength", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "uniqueItems"),
    *("minProperties", "maxProperties", "propertyNames", "nullable", "x-guidance", "$id", "a"),
]
SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "integer", "minimum": 1, "maximum": 9},
        "b": {"type": "string", "pattern": "^a+$", "maxLength": 3},
        "c": {"type": "array", "items": {"$ref": "#/$defs/a"}, "maxItems": 2},
        "d": {"anyOf": [{"type": "number"}, {"enum": ["x", 2]}, {"type": "string"}]},
        "e": {"type": "object", "propertyNames": {"enum": ["x"]}, "minProperties": 0},
    },
    "required": ["a"],
    "$defs": {"a": {"type": "boolean"}},
}


def value(rng, keys, depth=2):
    """Returns any JSON value, whose objects have some of those keys."""
    kind = rng.random()
    if kind < 0.6 or not depth:
        return rng.choice(SCALARS)
    inner = [value(rng, keys, depth - 1) for _ in range(rng.randrange(3))]
    return inner if kind < 0.8 else {rng.choice(keys): each for each in inner}


def containers(tree):
    if isinstance(tree, dict | list):
        yield tree
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from containers(child)


def mutated(rng, valid, keys):
    """Returns a copy of `valid` in which a few places are replaced, added or removed."""
    tree = copy.deepcopy(valid)
    for _ in range(rng.choice([1, 1, 2, 4])):
        node = rng.choice([tree, *containers(tree)])
        places = list(node) if isinstance(node, dict) else range(len(node))
        action = rng.random()
        if places and action < 0.15:
            del node[rng.choice(places)]
        elif places and action < 0.6:
            node[rng.choice(places)] = value(rng, keys)
        elif isinstance(node, dict):
            node[rng.choice(keys)] = value(rng, keys)
        else:
            node.append(value(rng, keys))
    return tree
