"""Which dimensions of an operator's tensors belong together, as labels in the manner of an einsum.

Splitting a label over a mesh axis splits each dimension that has it. A label that the output lacks is summed over.
A dimension without a label cannot be split.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

Shape = tuple[int, ...]
Labels = tuple[Hashable | None, ...]


class Rule(NamedTuple):
    """`flops` is 0 for an operator that only moves memory."""

    inputs: list[Labels]
    output: Labels
    flops: float = 0


def _broadcast(shape: Shape, onto: Shape, labels: Labels | None = None) -> Labels:
    """Aligned at the right. A dimension that is stretched stays whole."""
    labels = tuple(range(len(onto))) if labels is None else labels
    first = len(onto) - len(shape)
    return tuple(labels[first + dim] if size == onto[first + dim] else None for dim, size in enumerate(shape))


def _all_but(shape: Shape, dims: Sequence[int]) -> Labels:
    whole = {dim % max(len(shape), 1) for dim in dims}
    return tuple(None if dim in whole else dim for dim in range(len(shape)))


def _elementwise(shapes: list[Shape], out: Shape, arguments: dict[str, Any]) -> Rule:
    return Rule([_broadcast(shape, out) for shape in shapes], _all_but(out, ()))


def _linear(shapes: list[Shape], out: Shape, arguments: dict[str, Any]) -> Rule | None:
    if len(shapes[1]) != 2:
        return None
    leading = tuple(range(len(out) - 1))
    inputs: list[Labels] = [(*leading, "in"), ("out", "in"), *(_broadcast(s, out[-1:], ("out",)) for s in shapes[2:])]
    return Rule(inputs, (*leading, "out"), 2 * math.prod(out) * shapes[1][1])


def _matmul(shapes: list[Shape], out: Shape, arguments: dict[str, Any]) -> Rule | None:
    *added, left, right = shapes
    if min(len(left), len(right)) < 2 or arguments.get("beta", 1) != 1:
        return None
    output = (*range(len(out) - 2), "rows", "out")
    inputs = [_broadcast(shape, out, output) for shape in added]
    inputs += [(*_broadcast(left[:-2], out[:-2]), "rows", "in"), (*_broadcast(right[:-2], out[:-2]), "in", "out")]
    return Rule(inputs, output, 2 * math.prod(out) * left[-1])


def _embedding(shapes: list[Shape], out: Shape, arguments: dict[str, Any]) -> Rule | None:
    if arguments["scale_grad_by_freq"] or arguments["sparse"]:
        return None
    leading = tuple(range(len(out) - 1))
    return Rule([("vocabulary", "out"), leading], (*leading, "out"))


def _norm(shapes: list[Shape], out: Shape, arguments: dict[str, Any]) -> Rule:
    labels = _all_but(out, range(-len(arguments["normalized_shape"]), 0))
    return Rule([labels, *((None,) * len(shape) for shape in shapes[1:])], labels)


def _along(shapes: list[Shape], out: Shape, arguments: dict[str, Any]) -> Rule | None:
    """Each line along `dim` is treated by itself."""
    labels = _all_but(out, [arguments["dim"]])
    return Rule([labels] * len(shapes), labels) if all(len(shape) == len(out) for shape in shapes) else None


def _reduction(shapes: list[Shape], out: Shape, arguments: dict[str, Any]) -> Rule:
    dims = arguments.get("dim")
    labels = _all_but(shapes[0], [dims] if isinstance(dims, int) else dims or range(len(shapes[0])))
    return Rule([labels], labels if len(out) == len(labels) else tuple(label for label in labels if label is not None))


def _permutation(shapes: list[Shape], out: Shape, arguments: dict[str, Any]) -> Rule:
    order = [dim % len(out) for dim in arguments.get("dims", range(len(out)))]
    if "dims" not in arguments and len(out) > 1:
        first = arguments.get("dim0", 0)
        second = arguments.get("dim1", 1)
        order[first], order[second] = order[second], order[first]
    return Rule([_all_but(out, ())], tuple(order))


def _reshape(shapes: list[Shape], out: Shape, arguments: dict[str, Any]) -> Rule | None:
    """Two dimensions go together if as many elements lie outside each: a split then cuts memory at the same places."""

    def labels(shape: Shape) -> Labels:
        return tuple(math.prod(shape[:dim]) if size > 1 else None for dim, size in enumerate(shape))

    shared = set(labels(shapes[0])) & set(labels(out))
    before, after = (tuple(label if label in shared else None for label in labels(shape)) for shape in (shapes[0], out))
    return None if "dtype" in arguments else Rule([before], after)


def _attention(shapes: list[Shape], out: Shape, arguments: dict[str, Any]) -> Rule:
    labels = _all_but(out, (-2, -1))
    inputs = [_broadcast(shape, out, labels) for shape in shapes]
    if arguments["enable_gqa"]:  # Runs of query heads go with runs of key heads.
        inputs[1] = inputs[2] = (*inputs[1][:-3], labels[-3], None, None)
    return Rule(inputs, labels, 4 * math.prod(out) * shapes[1][-2])


def _convolution(shapes: list[Shape], out: Shape, arguments: dict[str, Any]) -> Rule:
    space = (None,) * (len(shapes[1]) - 2)
    batch = (0,) * (len(out) - len(space) - 1)
    before, after = ("in", "out") if arguments["groups"] == 1 else (None, None)
    inputs: list[Labels] = [(*batch, before, *space), (after, before, *space), (after,)]
    return Rule(inputs[: len(shapes)], (*batch, after, *space), 2 * math.prod(out) * math.prod(shapes[1][1:]))


def _by_sample(shapes: list[Shape], out: Shape, arguments: dict[str, Any]) -> Rule:
    labels = _all_but(out, range(1, len(out)))
    return Rule([labels, *((None,) * len(shape) for shape in shapes[1:])], labels)


CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
RESHAPES = ("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze")
_RULES: dict[str, Callable[[list[Shape], Shape, dict[str, Any]], Rule | None]] = {
    "linear": _linear,
    "embedding": _embedding,
    "expand": _elementwise,
    "scaled_dot_product_attention": _attention,
    **dict.fromkeys(("matmul", "mm", "bmm", "addmm"), _matmul),
    **dict.fromkeys(("layer_norm", "rms_norm"), _norm),
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    **dict.fromkeys(("group_norm", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"), _by_sample),
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(("transpose", "permute", "t"), _permutation),
    **dict.fromkeys(("sum", "mean", "amax", "amin", "logsumexp", "select"), _reduction),
    **dict.fromkeys(("softmax", "_softmax", "log_softmax", "_log_softmax", "cumsum", "slice", "cat"), _along),
    **dict.fromkeys(("split", "split_with_sizes", "chunk"), _along),
    # Those that torch does not tag as pointwise.
    **dict.fromkeys(
        ("dropout", "native_dropout", "contiguous", "clone", "alias", "detach", "_to_copy", "to"), _elementwise
    ),
    **dict.fromkeys(("gelu", "silu", "mish", "leaky_relu", "elu", "softplus", "masked_fill", "where"), _elementwise),
}


def rule_for(operator: Any, shapes: list[Shape], out: Shape, arguments: dict[str, Any]) -> Rule | None:
    """`shapes` are those of its tensor arguments, in order."""
    if getattr(operator, "namespace", None) != "aten" or not shapes or 0 in out:
        return None
    default = _elementwise if torch.Tag.pointwise in operator.tags else None
    rule = _RULES.get(operator.overloadpacket.__name__, default)
    return None if rule is None else rule(shapes, out, arguments)
