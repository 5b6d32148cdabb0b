"""Functions that the exporter would change or refuse, in terms of others. Each first gets the original."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.nn import functional

Function = Callable[..., Any]
T = TypeVar("T")
DETACH = "Detach"


class _Detach(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: torch.Tensor) -> torch.Tensor:  # noqa: ANN401
        copy = x.clone()
        context.mark_non_differentiable(copy)
        return copy

    @staticmethod
    def symbolic(graph: Any, x: torch.Value) -> torch.Value:  # noqa: ANN401
        return graph.op(f"sluice::{DETACH}", x).setType(x.type())


def detached(value: T) -> T:
    return _Detach.apply(value) if isinstance(value, torch.Tensor) and value.requires_grad else value


def _embedding(
    original: Function,
    ids: torch.Tensor,
    weight: torch.Tensor,
    padding_idx: int | None = None,
    *rest: object,
    **options: object,
) -> torch.Tensor:
    rows = original(ids, weight, None, *rest, **options | {"sparse": False})
    if padding_idx is None or not rows.requires_grad:
        return rows
    return torch.where((ids == padding_idx % len(weight)).unsqueeze(-1), detached(rows), rows)


def _recurrent(original: Function, *args: Any) -> tuple[torch.Tensor, ...]:  # noqa: ANN401
    """A layer at a time, since the exporter drops the dropout between them."""
    x, first, weights, bias, layers, dropout, training, bidirectional, batch_first = args
    if isinstance(bias, Sequence) or not (dropout and training):  # A packed sequence has other arguments.
        return tuple(original(*args))
    sides, each = 1 + bidirectional, len(weights) // layers
    last = []
    for layer in range(layers):
        own = slice(layer * sides, (layer + 1) * sides)
        state = first[own] if isinstance(first, torch.Tensor) else [kind[own] for kind in first]
        x = functional.dropout(x, dropout) if layer else x
        x, *ends = original(
            x,
            state,
            weights[layer * each : (layer + 1) * each],
            bias,
            1,
            0.0,
            training,
            bidirectional,
            batch_first,
        )
        last.append(ends)
    return x, *(torch.cat(kind) for kind in zip(*last, strict=True))


def _rms_norm(
    _: Function,
    x: torch.Tensor,
    shape: Sequence[int],
    weight: torch.Tensor | None = None,
    eps: float | None = None,
) -> torch.Tensor:
    squares = x.pow(2).mean(list(range(-len(shape), 0)), keepdim=True)
    y = x * torch.rsqrt(squares + (torch.finfo(x.dtype).eps if eps is None else eps))
    return y if weight is None else y * weight


def _diff(
    _: Function,
    x: torch.Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: torch.Tensor | None = None,
    append: torch.Tensor | None = None,
) -> torch.Tensor:
    x = torch.cat([part for part in (prepend, x, append) if part is not None], dim).movedim(dim, 0)
    for _order in range(n):
        x = x[1:] - x[:-1]
    return x.movedim(0, dim)


def _channel_dropout(_: Function, x: torch.Tensor, p: float, training: bool, inplace: bool) -> torch.Tensor:
    if not (training and p):
        return x
    kept = functional.dropout(torch.ones_like(x[(slice(None), slice(None), *[slice(1)] * (x.dim() - 2))]), p)
    return x.mul_(kept) if inplace else x * kept


def _pair(setting: Any) -> list[Any]:  # noqa: ANN401
    return list(setting) if isinstance(setting, Sequence) else [setting, setting]


def _fold(
    original: Function, x: torch.Tensor, size: object, kernel: object, padding: object = 0, **options: object
) -> torch.Tensor:
    """The exporter puts the pads in the wrong order."""
    (height, width), (top, left) = _pair(size), _pair(padding)
    whole = original(x, (height + 2 * top, width + 2 * left), kernel, **options)
    return whole[..., top : top + height, left : left + width]


def _adaptive_avg_pool2d(original: Function, x: torch.Tensor, size: object) -> torch.Tensor:
    """The exporter needs to know the sizes, and takes only equal windows."""
    axes = [(int(old), int(new or old)) for old, new in zip(x.shape[-2:], _pair(size), strict=True)]
    if all(new == 1 for _, new in axes):
        return original(x, size)
    if all(old % new == 0 for old, new in axes):
        return functional.avg_pool2d(x, [old // new for old, new in axes])
    rows, columns = (x.new_tensor(_pooling_matrix(old, new)) for old, new in axes)
    return rows @ x @ columns.t()


def _pooling_matrix(old: int, new: int) -> list[list[float]]:
    windows = [range(i * old // new, -(-(i + 1) * old // new)) for i in range(new)]
    return [[(source in window) / len(window) for source in range(old)] for window in windows]


def _cdist(
    original: Function, a: torch.Tensor, b: torch.Tensor, p: float = 2, **options: object
) -> torch.Tensor:
    if p != 2:
        return original(a, b, p, **options)
    squares = a.pow(2).sum(-1, keepdim=True) - 2 * a @ b.transpose(-1, -2) + b.pow(2).sum(-1).unsqueeze(-2)
    return squares.clamp_min(1e-30).sqrt()


def _gumbel_softmax(
    _: Function, logits: torch.Tensor, tau: float, hard: bool, eps: float, dim: int
) -> torch.Tensor:
    soft = ((logits - _exponential(torch.empty_like(logits)).log()) / tau).softmax(dim)
    if not hard:
        return soft
    return torch.zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1.0) - detached(soft) + soft


def _exponential(like: torch.Tensor) -> torch.Tensor:
    return -torch.log(1 - torch.rand_like(like))


def _reduced(losses: torch.Tensor, weight: torch.Tensor | None, options: dict[str, Any]) -> torch.Tensor:
    kind = options.get("reduction", "mean")
    if options.get("size_average") is not None or options.get("reduce") is not None:
        kind = functional._Reduction.legacy_get_string(options["size_average"], options["reduce"])
    losses = losses if weight is None else losses * weight
    return {"mean": torch.mean, "sum": torch.sum}[kind](losses) if kind != "none" else losses


def _cross_entropy_of_logits(_: Function, x: torch.Tensor, y: torch.Tensor, **options: Any) -> torch.Tensor:  # noqa: ANN401
    """The exporter's form overflows once the model is sure."""
    positives = y if options.get("pos_weight") is None else y * options["pos_weight"]
    losses = positives * functional.softplus(-x) + (1 - y) * functional.softplus(x)
    return _reduced(losses, options.get("weight"), options)


def _smooth_l1(_: Function, x: torch.Tensor, y: torch.Tensor, beta: float, **options: Any) -> torch.Tensor:  # noqa: ANN401
    error = (x - y).abs()
    return _reduced(
        torch.where(error < beta, error**2 / (2 * beta), error - beta / 2) if beta else error, None, options
    )


def _clamp(original: Function, x: torch.Tensor, min: object = None, max: object = None) -> torch.Tensor:
    """ONNX's Clip passes no gradient at its bounds."""
    if not x.requires_grad:
        return original(x, min, max)
    x = x if min is None else torch.where(x < min, min, x)
    return x if max is None else torch.where(x > max, max, x)


def _from_zero(original: Function, *args: Any, **options: Any) -> torch.Tensor:  # noqa: ANN401
    """The exporter rounds towards 0, which is right only for a range that begins there."""
    like = [each for each in args[:1] if original is torch.randint_like]
    rest = args[len(like) :]
    if "low" in options:
        return (
            original(*args, **options | {"low": 0, "high": options["high"] - options["low"]}) + options["low"]
        )
    if len(rest) + len({"high", "size"} & set(options)) + len(like) < 3:
        return original(*args, **options)
    if "high" in options:
        return original(*like, 0, **options | {"high": options["high"] - rest[0]}) + rest[0]
    return original(*like, 0, rest[1] - rest[0], *rest[2:], **options) + rest[0]


def _normal(_: Function, mean: Any, std: Any = 1, size: Any = None, **options: object) -> torch.Tensor:  # noqa: ANN401
    noise = torch.randn_like(mean + std) if size is None else torch.randn(size, **options)
    return detached(mean + std * noise)


REWRITES: dict[str, Function] = {
    "binary_cross_entropy_with_logits": _cross_entropy_of_logits,
    **dict.fromkeys(["clamp", "clip"], _clamp),
    "log_sigmoid": lambda _, x: -functional.softplus(-x),
    "normal": _normal,
    "normal_": lambda _, x, mean=0, std=1: x.copy_(mean + std * torch.randn_like(x)),
    **dict.fromkeys(["randint", "randint_like"], _from_zero),
    "smooth_l1_loss": _smooth_l1,
    "uniform_": lambda _, x, low=0, to=1: x.copy_(low + (to - low) * torch.rand_like(x)),
    "adaptive_avg_pool2d": _adaptive_avg_pool2d,
    "cdist": _cdist,
    "diff": _diff,
    "exponential_": lambda _, x, lambd=1: x.copy_(_exponential(x) / lambd),
    "gumbel_softmax": _gumbel_softmax,
    "H": lambda _, x: x.t(),
    "vdot": lambda _, a, b: (a * b).sum(),
    "fold": _fold,
    **dict.fromkeys(["dropout1d", "dropout2d", "dropout3d"], _channel_dropout),
    "embedding": _embedding,
    "rms_norm": _rms_norm,
    **dict.fromkeys(["gru", "lstm", "rnn_relu", "rnn_tanh"], _recurrent),
}
