"""Where a layer gets its neighbours in time from.

Every generator is written once, against a `Timeline`. On a whole clip, the timeline pads. On a `Stream` it
carries each layer's past between chunks, and a layer that looks ahead runs that much late. The same code
therefore trains, renders in cache-sized tiles, streams, and traces to both ONNX graphs.

Signals are time-major, [batch, steps, channels], with a whole number of steps per frame.
"""

from collections.abc import Callable, Hashable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from .convolution import convolve

WORTH_FREEING = 1 << 16  # values

type Edge = Literal["zeros", "replicate", "reflect"]


def _source_positions(positions: Tensor, length: int | Tensor, edge: Edge) -> Tensor:
    """The position inside the clip that stands in for each position, even in a clip shorter than its padding."""
    last = length - 1
    if edge == "reflect":
        positions = last - (last - positions.abs()).abs()
    return last - (last - positions.clamp(min=0)).clamp(min=0)


def run_loop(step: Callable[..., Tensor], value: Tensor, *series: Tensor) -> Tensor:
    rows = zip(*(x.unbind(1) for x in series), strict=True)
    return torch.stack([value := step(value, *row) for row in rows], 1)


class Timeline:
    """A whole clip at once."""

    is_whole = True

    def __init__(self, hop: int, prepared: dict[Hashable, Any] | None = None) -> None:
        self.hop = hop
        self.lag = 0  # samples by which the signal being computed trails the input
        self.prepared = {} if prepared is None else prepared
        self.is_graph = False  # an export is being prepared or traced
        self.f0_has_gaps = False
        self.f0_is_own = False  # a training label is the mel's own pitch
        self.first_phase: Tensor | float = 0.0  # cycles; training varies it
        self.mel_has_context = False  # a training crop brings its real neighbours
        self.loop: Callable[..., Tensor] = run_loop  # an export swaps it, since tracing would unroll it
        self.extras: dict[str, Tensor] = {}  # by-products that training puts a loss on

    def once[T](self, key: Hashable, prepare: Callable[[], T]) -> T:
        """Rearranged weights and other constants, made once for all the tiles of a clip."""
        if key not in self.prepared:
            self.prepared[key] = prepare()
        return self.prepared[key]

    def pad(self, x: Tensor, left: int, right: int, edge: Edge = "zeros") -> Tensor:
        """`x` with that many more steps on each side. Looking right adds to `lag`."""
        if left == right == 0:
            return x
        if edge == "zeros":
            return F.pad(x, (0, 0, left, right))
        length = x.shape[1]
        if edge == "reflect" and isinstance(length, int) and length > max(left, right):  # not in a trace
            return torch.cat([x[:, 1 : left + 1].flip(1), x, x[:, -right - 1 : -1].flip(1)], 1)
        before, after = torch.arange(-left, 0, device=x.device), torch.arange(right, device=x.device) + length
        sides = [x.index_select(1, _source_positions(side, length, edge)) for side in (before, after)]
        return torch.cat([sides[0], x, sides[1]], 1)

    def around(self, x: Tensor, left: int, right: int, edge: Edge = "zeros") -> tuple[Tensor, Tensor]:
        """`pad`'s result, and `x` in line with what is computed from it."""
        lag, wide = self.lag, self.pad(x, left, right, edge)
        return wide, x if self.lag == lag else wide[:, left:-right]

    def convolve(self, wide: Tensor, kernel: Tensor, bias: Tensor | None, dilation: int, groups: int = 1) -> Tensor:
        """The convolution of `pad`'s result. `kernel` is the same tensor in every tile."""
        return convolve(wide, kernel, bias, dilation, groups, self.once)

    def delay_of(self, samples: int) -> int:
        """The lag that looking this far ahead adds."""
        return 0

    def align(self, x: Tensor, lag: int) -> Tensor:
        """Hold back `x`, which was computed at `lag`, until it lines up with the current signal."""
        return x

    def with_past(self, x: Tensor, steps: int) -> Tensor:
        """`x` after that many steps from earlier chunks. A whole clip has none."""
        return x

    def positions(self, x: Tensor) -> Tensor:
        """Where each step of `x` lies in the clip."""
        return torch.arange(x.shape[1], device=x.device)

    def span(self, x: Tensor, earlier: int = 0) -> tuple[Any, Any]:
        """The clip position `earlier` steps before `x` starts, and the clip's length, in steps of `x`."""
        return -earlier, x.shape[1]

    def is_interior(self, x: Tensor, left: int, right: int) -> bool:
        """Whether `x` and that many steps on each side are known to lie in the clip."""
        return False

    def inside(self, x: Tensor, offsets: range) -> Tensor:
        """[steps, offsets]: 1 where the step at that offset from each step of `x` lies in the clip."""
        positions = self.positions(x)[:, None] + torch.arange(offsets.start, offsets.stop, device=x.device)
        return ((positions >= 0) & (positions < self.span(x)[1])).float()

    def phase_before(self, cycles: Tensor) -> Tensor:
        """The running total of float64 `cycles` before each step."""
        return cycles.cumsum(1) - cycles

    def scan(self, step: Callable[..., Tensor], first: Tensor, *series: Tensor) -> Tensor:
        """A recurrence: each step from the one before it and from each series' step. A clip starts from `first`."""
        return self.loop(step, first, *series)


class Stream(Timeline):
    """A clip in chunks. Each chunk gives as many samples as it has, `lag` samples late."""

    is_whole = False

    def __init__(self, hop: int, prepared: dict[Hashable, Any] | None = None) -> None:
        super().__init__(hop, prepared)
        self.state: list[Tensor] = []  # in the order that the layers ask for it

    def begin(self, frames: int, position: int | Tensor, clip_frames: int | Tensor) -> None:
        """Start a chunk at frame `position`. Frames from `clip_frames` on are filler that flushes the layers."""
        self.frames, self.position, self.clip_frames = int(frames), position, clip_frames
        self.lag, self._previous, self.state = 0, iter(self.state), []
        self.looked_back = 0  # samples, summed over all layers: no output depends on an earlier input than that
        self._room: dict[int, tuple[Tensor, Tensor]] = {}  # by rate: the clip's steps up to each step, and from it

    def _rate(self, x: Tensor) -> int:
        return int(x.shape[1]) // self.frames

    def span(self, x: Tensor, earlier: int = 0) -> tuple[Any, Any]:
        rate = self._rate(x)
        return self.position * rate - (self.lag * rate // self.hop + earlier), self.clip_frames * rate

    def is_interior(self, x: Tensor, left: int, right: int) -> bool:
        first, length = self.span(x, left)
        return isinstance(first, int) and 0 <= first <= length - x.shape[1] - left - right

    def with_past(self, x: Tensor, steps: int, *before: Tensor) -> Tensor:
        """`before` goes ahead of the past, in the same copy."""
        if steps == 0:
            return x
        past = next(self._previous, None)
        wide = torch.cat([*before, x.new_zeros(x.shape[0], steps, *x.shape[2:]) if past is None else past, x], 1)
        past = wide[:, -steps:]
        self.state.append(past.clone() if wide.numel() > WORTH_FREEING else past)  # a view keeps all of `wide` alive
        return wide

    def _silenced(self, x: Tensor) -> Tensor:
        """`x` with zeros where it lies outside the clip."""
        if self.is_interior(x, 0, 0):
            return x
        if (rate := self._rate(x)) not in self._room:  # in floats, which ONNX Runtime compares faster
            steps = torch.arange(x.shape[1], device=x.device) + self.position * rate
            self._room[rate] = (steps + 1).float(), (self.clip_frames * rate - steps).float()
        (before, after), late = self._room[rate], self.lag * rate // self.hop
        inside = torch.minimum(before - late, after + late).clamp(0.0, 1.0)[:, None]
        return x * (inside if inside.dtype == x.dtype else inside.to(x.dtype))  # ONNX Runtime trips on an idle cast

    def pad(self, x: Tensor, left: int, right: int, edge: Edge = "zeros") -> Tensor:
        (first, length), rate = self.span(x, left + right), self._rate(x)
        interior = self.is_interior(x, left + right, 0)
        # Where the clip's ends are known here, only the steps past them are written, in the copy that this makes.
        in_place = left + right > 0 and isinstance(first, int) and isinstance(length, int)
        silence = edge == "zeros" and not (interior or in_place)
        wide = self.with_past(self._silenced(x) if silence else x, left + right)
        self.lag += right * self.hop // rate
        self.looked_back += left * self.hop // rate
        if silence or interior:
            return wide

        def stand_ins(start: int, end: int) -> Tensor:
            index = _source_positions(torch.arange(start, end, device=x.device) + first, length, edge) - first
            return wide.index_select(1, _source_positions(index, wide.shape[1], "replicate"))

        if not in_place:
            return stand_ins(0, wide.shape[1])
        for start, end in ((0, min(-first, wide.shape[1])), (max(0, length - first), wide.shape[1])):
            if start < end:
                wide[:, start:end] = 0 if edge == "zeros" else stand_ins(start, end)
        return wide

    def delay_of(self, samples: int) -> int:
        return samples

    def align(self, x: Tensor, lag: int) -> Tensor:
        steps = (self.lag - lag) * self._rate(x) // self.hop
        return self.with_past(x, steps)[:, :-steps] if steps else x

    def positions(self, x: Tensor) -> Tensor:
        return super().positions(x) + self.span(x)[0]

    def phase_before(self, cycles: Tensor) -> Tensor:
        cycles = self.pad(cycles, 0, 0)  # nothing turns before the clip starts
        total = cycles.cumsum(1) + next(self._previous, 0.0)
        self.state.append(total[:, -1:] - total[:, -1:].floor())
        return total - cycles

    def scan(self, step: Callable[..., Tensor], first: Tensor, *series: Tensor) -> Tensor:
        steps = self.loop(step, next(self._previous, first), *series)
        self.state.append(steps[:, -1])
        return steps
