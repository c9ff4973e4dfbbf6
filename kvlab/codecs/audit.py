"""The part of the contract on which a job's figures rest: the parts alone decode, and all of them are counted.

`check_codec` asks more. This refuses only what would make a codec look better than it is.
"""

from contextlib import AbstractContextManager, suppress
from dataclasses import replace

import torch
from torch import Tensor

from kvlab.codecs.base import Codec, Site
from kvlab.codecs.probes import fitted, random_pages
from kvlab.codecs.specs import user_classes
from kvlab.codecs.wrapper import Wrapper
from kvlab.codecs.wrappers.ladder import Ladder
from kvlab.errors import InputError, explained, require

_FEWEST_VALUES = 4096  # so that a mean squared error is known to about 2%
_SLACK = 0.8  # of an error, for that and for a codec that rounds at random
_SEED = 0x6B76  # not one from which a codec would draw noise of its own
_STATE = (
    "Keep all that decode needs in the parts or tables, not in a global, on the class, on the codec or on a tensor."
)


def audit(codec: Codec, site: Site) -> None:
    """Raise `InputError` if a user's codec anywhere in `codec` fails on a few pages like those of `site`."""
    if not user_classes(codec):
        return
    if not site.tables:
        site = fitted(codec, site)
    if isinstance(codec, Wrapper):
        audit(codec.inner, codec.inner_site(site))
    if isinstance(codec, Ladder):  # each on its own, as no probe need reach it
        for index, candidate in enumerate(codec.candidates):
            audit(candidate.codec, codec.site_of(index, site))
    if type(codec) in user_classes(codec) and not codec.traits.declared:
        _, heads, tokens, channels = site.shape
        pages = max(2, -(-_FEWEST_VALUES // (heads * tokens * channels)))
        site = replace(site, positions=site.positions[:1] + tokens * torch.arange(pages, device=site.device)[:, None])
        with explained(f"{type(codec).__name__} breaks the codec contract: "), torch.no_grad():
            require(
                type(codec).encode is not Codec.encode and type(codec).decode is not Codec.decode,
                "it lacks encode or decode. Write both, or make it a kvlab.Sketch, whose bits are marked as declared.",
            )
            _check_parts_suffice(codec, site)
            _check_noise(codec, site)


def _check_parts_suffice(codec: Codec, site: Site) -> None:
    """Copies of the parts must decode alike after other pages have been encoded, and other tables fitted."""
    x, *others = (random_pages(site, _SEED + number) for number in range(3))
    with _same_draws(site):
        parts = codec.encode(x, site)
    tensors = isinstance(parts, dict) and all(isinstance(part, Tensor) for part in parts.values())
    require(tensors, "encode must return a dict of tensors, so that every byte is counted.")
    copies = {name: torch.empty(p.shape, dtype=p.dtype, device=p.device).copy_(p) for name, p in parts.items()}
    with _same_draws(site):
        at_once = codec.decode(parts, site).clone()
    with _same_draws(site):
        for other in others:
            codec.decode(codec.encode(other, site), site)
        with suppress(Exception):  # a fit may need more or other data than this
            fitted(codec, replace(site, tables={}), scale=3)
    try:
        with _same_draws(site):
            later = codec.decode(copies, site)
    except Exception as error:
        raise InputError(f"decoding a copy of its parts raised {type(error).__name__}: {error}. {_STATE}") from error
    same = later.shape == at_once.shape and torch.allclose(later, at_once, 1e-4, 1e-5, equal_nan=True)
    require(same, f"a copy of its parts decodes to other values after the codec has seen other pages. {_STATE}")


def _check_noise(codec: Codec, site: Site) -> None:
    """No code of `b` bits a value holds Gaussian noise with a squared error below `4^-b` (Shannon, 1959).

    That finds a hidden copy of the input wherever it is kept, even under a key that the parts carry.
    """
    x = torch.randn(site.shape, generator=torch.Generator().manual_seed(_SEED - 1), dtype=site.dtype).to(site.device)
    with _same_draws(site):
        coded = codec.round_trip(x.clone(), site)
    with _same_draws(site):
        parts = codec.encode(x.clone(), site)
        decoded = codec.decode(parts, site)
    if not coded.values.shape == decoded.shape == x.shape:
        raise InputError(f"it decoded {list(x.shape)} as {list(decoded.shape)}. Return the shape site.shape.")
    # The floor lets float32 through, which holds this noise exactly.
    claimed, error = (float((y - x).square().mean()) + 4.0**-20 for y in (coded.values, decoded))
    held = sum(part.nbytes for part in parts.values())
    counted = float((coded.payload_bytes + coded.metadata_bytes).expand(site.shape[:2]).sum())
    require(
        counted >= held * (0.9999 if codec.traits.fixed_rate else 0.98),
        f"{counted:,.0f} bytes are counted for parts that hold {held:,}. Start each part with the axes [pages, heads], "
        "and count them all in round_trip.",
    )
    require(not claimed < _SLACK * error, "round_trip is closer to the input than decoding its parts. Make them equal.")
    bits = 8 * counted / x.numel()
    require(
        not error < _SLACK * 4.0**-bits,
        f"it decodes noise better than its parts, of {bits:.3g} bits a value, can hold it. {_STATE}",
    )


def _same_draws(site: Site) -> AbstractContextManager[None]:
    """Each such block draws the same random numbers from torch, and leaves its generators as they were."""
    return torch.random.fork_rng([site.device] if site.device.type == "cuda" else [])
