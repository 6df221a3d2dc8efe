"""Runs a model on a sound, a block at a time. Channels are rows, and a step is a sample or a frame of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np

from lstmext.arrays import Array
from lstmext.backends.signature import each_output
from lstmext.batch import chunks
from lstmext.batch.recipe import Recipe
from lstmext.batch.results import Piece, by_step, writer_for
from lstmext.errors import InputError, warn
from lstmext.io import signals, sound
from lstmext.ir.clocks import Clock
from lstmext.ir.program import Program
from lstmext.runtime.core import Core

MOST_SAMPLES_IN_A_BLOCK = 1 << 18


def gives_sound(program: Program, recipe: Recipe) -> bool:
    """Whether each step gives as many samples as it moves on by."""
    (port, clock, _), *others = program.outputs
    return not others and clock == Clock(0) and port.width == (recipe.hop or recipe.frame or 1)


class SoundRun:
    """`source` is an open sound. Its rate, and the model's sizes, are checked before any work."""

    def __init__(self, core: Core, source: Any, recipe: Recipe, threads: int | None) -> None:
        recipe.check_for("sound", core.program)
        self.core, self.source, self.recipe, self.threads = core, source, recipe, threads
        self.frame, self.hop = recipe.frame or 1, recipe.hop or recipe.frame or 1
        self.rate: int = recipe.rate or source.samplerate
        self.samples = 0  # read so far, at that rate
        self._check_sizes()
        self._check_rate()
        if not source.frames:
            raise InputError("the sound has no samples")

    def _check_sizes(self) -> None:
        port = self.core.program.inputs[0].port
        if port.kind == "tokens":
            raise InputError("this model takes token numbers, and not sound")
        if port.width != self.frame:
            given = f"a frame has {self.frame} samples" if self.recipe.frame else "a sample is one"
            raise InputError(
                f"this model takes {port.width} features at each step, but {given}. If they are samples, pass "
                f"--frame {port.width}; if they are a spectrum or knobs, work them out and pass an array"
            )
        if self.hop > self.frame:
            raise InputError(f"a hop of {self.hop} would skip samples: it must be at most --frame, here {self.frame}")

    def _check_rate(self) -> None:
        wanted = self.core.spec.sample_rate
        if wanted and wanted != self.rate and not self.recipe.rate:
            raise InputError(
                f"the sound's rate is {self.rate} Hz, but the model's is {wanted:g} Hz; "
                f"pass --rate {wanted:.0f} to resample it"
            )
        if wanted and wanted != self.rate:
            warn(f"the model was made for {wanted:g} Hz, but runs at the {self.rate} Hz that was asked for")

    def _steps(self) -> Iterator[Array]:
        """(steps, channels, frame)."""
        room = min(chunks.steps_in_a_chunk(self.core) * self.hop, MOST_SAMPLES_IN_A_BLOCK) // self.source.channels
        size = max(1, room * min(self.rate, self.source.samplerate) // self.rate)
        blocks = sound.blocks_of(self.source, size, self.core.signature.dtype.name)
        if self.rate != self.source.samplerate:
            blocks = signals.resampled(blocks, self.source.samplerate, self.rate)
        return signals.framed(map(self._counted, blocks), self.frame, self.hop)

    def _counted(self, block: Array) -> Array:
        self.samples += len(block)
        return block.astype(self.core.signature.dtype, copy=False)

    def results(self, pause: Callable[[], None] = lambda: None) -> Iterator[Piece]:
        """Each y is (results, channels, features). A model that looks ahead needs the sound whole."""
        core, program, done = self.core, self.core.program, 0
        steps: Iterable[Array] = [np.concatenate(list(self._steps()))] if program.looks_ahead else self._steps()
        state = None
        for x in steps:
            pause()
            y, state = core.run(x.swapaxes(0, 1), state, batch_first=True, threads=self.threads)
            rows, last_seen = by_step(core, each_output(y), len(x))
            piece, done = Piece(rows.swapaxes(0, 1), done + last_seen), done + len(x)
            if not program.is_summary:
                yield piece
        if program.is_summary:
            yield piece

    def seconds(self, steps: Array) -> Array:
        """When each of these steps ends."""
        return np.asarray(np.minimum((steps + 1) * self.hop, self.samples) / self.rate)

    def write(self, file: IO[bytes], name: str, pieces: Iterable[Piece]) -> None:
        """As sound or as a table, whichever `name` asks for."""
        if name.lower().endswith(sound.SUFFIXES):
            self._check_gives_sound()
            sound.write(file, name, self._samples(pieces), self.source, self.rate)
            return
        writer = writer_for(file, name, "seconds")
        for y, steps in pieces:
            writer.write(y.reshape(len(y), -1), self.seconds(steps))

    def _check_gives_sound(self) -> None:
        if not gives_sound(self.core.program, self.recipe):
            raise InputError(
                f"this model's y is no sound, which needs {self.hop} sample{'s' * (self.hop > 1)} at every step. "
                "Write a .csv instead"
            )

    def _samples(self, pieces: Iterable[Piece]) -> Iterator[Array]:
        """Less those that the zeros of the last frame gave."""
        written = 0
        for y, _ in pieces:
            block = y.swapaxes(1, 2).reshape(-1, y.shape[1])[: self.samples - written]
            written += len(block)
            yield block
