"""Muon (Jordan et al., 2024). torch's own works in bfloat16, which is very slow on CPUs that lack it."""

from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

MOMENTUM, ADAMW_RMS = 0.9, 0.2
LINEAR, CUBIC, QUINTIC, ROUNDS = 3.4445, -4.775, 2.0315, 5


def orthogonalised(matrices: Tensor) -> Tensor:
    """[count, rows, columns], with every singular value brought near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x = F.normalize(matrices, dim=(1, 2), eps=1e-7)  # type: ignore[arg-type]
    for _ in range(ROUNDS):
        square = x @ x.mT
        x = x.baddbmm(square.baddbmm(square, square, beta=CUBIC, alpha=QUINTIC), x, beta=LINEAR)
    return x


class Muon(torch.optim.Optimizer):
    """With Nesterov momentum, and updates as large as AdamW's. Matrices of one shape are stepped together."""

    def __init__(self, matrices: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(matrices, {"lr": 1e-3, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,), by_shape = self.param_groups, defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                if not (state := self.state[weight]):
                    state["momentum_buffer"] = torch.zeros_like(weight)
                mean = state["momentum_buffer"].lerp_(weight.grad, 1 - MOMENTUM)
                by_shape[weight.shape].append((weight, weight.grad.lerp(mean, MOMENTUM)))
        for shape, pairs in by_shape.items():
            weights, directions = zip(*pairs, strict=True)
            size = group["lr"] * ADAMW_RMS * max(shape) ** 0.5
            for weight, update in zip(weights, orthogonalised(torch.stack(directions)), strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=size)
