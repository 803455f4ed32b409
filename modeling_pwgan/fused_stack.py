"""The residual stack on a GPU: lays its weights out for the Triton kernels and runs them under autograd."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from . import triton_kernels as kernels
from .conditioning import Conditioning
from .fused_probe import matches
from .gradients import first_order
from .layers import full_precision, reach
from .residual_stack import ResidualStack
from .timeline import Timeline

BAND, MAX_CHANNELS = 16, 128
MAX_TRUSTED_BACKWARD_CHANNELS = 64  # at 128, an H100 passed the probe in some processes but fell back in another
TILE = 64  # samples of one program
# With 8 warps, 128 channels came out wrong on an H100. Triton 3.10 fuses a multiply and an add only when asked.
OPTIONS: dict[str, Any] = {"num_warps": 4, "enable_fp_fusion": True}
WEIGHT_PROGRAMS = 264  # two for each multiprocessor of an H100


def _widths(stack: ResidualStack) -> tuple[int, int, int]:
    """Residual, gate and skip channels, padded to one size: 64, 64 and 32 came out wrong on an H200."""
    width = max(
        16, triton.next_power_of_2(max(stack.conv.in_channels, stack.out.in_features, stack.hidden.in_features))
    )
    return width, width, width


def supports(stack: ResidualStack, conditioning: Conditioning, timeline: Timeline) -> bool:
    basis, widths = conditioning.basis, _widths(stack)
    if basis is None or stack.taps != 3 or stack.drops_out(timeline) or max(widths) > MAX_CHANNELS:
        return False
    if -(-TILE // timeline.hop) + basis.shape[2] >= BAND:
        return False
    trusted = not (backward := torch.is_grad_enabled()) or max(widths) <= MAX_TRUSTED_BACKWARD_CHANNELS
    return bool(stack.fused) or (trusted and matches(basis.device, widths, stack.causal, backward))


def _fit(weight: Tensor, *sizes: int) -> Tensor:
    """Zero-pad the last axes to these sizes."""
    spare = [side for axis, size in enumerate(reversed(sizes), 1) for side in (0, size - weight.shape[-axis])]
    return F.pad(weight, spare) if any(spare) else weight


def _weights(stack: ResidualStack) -> tuple[Tensor, ...]:
    """Input-major weights, padded with zeros to the kernels' channel counts."""
    count, half = len(stack.dilations), stack.out.in_features
    c, g, s = _widths(stack)
    conv = stack.conv.weight
    conv_bias = conv.new_zeros(count * 2 * half) if stack.conv.bias is None else stack.conv.bias
    out_bias = conv.new_zeros(stack.out.out_features) if stack.out.bias is None else stack.out.bias
    return (
        _fit(stack.aux.weight.view(count, 2, half, -1).permute(0, 3, 1, 2), g).flatten(2),  # [layers, mels, 2g]
        _fit(conv_bias.view(count, 2, half), g).flatten(1),
        _fit(conv.view(count, 2, half, -1, 3).permute(0, 4, 3, 1, 2), c, 2, g).flatten(3),  # [layers, 3, c, 2g]
        _fit(stack.by_layer(stack.out.weight).transpose(1, 2), g, c),
        _fit(stack.by_layer(out_bias), c),
        _fit(stack.by_layer(stack.skip.weight).transpose(1, 2), g, s),
    )


def _banded(basis: Tensor, hop: int) -> Tensor:
    """[samples, taps], counted from each sample's frame -> [samples, BAND], counted from its tile's first frame."""
    t = torch.arange(len(basis), device=basis.device)[:, None]
    tap = torch.arange(BAND - 1, device=basis.device) - (t // hop - t // TILE * TILE // hop)
    inside = (tap >= 0) & (tap < basis.shape[1])
    return F.pad(basis.gather(1, tap * inside) * inside, (0, 1), value=1.0)


def run_layers(stack: ResidualStack, signal: Tensor, conditioning: Conditioning, timeline: Timeline) -> Tensor:
    """The sum of the layers' skip outputs. A stream's chunk is run whole, after the past that it depends on."""
    assert conditioning.basis is not None
    hop, features, basis = timeline.hop, conditioning.features, conditioning.basis
    left, right = (timeline.delay_of(-(-side // hop) * hop) for side in reach(3, sum(stack.dilations), stack.causal))
    first, length = timeline.span(signal, left + right)
    if left:
        older = basis.shape[2] - 1  # rows that the chunk shares with the one before
        features = timeline.with_past(features[:, older:], older + (left + right) // hop)
        signal, basis = timeline.with_past(signal, left + right), timeline.with_past(basis, left + right)
        timeline.lag += right
    bounds = torch.arange(2, device=signal.device) * length - first
    with full_precision(signal):
        aux, conv_bias, *weights = timeline.once((stack, "fused"), lambda: _weights(stack))
        x = _fit(stack.first(signal), weights[0].shape[2])
        cond = features.to(aux.dtype)[None] @ aux[:, None]
        cond = torch.cat([cond, conv_bias[:, None, None].expand(-1, len(x), 1, -1)], 2)
        plan = stack.dilations, hop, int(not stack.causal), torch.is_grad_enabled()
        bounds = bounds.clamp(0, x.shape[1]).int()
        skips = FusedLayers.apply(plan, bounds, x, cond, _banded(basis[0], hop), *weights)
    return skips[:, left : -right or None, : stack.hidden.in_features]


class FusedLayers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: tuple[list[int], int, int, bool], bounds: Tensor, *inputs: Tensor) -> Tensor:
        dilations, hop, ahead, keep = plan
        x, cond, basis, w, w_out, b_out, w_skip = (tensor.half().contiguous() for tensor in inputs)
        (batch, length, c), (g, s) = x.shape, w_skip.shape[1:]
        skips, layer_inputs = x.new_zeros(batch, length, s, dtype=torch.float32), []
        layers = zip(dilations, cond, w, w_out, b_out, w_skip, strict=True)
        with torch.cuda.device(x.device if x.is_cuda else -1):
            for dilation, layer_cond, *weights in layers:
                y = torch.empty_like(x)
                kernels.layer_forward[triton.cdiv(length, TILE), batch](
                    x, layer_cond, basis, bounds, *weights, y, skips, length, cond.shape[2] - 1, hop, dilation,
                    ahead, c, g, s, TILE, **OPTIONS,
                )  # fmt: skip
                layer_inputs += [x] if keep else []
                x = y
        ctx.plan = plan
        ctx.save_for_backward(cond, basis, w, w_out, w_skip, *layer_inputs)
        return skips

    @staticmethod
    @first_order
    def backward(ctx: Any, dskips: Tensor) -> tuple[Tensor | None, ...]:
        dilations, hop, ahead, _ = ctx.plan
        cond, basis, w, w_out, w_skip, *layer_inputs = ctx.saved_tensors
        (batch, length, s), (g, c) = dskips.shape, w_out.shape[1:]
        # The pass is linear in dskips, so scaling it into float16's range replaces a loss scaler.
        scale = 16 / torch.linalg.vector_norm(dskips, float("inf")).clamp_min(1e-20)
        dskips = (dskips * scale).half().contiguous()
        dcond, dw, dw_out, dw_skip = (torch.zeros_like(v, dtype=torch.float32) for v in (cond, w, w_out, w_skip))
        db_out, dbasis = dw.new_zeros(len(w), c), dw.new_zeros(batch, length, BAND)
        dy, z, dh = (dskips.new_zeros(batch, length, width) for width in (c, g, 2 * g))
        grid = triton.cdiv(length, TILE), batch
        span = triton.cdiv(grid[0], triton.cdiv(WEIGHT_PROGRAMS, batch)) * TILE

        def add_weight_gradient(inputs: Tensor, grads: Tensor, total: Tensor, bias: Tensor | None, step: int) -> None:
            kernels.weight_backward[3 if step else 1, triton.cdiv(length, span), batch](
                inputs, grads, total, bias, length, (ahead - 2) * step, step, span,
                inputs.shape[2], grads.shape[2], bias is not None, TILE, **OPTIONS, num_stages=3,
            )  # fmt: skip

        for i, dilation in reversed(list(enumerate(dilations))):
            kernels.gate_backward[grid](
                layer_inputs[i], cond[i], basis, w[i], w_out[i], w_skip[i], dy, dskips, z, dh, dcond[i], dbasis,
                length, cond.shape[2] - 1, hop, dilation, ahead, c, g, s, TILE, **OPTIONS,
            )  # fmt: skip
            add_weight_gradient(z, dy, dw_out[i], db_out[i], 0)
            add_weight_gradient(z, dskips, dw_skip[i], None, 0)
            add_weight_gradient(layer_inputs[i], dh, dw[i], None, dilation)
            dx = torch.empty_like(dy)
            kernels.input_backward[grid](w[i], dy, dh, dx, length, dilation, ahead, c, g, TILE, **OPTIONS)
            dy = dx
        gradients = dy.float(), dcond, dbasis.sum(0), dw, dw_out * 0.5**0.5, db_out * 0.5**0.5, dw_skip
        return None, None, *(gradient / scale for gradient in gradients)
