"""Connects OpenAI's official client, and holds what several tests ask of it."""

from typing import Literal

import httpx2
import openai
import pydantic


class Invoice(pydantic.BaseModel):
    """A schema whose fields are all bounded, so that even a random model gets to the end."""

    seller: str = pydantic.Field(max_length=6)
    currency: Literal["EUR", "USD"]
    total: int = pydantic.Field(ge=0, le=999)


def connect(server, strict=True):
    """Return a client. With `strict`, a reply that does not fit the client's types raises."""
    return openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key="sesame",
        max_retries=0,
        http_client=httpx2.Client(trust_env=False, timeout=120),
        _strict_response_validation=strict,
    )


def refusal(server, path, body):
    """Post a body that must get a 400, and return the field that the error names."""
    response = server.http.post(path, json=body)
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    assert error["message"].startswith(f"{error['param']}: ")
    return error["param"]
