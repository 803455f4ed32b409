"""A forward and backward pass as a CUDA graph: launching its thousands of kernels takes longer than running them."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

type Pass = Callable[[Sequence[Tensor]], dict[str, Tensor]]


class _Captured:
    def __init__(self, run: Pass, inputs: Sequence[Tensor], weights: list[Tensor], shared: "Replays") -> None:
        self.inputs, self.graph = [tensor.clone() for tensor in inputs], torch.cuda.CUDAGraph()
        shared.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(shared.stream):
            run(self.inputs)  # compiles kernels and fills caches, which a capture may not do
        for weight in weights:
            weight.grad = None
        with torch.cuda.graph(self.graph, shared.pool, shared.stream, capture_error_mode="thread_local"):
            self.results = run(self.inputs)
        self.gradients = [weight.grad for weight in weights]


class Replays:
    """One graph for each kind of pass. They share their memory, so a pass's results last only until the next one."""

    def __init__(self) -> None:
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self.captured: dict[Hashable, _Captured] = {}

    def run(self, kind: Hashable, run: Pass, inputs: Sequence[Tensor], weights: list[Tensor]) -> dict[str, Tensor]:
        """What `run(inputs)` returns, and the gradients that it leaves on `weights`."""
        if (key := (kind, *(tensor.shape for tensor in inputs))) not in self.captured:
            self.captured[key] = _Captured(run, inputs, weights, self)
        captured = self.captured[key]
        for buffer, tensor in zip(captured.inputs, inputs, strict=True):
            buffer.copy_(tensor)
        captured.graph.replay()
        for weight, gradient in zip(weights, captured.gradients, strict=True):
            weight.grad = gradient
        return captured.results
