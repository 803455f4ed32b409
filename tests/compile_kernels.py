"""Compiles each kernel that a model launches for a GPU that need not be there, and prints its shared memory.

`python tests/compile_kernels.py CAPABILITY CHANNELS`, outside Triton's interpreter.
"""

import sys
import types

import triton
from helpers import sung, tiny
from triton.backends.compiler import GPUTarget

capability, channels = map(int, sys.argv[1:])
triton.runtime.driver.set_active(
    types.SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
)


def compile_only(kernel, grid):
    return lambda *args, **options: print(kernel.__name__, kernel.warmup(*args, grid=grid, **options).metadata.shared)


triton.JITFunction.__getitem__ = compile_only
stacked = tiny("noise", layers=2, residual_channels=channels).train()
tracked = tiny("tracked", phase_bins=channels)
stacked.stack.fused = tracked.source.fused = True
stacked(sung(4)[0]).sum().backward()
tracked(sung(4)[0])
