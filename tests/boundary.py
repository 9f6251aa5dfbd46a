"""Finds every way in which source code reaches past another package's public names.

Without types, nobody can say whose member `x._y` is. So the rule is stricter than the promise: a
private attribute may be used on `self`, `cls` and `super()` only.
"""

import ast

PACKAGES = ("media", "engine", "frontends", "bench")
_BY_NAME = {"getattr", "hasattr", "setattr", "delattr", "__getattribute__", "__setattr__"}
_BY_NAME |= {"__delattr__", "attrgetter", "methodcaller", "force_setattr"}
_DOCUMENTED = {"_replace", "_asdict", "_fields", "_exit"}  # public in the standard library
_DOCUMENTED |= {"_get_num_multimodal_tokens"}  # what `transformers` offers to serving engines
# Operators that torch registers and `torch.compile` emits, with no public counterpart.
ONEDNN = {"torch.ops.mkldnn._reorder_linear_weight", "torch.ops.mkldnn._linear_pointwise"}


def _private(name):
    return name.startswith("_") and not name.endswith("__") and name not in _DOCUMENTED


def _own(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def _literal(node):
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _name(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _foreign(path, package):
    """A private name of any other package, or anything below the top of another of ours."""
    top, *rest = path.split(".")
    if top in (package, "", "__future__"):
        return False
    return any(map(_private, rest)) or (top in PACKAGES and len(rest) > 1)


def _violates(node, package):
    match node:
        case ast.Import(names):
            return any(_foreign(f"{alias.name}.x", package) for alias in names)
        case ast.ImportFrom(module, names, 0):
            return any(_foreign(f"{module}.{alias.name}", package) for alias in names)
        case ast.Attribute(owner, name):
            return _private(name) and not _own(owner) and ast.unparse(node) not in ONEDNN
        case ast.Call(function, [first, *_]) if _name(function) in ("import_module", "__import__"):
            return _foreign(f"{_literal(first)}.x", package)
        case ast.Call(function, [first, *rest]) if _name(function) in _BY_NAME:
            names = [part for arg in [first, *rest[:1]] for part in _literal(arg).split(".")]
            return any(map(_private, names)) and not _own(first)
        case ast.Subscript(
            ast.Attribute(owner, "__dict__") | ast.Call(ast.Name("vars"), [owner]), key
        ):
            return _private(_literal(key)) and not _own(owner)
    return False


def violations(source, package):
    """The numbers of the offending lines."""
    return sorted({n.lineno for n in ast.walk(ast.parse(source)) if _violates(n, package)})
