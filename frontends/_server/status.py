"""Reports the model's name and the engine's health, in the same words for every protocol.

It only reads the engine's state, from the event loop or from a worker thread.
"""

from typing import Literal

from engine import Engine, ModelInfo, UnavailableError, summarise
from frontends._server.errors import UnknownModelError

VERSION = "0.1.0"


def engine_state(engine: Engine) -> Literal["loading", "ready", "draining", "dead"]:
    """Return the engine's stage of life in one word."""
    if engine.engine_dead:
        return "dead"
    if engine.shutdown_started:
        return "draining"
    return "ready" if engine.check_health() else "loading"


def state_message(engine: Engine) -> str:
    """Return the engine's state, with a summary of the fatal error if there was one."""
    error = engine.fatal_error
    return engine_state(engine) if error is None else f"dead: {summarise(error)}"


def model_info(engine: Engine) -> ModelInfo:
    """Return the loaded model's description, or raise `UnavailableError` if there is none."""
    if engine.info is None:
        raise UnavailableError(f"the engine is {state_message(engine)}")
    return engine.info


def served_name(engine: Engine, requested: str | None = None) -> str:
    """Return the name that a reply gives the model, or raise `UnknownModelError`.

    A request may leave the name out or use any of `served_model_names`, and gets the first of them.
    A LoRA adapter keeps its name. A route that accepts one passes `adapter_option` to the engine.
    """
    names = engine.settings.served_model_names
    adapters = engine.adapters
    if requested and requested in adapters:
        return requested
    if requested and requested not in names:
        available = ", ".join(repr(name) for name in [*names, *adapters])
        raise UnknownModelError(f"this server has {available}, not {requested[:100]!r}", "model")
    return names[0]


def adapter_option(engine: Engine, requested: str | None) -> dict[str, str]:
    """Return the engine's `adapter` keyword if a request's `model` names a LoRA adapter."""
    name = served_name(engine, requested)
    return {} if name in engine.settings.served_model_names else {"adapter": name}
