"""The routes that load adapters are off by default. `test_fleet.py` has them turned on."""

import pytest


@pytest.mark.parametrize("path", ["/v1/load_lora_adapter", "/v1/unload_lora_adapter"])
def test_without_the_setting_the_answer_names_it(server, path):
    response = server.http.post(path, json={"lora_name": "a", "lora_path": "/missing"})
    assert response.status_code == 404
    assert "allow_runtime_lora" in response.json()["error"]["message"]
