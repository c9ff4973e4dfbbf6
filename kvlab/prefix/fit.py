"""Fitting a prefix codec a group of layers at a time. The fit itself holds only one group of one window in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, starmap
from typing import Self

import numpy as np
import torch
from torch import Tensor

from kvlab.layout import Layer
from kvlab.numerics.casts import saturate
from kvlab.numerics.fisher import TINY, Moments, fit_basis
from kvlab.numerics.matmul import gram
from kvlab.prefix import rans
from kvlab.prefix.layers import (
    AGE_KNOTS,
    GroupTables,
    Inputs,
    age_clues,
    context_features,
    source_of,
    to_vectors,
    width,
)
from kvlab.prefix.offsets import SPAN, SpanErrors, offset_quantizer
from kvlab.prefix.packer import Prefix
from kvlab.prefix.quantizer import UNIT_CLASS, Quantizer
from kvlab.prefix.tables import Origin, PrefixTables
from kvlab.reference.kept import Kept, SpillFile

# A weaker ridge lets a decoder's rounding grow from layer to layer. Few tokens for their features need a stronger one.
_RIDGE, _SCARCE_RIDGE, _CLUE_RIDGE = 1e-3, 0.03, 1e-4
_PRIOR = 50  # each class of codes starts with this many counts, spread as a Student's t
_HEADROOM = 8  # a token of mean sensitivity gets the middle level, and a step finer than the plain one by its root
_LEAST_FLOOR = 1e-5
# A fit of logarithms misses the rare, very large gradients of the last tokens. Their log is raised by this much, up to
# an age of e to the power of the knot, which is 20 tokens, and by nothing from the next knot on.
_LAST_TOKENS, _LAST_KNOT = 1.5, 3
# A group's tables and times grow with the square of its width, and so does what it has to learn.
_WIDEST_GROUP, _TOKENS_A_CHANNEL = 1536, 16
# With this many tokens for each input, a predictor leaves a third more variance on new text than with endless tokens.
_TOKENS_AN_INPUT = 4
_CONTEXT_SHARE, _MOST_CONTEXT = 4, 128  # the context keeps a quarter of an embedding's components, up to this many


@dataclass(frozen=True)
class CalibrationPrefix:
    """A prefix to fit on, less its first token, with the gradients of one or more losses. Both wait on disk."""

    ids: Tensor
    vectors: Sequence[Kept]  # for each layer, [tokens, width]
    gradients: Sequence[Kept]  # for each layer, [losses, tokens, width]
    norms: Tensor  # [losses]: the mean norm of a token's gradient, before any weight

    @classmethod
    def of(
        cls, layers: Sequence[Layer], prefix: Prefix, gradients: Sequence[Prefix], file: SpillFile, copying: float = 1
    ) -> Self:
        """The gradients after the first, which are of copying, count `copying` times as much as other prefixes'."""
        vectors, by_layer, norms, tokens = [], [], [], len(prefix.ids)
        for number, layer in enumerate(layers):
            x, *losses = (
                to_vectors(layer, *part.layers[number], tokens)[1 - tokens :] for part in (prefix, *gradients)
            )
            stacked = torch.stack(losses).bfloat16()
            norms.append(stacked.float().norm(dim=2).mean(1).cpu())
            stacked[1:] *= copying
            vectors.append(file.put(x))
            by_layer.append(file.put(stacked))
        return cls(prefix.ids.cpu(), vectors, by_layer, torch.stack(norms).mean(0))


@dataclass(frozen=True)
class _Window:
    inputs: Inputs
    x: Tensor  # [tokens, width]
    start: int  # the position of its first token


@dataclass(frozen=True)
class _GroupSamples:
    """One group of every sample. Each iteration reads the windows again, one at a time."""

    samples: Sequence[CalibrationPrefix]
    embeddings: Tensor
    context: Tensor
    members: range
    sources: Sequence[Kept] | None  # for each sample, the decoded vectors of the layer that predicts this group

    def __iter__(self) -> Iterator[_Window]:
        device = self.embeddings.device
        for at, sample in enumerate(self.samples):
            x, ids = (
                torch.cat([sample.vectors[number].load(device) for number in self.members], 1),
                sample.ids.to(device),
            )
            parts = [context_features(self.embeddings, self.context, ids, start := len(ids) - len(x))]
            parts += [] if self.sources is None else [self.sources[at].load(device)[-len(x) :]]
            distinct, index = ids[start:].unique(return_inverse=True)
            yield _Window(Inputs(self.embeddings[distinct].float(), index, torch.cat(parts, 1)), x, start)

    def gradients(self) -> Iterator[Tensor]:
        """For each window, `[tokens, width]`. Each loss counts alike, whatever the size of its gradients."""
        device = self.embeddings.device
        weights = 1 / torch.stack([sample.norms for sample in self.samples]).mean(0).clamp_min(TINY).to(device)
        for sample in self.samples:
            losses = torch.cat([sample.gradients[number].load(device) for number in self.members], 2)
            yield torch.tensordot(weights, losses.float(), 1)


def fewest_tokens(layer: Layer, hidden: int) -> int:
    """How many tokens `layer` must hold of all the samples, in a model whose embeddings have `hidden` channels."""
    return _TOKENS_AN_INPUT * (hidden + width(layer))


@torch.no_grad()
def fit(origin: Origin, embeddings: Tensor, samples: Sequence[CalibrationPrefix], step: float) -> PrefixTables:
    """Fit each group to the earlier ones as `step` decodes them. `with_step` can then move the step a little."""
    members, context = _group_layers(origin.layers, samples), _context_components(embeddings, samples)
    lasts = tuple(origin.layers[numbers[-1]] for numbers in members)
    sources = [source_of(lasts, number) for number in range(len(lasts))]
    groups, offsets, counts, decoded = [], [], _prior(), dict[int | None, list[Kept]]()
    sides = np.zeros((2, len(members), 2, rans.SYMBOLS))  # of tokens and of offsets: each group's levels and gains
    for number, source in enumerate(sources):
        windows = _GroupSamples(samples, embeddings, context, members[number], decoded.get(source))
        powers = [gradient.square().sum(1) for gradient in windows.gradients()]
        tables = _with_sensitivity(_basis(windows, powers).to(embeddings.device), windows, powers).with_step(step)
        # Each group has a file of its own, which is deleted once no later group is predicted from it.
        file, decoded[number], spans = SpillFile(), [], []
        for window in windows:
            block, rounded, errors = tables.quantize(window.x, guess := tables.guess(window.inputs))
            decoded[number].append(file.put(tables.restore(rounded, guess, width(lasts[number]))))
            spans.append(SpanErrors.of(errors, block.levels, window.start))
            _count(block, tables.quantizer, counts, sides[0, number])
        offsets.append(offset_quantizer(_offset_spread(spans, tables), float(tables.step)))
        for span in spans:
            _count(span.quantize(offsets[-1]), offsets[-1], counts, sides[1, number])
        decoded = {at: vectors for at, vectors in decoded.items() if at in sources[number + 1 :]}
        groups.append(tables.to(torch.device("cpu")))
    counts[:, : rans.ESCAPE] = (counts[:, : rans.ESCAPE] + counts[:, rans.ESCAPE - 1 :: -1]) / 2
    rows = sides.reshape(-1, rans.SYMBOLS)
    shares = rans.whole_shares(rows, np.tile(np.arange(rans.SYMBOLS) < rans.LEVELS, (len(rows), 1)))
    frequencies = torch.from_numpy(np.concatenate([rans.frequencies(counts), shares]))
    return PrefixTables(origin, tuple(groups), frequencies, tuple(offsets), context).to(torch.device("cpu"))


def _group_layers(layers: Sequence[Layer], samples: Sequence[CalibrationPrefix]) -> list[range]:
    """Runs of layers that hold the same tokens, each as wide as its tokens in `samples` allow."""
    starts, channels = [], 0
    for number, layer in enumerate(layers):
        widest = min(sum(sample.vectors[number].shape[0] for sample in samples) // _TOKENS_A_CHANNEL, _WIDEST_GROUP)
        if not number or layer.window != layers[number - 1].window or channels + width(layer) > widest:
            starts.append(number)
            channels = 0
        channels += width(layer)
    return list(starmap(range, pairwise([*starts, len(layers)])))


def _context_components(embeddings: Tensor, samples: Sequence[CalibrationPrefix]) -> Tensor:
    """The leading principal components of the samples' embeddings, `[components, hidden]`."""
    ids, counts = torch.cat([sample.ids for sample in samples]).unique(return_counts=True)
    covariance = embeddings[ids.to(embeddings.device)].cpu().float().T.cov(fweights=counts)
    kept = min(len(covariance) // _CONTEXT_SHARE, _MOST_CONTEXT)
    return torch.linalg.eigh(covariance).eigenvectors[:, -kept:].T.contiguous().to(embeddings.device)


def _offset_spread(spans: Sequence[SpanErrors], tables: GroupTables) -> Tensor:
    """A falling bound on each coefficient's spread. One span of independent errors is added, as there may be none."""
    independent = tables.spread.minimum(tables.step / 12**0.5) / SPAN**0.5
    offsets = torch.cat([independent[None], *(span.offsets for span in spans)])
    return offsets.square().mean(0).sqrt().flip(0).cummax(0).values.flip(0)


def _count(block: rans.Block, quantizer: Quantizer, counts: rans.Array, sides: rans.Array) -> None:
    """Add the block's codes to `counts`, by their class, and its levels and gains to `sides`."""
    levels, gains, codes = block.arrays()
    rows = rans.classes(quantizer.base.cpu().numpy(), levels, gains)
    coded = rows >= 0
    counts += np.bincount(rows[coded] * rans.SYMBOLS + rans.symbols(codes[coded]), minlength=counts.size).reshape(
        counts.shape
    )
    sides += [np.bincount(symbols, minlength=rans.SYMBOLS) for symbols in (levels, gains)]


def _prior() -> rans.Array:
    spreads = 2 ** ((np.arange(rans.CLASSES)[:, None] - UNIT_CLASS) / 4)
    density = (1 + ((np.arange(rans.SYMBOLS) - rans.ZERO) / spreads) ** 2 / 6) ** -4.5
    return _PRIOR * density / density.sum(1, keepdims=True)


def _basis(windows: _GroupSamples, powers: Sequence[Tensor]) -> GroupTables:
    """Fit the predictor, and the Fisher basis of what it leaves, from moments that are gathered in one pass."""
    moments, middle = Moments(weighted=False, precise=True), next(iter(windows)).x.mean(0)
    _, expected = _fit_sensitivity(windows, powers, middle, lambda window: age_clues(window.x))
    for window, gradient, sensitivity in zip(windows, windows.gradients(), expected, strict=True):
        # Steps even out only what can be foreseen of a gradient's size. The basis must heed the rest, since nothing
        # foretells which few tokens will be copied.
        unforeseen = gradient * (_HEADROOM / sensitivity[:, None]).sqrt()
        moments.add(torch.cat([window.inputs.joined(), window.x], 1), unforeseen)
    means, covariance = moments.mean_and_covariance()
    outputs = len(moments.sums["fisher"])
    inputs = len(covariance) - outputs
    ridge = max(_RIDGE, _SCARCE_RIDGE * inputs / moments.tokens)
    predictor = saturate(_solve(covariance[:inputs, :inputs], covariance[:inputs, inputs:], ridge).T)
    to_residual = torch.cat([-predictor.double(), torch.eye(outputs)], 1)
    basis = fit_basis(moments, to_residual @ covariance @ to_residual.T)
    inverse = torch.linalg.inv(basis.forward.T).half()
    spread = basis.variances.clamp_min(1e-12 * basis.variances.max() + TINY).sqrt().float()
    centre, mean = (part.float() for part in means[0].split([inputs, outputs]))
    return GroupTables(centre, predictor, mean, basis.scale[0].float(), inverse, spread, *torch.zeros(3, 0))


def _with_sensitivity(tables: GroupTables, windows: _GroupSamples, powers: Sequence[Tensor]) -> GroupTables:
    """Add to `tables` the linear model of a token's squared gradient, which sets the token's step."""

    def further(window: _Window) -> Tensor:
        clues = tables.clues(window.x, tables.coefficients(window.x, tables.guess(window.inputs)))
        return clues[:, len(tables.mean) :].clone()

    return replace(tables, sensitivity=_fit_sensitivity(windows, powers, tables.mean, further)[0])


def _fit_sensitivity(
    windows: _GroupSamples, powers: Sequence[Tensor], mean: Tensor, further: Callable[[_Window], Tensor]
) -> tuple[Tensor, Sequence[Tensor]]:
    """Weights that give the log of a token's sensitivity, and the sensitivities of each window's tokens.

    The weights are for the token's vector less `mean`, and for the `further` clues, which end with `age_clues`.
    """
    sizes, relative = list(map(len, powers)), torch.cat(list(powers))
    relative /= relative.mean().clamp_min(TINY)
    # The floor spends the fit on telling sensitive tokens from the rest, not on ranking the others. It is the median,
    # since in many layers the last few tokens make up nearly all of the mean.
    sums, rests, floor = torch.zeros((), dtype=torch.float64), [], relative.median().clamp_min(_LEAST_FLOOR)
    for window, power in zip(windows, relative.split(sizes), strict=True):
        rests.append(further(window))
        sums = sums + gram(torch.cat([window.x - mean, rests[-1], (power[:, None] + floor).log()], 1)).cpu().double()
    ridge = max(_CLUE_RIDGE, _SCARCE_RIDGE * len(sums) / float(sums[-2, -2]) / 10)
    weights = _solve(sums[:-1, :-1], sums[:-1, -1], ridge).float().to(mean.device)
    by_age = weights[-1 - AGE_KNOTS : -1]
    by_age[_LAST_KNOT] -= _LAST_TOKENS
    by_age[_LAST_KNOT + 1] += _LAST_TOKENS
    pairs = zip(windows, rests, strict=True)
    fitted = torch.cat([torch.cat([window.x - mean, rest], 1) @ weights for window, rest in pairs]).exp()
    # With this factor, the error that tokens suffer, weighted by their sensitivity, is the same in all groups.
    factor = (_HEADROOM * relative / fitted).mean().clamp_min(TINY)
    weights[-1] += factor.log()
    return weights, (fitted * factor).split(sizes)


def _solve(products: Tensor, right: Tensor, ridge: float) -> Tensor:
    diagonal = products.diagonal().abs()
    return torch.linalg.solve(products + (ridge * diagonal + 1e-6 * diagonal.mean() + TINY).diag(), right)
