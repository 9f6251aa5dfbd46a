import json

import pytest

from engine import Settings, StartupError
from engine._models.templates import template_from_settings

TEXT = '{% set a = "é" %}{{ messages }}'
NAMED = [{"name": "tool_use", "template": "{{ tools }}"}, {"name": "default", "template": TEXT}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat_template.jinja", TEXT),
        ("chat_template.json", json.dumps({"chat_template": TEXT})),
        ("processor_config.json", json.dumps({"chat_template": TEXT})),
        ("tokenizer_config.json", json.dumps({"chat_template": TEXT}, indent=2)),
        ("tokenizer_config.json", json.dumps({"chat_template": NAMED})),
    ],
)
def test_a_template_is_read_from_each_kind_of_file_and_from_its_folder(tmp_path, name, content):
    (tmp_path / name).write_text(content, "utf-8")
    for place in (tmp_path / name, tmp_path):
        assert (
            template_from_settings(Settings(chat_template=str(place)), has_processor=True) == TEXT
        )


@pytest.mark.parametrize(
    ("content", "cause"), [('{"a": 1}', "has no template"), ('{"a": ', "is not valid JSON")]
)
def test_json_without_a_template_is_not_taken_for_one(tmp_path, content, cause):
    path = tmp_path / "tokenizer_config.json"
    path.write_text(content)
    with pytest.raises(StartupError, match=f"^chat_template: .*{cause}"):
        template_from_settings(Settings(chat_template=str(path)), has_processor=False)
