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
from .onednn import suits_onednn

WORTH_FREEING = 1 << 16  # values
MASK_STEPS = 64  # before the chunk, at least; enough for all the frame-rate layers of most models

type Edge = Literal["zeros", "replicate", "reflect"]
type Parts = list[Tensor]  # consecutive stretches of a signal, which a large tile spares itself from joining


def _source_positions(positions: Tensor, length: int | Tensor, edge: Edge) -> Tensor:
    """The position inside the clip that stands in for each position, even in a clip shorter than its padding."""
    last = length - 1
    if edge == "reflect":
        return (last - (last - positions.abs()).abs()).clamp(min=0)
    return positions.clamp(min=0).clamp(max=last)


def _stand_ins(wide: Tensor, start: int, end: Any, first: Any, length: Any, edge: Edge) -> Tensor:
    """What stands in for those steps of `wide`, which starts at the clip's position `first`."""
    index = _source_positions(torch.arange(start, end, device=wide.device) + first, length, edge) - first
    return wide.index_select(1, _source_positions(index, wide.shape[1], "replicate"))


def _write_edges(wide: Tensor, first: int, length: int, edge: Edge) -> Tensor:
    """Overwrite the steps that lie outside the clip."""
    for start, end in ((0, min(-first, wide.shape[1])), (max(0, length - first), wide.shape[1])):
        if start < end:
            wide[:, start:end] = 0 if edge == "zeros" else _stand_ins(wide, start, end, first, length, edge)
    return wide


def _leaky_relu_into(out: Tensor, x: Tensor, slope: float) -> None:
    torch.ops.aten.leaky_relu.out(x, slope, out=out)


def add_parts(y: Tensor, parts: Parts, add: Callable[[Tensor, Tensor], Tensor] = Tensor.add_) -> Tensor:
    """Add each part to its own steps of `y`, in place."""
    if len(parts) == 1:
        return add(y, parts[0])
    for steps, part in zip(y.split([part.shape[1] for part in parts], 1), parts, strict=True):
        add(steps, part)
    return y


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
            return F.pad(x, (0, 0) * (x.dim() - 2) + (left, right))
        length = x.shape[1]
        if edge == "reflect" and isinstance(length, int) and length > max(left, right):  # not in a trace
            return torch.cat([x[:, 1 : left + 1].flip(1), x, x[:, -right - 1 : -1].flip(1)], 1)
        before, after = torch.arange(-left, 0, device=x.device), torch.arange(right, device=x.device) + length
        sides = [x.index_select(1, _source_positions(side, length, edge)) for side in (before, after)]
        return torch.cat([sides[0], x, sides[1]], 1)

    def around(self, x: Tensor, left: int, right: int, edge: Edge = "zeros", late: int = 0) -> tuple[Tensor, Tensor]:
        """`pad`'s result, and `x` in line with what is computed from it, or `late` more steps behind."""
        lag, wide = self.lag, self.pad(x, left, right, edge)
        return wide, x if self.lag == lag else wide[:, left - late : -right - late]

    def pads_as_it_activates(self, x: Tensor) -> bool:
        """Whether `activated` adds zeros without a copy of `x`."""
        return self.is_whole and not self.is_graph and not x.requires_grad and suits_onednn(x)

    def activated(
        self, x: Tensor, slope: float, reach: tuple[int, int], edge: Edge, late: int = 0
    ) -> tuple[Tensor, Parts]:
        """As `around`, with a leaky ReLU on the padded signal."""
        if edge == "zeros" and self.pads_as_it_activates(x):
            wide = x.new_empty(len(x), x.shape[1] + sum(reach), x.shape[2])
            _leaky_relu_into(wide.narrow(1, reach[0], x.shape[1]), x, slope)
            return _write_edges(wide, -reach[0], x.shape[1], edge), [x]
        wide, x = self.around(x, *reach, edge, late)
        return F.leaky_relu(wide, slope), [x]

    def convolve(self, wide: Tensor, kernel: Tensor, bias: Tensor | None, dilation: int, groups: int = 1) -> Tensor:
        """The convolution of `pad`'s result. `kernel` is the same tensor in every tile."""
        return convolve(wide, kernel, bias, dilation, groups, self.once)

    def delay_of(self, samples: int) -> int:
        """The lag that looking this far ahead adds."""
        return 0

    def align(self, x: Tensor, lag: int) -> Tensor:
        """Hold back `x`, which was computed at `lag`, until it lines up with the current signal."""
        return x

    def aligned_parts(self, x: Tensor, lag: int) -> Parts:
        return [self.align(x, lag)]

    def with_past(self, x: Tensor, steps: int) -> Tensor:
        """`x` after that many steps from earlier chunks. A whole clip has none."""
        return x

    def batch_of(self, x: Tensor) -> int:
        """For a reshape. A trace keeps it variable."""
        return x.shape[0]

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
        self._knows_ends = isinstance(position, int) and isinstance(clip_frames, int)  # not so in a graph
        self.looked_back = 0  # samples, summed over all layers: no output depends on an earlier input than that
        self._masks: dict[int, tuple[int, Tensor]] = {}  # by rate: its steps before the chunk, and the table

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

    def _mask(self, x: Tensor, offset: int = 0) -> Tensor:
        """A column of `inside`. All layers read one table, since a graph pays for each operation in each chunk."""
        rate = self._rate(x)
        late = self.lag * rate // self.hop - offset
        if rate not in self._masks or self._masks[rate][0] < late:
            spare = max(MASK_STEPS, 2 * late)
            steps = torch.arange(-spare, x.shape[1], device=x.device)[:, None] + self.position * rate
            self._masks[rate] = spare, ((steps >= 0) & (steps < self.clip_frames * rate)).float()
        spare, table = self._masks[rate]
        return table[spare - late : -late or None]

    def inside(self, x: Tensor, offsets: range) -> Tensor:
        return torch.cat([self._mask(x, offset) for offset in offsets], 1)

    def _silenced(self, x: Tensor) -> Tensor:
        """`x` with zeros where it lies outside the clip."""
        if self.is_interior(x, 0, 0):
            return x
        inside = self._mask(x) if x.dim() == 3 else self._mask(x)[..., None]
        return x * (inside if inside.dtype == x.dtype else inside.to(x.dtype))  # ONNX Runtime trips on an idle cast

    def _reach(self, x: Tensor, left: int, right: int) -> tuple[Any, Any]:
        """Account for a layer that reads that far around `x`; returns the `span` of all that it reads."""
        span, rate = self.span(x, left + right), self._rate(x)
        self.lag += right * self.hop // rate
        self.looked_back += left * self.hop // rate
        return span

    def pad(self, x: Tensor, left: int, right: int, edge: Edge = "zeros") -> Tensor:
        if left + right > 0 and self._knows_ends:
            return _write_edges(self.with_past(x, left + right), *self._reach(x, left, right), edge)
        plain = edge == "zeros" or self.is_interior(x, left + right, 0)
        wide = self.with_past(self._silenced(x) if edge == "zeros" else x, left + right)
        span = self._reach(x, left, right)
        return wide if plain else _stand_ins(wide, 0, wide.shape[1], *span, edge)

    def _past_apart(self, x: Tensor, steps: int) -> Tensor | None:
        """What `with_past` would put ahead of `x`. None, and no change of state, where the copy is cheap or needed."""
        if not (self._knows_ends and 0 < steps <= x.shape[1] and x.numel() > WORTH_FREEING) or x.requires_grad:
            return None
        past = next(self._previous, None)
        self.state.append(x[:, -steps:].clone())
        return torch.zeros_like(self.state[-1]) if past is None else past

    def activated(
        self, x: Tensor, slope: float, reach: tuple[int, int], edge: Edge, late: int = 0
    ) -> tuple[Tensor, Parts]:
        if (past := self._past_apart(x, steps := sum(reach))) is None:
            return super().activated(x, slope, reach, edge, late)
        wide, delay = x.new_empty(len(x), steps + x.shape[1], x.shape[2]), reach[1] + late
        _leaky_relu_into(wide[:, :steps], past, slope)
        _leaky_relu_into(wide[:, steps:], x, slope)
        return _write_edges(wide, *self._reach(x, *reach), edge), [past[:, steps - delay :], x[:, : -delay or None]]

    def aligned_parts(self, x: Tensor, lag: int) -> Parts:
        past = self._past_apart(x, steps := (self.lag - lag) * self._rate(x) // self.hop)
        return super().aligned_parts(x, lag) if past is None else [past, x[:, :-steps]]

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
