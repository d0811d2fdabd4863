"""Which parts of the kernel families a model launches."""

from collections.abc import Callable, Collection, Mapping, Sequence

from vllm_kiln.models.config import ModelFiles
from vllm_kiln.models.shape import Shape, find_shape
from vllm_kiln.policy.parts import Part, read_parts

# The Python code of a model's architectures, or None if one of them is not found.
ModelCode = Callable[[Sequence[str]], str | None]


def _round_head_size(head_size: int) -> int:
    sizes = [part.head_size for part in read_parts() if part.head_size]
    return min((size for size in sizes if size >= head_size), default=max(sizes))


def _may_launch(part: Part, shape: Shape, code: str | None) -> bool:
    """Say whether a model may launch the part. Whatever is not known of the model counts for the part."""
    if part.head_size:
        return not shape.head_sizes or part.head_size in map(_round_head_size, shape.head_sizes)
    if part.latent_attention:
        # Only a model with plain attention has head sizes that are known.
        return not shape.head_sizes
    if part.dtype:
        return shape.dtype in (None, part.dtype)
    if part.weights:
        return shape.weights is None or part.weights in shape.weights
    if part.mentions:
        return code is None or part.mentions.search(code) is not None
    return shape.experts


def find_unused_parts(
    models: Mapping[str, ModelFiles], families: Collection[str], code: ModelCode | None
) -> tuple[Part, ...]:
    """Find the parts of these families that none of the models launches. With no model, all are used."""
    shapes = (find_shape(files, name) for name, files in models.items())
    known = [(shape, code(shape.architectures) if code and shape.architectures else None) for shape in shapes]
    present = (part for part in read_parts() if any(name in families for name in part.families))
    return tuple(part for part in present if known and not any(_may_launch(part, *model) for model in known))
