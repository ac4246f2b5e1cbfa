"""A pyramid's options, and the recipe that they give for one image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from poolsmith.api import effects
from poolsmith.core import checks
from poolsmith.core.dtypes import held_by, is_bfloat16
from poolsmith.files import coding, declared
from poolsmith.files.arrays import Stored, cannot, refuse_replacing
from poolsmith.files.formats.sources import open_source, spec_of
from poolsmith.files.pyramid import axes, levels
from poolsmith.files.pyramid.filling import Recipe
from poolsmith.files.pyramid.levels import Level


@dataclass(frozen=True)
class PyramidJob:
    input: Path
    output: Path
    levels: int | None = None
    method: str | None = None
    layout: str | None = None
    series: int | None = None
    nodata: float | None = None
    raw: bool = False
    zarr_format: int | None = None
    scheduler: str | None = None
    factors: Mapping[str, int] = field(default_factory=dict)


def recipe_of(
    job: PyramidJob, path: Path, for_map: bool, like: Sequence[Level] | None = None
) -> Recipe:
    """`like` are the levels of the image whose labels these are."""
    source, space = axes.arranged(_opened(job, path, for_map), job.layout, path, for_map)
    labelled = source.meaning.labels or source.dtype.kind == "b"
    method = checks.choice(
        "--method", job.method or ("mode" if labelled else "mean"), levels.METHODS
    )
    template = levels.template_of(method, space)
    if not job.raw:
        template, source = declared.skipping_missing(template, source, path)
    pool = effects.outline(template, source.shape, spec_of(path, source).dtype)
    code = coding.Coding(pool.dtype, pool.dtype)
    if not job.raw:
        code = coding.chosen(template, pool, source.meaning, declares=True, idle=lambda _: True)
    if source.meaning.masked and code.samples is not None:  # as in the levels below it
        source = declared.mask_as_alpha(source)
    effect = effects.effect_of(template, pool)
    meaning = declared.after(effect, method, source.meaning, path, job.raw)
    meaning = replace(code.meaning_after(meaning), labels=method == "mode" or meaning.labels)
    if not for_map:
        meaning = axes.placed(meaning)
    if like is None:
        known = all(source.meaning.along(code).step for code in "ZYX")
        found = levels.planned(source.shape, meaning, space, job.factors, job.levels, known)
    else:
        found = [Level(source.shape, (1,) * len(source.shape), meaning)]
        for above, below in pairwise(like):
            step = zip(above.meaning.codes, levels.step_between(above, below), strict=True)
            found.append(levels.after(found[-1], dict(step)))
    return Recipe(source, found, method, template, code)


def _opened(job: PyramidJob, path: Path, for_map: bool) -> Stored:
    source = open_source(path, job.series, job.layout, entries=True)
    refuse_replacing(job.output, source.part_of)
    if source.shown and source.meaning.labels and job.method in ("mean", "median") and not job.raw:
        source = source.shown  # a mean of a palette's entries would be nonsense
    if 0 in source.shape or is_bfloat16(source.dtype):
        raise cannot("pool", path, f"a pyramid cannot hold {source.dtype} of shape {source.shape}")
    if job.nodata is not None:
        missing = (held_by(spec_of(path, source).dtype, "--nodata", job.nodata),)
        source = replace(source, meaning=replace(source.meaning, missing=missing))
    needs_value = source.meaning.missing or source.meaning.masked_by_band or not for_map
    if source.meaning.masked and needs_value and not job.raw:
        source = declared.mask_as_missing(source)
    return source
