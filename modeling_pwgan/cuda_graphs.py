"""Short clips on a GPU, where launching the kernels takes longer than running them."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .timeline import Stream, Timeline

MAX_FRAMES = 4096  # in all rows, filler included; past this the GPU is busy anyway
SIZE_STEP = 128  # frames
_replaying = threading.Lock()  # graphs share their memory, and one capture may run at a time

type Render = Callable[[Tensor, Tensor | None, Tensor, Timeline], Tensor]


class ClipGraph:
    """One captured chunk of a stream. It serves every clip that fits in it together with the stream's lag."""

    def __init__(
        self, render: Render, like: Tensor, frames: int, hop: int, with_f0: bool, pool: tuple[Any, Any]
    ) -> None:
        self.mel = like.new_zeros(len(like), frames, like.shape[2])
        self.f0 = like.new_zeros(len(like), frames) if with_f0 else None
        self.noise = like.new_zeros(len(like), frames * hop)
        self.clip_frames, self._start = torch.zeros(2, dtype=torch.long, device=like.device)

        def run() -> Tensor:
            stream = Stream(hop)  # new each time, so that the graph reads the current weights
            stream.f0_has_gaps = with_f0
            stream.begin(frames, self._start, self.clip_frames)
            return render(self.mel, self.f0, self.noise, stream)[:, stream.lag :]

        run()  # compiles kernels and fills caches, which a capture may not do
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, *pool, capture_error_mode="thread_local"):
            self.wave = run()

    def __call__(self, mel: Tensor, f0: Tensor | None, noise: Tensor) -> Tensor:
        self.clip_frames.fill_(mel.shape[1])
        for buffer, given in ((self.mel, mel), (self.f0, f0), (self.noise, noise)):
            if buffer is not None and given is not None:
                buffer[:, : given.shape[1]] = given
        self.graph.replay()
        return self.wave[:, : noise.shape[1]].clone()


class ClipGraphs:
    """A model's graphs, by size. Copies and pickles start empty."""

    def __init__(self) -> None:
        self.graphs: dict[Hashable, ClipGraph | None] = {}
        self._weights: object = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ClipGraphs, ()

    def run(
        self, render: Render, weights: object, mel: Tensor, f0: Tensor | None, noise: Tensor, lag: int
    ) -> Tensor | None:
        """The waveform, or None for a size that is too large or seen for the first time."""
        hop = noise.shape[1] // mel.shape[1]
        frames = -(-(noise.shape[1] + lag) // (SIZE_STEP * hop)) * SIZE_STEP
        plans = torch.backends.cuda.cufft_plan_cache[mel.device]  # once full, it evicts plans that graphs use
        if len(mel) * frames > MAX_FRAMES or plans.size >= plans.max_size or torch.cuda.is_current_stream_capturing():
            return None
        with _replaying, torch.cuda.device(mel.device), torch.inference_mode(False), torch.no_grad():
            if weights != self._weights:
                self.graphs, self._weights, self._done = {}, weights, torch.cuda.Event()
                self._pool = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
            if (key := (len(mel), frames, f0 is not None)) not in self.graphs:
                self.graphs[key] = None
                return None
            graph = self.graphs[key] or ClipGraph(render, mel, frames, hop, f0 is not None, self._pool)
            self._done.wait()  # the last caller may have been on another CUDA stream
            self.graphs[key], wave = graph, graph(mel, f0, noise)
            self._done.record()
            return wave
