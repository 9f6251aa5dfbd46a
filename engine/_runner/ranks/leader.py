"""Rank 0, which starts the followers, sends them each step, and watches them.

The scheduler thread runs this. It starts background threads named `foveal-ranks`: one for the
heartbeat, and two for each follower's tiles.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

from msgspec.structs import replace

from engine._api.errors import StartupError
from engine._api.results import ModelInfo
from engine._api.settings import Settings
from engine._models.adapters.store import AdapterWeights
from engine._models.hub import locate, locate_adapters
from engine._models.loader import Model, family_of, read_config
from engine._models.step import HostStep
from engine._ops.device import DeviceOps
from engine._ops.fastest import device_of
from engine._ops.ranks import Ranks
from engine._runner.protocol import Runner
from engine._runner.ranks.encoder import SharedEncoder
from engine._runner.ranks.links import Links
from engine._runner.ranks.messages import AddAdapter, Command, RemoveAdapter, RunStep, Stop
from engine._runner.ranks.processes import Processes, local_ranks, settings_for_rank
from engine._runner.startup import open_runner

_GRACE_SECONDS = 2


class Leader:
    """A `Runner` that has every rank execute each step. Only rank 0 has the LM head and samples."""

    def __init__(self, local_runner: Runner, links: Links) -> None:
        self._local_runner = local_runner
        self._links = links
        self.num_blocks = local_runner.num_blocks
        self.layout = local_runner.layout
        self.max_model_len = local_runner.max_model_len
        self.max_image_tokens = local_runner.max_image_tokens
        self.asynchronous = local_runner.asynchronous
        self.fixed_rows = local_runner.fixed_rows
        self.has_draft_head = local_runner.has_draft_head
        self.sample = local_runner.sample
        self.query = local_runner.query
        self.encoder = SharedEncoder(
            local_runner.encoder,
            links.tile_channel,
            num_ranks=links.num_ranks,
            may_wait=not local_runner.asynchronous,
        )

    def _send_to_followers(self, command: Command) -> None:
        self._links.step_channel.send(range(1, self._links.num_ranks), command)

    def execute(self, step: HostStep) -> None:
        """Send the step to the followers, and then run this rank's shard of it."""
        self._send_to_followers(RunStep.from_step(step))
        try:
            self._local_runner.execute(step)
        except MemoryError as error:
            # This must be fatal, because the followers are midway through the step.
            raise RuntimeError(f"rank 0 ran out of memory in a step: {error}") from error

    def add_adapter(self, number: int, weights: AdapterWeights) -> None:
        """Send the followers an adapter, whose files they need not have, and add it with them."""
        message, tensors = AddAdapter.from_weights(number, weights)
        self._links.step_channel.send(range(1, self._links.num_ranks), message, tensors)
        self._local_runner.add_adapter(number, weights)

    def remove_adapter(self, number: int) -> None:
        """Have every rank free an adapter, after the steps that were sent before."""
        self._send_to_followers(RemoveAdapter(number))
        self._local_runner.remove_adapter(number)

    def close(self) -> None:
        """Tell the followers to exit, unless they have gone already."""
        with suppress(RuntimeError):
            self._send_to_followers(Stop())


class _Supervisor:
    """Watches the followers for failures, and owns rank 0's background threads."""

    def __init__(
        self,
        links: Links,
        processes: Processes,
        check_stopping: Callable[[], None],
        report_fatal: Callable[[Exception], None],
    ) -> None:
        self._links = links
        self._processes = processes
        self._check_stopping = check_stopping
        self._report_fatal = report_fatal
        self._threads: list[threading.Thread] = []

    def check_startup(self) -> None:
        """Raise if the engine is closing, or if a follower on this machine has failed."""
        self._check_stopping()
        failure = self._processes.describe_failure()
        if failure:
            self._links.raise_reported_failure()  # Its own message says more, if it left one.
            raise StartupError(f"tensor_parallel_size: {failure}")

    def connect(self, model: Model, ops: DeviceOps) -> None:
        """Wait for the followers to load, connect to them, and start the heartbeat."""
        start_heartbeat = partial(self.start_thread, self._watch_heartbeat)
        self._links.connect(model, ops, self.check_startup, start_heartbeat)

    def start_thread(self, work: Callable[[], None]) -> None:
        """Run the work on a background thread, which `join_threads` will wait for."""
        thread = threading.Thread(target=work, name="foveal-ranks", daemon=True)
        self._threads.append(thread)
        thread.start()

    def join_threads(self) -> None:
        """Give each background thread, and the abort of NCCL, a short time to end."""
        for thread in self._threads:
            thread.join(_GRACE_SECONDS)
        self._links.join(_GRACE_SECONDS)

    def lost_rank_error(self) -> RuntimeError:
        """Return the error for a lost connection, with the rank's exit status if it is known."""
        time.sleep(0.1)  # A process's connections close before it can be waited for.
        failure = self._processes.describe_failure()
        return RuntimeError(failure or "a rank has died, or no longer answers")

    def _watch_heartbeat(self) -> None:
        """Keep the heartbeat until a rank is lost or the engine closes, and then end all ranks."""
        with suppress(BaseException):  # `check_stopping` raises when the engine is closing.
            has_lost_a_rank = self._links.run_heartbeat(self._check_stopping)
            if has_lost_a_rank:
                self._report_fatal(self.lost_rank_error())
                self._processes.end()
        # This frees the scheduler thread, if it is waiting for the followers.
        self._processes.end(_GRACE_SECONDS)
        self._links.close()


def _with_local_paths(settings: Settings, subfolder: str) -> Settings:
    """Download the model and its adapters once, and return settings that name their folders."""
    adapters = {name: str(folder) for name, folder in locate_adapters(settings).items()}
    model_folder = str(locate(settings, subfolder=subfolder))
    return replace(settings, model=model_folder, revision=None, lora_modules=adapters)


@contextmanager
def open_ranks(
    settings: Settings,
    num_threads: int,
    count_busy_workers: Callable[[], int],
    check_stopping: Callable[[], None],
    report_fatal: Callable[[Exception], None],
) -> Iterator[tuple[Runner, Model, ModelInfo]]:
    """Start this machine's followers, and yield what `open_runner` does, with a `Leader`.

    Another thread calls `report_fatal` if a rank dies or falls silent.
    """
    family, _ = family_of(settings, read_config(settings))
    links = Links(settings, rank=0)
    threads_per_rank = max(1, num_threads // len(local_ranks(settings)))
    settings = _with_local_paths(settings, family.subfolder)
    settings = replace(settings, device=device_of(settings))
    processes = Processes(settings, links.port, threads_per_rank)
    supervisor = _Supervisor(links, processes, check_stopping, report_fatal)

    with ExitStack() as stack:
        stack.callback(supervisor.join_threads)
        stack.callback(processes.end)
        stack.enter_context(closing(links))
        runner_context = open_runner(
            settings_for_rank(settings, 0),
            num_threads=threads_per_rank,
            count_busy_workers=count_busy_workers,
            check_stopping=supervisor.check_startup,
            ranks=Ranks(0, links.num_ranks),
            connect=supervisor.connect,
        )
        try:
            local_runner, model, info = stack.enter_context(runner_context)
        except RuntimeError:
            links.raise_reported_failure()  # A follower's failure may have broken a collective.
            raise
        leader = Leader(local_runner, links)
        stack.callback(leader.encoder.close)
        for rank in range(1, links.num_ranks):
            supervisor.start_thread(partial(leader.encoder.run_receiver, rank))
            supervisor.start_thread(partial(leader.encoder.run_sender, rank))
        try:
            yield leader, model, info
        except Exception as error:
            if "gloo" in str(error).lower():
                raise supervisor.lost_rank_error() from None
            raise error from None
        except BaseException:  # The engine is closing.
            links.close()
            leader.close()
            processes.end(_GRACE_SECONDS)
            raise
