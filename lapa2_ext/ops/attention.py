"""`biased_attention`, registered as torch.ops.lapa2_ext.biased_attention."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from lapa2_ext.ops import backends, pytorch
from lapa2_ext.ops.inputs import Inputs, check


@overload
def biased_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_share: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def biased_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_share: Literal[False] = False, **options: Any
) -> Tensor: ...
def biased_attention(  # type: ignore[misc]  # the overloads abridge the options
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    spans: Tensor,
    bias: Tensor,
    key_mask: Tensor | None = None,
    kv_len: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_share: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Causal attention in which spans of keys get a bias on their logits.

        logit[j] = softcap(scale * q . k[j]) + the sum of bias[s] over the spans s that hold j

    Args:
        q: [rows, heads, queries, head_dim]. The queries are each row's last positions.
        k, v: [rows, kv_heads, keys, head_dim], with any strides but the last.
        spans: int32 [rows, n, 2], half-open ranges of keys.
        bias: float32 [rows, n], [rows, queries, n] or [rows, heads, queries, n].
        key_mask: bool [rows, keys], True where a key is visible. Other slots may hold NaN.
        kv_len: int32 [rows], on the device. The slots from there on may hold NaN.
        scale: 1 / sqrt(head_dim) by default.
        softcap: turns a logit x into softcap * tanh(x / softcap), before the bias.
        sinks: [heads]. One more logit for each head, which takes attention and has no value.
        return_share: also return the attention on each span, float32 [rows, heads, queries, n].
        backend: "cuda", "cpu" or "torch", which never fall back; or "auto", which warns if so.

    Returns:
        [rows, heads, queries, head_dim] in q's dtype, with zeros for a query that sees no key.
    """
    out, share = _op(
        q, k, v, spans, bias, key_mask, kv_len, scale, softcap, sinks, return_share, backend
    )
    return (out, share) if return_share else out


def _split(arguments: tuple[Any, ...]) -> tuple[Inputs, str]:
    """The checked inputs and the backend. The dispatcher leaves out trailing defaults."""
    count = len(Inputs._fields)
    x = Inputs(*arguments[:count])
    check(x)
    return x, arguments[count] if len(arguments) > count else "auto"


def _run(*arguments: Any) -> tuple[Tensor, Tensor]:
    x, backend = _split(arguments)
    return backends.choose(backend, x)(x)


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    x, _ = _split(arguments)
    vectors = x.q.shape[:3]
    shares = x.spans.shape[1] if x.return_share else 0
    return x.q.new_empty(*vectors, x.v.shape[3]), x.q.new_empty(*vectors, shares, dtype=torch.float)


_TENSORS = ("q", "k", "v", "spans", "bias", "key_mask", "kv_len", "sinks")
_DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")


def _save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    fields = _split(inputs)[0]._asdict()
    ctx.save_for_backward(*(fields.pop(name) for name in _TENSORS))
    ctx.scalars = fields


def _backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
    """Recomputes the PyTorch version, whichever backend ran forward."""
    x = Inputs(**dict(zip(_TENSORS, ctx.saved_tensors, strict=True)), **ctx.scalars)
    primals = {name: value for name in _DIFFERENTIABLE if (value := getattr(x, name)) is not None}
    with torch.enable_grad():
        pull_back = torch.func.vjp(lambda new: pytorch.attend(x._replace(**new)), primals)[1]
    (gradients,) = pull_back(cotangents)
    return tuple(gradients.get(name) for name in (*Inputs._fields, "backend"))[
        : len(ctx.needs_input_grad)
    ]


_library = torch.library.Library("lapa2_ext", "DEF")
_library.define(
    "biased_attention(Tensor q, Tensor k, Tensor v, Tensor spans, Tensor bias, "
    "Tensor? key_mask=None, Tensor? kv_len=None, float? scale=None, float? softcap=None, "
    'Tensor? sinks=None, bool return_share=False, str backend="auto") -> (Tensor, Tensor)',
    tags=[torch.Tag.pt2_compliant_tag],
)
_library.impl("biased_attention", _run, "CompositeExplicitAutograd")
_op = torch.ops.lapa2_ext.biased_attention.default
torch.library.register_fake(_op, _fake, lib=_library)
torch.library.register_autograd(_op, _backward, setup_context=_save, lib=_library)
