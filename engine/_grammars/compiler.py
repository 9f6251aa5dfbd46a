"""Compiles a JSON schema, a regular expression or a grammar with llguidance. Runs in a worker."""

import json
import re
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable
from tempfile import TemporaryFile

import llguidance
import msgspec
import numpy as np
from llguidance import LLMatcher, regex_to_lark

from engine._api.errors import InvalidRequestError
from engine._api.params import SamplingParams, constraints
from engine._grammars.forced_text import ForcedText
from engine._grammars.gbnf import as_lark
from engine._grammars.grammar import Grammar, GrammarBudget
from engine._grammars.schemas import SchemaRewriter
from engine._models.tokenizer import Tokenizer
from media import check_cancelled, content_hash

_MOST_CHARACTERS = 1 << 22
_ALWAYS_SAFE = 2048  # characters
# Even a short schema can make the compiler run away with this keyword, which escapes could spell.
_RISKY = re.compile(r"multipleOf|\\u00[4-7]")
_TOKEN_IDS = re.compile(r"<\[([^\]]{0,16})")
_TRIAL_SECONDS = 5
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'  # `forced_text` says why
# Given free whitespace, a small model can write it until its tokens run out.
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # Without this, a model that starts to escape a letter is forced to write a control character.
    "json_allow_general_unicode_escapes": True,
}
_TRIAL = """import os, resource, sys, threading, llguidance
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
def compile(source):
    llguidance.LLMatcher.validate_grammar(source)
    llguidance.LLMatcher(llguidance.LLTokenizer("byte"), source).compute_bitmask()
    os._exit(0)
threading.stack_size(2 << 20)
threading.Thread(target=compile, args=[sys.stdin.buffer.read().decode()]).start()
sys.exit(1)"""


class GrammarCompiler:
    """Builds its token trie for the first request that needs it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos = sorted(eos)
        self._tables: tuple[llguidance.LLTokenizer, ForcedText] | None = None
        self._tried: deque[str] = deque(maxlen=256)
        self._lock = threading.Lock()

    def compile(self, params: SamplingParams, salt: object = None) -> Grammar:
        """Return a grammar with its first mask, of which each choice will take a copy."""
        trie, forcing = self._get_tables()
        [param] = constraints(params)
        schemas = SchemaRewriter(param)
        try:
            source = _lark(params, param, schemas)
        except InvalidRequestError:
            raise
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequestError(f"it is not valid: {str(error)[:300]}", param) from None
        self._try_if_risky(source + _NO_FORCING, param, salt)

        matcher = LLMatcher(trie, source + _NO_FORCING, log_level=0)
        ignored = schemas.ignored(matcher.get_grammar_warnings())
        budget = GrammarBudget(param, len(source))
        grammar = Grammar(matcher, None, self._vocab_size, budget, ignored)
        grammar.allowed()  # This raises what is wrong with it now, and warms its lexer.
        if params.grammar is None or self._may_force(params.grammar, grammar):
            grammar = Grammar(matcher, forcing, self._vocab_size, budget, ignored)
            grammar.allowed()
        return grammar

    def _get_tables(self) -> tuple[llguidance.LLTokenizer, ForcedText]:
        with self._lock:
            if self._tables is None:
                tokens = _Tokens(self._tokenizer, self._vocab_size, self._eos)
                wrapped = llguidance.TokenizerWrapper(tokens)
                trie = llguidance.LLTokenizer(wrapped, eos_token=self._eos)
                special = set(tokens.special_token_ids)
                self._tables = trie, ForcedText(trie, tokens.tokens, special, set(self._eos))
            return self._tables

    def _try_if_risky(self, source: str, param: str, salt: object) -> None:
        if len(source) <= _ALWAYS_SAFE and not _RISKY.search(source):
            return
        digest = content_hash((salt, source))
        if digest not in self._tried.copy():
            _try_apart(source, param)
            self._tried.append(digest)

    def _may_force(self, source: str, grammar: Grammar) -> bool:
        """Return whether a look ahead, byte by byte, is sound for this grammar and can be undone.

        It would miss an ordinary token that is named by its id. A lexeme with `stop` or
        `max_tokens` cannot be undone, which only an attempt shows.
        """
        if '"no_forcing"' in source:
            return False
        for ids in _TOKEN_IDS.findall(source):
            if not (ids.isdecimal() and int(ids) in self._tokenizer.special_ids):
                return False
        first = int(np.unpackbits(grammar.allowed(), bitorder="little").argmax())
        trial = grammar.matcher.deep_copy()
        return trial.consume_token(first) and trial.rollback(1)


def _try_apart(source: str, param: str) -> None:
    """On a long chain of definitions, the compiler overflows its stack or never returns.

    So such a grammar is first compiled in a process of its own, with a smaller stack than ours and
    bounded memory.
    """
    deadline = time.monotonic() + _TRIAL_SECONDS
    with TemporaryFile() as file:
        file.write(source.encode(errors="replace"))
        file.seek(0)
        trial = subprocess.Popen(
            [sys.executable, "-P", "-c", _TRIAL], stdin=file, stderr=subprocess.DEVNULL
        )
    try:
        while trial.poll() is None and time.monotonic() < deadline:
            check_cancelled()
            time.sleep(0.005)
    finally:
        trial.kill()
        trial.wait()
    if trial.returncode:
        raise InvalidRequestError("it is too deep or too large to compile", param)


def _lark(params: SamplingParams, param: str, schemas: SchemaRewriter) -> str:
    """Return any kind of constraint as a Lark grammar."""
    given = getattr(params, param)
    size = len(given) if isinstance(given, str) else len(msgspec.json.encode(given))
    if size > _MOST_CHARACTERS:
        raise InvalidRequestError(f"it may have {_MOST_CHARACTERS:,} characters", param)
    if isinstance(given, str):
        given.encode()  # This raises for half of a surrogate pair.
    if params.json_schema is not None:
        schema = schemas.rewrite(params.json_schema, param)
        own = schema.get("x-guidance")
        schema["x-guidance"] = _JSON_OPTIONS | (own if isinstance(own, dict) else {})
        return f"start: %json {json.dumps(schema)}"
    if params.regex is not None:
        return f"start: /{regex_to_lark(params.regex, '')}/"
    return schemas.rewrite_lark(as_lark(given), param)


class _Tokens:
    """The tokenizer as llguidance reads it. Special tokens never match a grammar's text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos: list[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = eos[0]
        self.tokens = [tokenizer.token_bytes(token) for token in range(vocabulary)]
        special = {*tokenizer.special_ids, *eos}
        self.special_token_ids = sorted(token for token in special if token < vocabulary)

    def __call__(self, data: bytes) -> list[int]:
        tokens = self._tokenizer.encode_inside(data.decode())
        return [token for token in tokens if token < len(self.tokens)]
