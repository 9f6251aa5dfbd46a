"""The engine's name and health in words, the same for every protocol."""

from typing import Literal

from engine import Engine, ModelInfo, UnavailableError, summarise
from frontends._server.errors import UnknownModelError

VERSION = "0.1.0"


def state(engine: Engine) -> Literal["loading", "ready", "draining", "dead"]:
    if engine.engine_dead:
        return "dead"
    if engine.shutdown_started:
        return "draining"
    return "ready" if engine.check_health() else "loading"


def reason(engine: Engine) -> str:
    """The state, and after a fatal error, what it was."""
    error = engine.fatal_error
    return state(engine) if error is None else f"dead: {summarise(error)}"


def model_info(engine: Engine) -> ModelInfo:
    if engine.info is None:
        raise UnavailableError(f"the engine is {reason(engine)}")
    return engine.info


def served_name(engine: Engine, asked: str | None = None) -> str:
    """The model's first name in the API. A request may leave it out, or use any of its names.

    An adapter keeps its own name. Whoever takes one passes `adapter_option` to the engine.
    """
    names, adapters = engine.settings.served_model_names, engine.settings.lora_modules
    if asked and asked in adapters:
        return asked
    if asked and asked not in names:
        ours = ", ".join(map(repr, (*names, *adapters)))
        raise UnknownModelError(f"this server has {ours}, not {asked[:100]!r}", "model")
    return names[0]


def adapter_option(engine: Engine, asked: str | None) -> dict[str, str]:
    """For the engine's calls, from a request's `model`."""
    name = served_name(engine, asked)
    return {"adapter": name} if name in engine.settings.lora_modules else {}
