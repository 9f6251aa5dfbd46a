"""Holds a reply to a JSON schema, a regular expression or a grammar, with llguidance."""

import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from tempfile import TemporaryFile

import llguidance
import numpy as np
from llguidance import LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from engine._api.errors import InvalidRequestError
from engine._api.params import SamplingParams, constraints
from engine._models.tokenizer import Tokenizer
from engine._sampling.gbnf import as_lark
from engine._sampling.schemas import enforceable, with_enforceable_schemas
from media import check_cancelled, content_hash

_ALWAYS_SAFE = 2048  # characters
_TRIAL_SECONDS = 5
_MASK_SECONDS = 0.1  # of the processor for one token, while every stream waits
_MASK_THREADS = 8
_TRIAL = """import os, sys, threading, llguidance
def compile(source):
    llguidance.LLMatcher.validate_grammar(source)
    llguidance.LLMatcher(llguidance.LLTokenizer("byte"), source).compute_bitmask()
    os._exit(0)
threading.stack_size(2 << 20)
threading.Thread(target=compile, args=[sys.stdin.buffer.read().decode()]).start()
sys.exit(1)"""


class Grammar:
    """One reply's place in its grammar."""

    def __init__(
        self, matcher: LLMatcher, trie: llguidance.LLTokenizer, param: str, forces: bool
    ) -> None:
        self.matcher = matcher
        self._trie, self._vocabulary = trie, trie.vocab_size
        self._param, self._forces = param, forces
        self._slow = 0
        self.suspect = False  # of being slow, so its masks are timed by themselves

    def copy(self) -> "Grammar":
        return Grammar(self.matcher.deep_copy(), self._trie, self._param, self._forces)

    def allowed(self) -> NDArray[np.uint8]:
        """A bit for each token, the lowest first: whether it can come next."""
        start = time.thread_time()
        bits = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        self._check()
        # A few may be slow, as the lexer is built on first use.
        self.suspect = time.thread_time() - start > _MASK_SECONDS
        self._slow += self.suspect
        if self._slow > 3:
            raise InvalidRequestError("it is too slow to follow; is it ambiguous?", self._param)
        return bits[: -(-self._vocabulary // 8)]

    def forced(self) -> tuple[list[int], list[int]]:
        """The tokens that must come next; and those of the text that must follow them, which the
        model may yet join with what it chooses to write after it."""
        if self.suspect or not self._forces or not (text := self.matcher.compute_ff_bytes()):
            return [], []
        tokens = self.matcher.compute_ff_tokens()
        return tokens, self._trie.tokenize_bytes(text)[len(tokens) :]

    def accept(self, token: int) -> None:
        self.matcher.consume_token(token)
        self._check()

    @property
    def complete(self) -> bool:
        return self.matcher.is_stopped()

    def _check(self) -> None:
        if self.matcher.is_error():
            cause = self.matcher.get_error().split("\n")[0][:300]
            raise InvalidRequestError(f"it cannot be followed: {cause}", self._param)


class MaskMaker:
    """Makes many grammars' masks on a few threads, and gives up the GIL only once for all."""

    def __init__(self) -> None:
        self._executor = llguidance.LLExecutor(min(_MASK_THREADS, os.cpu_count() or 1))

    def fill(self, grammars: Sequence[Grammar | None], masks: NDArray[np.uint8]) -> set[int]:
        """The rows of `masks` that it has filled. The others need `Grammar.allowed`."""
        usual = {row: each for row, each in enumerate(grammars) if each and not each.suspect}
        if usual:
            start, pairs = time.monotonic(), [(each.matcher, row) for row, each in usual.items()]
            fill_next_token_bitmask_par(self._executor, pairs, masks.view(np.int32))
            if time.monotonic() - start > _MASK_SECONDS:
                for grammar in usual.values():
                    grammar.suspect = True
        return {row for row, grammar in usual.items() if not grammar.matcher.is_error()}


class Grammars:
    """Compiles in workers. The token trie is built for the first request that needs it."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._eos = sorted(eos)
        self._trie: llguidance.LLTokenizer | None = None
        self._tried: deque[str] = deque(maxlen=256)
        self._lock = threading.Lock()

    def compile(self, params: SamplingParams) -> Grammar:
        with self._lock:
            if self._trie is None:
                tokens = _Tokens(self._tokenizer, self._vocabulary, self._eos)
                wrapped = llguidance.TokenizerWrapper(tokens)
                self._trie = llguidance.LLTokenizer(wrapped, eos_token=self._eos)
        [param] = constraints(params)
        try:
            source = _source(params)
        except InvalidRequestError:
            raise
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequestError(f"it is not valid: {str(error)[:300]}", param) from None
        if len(source) > _ALWAYS_SAFE and (key := content_hash(source)) not in self._tried.copy():
            _try_apart(source, param)
            self._tried.append(key)
        # With that option the forced text may be endless, and asking for it breaks the matcher.
        forces = "no_forcing" not in source
        grammar = Grammar(LLMatcher(self._trie, source, log_level=0), self._trie, param, forces)
        grammar.allowed()  # raises what is wrong with it now, and warms its lexer
        return grammar


def _try_apart(source: str, param: str) -> None:
    """On a long chain of definitions, the compiler overflows its stack or never returns.

    So a large grammar is first compiled in a process of its own, on a smaller stack than ours.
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


def _source(params: SamplingParams) -> str:
    if params.json_schema is not None:
        # Given free whitespace, a small model can write it until its tokens run out.
        return LLMatcher.grammar_from_json_schema(
            enforceable(params.json_schema, "json_schema"),
            {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
        )
    if params.regex is not None:
        return LLMatcher.grammar_from_regex(params.regex)
    lark = as_lark(str(params.grammar))
    return LLMatcher.grammar_from_lark(with_enforceable_schemas(lark, "grammar"))


class _Tokens:
    """The tokenizer as llguidance reads it. Special tokens never match a grammar's text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos: list[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = eos[0]
        self.tokens = [tokenizer.token_bytes(token) for token in range(vocabulary)]
        self.special_token_ids = sorted({*tokenizer.special_ids, *eos})

    def __call__(self, data: bytes) -> list[int]:
        return self._tokenizer.encode_inside(data.decode())
