"""Measuring and decoding audio, on a worker thread."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from media._decoders.container import damaged, decode, decode_all, open_stream, packets
from media._decoders.decoded import Audio
from media._errors import MediaError
from media._local_file import LocalFile
from media._policy import DEFAULT_POLICY, Policy

if TYPE_CHECKING:
    from av.audio.frame import AudioFrame

# The resampler's memory grows with the ratio of the rates, so absurd ones are refused.
_SUPPORTED_SAMPLE_RATES = range(1_000, 768_001)
# Channels cancel each other if their mean has under this share of its expected energy (-13 dB).
_CANCELLATION_THRESHOLD = 0.05


class AudioHeader(msgspec.Struct, frozen=True):
    """The duration of an audio track in seconds. It may include a little of the codec's padding."""

    duration: float


def probe_audio(data: bytes | LocalFile, *, policy: Policy = DEFAULT_POLICY) -> AudioHeader:
    """Measure an audio file, or a video's audio track, and check it against the limit.

    The packets are added up, because the duration that a file states may be absent or a guess.
    """
    with open_stream(data, "audio", policy) as (container, stream):
        seconds_per_tick = float(stream.time_base)
        duration = 0.0
        for packet in packets(container, stream):
            if packet.duration and packet.duration > 0:
                duration += packet.duration * seconds_per_tick
            else:
                duration += sum(map(frame_seconds, decode(stream, packet)))
            _check_duration(duration, policy)
    if not duration:
        raise damaged("audio")
    return AudioHeader(duration)


def decode_audio(
    data: bytes | LocalFile, sample_rate: int, *, policy: Policy = DEFAULT_POLICY
) -> Audio:
    """Decode an audio file, or a video's audio track, to mono float32 at `sample_rate`.

    The channels are averaged. If they cancel each other, as when one is wired the wrong way round,
    the loudest is taken alone.
    """
    samples = decode_mono(partial(_all_frames, data, policy), sample_rate, policy)
    if not len(samples):
        raise damaged("audio")
    return Audio(samples, sample_rate)


def _all_frames(data: bytes | LocalFile, policy: Policy) -> Generator[AudioFrame]:
    with open_stream(data, "audio", policy) as (container, stream):
        yield from decode_all(container, stream)


def decode_mono(
    read_frames: Callable[[], Generator[AudioFrame]], sample_rate: int, policy: Policy
) -> NDArray[np.float32]:
    """Return the mono samples of the frames that `read_frames` yields. It may be called twice."""
    samples, energies = _mix_down(read_frames(), sample_rate, policy, channel=None)
    if len(samples) and _channels_cancel(samples, energies):
        del samples  # The second pass must not need twice the memory.
        samples, _ = _mix_down(read_frames(), sample_rate, policy, channel=int(energies.argmax()))
    return samples


def _mix_down(
    source: Generator[AudioFrame], sample_rate: int, policy: Policy, channel: int | None
) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
    """Return the samples of `channel`, or the mean of all if it is None, and each one's energy."""
    samples = bytearray()  # It grows in place. Joining a list of arrays would need twice as much.
    energies = np.zeros(0)
    with closing(source), np.errstate(all="ignore"):
        frames = within_limit(source, policy)
        # A resampler takes one input format, and joined recordings can change theirs midway.
        for _, run in groupby(frames, key=_sample_format):
            for block in _resample(run, sample_rate):
                num_channels = block.shape[1]
                if num_channels > len(energies):
                    energies = np.pad(energies, (0, num_channels - len(energies)))
                energies[:num_channels] += np.einsum("ij,ij->j", block, block)
                if channel is None:
                    # FFmpeg's downmix of floats is not used, as it makes stereo 3 dB louder.
                    mono = block.mean(axis=1, dtype=np.float32)
                else:
                    mono = block[:, min(channel, num_channels - 1)].copy()
                mono[~np.isfinite(mono)] = 0
                samples += mono.data
    return np.frombuffer(samples, np.float32), energies


def _channels_cancel(mean: NDArray[np.float32], energies: NDArray[np.float64]) -> bool:
    """Say whether the mean is far quieter than that of unrelated channels would be."""
    num_channels = len(energies)
    expected_energy = float(energies.sum()) / num_channels**2
    if num_channels == 1 or not math.isfinite(expected_energy):
        return False
    with np.errstate(all="ignore"):
        energy = float(np.einsum("i,i->", mean, mean))
    return energy < _CANCELLATION_THRESHOLD * expected_energy


def _resample(frames: Iterable[AudioFrame], sample_rate: int) -> Iterator[NDArray[Any]]:
    """Yield blocks of float32 with a column for each channel."""
    import av

    resampler = av.AudioResampler(format="flt", rate=sample_rate)
    for frame in chain(frames, [None]):  # None drains the resampler.
        try:
            blocks = resampler.resample(frame)
        except av.FFmpegError as error:
            raise damaged("audio") from error
        for block in blocks:
            yield block.to_ndarray().reshape(block.samples, -1)


def within_limit(frames: Iterable[AudioFrame], policy: Policy) -> Iterator[AudioFrame]:
    """Yield the frames, and raise MediaError once they add up to more than the limit."""
    duration = 0.0
    for frame in frames:
        duration += frame_seconds(frame)
        _check_duration(duration, policy)
        yield frame


def _sample_format(frame: AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def frame_seconds(frame: AudioFrame) -> float:
    """Return the length of a frame, or raise if its sample rate is absurd."""
    if frame.sample_rate not in _SUPPORTED_SAMPLE_RATES:
        raise MediaError(f"the audio's sample rate of {frame.sample_rate} Hz is not supported")
    return frame.samples / frame.sample_rate


def _check_duration(seconds: float, policy: Policy) -> None:
    # The slack forgives rounding in a sum over many packets.
    if seconds > policy.max_audio_seconds + 1e-6:
        raise MediaError(
            f"the audio is longer than the limit of {policy.max_audio_seconds:g} s "
            "(max_audio_seconds)"
        )
