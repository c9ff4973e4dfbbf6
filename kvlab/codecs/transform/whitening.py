"""The change of basis behind the transform codecs: one in which squared error is KL, and coefficients are uncorrelated.

A token's heads are laid side by side, before RoPE, in blocks of `width` channels. With `C` the covariance of a block
and `G = L L^T` the second moment of its gradients, the coefficients are `(x - mean) L U`, where `U` diagonalises
`L^T C L`. An error `e` in them then adds about `|e|^2 / 2` nats to each later token's KL, in every layer alike.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from kvlab.codecs.base import Codec, Sample, Site, Traits
from kvlab.errors import require
from kvlab.numerics.casts import in_float64
from kvlab.numerics.rope import Rope

TINY = 1e-24


Batches = Iterable[tuple[Sample, Site]]


class Moments:
    """All that a basis needs of any number of tokens: sums over them, kept on their device."""

    def __init__(self) -> None:
        self.tokens = self.with_gradients = 0
        self.sums: dict[str, Tensor] = {}
        self.origin = torch.zeros(0)  # near the mean, so that the sums of squares lose no digits to it

    @property
    def gradient_share(self) -> float:
        return self.with_gradients / self.tokens

    def add(self, x: Tensor, g: Tensor | None) -> None:
        """Count values and any gradients of them, `[blocks, tokens, width]`."""
        if not self.tokens:
            self.origin = x.mean(1, keepdim=True)
        x = x - self.origin
        own = {"x": x.sum(1, keepdim=True), "x_square": x.mT @ x}
        self.tokens += x.shape[1]
        if g is not None:
            size = g.norm(dim=-1, keepdim=True).clamp_min(TINY**0.5)
            # A few tokens carry most of the gradient. Damping them keeps their directions from passing for everyone's.
            damped, weighted = g / size.sqrt(), x * size
            own |= {
                "size": size.sum(1, keepdim=True),
                "size_square": size.square().sum(1, keepdim=True),
                "fisher": damped.mT @ damped,
                "weighted": weighted.sum(1, keepdim=True),
                "weighted_square": weighted.mT @ x,
            }
            self.with_gradients += x.shape[1]
        self.sums |= {name: total + self.sums.get(name, 0) for name, total in own.items()}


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
        mean, scale, forward = (site.tables[name].to(x.dtype) for name in ("mean", "scale", "forward"))
        return (self._to_blocks(x, site) - mean) * scale @ forward

    def synthesise(self, y: Tensor, site: Site) -> Tensor:
        """Coefficients to pages."""
        pages, heads, tokens, channels = site.shape
        mean, scale, inverse = (site.tables[name].to(site.dtype) for name in ("mean", "scale", "inverse"))
        x = (y.contiguous() @ inverse / scale + mean).transpose(0, 1).reshape(pages, tokens, heads, channels)
        return (site.rope or Rope()).apply(x.transpose(1, 2), site.positions)

    def coefficient_gradients(self, gradients: Tensor, site: Site) -> Tensor:
        """Gradients with respect to pages, as those with respect to their coefficients."""
        scale, inverse = (site.tables[name].to(gradients.dtype) for name in ("scale", "inverse"))
        return self._to_blocks(gradients, site) / scale @ inverse.mT

    def rounded(self, y: Tensor, site: Site) -> tuple[Tensor, Tensor]:
        """Coefficients as they would be decoded, and the bytes that each page would take. Nothing is written."""
        raise NotImplementedError

    def accumulate(self, moments: Moments, sample: Sample, site: Site) -> None:
        gradients = None if sample.gradients is None else self._to_blocks(sample.gradients, site)
        moments.add(self._to_blocks(sample.values, site), gradients)

    def fit(self, sample: Sample, site: Site) -> dict[str, Tensor]:
        require(sample.gradients is not None, f"{self.mode} is fitted on gradients, so it needs a model.")
        self.accumulate(moments := Moments(), sample, site)
        return {
            name: table.to(site.device) for name, table in self.fit_moments(moments, [(sample, site)], site).items()
        }

    def fit_moments(self, moments: Moments, batches: Batches, site: Site) -> dict[str, Tensor]:
        """The tables. `batches` are some of the same tokens, for what can only be fitted once the basis is known."""
        raise NotImplementedError

    def fit_basis(
        self, moments: Moments, site: Site, *, favour_sensitive: bool = False
    ) -> tuple[dict[str, Tensor], Tensor]:
        """A basis, and each coefficient's standard deviation, `[blocks, width]`, largest first.

        With `favour_sensitive`, tokens count in the covariance by the size of their gradient.
        """
        sums = {name: in_float64(total) for name, total in moments.sums.items()}
        tokens, width = moments.with_gradients, moments.origin.shape[-1]
        fisher = sums["fisher"] * (sums["size_square"] / sums["size"] / tokens)
        diagonal = _even_over_pairs(fisher.diagonal(dim1=1, dim2=2), site)
        diagonal = diagonal.maximum(1e-6 * diagonal.mean(1, keepdim=True)).clamp_min(TINY)
        scarcity = width / (width + tokens)
        unseen = (1 - moments.gradient_share) * (1 - scarcity)
        # Gradients from only some of the windows have seen fewer topics, too.
        fisher = fisher.lerp(diagonal.diag_embed(), 0.1 + 0.9 * scarcity + 0.15 * unseen)

        name, weight = ("weighted", sums["size"]) if favour_sensitive else ("x", moments.tokens)
        scarcity = scarcity if favour_sensitive else width / (width + moments.tokens)
        shift = sums[name] / weight
        mean = (in_float64(moments.origin) + shift).float()
        covariance = sums[f"{name}_square"] / weight - shift.mT @ shift
        covariance = covariance.lerp(covariance.diagonal(dim1=1, dim2=2).diag_embed(), 0.01 + 0.25 * scarcity)

        # With each channel scaled to unit gradient the matrices are well conditioned, so 16 bits hold them.
        scale = diagonal.sqrt()[:, None]
        root = torch.linalg.cholesky(fisher / scale / scale.mT)
        variances, directions = torch.linalg.eigh(root.mT @ (covariance * scale * scale.mT) @ root)
        forward = (root @ directions).flip(-1).half()
        # One block at a time: after torch.set_num_threads(n) with n > 1, a batched LU on a CPU fails or hangs in MKL.
        inverse = torch.stack([torch.linalg.inv(block) for block in forward.double()]).half()
        tables = {"mean": mean, "scale": scale.float(), "forward": forward, "inverse": inverse}
        return tables, variances.flip(-1).clamp_min(TINY).sqrt().float()

    def _to_blocks(self, x: Tensor, site: Site) -> Tensor:
        x = (site.rope or Rope()).undo(x, site.positions)
        return x.transpose(1, 2).reshape(-1, *self.blocks(site)).transpose(0, 1)


def by_page(y: Tensor, site: Site) -> Tensor:
    """`[blocks, pages * tokens, n]` to `[pages, 1, blocks, tokens, n]`, the shape of a part that the heads share."""
    return y.unflatten(1, site.positions.shape).transpose(0, 1)[:, None].contiguous()


def by_block(part: Tensor) -> Tensor:
    return part[:, 0].transpose(0, 1).flatten(1, 2)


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
