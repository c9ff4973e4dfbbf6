"""PEFT adapters with seeded weights."""

import peft
import torch


def with_adapters(hf, config=None):
    """`hf` with the adapters `default`, which is active, and `other`."""
    config = config or peft.LoraConfig(r=4, target_modules=["k_proj", "v_proj"], task_type="CAUSAL_LM")
    own = {id(weight) for weight in hf.parameters()}
    model = peft.get_peft_model(hf, config)
    model.add_adapter("other", config)
    draw = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if id(weight) not in own:
            weight.data.copy_(0.1 * torch.randn(weight.shape, generator=draw))
    return model.eval().requires_grad_(False)
