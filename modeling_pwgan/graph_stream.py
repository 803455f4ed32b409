"""A stream as an ONNX graph runs it: convolutions are gathers and products, which beat the runtime's own in cache."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .convolution import convolve
from .timeline import Stream
from .toom_cook import saves_time_in_a_graph, transforms

type Reader = Callable[[Tensor], Tensor]  # positions in a padded signal -> its steps there, [1, positions, channels]


def _by_points(read: Reader, kernels: Sequence[Tensor], bias: Tensor | None, dilation: int, steps: Any) -> list[Tensor]:
    """Toom-Cook's method. A group's `dilation` tiles interleave."""
    channels, inputs, _, taps = map(int, kernels[0].shape)
    of_signal, of_kernel, of_result = transforms(taps)
    (products, window), group = map(int, of_signal.shape), int(of_result.shape[0]) * dilation
    tiles = steps // group * dilation + (steps % group).clamp(max=dilation)
    tile, step = torch.arange(tiles), torch.arange(group)
    reads = tile + tile // dilation * (group - dilation) + torch.arange(window)[:, None] * dilation
    places = torch.arange(0, tiles, dilation)[:, None] + (step // dilation * tiles + step % dilation)
    rows = read(reads.flatten().clamp(max=steps + ((taps - 1) * dilation - 1)))
    values, results = (of_signal @ rows.reshape(window, -1)).reshape(products, -1, inputs), []
    for kernel in kernels:
        # Tied to the signal, this stays a step of the graph, so the file holds only the smaller kernel.
        weights = of_kernel.type_as(rows) @ kernel.permute(3, 2, 1, 0).reshape(taps, -1)
        y = (values @ weights.reshape(products, inputs, channels)).reshape(products, -1)
        y = of_result @ y if bias is None else torch.addmm(bias.repeat(tiles), of_result, y)
        results.append(y.reshape(1, -1, channels).index_select(1, places.flatten()[:steps]))
    return results


class GraphStream(Stream):
    def begin(self, frames: Any, position: int | Tensor, clip_frames: int | Tensor) -> None:
        super().begin(frames, position, clip_frames)
        self._frames: Any = torch.as_tensor(frames)  # every length derives from it, so that layers share index tables

    def batch_of(self, x: Tensor) -> int:
        return int(x.shape[0])  # fixed, so that the graph need not work out each shape

    def convolve(self, wide: Tensor, kernel: Tensor, bias: Tensor | None, dilation: int, groups: int = 1) -> Tensor:
        if groups > 1 or not saves_time_in_a_graph(kernel):
            return super().convolve(wide, kernel, bias, dilation, groups)
        steps = wide.shape[1] - (int(kernel.shape[3]) - 1) * dilation
        if int(steps) % self.frames == 0:  # all but an upsampler's, which has a few more
            steps = self._frames * (int(steps) // self.frames)
        return _by_points(lambda at: wide.index_select(1, at), [kernel], bias, dilation, torch.as_tensor(steps))[0]

    def convolve_around(
        self, x: Tensor, kernels: list[Tensor], dilation: int, reach: tuple[int, int], silence: Tensor | None
    ) -> tuple[list[Tensor], Tensor]:
        """`x` through each kernel, and `x` in line with that. Outside the clip, it reads as `silence` or as zeros."""
        steps, taps = self._frames * self._rate(x), int(kernels[0].shape[-1])
        if silence is not None:
            read, x = self._reader(x, *reach, silence)
            return _by_points(read, kernels, None, dilation, steps), x
        wide, x = self.around(x, *reach)
        reads = torch.arange(steps)[:, None] + torch.arange(taps) * dilation
        side_by_side = wide.index_select(1, reads.flatten()).reshape(1, -1, taps * int(x.shape[2]))
        matrices = self.once(id(kernels), lambda: [kernel.permute(0, 2, 3, 1).flatten(1) for kernel in kernels])
        return [convolve(side_by_side, matrix) for matrix in matrices], x

    def _reader(self, x: Tensor, left: int, right: int, silence: Tensor) -> tuple[Reader, Tensor]:
        """As `around`, but it redirects the reads that fall outside the clip, which saves a pass over `x`."""
        wide, (first, length) = self.with_past(x, left + right, silence), self.span(x, left + right)
        self.lag += right * self.hop // self._rate(x)

        def read(positions: Tensor) -> Tensor:
            rows = positions + 1
            return wide.index_select(1, rows * (rows.clamp(1 - first, length - first) == rows))

        return read, wide[:, 1 + left : -right or None]
