"""Compiles pickled launches of Triton kernels for GPUs that need not be there, and prints each one's shared memory.

It is a program of its own, since a process that has Triton's interpreter on cannot compile.
"""

import pickle
import sys
from importlib import import_module

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

if __name__ == "__main__":
    for module, name, types, constants, options in pickle.load(sys.stdin.buffer):
        kernel = getattr(import_module(module), name)
        signature = dict.fromkeys(kernel.arg_names, "constexpr") | dict(zip(kernel.arg_names, types, strict=False))
        constants = {name: constants.get(name) for name, kind in signature.items() if kind == "constexpr"}
        aligned = {(place,): [["tt.divisibility", 16]] for place, kind in enumerate(types) if kind.startswith("*")}
        for capability in (80, 90):
            source = ASTSource(kernel, signature, constants, aligned)
            compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
            assert compiled.asm["cubin"] and f"sm_{capability}" in compiled.asm["ptx"]
            print(compiled.metadata.shared)
