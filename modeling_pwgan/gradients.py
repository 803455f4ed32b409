"""What our hand-written backward passes share."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Under torch's `once_differentiable`, `autograd.grad` would take a second derivative for zero."""

    @functools.wraps(backward)
    def checked(ctx: Any, *gradients: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError("pwgan's tuned layers have no second derivative, which `create_graph` asks for")
        with torch.autocast("cpu", enabled=False):  # the forward pass chose the types
            return backward(ctx, *gradients)

    return checked
