import json

import pytest

from engine import LLM, StartupError

LLAVA = {"mm_vision_tower": "openai/clip-vit-large-patch14-336"}


@pytest.mark.parametrize(
    ("name", "config", "advice"),
    [
        (
            "InternVL3-8B",
            {"model_type": "internvl_chat"},
            "transformers, OpenGVLab/InternVL3-8B-hf",
        ),
        ("my-tuned", {"model_type": "internvl_chat"}, "such as OpenGVLab/InternVL3-1B-hf"),
        ("llava-v1.5-13b", {"model_type": "llava", **LLAVA}, "llava-hf/llava-1.5-13b-hf"),
        ("llava-v1.6-mistral-7b", {"model_type": "llava_mistral", **LLAVA}, "mistral-7b-hf"),
    ],
)
def test_an_original_layout_is_refused_with_the_name_to_use(tmp_path, name, config, advice):
    folder = tmp_path / name
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=f"in its makers' layout.*{advice}$"), LLM(folder):
        pass
