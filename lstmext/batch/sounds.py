"""Runs a model on a sound, a block at a time. Channels are rows, and a step is a sample or a frame of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, Any

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.signature import each_output
from lstmext.batch import chunks
from lstmext.batch.results import ResultPiece, by_step, frame_of, names_for
from lstmext.batch.segments import segments_of
from lstmext.errors import InputError
from lstmext.io import npy, signals, sound
from lstmext.io.kinds import WRITTEN_SOUNDS, source_of
from lstmext.io.tables.writing import write_csv
from lstmext.ir.clocks import Clock
from lstmext.ir.program import Program
from lstmext.options import Options
from lstmext.runtime.core import Core, Pause

MOST_SAMPLES_IN_A_BLOCK = 1 << 18
SECONDS_TO_SETTLE = 0.5


def gives_sound(program: Program, options: Options) -> bool:
    """Return whether y is a sound, which it is if each step gives as many samples as the input moves on by."""
    (port, clock, _), *others = program.outputs
    return (
        not others and not options.segments and clock == Clock(0) and port.width == (options.hop or options.frame or 1)
    )


def core_for(core: Core, path: str, options: Options) -> Core:
    """Return the model's branch for 8 kHz if it has one, the sound has that rate, and no option says otherwise."""
    if core.at_8_khz and source_of(path) == "sound" and not (options.frame or options.hop or options.rate):
        with suppress(InputError, OSError):  # the run says what is wrong with the sound
            if sound.header_of(path).rate == 8000:
                (other := core.at_8_khz()).observers = core.observers
                return other
    return core


class SoundRun:
    """One run of a model on a sound. It checks the options against the model before any work."""

    def __init__(self, core: Core, path: str, options: Options, threads: int | None, pause: Pause) -> None:
        self.core, self.path, self._threads, self._pause = core, path, threads, pause
        self.options = options = options.over(core.spec.options, "sound")
        self.header = sound.header_of(path)
        self.frame, self.hop = options.frame or 1, options.hop or 1
        self.rate = round(options.rate or core.spec.sample_rate or self.header.rate)
        self.channels = 1 if options.mono else self.header.channels
        self.samples = self._read = 0  # these count the samples so far, at the model's rate and at the sound's
        self._check_features()
        self._check_options()

    def _check_features(self) -> None:
        (port, *_), *others = self.core.program.inputs
        knobs, options = len(self.options.knobs or ()), self.options
        if others or port.kind != "sequence":
            raise InputError("this model takes token numbers or other inputs, and not one sequence of sound")
        if self.core.spec.is_plug_in or knobs:
            if options.frame not in (None, 1) or port.width != 1 + knobs:
                raise InputError(
                    f"this model takes one sample and {port.width - 1} knobs at each step; give their settings, as in "
                    f"--knobs {','.join(['0.5'] * min(port.width - 1, 8))}, and no --frame"
                    if port.width > 1
                    else "this model takes one sample at each step, so it has no --knobs and takes no --frame"
                )
        elif port.width != self.frame:
            given = f"a frame has {self.frame} samples" if options.frame else "a sample is one"
            raise InputError(
                f"this model takes {port.width} features at each step, but {given}. If they are samples, pass "
                f"--frame {port.width} and --hop; if all but the first are knobs, pass --knobs; if they are a "
                "spectrum, work it out and pass an array"
            )

    def _check_options(self) -> None:
        spec, options = self.core.spec, self.options
        if self.frame > 1 and not options.hop:
            raise InputError(f"--frame needs --hop, the samples between frames: {self.frame} if they don't overlap")
        if self.hop > self.frame:
            raise InputError(f"a hop of {self.hop} would skip samples: it must be at most --frame, here {self.frame}")
        if spec.sample_rate and self.rate != round(spec.sample_rate):
            raise InputError(
                f"the model was made for {spec.sample_rate:g} Hz; leave out --rate, and the sound is resampled to that"
            )
        if spec.is_plug_in and not (spec.sample_rate or options.rate):
            raise InputError(
                "the model's file does not say what rate it was trained at, and it sounds right only at that. Give it, "
                "as in --rate 48000 for AIDA-X or --rate 44100 for GuitarML's plug-ins"
            )
        if options.segments and [(one.port.width, one.clock) for one in self.core.program.outputs] != [(1, Clock(0))]:
            raise InputError("--segments needs a model that gives one probability at each step")

    def blocks(self) -> Iterator[Array]:
        """Yield the sound at the model's rate, in blocks of shape (samples, channels)."""
        self.samples = self._read = 0
        room = min(chunks.steps_in_a_chunk(self.core) * self.hop, MOST_SAMPLES_IN_A_BLOCK) // self.header.channels
        size, dtype = max(1, room * min(self.rate, self.header.rate) // self.rate), self.core.signature.dtype
        blocks = map(self._mixed, sound.blocks_of(self.path, size, dtype.name))
        for block in signals.resampled(blocks, self.header.rate, self.rate):
            self.samples += len(block)
            yield block.astype(dtype, copy=False)

    def _mixed(self, block: Array) -> Array:
        self._pause(self._read / max(self._read + 1, self.header.samples))
        self._read += len(block)
        return np.asarray(block.mean(1, keepdims=True)) if self.options.mono else block

    def _with_knobs(self, x: Array) -> Array:
        if not (knobs := self.options.knobs):
            return x
        return np.concatenate([x, np.broadcast_to(np.array(knobs, x.dtype), (*x.shape[:2], len(knobs)))], axis=2)

    def _steps(self) -> Iterator[Array]:
        """Yield the model's input, in blocks of shape (channels, steps, features)."""
        return (self._with_knobs(x).swapaxes(0, 1) for x in signals.framed(self.blocks(), self.frame, self.hop))

    def sample(self) -> list[Array]:
        """Return the batch-first inputs of this run's first call."""
        return [next(self._steps())]

    def _settled(self) -> Any:
        """Return the state that a plug-in model reaches by playing silence, or None for any other model."""
        if not self.core.spec.is_plug_in or self.core.program.looks_ahead:
            return None
        silence = np.zeros((self.channels, round(SECONDS_TO_SETTLE * self.rate), 1), self.core.signature.dtype)
        return self.core.run(self._with_knobs(silence), batch_first=True, threads=self._threads)[1]

    def pieces(self) -> Iterator[ResultPiece]:
        """Yield the results, each y as (results, channels, features). A model that looks ahead gets the sound whole."""
        core, program, done, state = self.core, self.core.program, 0, self._settled()
        for x in [np.concatenate(list(self._steps()), axis=1)] if program.looks_ahead else self._steps():
            y, state = core.run(x, state, batch_first=True, threads=self._threads)
            rows, last_seen = by_step(core, each_output(y), x.shape[1])
            if self.options.gain and gives_sound(program, self.options):
                rows = rows * 10 ** (self.options.gain / 20)
            piece, done = ResultPiece(rows.swapaxes(0, 1), done + last_seen), done + x.shape[1]
            if not program.is_summary:
                yield piece
        if program.is_summary:
            yield piece

    def seconds(self, steps: Array) -> Array:
        """Return the time at which each of these steps ends."""
        return np.asarray(np.minimum((steps + 1) * self.hop, self.samples) / self.rate)

    def segments(self, pieces: Iterable[ResultPiece]) -> list[Array]:
        """Return the segments of each channel."""
        y = np.concatenate([piece.y[..., 0] for piece in pieces])
        if not ((y >= 0) & (y <= 1)).all():
            raise InputError(
                f"--segments needs probabilities, but this model gives values from {y.min():.3g} to {y.max():.3g}"
            )
        return [segments_of(one, self.options.segments or 0, self.hop, self.samples, self.rate) for one in y.T]

    def frames(self, pieces: Iterable[ResultPiece]) -> Iterator[Any]:
        if not self.options.segments:
            for y, steps in ((piece.y.reshape(len(piece.y), -1), piece.rows) for piece in pieces):
                yield frame_of([("seconds", self.seconds(steps)), *zip(names_for(y.shape[1]), y.T, strict=True)])
            return
        for channel, found in enumerate(self.segments(pieces), 1):
            channels = [("channel", np.full(len(found), channel))] * (self.channels > 1)
            yield frame_of([*channels, ("start", found[:, 0]), ("end", found[:, 1])])

    def write(self, file: IO[bytes], name: str) -> None:
        """Write a sound, an array or a table, as the suffix of `name` asks."""
        if name.lower().endswith(WRITTEN_SOUNDS):
            if not gives_sound(self.core.program, self.options):
                raise InputError(
                    f"this run's y is no sound, which needs {self.hop} sample{'s' * (self.hop > 1)} at every step. "
                    "Write a .csv instead"
                )
            sound.write(file, name, self._sound, self.header._replace(channels=self.channels), self.options.gain or 0)
        elif not name.lower().endswith(".npy"):
            write_csv(file, name, self.frames(self.pieces()))
        elif self.options.segments:
            raise InputError("segments are a table, so write a .csv")
        elif self.channels > 1 and self.core.signature.batch_first:
            npy.write(file, np.concatenate([piece.y for piece in self.pieces()]).swapaxes(0, 1))
        else:  # one channel does without its axis
            npy.write_growing(file, (y[:, 0] if self.channels == 1 else y for y, _ in self.pieces()))

    def _sound(self) -> Iterator[Array]:
        """Yield y at the input's own rate and length, which drops what the last frame's padding gave."""
        blocks = (y.swapaxes(1, 2).reshape(-1, y.shape[1]) for y, _ in self.pieces())
        at_its_rate = signals.resampled(signals.cut(blocks, lambda: self.samples), self.rate, self.header.rate)
        return signals.cut(at_its_rate, lambda: self._read)
