"""Command lines, run in this process up to the point at which the server would start."""

import logging
import os
import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from frontends import cli
from frontends._commands.flags.vllm import refused_flags
from frontends._commands.flags.vllm_table import TABLE
from frontends._commands.parsers import build_parsers


@pytest.fixture
def foveal(monkeypatch, capsys, caplog, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "_exit", sys.exit)
    caplog.set_level(logging.INFO, "foveal")

    def run(line, config=None, commands=("serve", "ask", "run_batch")):
        result = SimpleNamespace(settings=None)

        async def start(engine, *given):
            result.settings, result.given = engine.settings, given[0]

        if config is not None:
            Path("c.yaml").write_bytes(config if isinstance(config, bytes) else config.encode())
        for name in commands:
            monkeypatch.setattr(cli, name, start)
        monkeypatch.setattr(sys, "argv", ["foveal", *shlex.split(line)])
        caplog.clear()
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        result.code, result.log = exit_.value.code, caplog.messages
        result.said = "".join(capsys.readouterr()) + caplog.text
        return result

    return run


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("serve --api-key k a/m", {"api_key": "k"}),
        ("serve --api-key k,l --port 1 a/m", {"api_key": "k,l"}),
        ("serve --api-key=k a/m", {"api_key": "k"}),
        ("serve --api-key k -- a/m", {"api_key": "k"}),
        ("serve --api-key j --api-key k a/m", {"api_key": "k"}),
        ("serve --served-model-name x a/m --threads 1", {"served_model_name": "x"}),
        ("serve --allowed-media-domains x,y a/m", {"allowed_media_domains": ("x", "y")}),
        ("serve a/m --model a/m", {}),
        ("batch --model a/m --served-model-name x in.jsonl", {"served_model_name": "x"}),
        ("ask a.jpg --model a/m 'What is --a_b.c?'", {}),
        ("serve --model a/m --api-key k l", {"api_key": ("k", "l")}),
        ("serve a/m --served-model-name x y/z --api-key k l", {"served_model_names": ("x", "y/z")}),
        ("serve a/m --allowed-media-domains x,y z", {"allowed_media_domains": ("x", "y", "z")}),
        ("""serve a/m --allowed-origins '["*"]'""", {"allowed_origins": ("*",)}),
        ("serve a/m --max_model_len=8k --api_key a_b", {"max_model_len": 8000, "api_key": "a_b"}),
        ("serve a/m --max-model-len 8K --dtype half", {"max_model_len": 8192, "dtype": "float16"}),
        (
            "serve a/m --max-model-len -1 --device cuda:1",
            {"max_model_len": None, "device": "cuda:1"},
        ),
        ("serve a/m --max-model-len 32_768", {"max_model_len": 32768}),
        ("serve a/m --disable-prefix-caching", {"enable_prefix_caching": False}),
        ("serve a/m --uvicorn-log-level WARNING", {"log_level": "warning"}),
        (
            "serve --limit-mm-per-prompt.image 4 a/m --limit_mm_per_prompt.video.count=0",
            {"limit_mm_per_prompt": {"image": 4, "video": 0}},
        ),
        (
            "serve a/m --mm-processor-kwargs.size.longest_edge 512 --mm-processor-kwargs.a+ x,y "
            "--mm-processor-kwargs.a+ z",
            {"mm_processor_kwargs": {"size": {"longest_edge": 512}, "a": ["x", "y", "z"]}},
        ),
        ("serve a/m --language-model-only", {"language_model_only": True}),
    ],
)
def test_what_a_command_line_means(foveal, line, expected):
    settings = foveal(line).settings
    assert settings.model == "a/m"
    assert {name: getattr(settings, name) for name in expected} == expected


def test_the_parser_by_itself_still_reads_a_key_and_a_model():
    arguments = cli.parser().parse_args(["serve", "--api-key", "k", "a/m"])
    assert (arguments.api_key, arguments.MODEL, arguments.port) == ("k", "a/m", 8000)


@pytest.mark.parametrize(
    ("line", "config", "cause"),
    [
        ("serve a/m --model SECRET", None, "given twice"),
        ("serve --model a/m --model SECRET", None, "given twice"),
        ("serve --model a/m --api-key=k SECRET", None, "given twice"),
        ("serve --api-key k SECRET/1 --model a/m", None, "given twice"),
        ("serve --model a/m --api-key SECRET b/m", None, "given twice"),
        ("serve --api-key k SECRET", None, "name the model before it"),
        ("serve --api-key k SECRET a/m", None, "name the model before it"),
        ("serve a/m --api-key=k SECRET", None, "belongs to no flag"),
        ("serve a/m --api-key k -SECRET", None, "follows the API key"),
        ("serve a/m --api-keySECRET", None, "starts with --api-key"),
        ("serve a/m --api-kye=SECRET", None, "--api-kye. Did you mean --api-key?"),
        ("serve --apikey SECRET", None, "Did you mean --api-key?"),
        ("serve a/m --api-key SECRET ''", None, "--api-key: the value is not valid"),
        ("serve a/m --api-key.SECRET 1 --api-key k", None, "not both"),
        ("serve a/m --hf-token SECRET", None, "set HF_TOKEN"),
        ("--api-key SECRET serve", None, "COMMAND"),
        ("batch in.jsonl --api-key SECRET", None, "--api-key"),
        ("serve --config c.yaml", "port: 1\napi-key: [SECRET", "not valid YAML, at line 2"),
        ("serve --config c.yaml", "api-key: {a: SECRET}\nprot: 1", "Did you mean --port?"),
        ("serve --config c.yaml", "api-key: [[SECRET]]", "--api-key: the value is not valid"),
        ("serve --config c.yaml", "api-key:SECRET", "must have a line `flag: value`"),
        ("serve --config c.yaml", "api-key:", "has no value"),
        ("serve --config c.yaml", "api-key: []", "--api-key: the value is not valid"),
        ("serve --config c.yaml", "api-kye: [SECRET]", "Did you mean --api-key?"),
        ("serve --config none.yaml", None, "cannot read none.yaml"),
        ("serve a/m --limit-mm-per-prompt.image", None, "needs a value"),
        ("serve a/m -q gguf", None, "the kinds are int8, int4 and fp8"),
        ("serve a/m --hf-overrides.rope_theta 5", None, "--hf-overrides is refused"),
        ("serve a/m --load-format dummy", None, "--load-format is refused"),
        ("serve a/m -q awq --lora-modules a=b a=d", None, "give each adapter once"),
    ],
)
def test_a_wrong_line_gets_its_cause_and_shows_no_key(foveal, line, config, cause):
    result = foveal(line, config)
    assert result.code in (1, 2) and result.settings is None
    assert cause in result.said and "SECRET" not in result.said


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_line_beats_the_file_which_beats_a_variable(foveal, monkeypatch, encoding):
    monkeypatch.setenv("FOVEAL_MAX_NUM_SEQS", "1")
    config = (
        "model: a/m\r\nport: 1\nhost: '::'\nmax_num_seqs: 2\nmax-model-len: 3\nrevision: 0123\n"
        "no-enable-prefix-caching: true\njpeg-draft: false\napi-key: [007, -k]\nseed:\n"
        "limit-mm-per-prompt.video: 0\nmedia-io-kwargs: {fps: 1.5}\nkv-cache-dtype: fp8_e4m3\n"
        "cudagraph-capture-sizes: [1, 2]\nheadless: false"
    ).encode(encoding)
    result = foveal("serve --port 8000 --config c.yaml --max-model-len auto", config)
    settings = result.settings
    assert (result.given.host, result.given.port) == ("::", 8000)
    assert (settings.model, settings.max_num_seqs, settings.max_model_len) == ("a/m", 2, None)
    assert (settings.revision, settings.api_key, settings.seed) == ("0123", ("007", "-k"), None)
    assert (settings.enable_prefix_caching, settings.jpeg_draft) == (False, False)
    assert (settings.limit_mm_per_prompt, settings.media_io_kwargs) == ({"video": 0}, {"fps": 1.5})
    assert len(result.log) == 2 and settings.kv_cache_dtype == "fp8"
    assert foveal("serve b/m --config=c.yaml").settings.model == "b/m"
    assert foveal("serve --api-key k l --config c.yaml").settings.api_key == ("k", "l")


def test_each_of_vllms_flags_gets_one_line_that_says_why(foveal, monkeypatch, caplog):
    monkeypatch.setenv("VLLM_USE_V1", "1")
    result = foveal(
        "serve a/m --trust-remote-code -pp 4 -dp 1 -O3 -cc.mode=3 --disable-log-requests "
        "--disable_chunked_mm_input --load-format fastsafetensors --no-enable-lora "
        """--speculative-config '{"method": "mtp"}' --tool-call-parser hermes"""
    )
    assert result.code == 0 and len(result.log) == 11
    warnings = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert warnings == [
        "--pipeline-parallel-size is ignored: --tensor-parallel-size alone spreads the model, also "
        "over several machines",
    ]
    assert result.log[-1] == "These variables have no effect: VLLM_USE_V1"


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        ("""--speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'""", 2),
        ("--speculative-config.method ngram --speculative_config.num_speculative_tokens 4", 4),
        ("""-sc '{"method": "eagle3", "model": "a/b"}'""", 15),
        ("""-sc '{"num_speculative_tokens": 2}' --num-speculative-tokens 0""", 0),
        ("--spec-method mtp --spec-tokens 3", 3),
    ],
)
def test_vllms_ways_to_ask_for_speculation_cap_the_drafts(foveal, flags, tokens):
    result = foveal(f"serve a/m {flags}")
    assert result.settings.num_speculative_tokens == tokens and len(result.log) == 1
    assert "must be a JSON object" in foveal(f"serve a/m --spec-tokens {tokens} -sc mtp").said


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ssl-keyfile c.yaml", "--ssl-certfile: the other --ssl flags need it"),
        ("--ssl-certfile c.yaml", "TLS needs a PEM certificate and its key"),
        ("--ssl-certfile c.yaml --ssl-keyfile none.pem", "--ssl-keyfile: there is no such file"),
        ("--ssl-certfile c.yaml --ssl-cert-reqs 2", "--ssl-ca-certs: "),
    ],
)
def test_half_of_tls_never_serves_plain_http(foveal, flags, cause):
    result = foveal(f"serve . --port 0 {flags}", "no certificate", commands=())
    assert result.code == 1 and cause in result.said


@pytest.mark.parametrize("verdict", ["ignored", "refused"])
def test_the_manual_lists_what_the_table_does(verdict):
    page = (Path(__file__).parents[3] / "docs/vllm.md").read_text()
    rows = page.split(f"| {verdict.title()} | Instead |")[1].split("\n\n")[0].splitlines()[2:]
    listed = {flag for row in rows for flag in re.findall(r"`(.*?)`", row.split("|")[1])}
    words = [word for row in TABLE if row.verdict == verdict for word in row.flags.split()]
    assert listed == {re.split(r"[|=+]", word)[0] for word in words}


def test_the_flags_that_make_vllm_rerank_are_not_needed(foveal):
    overrides = (
        "--hf-overrides.architectures+ Qwen3ForSequenceClassification "
        "--hf-overrides.is_original_qwen3_reranker true "
        "--hf-overrides.classifier_from_token+ no,yes"
    )
    result = foveal(f"serve a/m --runner pooling --scheduling-policy priority {overrides}", None)
    assert result.settings.model == "a/m"


OCR_BAN = "vllm.model_executor.models.deepseek_ocr:NGramPerReqLogitsProcessor"


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        ("--tokenizer_mode mistral", "ignored"),
        ("--tokenizer-mode inkling", "refused"),
        ("--config_format mistral", "ignored"),
        ("--load_format mistral", "ignored"),
        ("--tokenizer a/m", "not needed"),
        ("--tokenizer hf", "refused"),
        (f"--logits_processors {OCR_BAN}", "not needed"),
        ("--logits-processors mineru_vl_utils:MinerULogitsProcessor", "not needed"),
        (f"--logits-processors {OCR_BAN} my.own:Processor", "refused"),
        ("--video-pruning-rate 0.75", "ignored"),
        ("--video-pruning-rate 0.0", "not needed"),
        ("--disable-cascade-attn", "not needed"),
        ("--kernel-config.enable_flashinfer_autotune=False", "not needed"),
        ("--decode-context-parallel-size 8", "ignored"),
        ("--data-parallel-hybrid-lb", "ignored"),
        ("--kv-transfer-config.kv_connector SimpleCPUOffloadConnector", "ignored"),
        ("--kv-transfer-config.kv_connector NixlConnector", "refused"),
        ("--hf-overrides.is_matryoshka true", "not needed"),
        ("--hf-overrides.is_matryoshka true --hf-overrides.architectures+ Other", "refused"),
        ("--hf-overrides.classifier_from_token+ bad,good", "refused"),
        ("--hf-overrides.text_config.max_position_embeddings 1010000", "refused"),
        ("--structured-outputs-config.backend xgrammar", "not needed"),
        ("--structured-outputs-config.enable_in_reasoning true", "ignored"),
        ("--attention-config.backend FLASHINFER", "not needed"),
        ("--attention-config.use_non_causal true", "refused"),
        ("--chat-template-content-format auto", "not needed"),
        ("--chat-template-content-format string", "ignored"),
        ("--scheduling-policy fcfs", "ignored"),
        ("--spec-model a/draft", "ignored"),
        ("--enable-log-outputs", "ignored"),
        ("--headless", "ignored"),
    ],
)
def test_the_verdict_on_a_flag_depends_on_its_value(foveal, flags, verdict):
    result = foveal(f"serve a/m {flags}")
    assert f" is {verdict}: " in result.said
    assert result.code == (2 if verdict == "refused" else 0)


def test_no_hint_or_advice_names_a_flag_that_is_refused(foveal):
    for flag in ("--tokeniser", "--hf-override", "--logits-processor", "--grpc-"):
        hints = re.findall(r"Did you mean (\S+)\?", foveal(f"serve a/m {flag}").said)
        assert not set(hints) & refused_flags()
    assert "Did you mean --grpc-port?" in foveal("serve a/m --grpc-p").said
    usable = set(build_parsers().commands["serve"]._option_string_actions) - refused_flags()
    for row in TABLE:
        advice = re.sub(r"`.*`", "", f"{row.reason} {row.tolerated_reason}")
        assert set(re.findall(r"--[a-z-]+", advice)) <= usable


def test_ask_takes_the_engines_flags_and_none_of_a_servers(foveal):
    line = "ask a.jpg --max-model-len 8k --enforce-eager What? --mm-processor-kwargs.max_pixels 9"
    result = foveal(line)
    assert (result.settings.max_model_len, result.settings.enforce_eager) == (8000, True)
    assert (result.settings.mm_processor_kwargs, result.given) == ({"max_pixels": 9}, ["a.jpg"])
    assert foveal("ask What? --grpc-port 1").code == 2


def test_an_error_names_a_variable_that_was_set_or_has_no_flag(foveal, monkeypatch):
    assert "foveal: --master-addr: " in foveal("ask What? -tp 2 --nnodes 2").said
    monkeypatch.setenv("FOVEAL_NNODES", "2")
    assert "foveal: FOVEAL_MASTER_ADDR: " in foveal("check a/m -tp 2").said
    monkeypatch.setenv("FOVEAL_THREADS", "many")
    assert "foveal: FOVEAL_THREADS: 'many'" in foveal("ask What?").said
    assert "foveal: --threads: 'few'" in foveal("ask What? --threads few").said
