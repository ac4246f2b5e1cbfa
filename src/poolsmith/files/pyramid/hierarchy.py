"""An OME-Zarr's members: each image and its labels get levels, and everything else is copied."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console

from poolsmith.core.atomic import replacing_folder
from poolsmith.files import workers
from poolsmith.files.arrays import ZarrStyle, cannot, say, show_notes
from poolsmith.files.formats import ome_zarr, stores
from poolsmith.files.pyramid import images
from poolsmith.files.pyramid.filling import Recipe
from poolsmith.files.pyramid.levels import Level
from poolsmith.files.pyramid.recipes import PyramidJob, recipe_of


class _Member(NamedTuple):
    path: Path
    """Within the input, and within the output."""
    notes: dict[str, Any] | None = None
    """A group's attributes. None for what is copied as it is."""
    recipe: Recipe | None = None


def level_zero(path: Path) -> Path:
    """Of an OME-Zarr image. Any other input is its own."""
    node = stores.node_at(path)
    levels = stores.levels_of(path, node) if node is not None and stores.is_group(node) else []
    return path / levels[0] if levels else path


def write(job: PyramidJob, console: Console) -> list[str]:
    root = stores.node_at(job.input)
    if root is not None and stores.is_group(root) and ome_zarr.is_ome(root):
        members = list(_members(job, Path(), None))
    else:
        around = stores.image_around(job.input.resolve())
        own = ome_zarr.notes_of(around[0]) if around else {"name": job.input.name}
        members = [_Member(Path(), own, recipe_of(job, job.input, for_map=False))]
    if not any(member.recipe for member in members):
        raise cannot("pool", job.input, "it holds no image")
    style = None if root is None else ZarrStyle(root.metadata.zarr_format)
    version = stores.style_for(job.output, style, job.zarr_format).version
    left = [
        m for m in members if m.notes is None and _version(job.input / m.path, version) != version
    ]
    members = [member for member in members if not any(member is other for other in left)]
    check = partial(_check_replaceable, job.output, {member.path.as_posix() for member in members})
    kept = []
    with (
        replacing_folder(job.output, check) as folder,
        workers.started(job.scheduler, console) as team,
    ):
        for path, notes, recipe in members:
            if notes is None:
                copy = shutil.copytree if (job.input / path).is_dir() else shutil.copyfile
                copy(job.input / path, folder / path)
            elif recipe is None:
                ome_zarr.create_group(folder / path, notes, version)
            else:
                facts = images.write(team, job.output, folder / path, recipe, version, notes)
                kept.append((path, recipe, facts))
    stores.reconsolidate_around(job.output)
    if left:
        names = ", ".join(str(member.path) for member in left)
        say(
            console, f"{job.input}: these arrays are in another format, and are not copied: {names}"
        )
    for path, recipe, facts in kept:
        show_notes(console, recipe.source, job.output / path, facts)
    return [
        images.line(job.output / path / str(number), recipe, number)
        for path, recipe, _ in kept
        for number in range(len(recipe.levels))
    ]


def _members(job: PyramidJob, path: Path, like: Sequence[Level] | None) -> Iterator[_Member]:
    """`like` are the levels of the image that these members belong to."""
    folder = job.input / path
    node = stores.node_at(folder)
    if node is None or not stores.is_group(node):
        yield _Member(path)
        return
    levels, recipe = stores.levels_of(folder, node), None
    if levels and like and path.parent.name == "labels":
        of_labels = replace(job, method="mode", layout=None, nodata=None)
        recipe = recipe_of(of_labels, folder / levels[0], for_map=False, like=like)
    elif levels:
        recipe = recipe_of(job, folder / levels[0], for_map=False)
    yield _Member(path, ome_zarr.notes_of(node), recipe)
    tops = {Path(level).parts[0] for level in levels}
    for entry in sorted(folder.iterdir()):
        if entry.name in tops or stores.is_group_file(entry.name):
            continue
        if recipe and entry.name in map(str, range(len(recipe.levels))):
            raise cannot("pool", folder, f"its member {entry.name} has the name of a new level")
        yield from _members(job, path / entry.name, recipe.levels if recipe else like)


def _version(path: Path, otherwise: int) -> int:
    node = stores.node_at(path)
    return otherwise if node is None else int(node.metadata.zarr_format)


def _check_replaceable(name: Path, members: set[str], path: Path) -> None:
    node = stores.node_at(path)
    if node is not None and stores.is_group(node) and not ome_zarr.is_ome(node):
        raise cannot("write", name, "it is a Zarr group, and not a pyramid, so it stays")
    stores.check_replaceable(name, path, members, with_levels=True)
