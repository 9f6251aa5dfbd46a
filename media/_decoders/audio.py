"""Measuring and decoding sound."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from media._decoders.container import damaged, decode, open_stream, packets
from media._decoders.decoded import Audio
from media._errors import MediaError
from media._policy import DEFAULT_POLICY, Policy

if TYPE_CHECKING:
    from av.audio.frame import AudioFrame

# The resampler's memory grows with the ratio of the rates, so absurd ones are refused.
_RATES = range(1_000, 768_001)
_CANCELLED = 0.05  # A share of the energy, which is 13 dB less.


class AudioHeader(msgspec.Struct, frozen=True):
    """The length of a sound in seconds. It may include a little of the codec's padding."""

    duration: float


def probe_audio(data: bytes, *, policy: Policy = DEFAULT_POLICY) -> AudioHeader:
    """Measure a sound, or a video's sound track, and check it against the limit.

    The packets are added up, because the length that a file states may be absent or a guess.
    """
    with open_stream(data, "audio", policy) as (container, stream):
        tick = float(stream.time_base)
        duration = 0.0
        for packet in packets(container, stream):
            if packet.duration and packet.duration > 0:
                duration += packet.duration * tick
            else:
                duration += sum(map(_seconds, decode(stream, packet)))
            _check_length(duration, policy)
    if not duration:
        raise damaged("audio")
    return AudioHeader(duration)


def decode_audio(data: bytes, sample_rate: int, *, policy: Policy = DEFAULT_POLICY) -> Audio:
    """Decode a sound, or a video's sound track, to mono float32 at `sample_rate`.

    The channels are averaged. If they cancel each other, as when one is wired the wrong way round,
    the loudest is taken alone.
    """
    samples, energies = _mono(data, sample_rate, policy, channel=None)
    if not len(samples):
        raise damaged("audio")
    if _channels_cancel(samples, energies):
        del samples  # The second pass must not need twice the memory.
        samples, _ = _mono(data, sample_rate, policy, channel=int(energies.argmax()))
    return Audio(samples, sample_rate)


def _mono(
    data: bytes, sample_rate: int, policy: Policy, channel: int | None
) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
    """Return one channel or the mean of all, and the energy of each."""
    samples = bytearray()  # Grows in place, where joining a list of arrays would need double.
    energies = np.zeros(0)
    with open_stream(data, "audio", policy) as (container, stream), np.errstate(all="ignore"):
        frames = (
            frame
            for packet in chain(packets(container, stream), [None])
            for frame in decode(stream, packet)
        )
        # A resampler takes one input format, and joined recordings can change theirs midway.
        for _, run in groupby(_within_limit(frames, policy), key=_format):
            for block in _resample(run, sample_rate):
                count = block.shape[1]
                if count > len(energies):
                    energies = np.pad(energies, (0, count - len(energies)))
                energies[:count] += np.einsum("ij,ij->j", block, block)
                if channel is None:
                    # Averaged here: FFmpeg's own downmix of floats makes stereo 3 dB louder.
                    mono = block.mean(axis=1, dtype=np.float32)
                else:
                    mono = block[:, min(channel, count - 1)].copy()
                mono[~np.isfinite(mono)] = 0
                samples += mono.data
    return np.frombuffer(samples, np.float32), energies


def _channels_cancel(mean: NDArray[np.float32], energies: NDArray[np.float64]) -> bool:
    """Say whether the mean is far quieter than that of unrelated channels would be."""
    unrelated = float(energies.sum()) / len(energies) ** 2
    with np.errstate(all="ignore"):
        energy = float(np.einsum("i,i->", mean, mean))
    return len(energies) > 1 and math.isfinite(unrelated) and energy < _CANCELLED * unrelated


def _resample(frames: Iterable[AudioFrame], sample_rate: int) -> Iterator[NDArray[Any]]:
    """Yield blocks of float32 with a column for each channel."""
    from av.audio.resampler import AudioResampler

    resampler = AudioResampler(format="flt", rate=sample_rate)
    for frame in chain(frames, [None]):
        for block in resampler.resample(frame):
            yield block.to_ndarray().reshape(block.samples, -1)


def _within_limit(frames: Iterable[AudioFrame], policy: Policy) -> Iterator[AudioFrame]:
    duration = 0.0
    for frame in frames:
        duration += _seconds(frame)
        _check_length(duration, policy)
        yield frame


def _format(frame: AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _seconds(frame: AudioFrame) -> float:
    if frame.sample_rate not in _RATES:
        raise MediaError(f"the audio's sample rate of {frame.sample_rate} Hz is not supported")
    return frame.samples / frame.sample_rate


def _check_length(seconds: float, policy: Policy) -> None:
    # The slack forgives rounding in a sum over many packets.
    if seconds > policy.max_audio_seconds + 1e-6:
        raise MediaError(
            f"the audio is longer than the limit of {policy.max_audio_seconds:g} s "
            "(max_audio_seconds)"
        )
