"""A stand-in for Apple's MPS, which has no float64. Tensors stay on the CPU, but their storage is marked."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

MPS = torch.device("mps")


def marked(x):
    return getattr(x.untyped_storage(), "on_mps", False)


def names_a_device(x):
    return isinstance(x, torch.device) or (isinstance(x, str) and x in ("cpu", "mps"))


class PretendMPS(TorchFunctionMode):
    """A tensor is on the device if it was made or moved there, or comes from one that is. `.cpu()` takes it off."""

    def __init__(self):
        super().__init__()
        self.made = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, owner = kwargs or {}, getattr(func, "__self__", None)
        if func in (torch.device, torch._C._nn._parse_to):
            return func(*args, **kwargs)
        if owner in (Tensor.device, Tensor.is_cpu, Tensor.is_mps) and marked(args[0]):
            return MPS if owner is Tensor.device else owner is Tensor.is_mps
        leaves = tree_leaves((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        named = [torch.device(x).type for x in leaves if names_a_device(x)]
        if func is Tensor.cpu:
            there = False
        elif named:
            there = named[0] == "mps"
        else:
            there = marked(tensors[-1]) if func is Tensor.to else any(map(marked, tensors))
        if there and func in (Tensor.numpy, Tensor.__array__):
            raise TypeError("An MPS tensor cannot be converted to NumPy.")
        if "mps" in named:
            args, kwargs = tree_map(lambda x: "cpu" if names_a_device(x) else x, (args, kwargs))
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and (named or func in (Tensor.cpu, Tensor.to)) and marked(result) != there:
            result = result.clone()
        for x in tree_leaves(result) if there else ():
            if isinstance(x, Tensor) and not any(x is given for given in tensors):
                if x.dtype in (torch.float64, torch.complex128):
                    raise TypeError(f"MPS has no {x.dtype}, which {func.__name__} made.")
                x.untyped_storage().on_mps = True
                self.made += 1
        return result
