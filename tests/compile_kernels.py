"""Compiles pickled launches of Triton kernels for GPUs that need not be there, and prints each one's shared memory.

It is a program of its own, since a process that has Triton's interpreter on cannot compile.
"""

import pickle
import sys
from importlib import import_module
from types import SimpleNamespace

from triton.backends.compiler import GPUTarget
from triton.runtime import MockTensor, driver


def pretend_card(capability):
    """All that Triton asks of a driver before it loads a kernel."""
    return SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )


def mocked(argument):
    """Triton takes a dtype for a tensor, but not within a tuple."""
    return tuple(map(mocked, argument)) if isinstance(argument, tuple) else MockTensor.wrap_dtype(argument)


if __name__ == "__main__":
    for module, name, arguments, options in pickle.load(sys.stdin.buffer):
        for capability in (80, 90):
            driver.set_active(pretend_card(capability))
            compiled = getattr(import_module(module), name).warmup(*map(mocked, arguments), grid=(1,), **options)
            assert compiled.asm["cubin"] and f"sm_{capability}" in compiled.asm["ptx"]
            # Triton multiplies 16 channels wrongly in this layout: triton-lang/triton pull request 11691.
            assert "kWidth = 8" not in compiled.asm["ttgir"]
            print(compiled.metadata.shared)
