"""An error names what the user of the command can type."""

import logging

import pytest

from engine import InvalidRequestError, StartupError
from engine._inputs.chat.parts import Part
from engine._inputs.length.token_budget import TokenBudget
from engine._inputs.media.pages import Document, check_documents_fit
from frontends._commands.flags.advice import advice, advising_in_log

FLAGS = {
    "--max-model-len",
    "--max-pixels",
    "--dtype",
    "--mm-processor-kwargs",
    "--chat-template",
    "--max-tokens",
    "--pages",
    "--detail",
}


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (
            StartupError("kv_cache_memory_bytes: too few; raise it, or lower max_model_len"),
            "FOVEAL_KV_CACHE_MEMORY_BYTES: too few; raise it, or lower --max-model-len",
        ),
        (
            StartupError("model: the device is full; set dtype=bfloat16, set kv_cache_dtype=fp8"),
            "model: the device is full; set --dtype bfloat16, set FOVEAL_KV_CACHE_DTYPE=fp8",
        ),
        (
            StartupError("chat_template: the model's 'a max_pixels' or b/max_pixels is missing"),
            "--chat-template: the model's 'a max_pixels' or b/max_pixels is missing",
        ),
        (
            StartupError("model: chat_template.jinja is damaged"),
            "model: chat_template.jinja is damaged",
        ),
        (
            InvalidRequestError("it is over the limit (max_pixels)", "max_pixels.png"),
            "max_pixels.png: it is over the limit (--max-pixels)",
        ),
        (
            StartupError("mm_processor_kwargs.size: this model takes max_pixels"),
            "--mm-processor-kwargs.size: this model takes max_pixels",
        ),
        (InvalidRequestError("must be 1 or more", "max_tokens"), "--max-tokens: must be 1 or more"),
        (InvalidRequestError("the prompt is too long", "messages"), "the prompt is too long"),
    ],
)
def test_a_setting_is_named_as_a_flag_or_else_as_a_variable(error, expected):
    assert advice(error, FLAGS) == expected


def test_the_advice_for_a_long_document_names_flags():
    part = Part(modality="image", source=b"", where="a.pdf")
    with pytest.raises(InvalidRequestError) as caught:
        check_documents_fit([(part, Document(2, [1, 2], None))], TokenBudget(100), 200)
    assert advice(caught.value, FLAGS).endswith("choose fewer with --pages, or use --detail low")


def test_a_server_logs_its_failure_to_start_in_the_same_words(caplog):
    log = logging.getLogger("foveal")
    error = StartupError("max_model_len: 9 is too many")
    with advising_in_log(FLAGS):
        log.critical("%s", error)
    log.critical("%s", error)
    assert caplog.messages == ["--max-model-len: 9 is too many", "max_model_len: 9 is too many"]
