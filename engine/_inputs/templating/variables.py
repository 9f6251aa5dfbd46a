"""Turns `chat_template_kwargs` and `reasoning_effort` into the chat template's variables.

A template is examined once, at start-up. A request's variables are read in a text worker.
"""

import difflib
import re
from collections.abc import Callable, Mapping
from typing import Any, get_args

from jinja2 import Environment, TemplateError, nodes

from engine._api.errors import InvalidRequestError, checked
from engine._api.params import ReasoningEffort

ENABLE_THINKING = "enable_thinking"
_REASONING_EFFORT = "reasoning_effort"
_ALL_EFFORTS: tuple[str, ...] = get_args(ReasoningEffort)  # They go from lowest to highest.
_MAX_VARIABLES = 256
_MAX_COMPARED_LENGTH = 100
# These are arguments of `apply_chat_template`, or what the template has from the tokenizer.
_RESERVED_NAMES = re.compile(
    r"self|messages|conversations?|tools|chat_template|add_generation_prompt|tokenize"
    r"|continue_final_message|padding|truncation|max_length|return_\w+|\w+_(kwargs|token)"
)


class Variables:
    """Knows which variables one template reads, and which reasoning efforts it takes.

    `thinks` says whether the template has marks for a thought. `accepts` says whether it renders
    with some variables without an error.
    """

    def __init__(
        self, source: str, thinks: bool, accepts: Callable[[dict[str, Any]], bool]
    ) -> None:
        self._names = _names_read_by(source)
        self._thinks = thinks
        self._efforts: list[str] = []
        if _REASONING_EFFORT in self._names:
            self._efforts = _supported_efforts(source, accepts)

    @property
    def can_disable_thinking(self) -> bool:
        """Return whether the template can be told not to think."""
        return ENABLE_THINKING in self._names or "none" in self._efforts

    def read(
        self,
        defaults: Mapping[str, Any],
        template_kwargs: Mapping[str, Any] | None,
        effort: ReasoningEffort | None,
    ) -> dict[str, Any]:
        """Return a request's variables. Its kwargs win over its effort, and both over defaults."""
        template_kwargs = template_kwargs or {}
        self.check(template_kwargs, "chat_template_kwargs")
        variables = self._translate_effort(defaults)
        if not self.ignores(effort):
            variables |= self._translate_effort({_REASONING_EFFORT: effort})
        variables |= self._translate_effort(template_kwargs)
        return variables

    def ignores(self, effort: ReasoningEffort | None) -> bool:
        """Return whether the effort asks for a thought that this model cannot have."""
        can_think = self._thinks or self._efforts
        return effort not in (None, "none") and not can_think

    def check(self, variables: Mapping[str, Any], where: str) -> None:
        """Raise for a reserved name, or for a near miss of a name that the template reads.

        Any other unknown name is allowed, as clients send the switches of every model at once.
        """
        if len(variables) > _MAX_VARIABLES:
            raise InvalidRequestError(f"it may have {_MAX_VARIABLES} keys", where)
        for name, value in variables.items():
            path = f"{where}.{name[:40]}"
            if _RESERVED_NAMES.fullmatch(name[:_MAX_COMPARED_LENGTH]):
                raise InvalidRequestError("this is not for a caller to set", path)
            if name == ENABLE_THINKING:  # To a template, the string "false" is true.
                checked(value, bool | None, path)
            elif name not in self._names and len(name) < _MAX_COMPARED_LENGTH:
                matches = difflib.get_close_matches(name, self._names, n=1, cutoff=0.9)
                if matches:
                    message = f"the chat template does not read this; did you mean {matches[0]}?"
                    raise InvalidRequestError(message, path)

    def without_unread(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Drop what the template does not read, which a processor would take for its options."""
        return {name: value for name, value in variables.items() if name in self._names}

    def _translate_effort(self, requested: Mapping[str, Any]) -> dict[str, Any]:
        """Return the variables without nulls, and with any effort in the template's own terms.

        An effort also sets `enable_thinking`, unless the same variables do.
        """
        variables = {name: value for name, value in requested.items() if value is not None}
        if variables.get(_REASONING_EFFORT) not in _ALL_EFFORTS:
            return variables
        effort = variables.pop(_REASONING_EFFORT)
        variables.setdefault(ENABLE_THINKING, effort != "none")
        nearest = self._nearest_effort(effort)
        if nearest is not None:
            variables[_REASONING_EFFORT] = nearest
        return variables

    def _nearest_effort(self, effort: str) -> str | None:
        """Return the template's nearest effort, and the higher of two that are equally near.

        "none" never stands for another effort, nor another for it.
        """
        if effort == "none":
            return "none" if "none" in self._efforts else None

        def distance(candidate: str) -> int:
            return abs(_ALL_EFFORTS.index(candidate) - _ALL_EFFORTS.index(effort))

        highest_first = [candidate for candidate in reversed(self._efforts) if candidate != "none"]
        return min(highest_first, key=distance, default=None)


def _supported_efforts(source: str, accepts: Callable[[dict[str, Any]], bool]) -> list[str]:
    """Return the efforts that a template which reads `reasoning_effort` takes, lowest first."""
    accepted = []
    for effort in _ALL_EFFORTS:
        if accepts({ENABLE_THINKING: effort != "none", _REASONING_EFFORT: effort}):
            accepted.append(effort)
    # A template may pass over a value that it does not know, instead of raising. So where its
    # source spells out several efforts, only those count.
    spelled_out = [effort for effort in accepted if re.search(rf"""['"]{effort}['"]""", source)]
    if len(spelled_out) > 1:
        return spelled_out
    return [effort for effort in accepted if effort != "none"]


def _names_read_by(source: str) -> frozenset[str]:
    """Return the names that a template reads, or none if it cannot be parsed."""
    # `generation` is a tag that `transformers` adds, and that plain Jinja does not know.
    plain_source = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", source)
    try:
        tree = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain_source)
    except TemplateError:
        return frozenset()
    return frozenset(node.name for node in tree.find_all(nodes.Name) if node.ctx == "load")
