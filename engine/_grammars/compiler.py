"""Compiles a JSON schema, a regular expression or a grammar with llguidance.

It runs in a worker. A grammar that could crash or hang the compiler is first tried in a subprocess.
"""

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

_MAX_CHARACTERS = 1 << 22
_ALWAYS_SAFE = 2048  # A grammar of up to so many characters needs no trial, unless it is risky.
# Even a short schema can make the compiler run away with this keyword, which escapes could spell.
_RISKY = re.compile(r"multipleOf|\\u00[4-7]")
_TOKEN_IDS = re.compile(r"<\[([^\]]{0,16})")
_TRIAL_SECONDS = 5
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'  # The module `forced_text` says why.
# Given free whitespace, a small model can write it until its tokens run out.
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # Without this, a model that starts to escape a letter is forced to write a control character.
    "json_allow_general_unicode_escapes": True,
}
_TRIAL_SCRIPT = """import os, resource, sys, threading, llguidance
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
    """Compiles the grammars of one model. It builds its token trie on the first request."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos = sorted(eos)
        self._tables: tuple[llguidance.LLTokenizer, ForcedText] | None = None
        self._passed_trials: deque[str] = deque(maxlen=256)  # These hash grammars that passed.
        self._lock = threading.Lock()

    def compile(self, params: SamplingParams, salt: object = None) -> Grammar:
        """Return a grammar with its first mask, of which each choice will take a copy.

        Only requests with the same `salt` share the result of a trial.
        """
        trie, forcing = self._get_tables()
        [param] = constraints(params)
        rewriter = SchemaRewriter(param)
        try:
            source = _constraint_as_lark(params, param, rewriter)
        except InvalidRequestError:
            raise
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequestError(f"it is not valid: {str(error)[:300]}", param) from None
        unforced_source = source + _NO_FORCING
        self._try_if_risky(unforced_source, param, salt)

        matcher = LLMatcher(trie, unforced_source, log_level=0)
        ignored = rewriter.ignored(matcher.get_grammar_warnings())
        budget = GrammarBudget(param, len(source))
        grammar = Grammar(
            matcher, forcing=None, vocab_size=self._vocab_size, budget=budget, ignored=ignored
        )
        grammar.allowed()  # This raises what is wrong with it now, and warms its lexer.
        if params.grammar is None or self._may_force(params.grammar, grammar):
            grammar = Grammar(
                matcher,
                forcing=forcing,
                vocab_size=self._vocab_size,
                budget=budget,
                ignored=ignored,
            )
            grammar.allowed()
        return grammar

    def _get_tables(self) -> tuple[llguidance.LLTokenizer, ForcedText]:
        """Return the tables of the vocabulary, which the first call builds."""
        with self._lock:
            if self._tables is None:
                adapter = _TokenizerAdapter(self._tokenizer, self._vocab_size, self._eos)
                wrapped = llguidance.TokenizerWrapper(adapter)
                trie = llguidance.LLTokenizer(wrapped, eos_token=self._eos)
                special = set(adapter.special_token_ids)
                forcing = ForcedText(trie, adapter.tokens, special=special, eos=set(self._eos))
                self._tables = (trie, forcing)
            return self._tables

    def _try_if_risky(self, source: str, param: str, salt: object) -> None:
        """Try a long or risky grammar in a subprocess, unless it has passed recently."""
        if len(source) <= _ALWAYS_SAFE and not _RISKY.search(source):
            return
        digest = content_hash((salt, source))
        if digest not in self._passed_trials.copy():  # Another worker may append meanwhile.
            _compile_in_subprocess(source, param)
            self._passed_trials.append(digest)

    def _may_force(self, source: str, grammar: Grammar) -> bool:
        """Return whether a look ahead, byte by byte, is sound for this grammar and can be undone.

        It would miss an ordinary token that is named by its id. A lexeme with `stop` or
        `max_tokens` cannot be undone, which only an attempt shows.
        """
        if '"no_forcing"' in source:
            return False
        for token_ids in _TOKEN_IDS.findall(source):
            is_special = token_ids.isdecimal() and int(token_ids) in self._tokenizer.special_ids
            if not is_special:
                return False
        first_allowed = int(np.unpackbits(grammar.allowed(), bitorder="little").argmax())
        matcher = grammar.matcher.deep_copy()
        if not matcher.consume_token(first_allowed):
            return False
        return matcher.rollback(1)


def _compile_in_subprocess(source: str, param: str) -> None:
    """Compile the grammar in a process of its own, and raise if that fails or takes too long.

    On a long chain of definitions, the compiler overflows its stack or never returns. The process
    has a smaller stack than ours, and bounded memory.
    """
    deadline = time.monotonic() + _TRIAL_SECONDS
    with TemporaryFile() as file:
        file.write(source.encode(errors="replace"))
        file.seek(0)
        trial = subprocess.Popen(
            [sys.executable, "-P", "-c", _TRIAL_SCRIPT], stdin=file, stderr=subprocess.DEVNULL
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


def _constraint_as_lark(params: SamplingParams, param: str, rewriter: SchemaRewriter) -> str:
    """Return any kind of constraint as a Lark grammar."""
    constraint = getattr(params, param)
    serialised = constraint if isinstance(constraint, str) else msgspec.json.encode(constraint)
    if len(serialised) > _MAX_CHARACTERS:
        raise InvalidRequestError(f"it may have {_MAX_CHARACTERS:,} characters", param)
    if isinstance(constraint, str):
        constraint.encode()  # This raises for half of a surrogate pair.
    if params.json_schema is not None:
        schema = rewriter.rewrite(params.json_schema, param)
        options = dict(_JSON_OPTIONS)
        if isinstance(schema.get("x-guidance"), dict):
            options.update(schema["x-guidance"])
        schema["x-guidance"] = options
        return f"start: %json {json.dumps(schema)}"
    if params.regex is not None:
        return f"start: /{regex_to_lark(params.regex, '')}/"
    return rewriter.rewrite_lark(as_lark(constraint), param)


class _TokenizerAdapter:
    """Presents the tokenizer as llguidance reads it. Special tokens never match text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos: list[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = eos[0]
        self.tokens = [tokenizer.token_bytes(token) for token in range(vocab_size)]
        special = {*tokenizer.special_ids, *eos}
        self.special_token_ids = sorted(token for token in special if token < vocab_size)

    def __call__(self, data: bytes) -> list[int]:
        tokens = self._tokenizer.encode_inside(data.decode())
        return [token for token in tokens if token < len(self.tokens)]
