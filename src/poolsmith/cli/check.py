"""`poolsmith check`."""

from poolsmith.cli.model_options import AsJson, Model, Shapes, TargetText, finish, read_shapes


def command(
    model: Model, target: TargetText, shape: Shapes = None, as_json: AsJson = False
) -> None:
    """List a model's pools, the target's limits that each breaks, and whether a rewrite exists."""
    from poolsmith.models import check

    finish(check(model, target, shape=read_shapes(shape)), as_json)
