"""Rank 0: starts the others, sends them each step, and watches them."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

from msgspec.structs import replace

from engine._api.errors import StartupError
from engine._api.results import ModelInfo
from engine._api.settings import Settings
from engine._models.hub import locate, locate_adapters
from engine._models.loader import Model, family_of
from engine._models.step import HostStep
from engine._ops.device import DeviceOps
from engine._ops.fastest import device_of
from engine._ops.ranks import Ranks
from engine._runner.protocol import Runner
from engine._runner.ranks.encoder import SharedEncoder
from engine._runner.ranks.links import Links
from engine._runner.ranks.messages import Command, RunStep, Stop
from engine._runner.ranks.processes import Processes, for_rank, local_ranks
from engine._runner.startup import open_runner

_GRACE_SECONDS = 2


class Leader:
    """A `Runner`. Only this rank has the head, so only it samples."""

    def __init__(self, own: Runner, links: Links) -> None:
        self._own, self._links = own, links
        self.num_blocks, self.layout, self.context = own.num_blocks, own.layout, own.context
        self.asynchronous, self.sample, self.query = own.asynchronous, own.sample, own.query
        self.fixed_rows, self.has_draft_head = own.fixed_rows, own.has_draft_head
        self.min_prefill_tokens = own.min_prefill_tokens
        self.max_image_tokens = own.max_image_tokens
        self.encoder = SharedEncoder(own.encoder, links.tiles, links.size, not own.asynchronous)

    def tell(self, command: Command) -> None:
        self._links.steps.send(range(1, self._links.size), command)

    def execute(self, step: HostStep) -> None:
        self.tell(RunStep.of(step))
        try:
            self._own.execute(step)
        except MemoryError as error:  # the others are midway through that step
            raise RuntimeError(f"rank 0 ran out of memory in a step: {error}") from error

    def close(self) -> None:
        with suppress(RuntimeError):
            self.tell(Stop())


@contextmanager
def open_ranks(
    settings: Settings,
    threads: int,
    busy_workers: Callable[[], int],
    tick: Callable[[], None],
    fail: Callable[[Exception], None],
) -> Iterator[tuple[Runner, Model, ModelInfo]]:
    """As `open_runner`. Another thread calls `fail` if a rank dies or falls silent."""
    family, _ = family_of(settings)
    links, threads = Links(settings, 0), max(1, threads // len(local_ranks(settings)))
    # Downloaded once, by this rank.
    adapters = {name: str(folder) for name, folder in locate_adapters(settings).items()}
    model_folder = str(locate(settings, subfolder=family.subfolder))
    settings = replace(settings, model=model_folder, revision=None, lora_modules=adapters)
    settings = replace(settings, device=device_of(settings))
    processes, watchers = Processes(settings, links.port, threads), list[threading.Thread]()

    def check() -> None:
        tick()
        if failure := processes.failure():
            links.check()  # for its own words, if it left any
            raise StartupError(f"tensor_parallel_size: {failure}")

    def start(work: Callable[[], None]) -> None:
        watchers.append(threading.Thread(target=work, name="foveal-ranks", daemon=True))
        watchers[-1].start()

    def join() -> None:
        for each in watchers:
            each.join(_GRACE_SECONDS)
        links.join(_GRACE_SECONDS)

    def lost() -> RuntimeError:
        time.sleep(0.1)  # its connections close before it can be waited for
        return RuntimeError(processes.failure() or "a rank has died, or no longer answers")

    def watch() -> None:
        with suppress(BaseException):  # from `tick`: the engine is closing
            if links.beat(tick):
                fail(lost())
                processes.end()
        processes.end(_GRACE_SECONDS)  # which frees the scheduler thread, if it waits for them
        links.close()

    def connect(model: Model, ops: DeviceOps) -> None:
        links.connect(model, ops, check, partial(start, watch))

    with ExitStack() as stack:
        stack.callback(join)
        stack.callback(processes.end)
        stack.enter_context(closing(links))
        ranks = Ranks(0, links.size)
        opening = open_runner(for_rank(settings, 0), threads, busy_workers, check, ranks, connect)
        try:
            own, model, info = stack.enter_context(opening)
        except RuntimeError:
            links.check()
            raise
        leader = Leader(own, links)
        stack.callback(leader.encoder.close)
        for rank in range(1, links.size):
            start(partial(leader.encoder.listen, rank))
            start(partial(leader.encoder.talk, rank))
        try:
            yield leader, model, info
        except Exception as error:
            raise (lost() if "gloo" in str(error).lower() else error) from None
        except BaseException:  # the engine is closing
            links.close()
            leader.close()
            processes.end(_GRACE_SECONDS)
            raise
