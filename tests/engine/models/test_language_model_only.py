"""With `language_model_only`, text gets the same replies, and no tower is loaded."""

import pytest

from bench.harness.inputs import user
from engine import Engine, InvalidRequestError, Settings, StartupError
from engine._models.checkpoint import Checkpoint
from engine._runner.cuda.encoder import StreamEncoder
from tests.engine.asking import assert_matches, greedy, image
from tests.engine.oracle import Oracle
from tests.engine.trained import HELLO, SMALL

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.mark.parametrize(
    ("kind", "uses_gpu"),
    [("qwen3_vl", True), ("gemma4-dense", True), ("mistral3", False), ("phi4_multimodal", False)],
)
async def test_text_is_served_without_the_towers(checkpoint, request, monkeypatch, kind, uses_gpu):
    model = checkpoint(kind)
    taken = []
    take = Checkpoint.take

    def record(self, name, *shape):
        taken.append(name)
        return take(self, name, *shape)

    monkeypatch.setattr(Checkpoint, "take", record)
    monkeypatch.delattr(StreamEncoder, "dummy_run")  # by which the towers' memory is planned
    make_engine = request.getfixturevalue("on_gpu") if uses_gpu else Engine
    small = SMALL | {"max_num_seqs": 1, "max_num_batched_tokens": 16, "enforce_eager": True}
    async with make_engine(model, language_model_only=True, **small) as engine:
        assert engine.info.placeholder_token_ids == {}
        assert_matches(await engine.generate(HELLO, greedy(3)), Oracle(model).greedy(HELLO, 3))
        for call in (lambda: engine.generate(user(image(1))), lambda: engine.encode(image(1))):
            with pytest.raises(InvalidRequestError, match="language_model_only is set"):
                await call()
    assert {name.split(".")[0] for name in taken} <= {"embed_tokens", "layers", "norm", "lm_head"}


async def test_it_cannot_go_with_encode_only():
    with pytest.raises(StartupError, match=r"^language_model_only: "):
        Settings.resolve(language_model_only=True, encode_only=True)
