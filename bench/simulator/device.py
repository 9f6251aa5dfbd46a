"""The state of the simulated device: its streams, its graphs, its memory and its violations.

Work is computed as soon as it is launched, but the host is not supposed to know that. Each stream
numbers its launches, and remembers the last one that the host has waited for. Two uses of one
allocation race if they are on different streams and the host has not waited between them.

All threads share one `Device`, whose lock orders their operators. Each has its own current stream.
"""

import sys
import threading
import traceback
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import engine
from bench.harness.cards import Card
from bench.simulator.allocator import Allocator

_ENGINE = f"{Path(engine.__file__).parent}/"
_POLLS_UNTIL_DONE = 3

Work = Callable[[], object]


class Arithmetic(Enum):
    """Says when large tensors get their values. Where they get none, they hold zeros."""

    ALWAYS = "always"
    SERVING = "serving"  # The dummy runs of a published model's start-up would take hours.
    NEVER = "never"


class EnginePhase(Enum):
    """Says how far the engine is in its life. Some violations count only while it serves."""

    LOADING = "loading"
    STARTING = "starting"
    SERVING = "serving"
    CLOSING = "closing"


class SimulatedStream:
    """Stands in for `torch.cuda.Stream`."""

    def __init__(self, gpu: "Device", priority: int = 0) -> None:
        self.gpu = gpu
        self.priority = priority
        self.launched = 0
        self.awaited = 0
        self.last_long_launch = 0  # Matmuls, attention, Triton kernels and graphs are long.
        self.on_completion: deque[tuple[int, Work]] = deque()
        gpu.streams.append(self)

    @property
    def is_busy(self) -> bool:
        """Return whether the stream has a long launch that the host has not waited for."""
        return self.last_long_launch > self.awaited

    def record_event(self) -> "Event":
        """Return an event that completes with the launches so far."""
        return Event(self)

    def complete(self, launch: int) -> None:
        """Let the host learn that the launches up to this one have finished."""
        with self.gpu.lock:
            self.awaited = max(self.awaited, launch)
            while self.on_completion and self.on_completion[0][0] <= self.awaited:
                _, callback = self.on_completion.popleft()
                with on_the_host():
                    callback()


class Event:
    """Stands in for `torch.cuda.Event`. The first polls find it unfinished."""

    def __init__(self, stream: SimulatedStream) -> None:
        self._stream = stream
        self._launch = stream.launched
        self._polls = 0

    def query(self) -> bool:
        """Return whether the host may know that the event has completed."""
        self._polls += 1
        if self._polls >= _POLLS_UNTIL_DONE:
            self._stream.complete(self._launch)
        return self._launch <= self._stream.awaited

    def synchronize(self) -> None:
        """Block the host until the event has completed."""
        stream = self._stream
        # Waiting for an earlier step is how the scheduler keeps pace. Steps have high priority.
        if stream.gpu.graph or stream.priority == 0:
            stream.gpu.check_wait("waiting for an event", stream)
        stream.complete(self._launch)


class Allocation:
    """The memory of a tensor and of its views, and the launches that last used it."""

    def __init__(self, gpu: "Device", size: int) -> None:
        self.gpu = gpu
        self.stream = gpu.current_stream()
        self.capture = gpu.graph.capture if gpu.graph else None
        self.recorded_streams: set[SimulatedStream] = set()
        self._reads: dict[SimulatedStream, int] = {}
        self._writes: dict[SimulatedStream, int] = {}
        self.block = gpu.allocator.allocate(size, gpu.graph.pool if gpu.graph else self.stream)

    def use(self, stream: SimulatedStream, writes: bool) -> None:
        """Note a read or a write by the stream's last launch, and report any race."""
        conflicts = (self._reads | self._writes) if writes else self._writes
        for other in conflicts:
            if other is not stream and self._last_use(other, writes) > other.awaited:
                self.gpu.report("two streams use a tensor with no wait between them")
        last_uses = self._writes if writes else self._reads
        last_uses[stream] = stream.launched

    def _last_use(self, stream: SimulatedStream, count_reads: bool) -> int:
        last_read = self._reads.get(stream, 0) if count_reads else 0
        return max(last_read, self._writes.get(stream, 0))

    def __del__(self) -> None:
        if not hasattr(self, "block"):  # The allocation ran out of memory.
            return
        self.gpu.allocator.drop(self.block)
        for other in self._reads | self._writes:
            is_protected = other is self.stream or other in self.recorded_streams
            in_flight = self._last_use(other, count_reads=True) > other.awaited
            if in_flight and not is_protected and self.gpu.phase is EnginePhase.SERVING:
                self.gpu.report("a tensor is freed while another stream uses it")


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`.

    A capture computes nothing, and a replay runs the recorded work on the addresses it had then.
    """

    stream: SimulatedStream
    pool: Hashable

    def __init__(self, gpu: "Device") -> None:
        self._gpu = gpu
        self.capture = object()  # This marks the allocations that are made during its capture.
        self._work: list[Work] = []
        # Each key is an allocation's id, and whether the graph writes it.
        self._operands: dict[tuple[int, bool], ref[Allocation]] = {}

    def record(self, work: Work | None, uses: Sequence[tuple[Allocation, bool]]) -> None:
        """Keep one launch for the replays, and note the memory from outside that it uses."""
        if work:
            self._work.append(work)
        for allocation, writes in uses:
            if allocation.capture is not self.capture:
                self._operands[id(allocation), writes] = ref(allocation)

    def replay(self) -> None:
        """Run the recorded work, and fail if any of its memory has been freed."""
        gpu = self._gpu
        if gpu.current_stream() is not self.stream:
            gpu.report("a graph is replayed on another stream, whose cuBLAS workspace it lacks")
        uses = []
        for (_, writes), reference in self._operands.items():
            allocation = reference()
            if allocation is None:
                raise gpu.fail("a graph uses memory that has been freed")
            uses.append((allocation, writes))
        gpu.launch(None, uses, is_long=True)
        gpu.replays += 1
        with on_the_host():
            for work in self._work:
                work()


class Device:
    """One simulated GPU.

    `violations` counts what would fail, race or stall on a real one, by its message.
    `brief_waits` counts the blocking calls while serving that had no long launch to wait for.
    """

    mode: TorchDispatchMode  # This runs torch's operators on the device.

    def __init__(self, card: Card, arithmetic: Arithmetic) -> None:
        self.card = card
        self.arithmetic = arithmetic
        self.index = 0
        self.phase = EnginePhase.LOADING
        self.violations: Counter[str] = Counter()
        self.brief_waits: Counter[str] = Counter()
        self.on_violation: Callable[[str], object] = lambda message: None
        self.replays = 0
        self.lock = threading.RLock()
        self.allocator = Allocator(card.memory_mib << 20, self._may_release)
        self.pinned: WeakSet[torch.UntypedStorage] = WeakSet()
        self.awaited_addresses: set[int] = set()  # A copy has yet to reach these on the host.
        self.streams: list[SimulatedStream] = []
        self.graph: Graph | None = None  # This is the graph that is being captured.
        self.scheduler_thread: threading.Thread | None = None
        self.waits_are_expected = False
        self.only_launching = False  # While this is set, launches are checked and compute nothing.
        self._default_stream = SimulatedStream(self)
        self._local = threading.local()
        self._graph_pools: WeakKeyDictionary[Graph, Hashable] = WeakKeyDictionary()

    @property
    def skips_arithmetic(self) -> bool:
        """Return whether large tensors get no values at present."""
        if self.arithmetic is Arithmetic.SERVING:
            return self.phase is EnginePhase.STARTING
        return self.arithmetic is Arithmetic.NEVER

    def report(self, violation: str) -> None:
        """Count a violation, with the phase and the lines of the engine that caused it."""
        message = f"{violation}, while {self.phase.value}, at {_callers()}"
        self.violations[message] += 1
        self.on_violation(message)

    def fail(self, violation: str) -> RuntimeError:
        """Report a violation for which a real GPU raises, and return the error to raise."""
        self.report(violation)
        return RuntimeError(violation)

    def current_stream(self) -> SimulatedStream:
        """Return the calling thread's stream."""
        return getattr(self._local, "stream", self._default_stream)

    @contextmanager
    def using(self, stream: SimulatedStream) -> Iterator[None]:
        """Make this the calling thread's stream within the block."""
        before = self.current_stream()
        self._local.stream = stream
        try:
            yield
        finally:
            self._local.stream = before

    def launch(
        self, work: Work | None, uses: Sequence[tuple[Allocation, bool]], is_long: bool = False
    ) -> None:
        """Account for one launch, which reads or writes each of these allocations.

        During a capture, `work` is kept for the replays. Otherwise the caller has done it.
        """
        if self.graph:
            self.graph.record(work, uses)
            return
        stream = self.current_stream()
        stream.launched += 1
        if is_long:
            stream.last_long_launch = stream.launched
        for allocation, writes in uses:
            allocation.use(stream, writes)

    def wait(self, cause: str) -> None:
        """Block the host until the current stream has finished."""
        stream = self.current_stream()
        self.check_wait(cause, stream)
        stream.complete(stream.launched)

    def check_wait(self, cause: str, stream: SimulatedStream) -> None:
        """Fail on a wait during a capture, and record one by the scheduler thread as it serves."""
        if self.graph:
            raise self.fail(f"{cause} is not permitted while a graph is captured")
        if self.phase is not EnginePhase.SERVING or self.waits_are_expected:
            return
        if threading.current_thread() is not self.scheduler_thread:
            return
        if stream.is_busy:
            self.report(f"{cause} blocks the scheduler thread behind queued work")
        else:
            self.brief_waits[f"{cause}, at {_callers()}"] += 1

    def synchronize(self) -> None:
        """Block the host until every stream has finished."""
        for stream in self.streams:
            self.check_wait("synchronising the device", stream)
            stream.complete(stream.launched)

    @contextmanager
    def capturing(self, graph: Graph, pool: Hashable, stream: SimulatedStream) -> Iterator[None]:
        """Capture a graph as `torch.cuda.graph` does, which also empties the allocator's cache."""
        self.synchronize()
        self.allocator.empty_cache()
        graph.pool = pool
        graph.stream = stream
        self._graph_pools[graph] = pool
        self.graph = graph
        try:
            with self.using(stream):
                yield
        finally:
            self.graph = None

    def _may_release(self, owner: Hashable) -> bool:
        return self.graph is None and owner not in self._graph_pools.values()


@contextmanager
def on_the_host() -> Iterator[None]:
    """Run torch calls on host tensors without the simulator's dispatch, which is slow."""
    with _disable_current_modes(), torch.inference_mode():
        yield


def _callers() -> str:
    """Return the innermost two lines of the engine on this stack, and one of `transformers`."""
    engine_lines: list[str] = []
    transformers_lines: list[str] = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        path = frame.f_code.co_filename
        if path.startswith(_ENGINE):
            engine_lines.append(f"engine/{path.removeprefix(_ENGINE)}:{line}")
        elif "/transformers/" in path:
            transformers_lines.append(f"transformers/{path.rpartition('/transformers/')[2]}:{line}")
    return " from ".join(engine_lines[:2] + transformers_lines[:1])
