"""What a request's `chat_template_kwargs` and `reasoning_effort` give the chat template."""

import difflib
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, get_args

from jinja2 import Environment, TemplateError, nodes

from engine._api.errors import InvalidRequestError, checked
from engine._api.params import ReasoningEffort

SWITCH, _EFFORT = "enable_thinking", "reasoning_effort"
_EFFORTS: tuple[str, ...] = get_args(ReasoningEffort)
# Arguments of `apply_chat_template`, and what the template has from the tokenizer.
_RESERVED = re.compile(
    r"self|messages|conversations?|tools|chat_template|add_generation_prompt|tokenize"
    r"|continue_final_message|padding|truncation|max_length|return_\w+|\w+_(kwargs|token)"
)


class Variables:
    """`renders` says whether the template takes some variables without an error."""

    def __init__(self, source: str, thinks: bool, renders: Callable[[dict[str, Any]], bool]):
        self._names, self._thinks = _names_in(source), thinks
        efforts = _EFFORTS if _EFFORT in self._names else ()
        taken = [each for each in efforts if renders({SWITCH: each != "none", _EFFORT: each})]
        # A template may pass over a value that it does not know, instead of raising.
        named = [each for each in taken if re.search(rf"""['"]{each}['"]""", source)]
        self._efforts = named if len(named) > 1 else [each for each in taken if each != "none"]

    @property
    def has_switch(self) -> bool:
        """Whether the template can be told not to think."""
        return SWITCH in self._names or "none" in self._efforts

    def read(self, defaults: Mapping[str, Any], given: object, effort: object) -> dict[str, Any]:
        """The request's variables win over its effort, and both over the server's."""
        own = checked(given, dict[str, Any] | None, "chat_template_kwargs") or {}
        self.check(own, "chat_template_kwargs")
        effort = checked(effort, ReasoningEffort | None, _EFFORT)
        if self.ignores(effort):
            effort = None
        layers = map(self._with_effort, (defaults, {_EFFORT: effort}, own))
        return {name: value for layer in layers for name, value in layer.items()}

    def ignores(self, effort: object) -> bool:
        """Return whether the effort asks for a thought that this model cannot have."""
        return effort not in (None, "none") and not (self._thinks or self._efforts)

    def check(self, given: Mapping[str, Any], where: str) -> None:
        """Clients send every model's switches, so only a near miss of a name is an error."""
        if len(given) > 256:
            raise InvalidRequestError("it may have 256 keys", where)
        for name, value in given.items():
            place = f"{where}.{name[:40]}"
            if _RESERVED.fullmatch(name[:100]):
                raise InvalidRequestError("this is not for a caller to set", place)
            if name == SWITCH:  # to a template, "false" is true
                checked(value, bool | None, place)
            elif name not in self._names and len(name) < 100:
                for near in difflib.get_close_matches(name, self._names, 1, cutoff=0.9):
                    message = f"the chat template does not read this; did you mean {near}?"
                    raise InvalidRequestError(message, place)

    def known(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Those that the template reads. A processor would take the others for its own options."""
        return {name: value for name, value in variables.items() if name in self._names}

    def _with_effort(self, given: Mapping[str, Any]) -> dict[str, Any]:
        variables = {name: value for name, value in given.items() if value is not None}
        if (effort := variables.get(_EFFORT)) not in _EFFORTS:
            return variables
        del variables[_EFFORT]
        variables.setdefault(SWITCH, effort != "none")
        level = _EFFORTS.index(effort)
        options = [each for each in self._efforts if (each == "none") == (effort == "none")]
        if options:  # the nearest, and of two, the higher
            variables[_EFFORT] = min(options[::-1], key=lambda e: abs(_EFFORTS.index(e) - level))
        return variables


def _names_in(source: str) -> frozenset[str]:
    with suppress(TemplateError):
        plain = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", source)  # a tag of transformers'
        tree = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
        return frozenset(name.name for name in tree.find_all(nodes.Name) if name.ctx == "load")
    return frozenset()
