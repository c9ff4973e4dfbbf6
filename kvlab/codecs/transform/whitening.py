"""The change of basis behind the transform codecs: one in which squared error is KL, and coefficients are uncorrelated.

A token's heads are laid side by side, before RoPE, in blocks of `width` channels. With `C` the covariance of a block
and `G = L L^T` the second moment of its gradients, the coefficients are `(x - mean) L U`, where `U` diagonalises
`L^T C L`. An error `e` in them then adds about `|e|^2 / 2` nats to each later token's KL, in every layer alike.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvlab.codecs.base import Codec, Sample, Site, Traits
from kvlab.errors import require
from kvlab.numerics.casts import has_float64
from kvlab.numerics.rope import Rope

TINY = 1e-24


@dataclass(frozen=True)
class Fitted:
    """A basis, and the calibration sample as it looks in that basis."""

    tables: dict[str, Tensor]
    spread: Tensor  # [blocks, width], each coefficient's standard deviation, largest first
    coefficients: Tensor  # [blocks, tokens, width]
    gradients: Tensor  # [blocks, tokens, width], with respect to the coefficients


@dataclass(frozen=True, kw_only=True)
class Whitened(Codec):
    """The base of codecs that quantize these coefficients."""

    joint: bool = True  # keys and values share a transform, which then removes what they have in common
    max_width: int = 512  # a block takes as many heads as fit; the tables grow with it

    def __post_init__(self) -> None:
        require(self.max_width >= 1, f"max_width must be 1 or more, not {self.max_width}.")

    @property
    def traits(self) -> Traits:
        return Traits(spans_heads=True, spans_kinds=self.joint, calibrated=True, needs_gradients=True)

    def check(self, site: Site) -> None:
        require(site.rope is not None, "it undoes RoPE, which is not known here. Run it on a model, not on a trace.")

    def blocks(self, site: Site) -> tuple[int, int]:
        """How many blocks a token has, and their width."""
        heads = len(site.heads)
        most = min(heads, max(1, self.max_width // site.channels))
        together = max(count for count in range(1, most + 1) if heads % count == 0)
        return heads // together, together * site.channels

    def analyse(self, x: Tensor, site: Site) -> Tensor:
        """Pages to coefficients, `[blocks, pages * tokens, width]`."""
        return _coefficients(self._to_blocks(x, site), site.tables)

    def synthesise(self, y: Tensor, site: Site) -> Tensor:
        """Coefficients to pages."""
        pages, heads, tokens, channels = site.shape
        mean, scale, inverse = (site.tables[name].to(site.dtype) for name in ("mean", "scale", "inverse"))
        x = (y.contiguous() @ inverse / scale + mean).transpose(0, 1).reshape(pages, tokens, heads, channels)
        return (site.rope or Rope()).apply(x.transpose(1, 2), site.positions)

    def fit(self, sample: Sample, site: Site) -> dict[str, Tensor]:
        """`fit_tables`, which needs float64, on the CPU if the device has none."""
        device = site.device if has_float64(site.device) else torch.device("cpu")
        moved = Sample(sample.values.to(device), None if sample.gradients is None else sample.gradients.to(device))
        tables = self.fit_tables(moved, replace(site, positions=site.positions.to(device)))
        return {name: table.to(site.device) for name, table in tables.items()}

    def fit_tables(self, sample: Sample, site: Site) -> dict[str, Tensor]:
        raise NotImplementedError

    def fit_basis(self, sample: Sample, site: Site, *, favour_sensitive: bool = False) -> Fitted:
        """With `favour_sensitive`, tokens count in the covariance by the size of their gradient."""
        require(sample.gradients is not None, f"{self.mode} is fitted on gradients, so it needs a model.")
        assert sample.gradients is not None
        x, g = self._to_blocks(sample.values, site), self._to_blocks(sample.gradients, site)
        tokens, width = x.shape[1:]
        size = g.norm(dim=-1, keepdim=True).clamp_min(TINY**0.5)
        # A few tokens carry most of the gradient. Damping them keeps their directions from passing for everyone's.
        damped = g * (size.square().mean(1, keepdim=True) / size.mean(1, keepdim=True) / size).sqrt()
        fisher = (damped.mT @ damped).double() / tokens
        diagonal = _even_over_pairs(fisher.diagonal(dim1=1, dim2=2), site)
        diagonal = diagonal.maximum(1e-6 * diagonal.mean(1, keepdim=True)).clamp_min(TINY)
        scarcity = width / (width + tokens)
        fisher = fisher.lerp(diagonal.diag_embed(), 0.1 + 0.9 * scarcity)

        weight = size / size.mean(1, keepdim=True) if favour_sensitive else torch.ones_like(size)
        mean = (weight * x).mean(1, keepdim=True).float()
        centred = (x - mean) * weight.sqrt()
        covariance = (centred.mT @ centred).double() / tokens
        covariance = covariance.lerp(covariance.diagonal(dim1=1, dim2=2).diag_embed(), 0.01 + 0.25 * scarcity)

        # With each channel scaled to unit gradient the matrices are well conditioned, so 16 bits hold them.
        scale = diagonal.sqrt()[:, None]
        root = torch.linalg.cholesky(fisher / scale / scale.mT)
        variances, directions = torch.linalg.eigh(root.mT @ (covariance * scale * scale.mT) @ root)
        forward = (root @ directions).flip(-1).half()
        # One block at a time: after torch.set_num_threads(n) with n > 1, a batched LU on a CPU fails or hangs in MKL.
        inverse = torch.stack([torch.linalg.inv(block) for block in forward.double()]).half()
        tables = {"mean": mean, "scale": scale.float(), "forward": forward, "inverse": inverse}
        spread = variances.flip(-1).clamp_min(TINY).sqrt().float()
        return Fitted(tables, spread, _coefficients(x, tables), g / scale.to(g.dtype) @ inverse.to(g.dtype).mT)

    def _to_blocks(self, x: Tensor, site: Site) -> Tensor:
        x = (site.rope or Rope()).undo(x, site.positions)
        return x.transpose(1, 2).reshape(-1, *self.blocks(site)).transpose(0, 1)


def by_page(y: Tensor, site: Site) -> Tensor:
    """`[blocks, pages * tokens, n]` to `[pages, 1, blocks, tokens, n]`, the shape of a part that the heads share."""
    return y.unflatten(1, site.positions.shape).transpose(0, 1)[:, None].contiguous()


def by_block(part: Tensor) -> Tensor:
    return part[:, 0].transpose(0, 1).flatten(1, 2)


def _coefficients(x: Tensor, tables: Mapping[str, Tensor]) -> Tensor:
    mean, scale, forward = (tables[name].to(x.dtype) for name in ("mean", "scale", "forward"))
    return (x - mean) * scale @ forward


def _even_over_pairs(diagonal: Tensor, site: Site) -> Tensor:
    """`[blocks, width]` with both channels of each RoPE pair at their mean.

    Beyond the calibration window, slow pairs turn far enough for one channel's gradient to fall on the other.
    """
    rope, by_head = site.rope or Rope(), diagonal.reshape(-1, site.channels).clone()
    pairs = len(rope.frequencies)
    if pairs:
        axis, shape = (-1, (pairs, 2)) if rope.interleaved else (-2, (2, pairs))
        turned = by_head[:, rope.offset : rope.offset + 2 * pairs].unflatten(-1, shape)
        turned.copy_(turned.mean(axis, keepdim=True))
    return by_head.view(diagonal.shape)
