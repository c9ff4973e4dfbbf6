"""The size of a plan's pages where there is no data to measure them on."""

from dataclasses import replace
from functools import partial

import torch

from kvlab.codecs.base import Codec, Sample, Site
from kvlab.codecs.wrappers.ladder import Ladder
from kvlab.policies.plan import HeadGroup, Plan, Stage

_FIT_TOKENS = 256


def unit_bytes_range(plan: Plan, group: HeadGroup, stage: Stage) -> tuple[float, float] | None:
    """The least and most that a unit takes, all heads together. None if only real data can tell."""
    site = plan.unit_site(group, stage)
    codec = stage.codec
    if not isinstance(codec, Ladder):
        size = _fixed_size(codec, site)
        return None if size is None else (size, size)
    sizes = [_fixed_size(each.codec, codec.site_of(index, site)) for index, each in enumerate(codec.candidates)]
    known = [size + len(group.heads) for size in sizes if size is not None]  # with a tag byte a head
    return (min(known), max(known)) if len(known) == len(sizes) else None


def _fixed_size(codec: Codec, site: Site) -> float | None:
    if not codec.traits.fixed_rate:
        return None
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    sites = [site]
    if codec.traits.calibrated and not site.tables:
        # Tables may decide the size. They do not if two very different samples give the same one.
        many = replace(site, positions=site.positions.repeat(-(-_FIT_TOKENS // site.shape[2]), 1))
        samples = (Sample(noise(many.shape) * scale, noise(many.shape) * scale) for scale in (0.01, 10.0))
        sites = [replace(site, tables=codec.fit(sample, many)) for sample in samples]
    coded = [codec.round_trip(noise(site.shape), each) for each in sites]
    sizes = {float((each.payload_bytes + each.metadata_bytes).sum()) for each in coded}
    return sizes.pop() if len(sizes) == 1 else None
