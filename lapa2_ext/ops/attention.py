"""`biased_attention`, registered as torch.ops.lapa2_ext.biased_attention."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from lapa2_ext.ops import backends, lowering
from lapa2_ext.ops.inputs import FLOAT8, Inputs, check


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
    kv_start: Tensor | None = None,
    block_table: Tensor | None = None,
    query_start: Tensor | None = None,
    shared_prefix: int = 0,
    shared_rows: int | None = None,
    gain: Tensor | None = None,
    span_q: Tensor | None = None,
    span_q_mask: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Causal attention in which spans of keys get a bias on their logits.

        logit[j] = softcap(scale * q . k[j]) + the sum of bias[s] over the spans s that hold j
        out = the sum of softmax(logit)[j] * v[j] * the product of gain[s] over those spans

    Args:
        q: [rows, heads, queries, head_dim]. The queries are each row's last positions.
        k, v: [rows, kv_heads, keys, head_dim], with any strides but the last. They have q's dtype,
            or else float8_e4m3fn.
        spans: int32 [rows, n, 2], half-open ranges of keys.
        bias: float32 [rows, n], [rows, queries, n] or [rows, heads, queries, n].
        key_mask: bool [rows, keys], True where a key is visible. Other slots may hold NaN.
        kv_len: int32 [rows], on the device. The slots from there on may hold NaN.
        scale: 1 / sqrt(head_dim) by default.
        softcap: turns a logit x into softcap * tanh(x / softcap), before the bias.
        sinks: [heads]. One more logit for each head, which takes attention and has no value.
        return_share: also return the attention on each span, float32 [rows, heads, queries, n].
        backend: "cuda", "triton", "cpu" or "torch", which never fall back; or "auto", which warns
            if it must use PyTorch.
        kv_start: int32 [rows], on the device. Earlier keys are neither seen nor read.
        block_table: int32 [rows, blocks], for a paged cache. Then k and v are
            [pool, kv_heads, block_size, head_dim], and a block outside the pool holds no key.
        query_start: int32 [rows + 1], for rows with different numbers of queries. Then q is
            [1, heads, tokens, head_dim], and row r has the tokens from query_start[r] to the next.
        shared_prefix: a promise that the rows have the same first keys, values and key_mask, which
            the kernels then read once.
        shared_rows: limits that promise to each group of so many consecutive rows.
        gain: in any shape of `bias`. It multiplies a span's values, and leaves the softmax alone.
        span_q: like q. It takes the place of q for the spans' keys, in the same softmax.
        span_q_mask: bool [rows, n], True for the spans that `span_q` serves; by default all.
        k_scale, v_scale: what float8 keys and values are multiplied by, 1 by default. Each is a
            number, or a float32 tensor with one value or one for each KV head.

    Returns:
        [rows, heads, queries, head_dim] in q's dtype, with zeros for a query that sees no key.
    """
    x = Inputs(
        *(q, k, v, spans, bias, key_mask, kv_len, scale, softcap, sinks, return_share, backend),
        *(kv_start, block_table, query_start, shared_prefix, shared_rows),
        gain=gain,
        span_q=span_q,
        span_q_mask=span_q_mask,
        k_scale=_as_tensor(k_scale, q),
        v_scale=_as_tensor(v_scale, q),
    )
    out, share = call_op(x)
    return (out, share) if return_share else out


def _as_tensor(scale: Tensor | float | None, q: Tensor) -> Tensor | None:
    if scale is None or isinstance(scale, Tensor):
        return scale
    return q.new_full((), scale, dtype=torch.float32)


def call_op(x: Inputs) -> tuple[Tensor, Tensor]:
    """The output and the shares. Without `return_share`, the shares have no columns."""
    if is_watched(x):
        result: tuple[Tensor, Tensor] = OP(*x)
        return result
    check(x)
    return backends.choose(x)(x)


def is_watched(x: Inputs) -> bool:
    """Whether anything in torch wants to see the call as one op. If not, the dispatcher's two trips
    back into Python would take longer than attention over a small cache."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    if torch._C._are_functorch_transforms_active() or torch._C._is_tracing():
        return True
    if torch._C._autograd._profiler_enabled() or torch.autograd.forward_ad._current_level >= 0:
        return True
    records = torch.is_grad_enabled()
    return x.q.is_meta or any(
        type(part) is not Tensor or (records and part.requires_grad)
        for part in (x.q, x.k, x.v, x.bias, x.sinks, x.floors, x.gate_weights, x.gain, x.span_q)
        if part is not None
    )


def _checked(arguments: tuple[Any, ...]) -> Inputs:
    x = Inputs(*arguments)  # the dispatcher leaves out trailing defaults
    check(x)
    return x


def run_op(*arguments: Any) -> tuple[Tensor, Tensor]:
    x = _checked(arguments)
    return backends.choose(x)(x)


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    x = _checked(arguments)
    vectors = x.q.shape[:3]
    shares = x.spans.shape[1] if x.return_share else 0
    return x.q.new_empty(*vectors, x.v.shape[3]), x.q.new_empty(*vectors, shares, dtype=torch.float)


_DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks", "floors", "gate_weights", "gain", "span_q")


def _save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    fields = Inputs(*inputs)._asdict()
    ctx.tensors = [name for name, value in fields.items() if isinstance(value, Tensor)]
    ctx.save_for_backward(*map(fields.pop, ctx.tensors))
    ctx.scalars = fields


def _backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
    """Recomputes the PyTorch version, whichever backend ran forward."""
    x = Inputs(**dict(zip(ctx.tensors, ctx.saved_tensors, strict=True)), **ctx.scalars)
    primals = {name: value for name in _DIFFERENTIABLE if (value := getattr(x, name)) is not None}
    primals = {name: value for name, value in primals.items() if value.dtype != FLOAT8}
    with torch.enable_grad():
        pull_back = torch.func.vjp(lambda new: lowering.attend(x._replace(**new)), primals)[1]
    (gradients,) = pull_back(cotangents)
    return tuple(map(gradients.get, Inputs._fields))[: len(ctx.needs_input_grad)]


_library = torch.library.Library("lapa2_ext", "DEF")
_library.define(
    "biased_attention(Tensor q, Tensor k, Tensor v, Tensor spans, Tensor bias, "
    "Tensor? key_mask=None, Tensor? kv_len=None, float? scale=None, float? softcap=None, "
    'Tensor? sinks=None, bool return_share=False, str backend="auto", '
    "Tensor? kv_start=None, Tensor? block_table=None, Tensor? query_start=None, "
    "SymInt shared_prefix=0, SymInt? shared_rows=None, Tensor? floors=None, "
    "Tensor? gate_weights=None, Tensor? gate_inputs=None, Tensor? gate_gains=None, "
    "int? window=None, Tensor? gain=None, Tensor? span_q=None, Tensor? span_q_mask=None, "
    "Tensor? k_scale=None, Tensor? v_scale=None"
    ") -> (Tensor, Tensor)",
    tags=[torch.Tag.pt2_compliant_tag],
)
_library.impl("biased_attention", run_op, "CompositeExplicitAutograd")
OP = torch.ops.lapa2_ext.biased_attention.default
torch.library.register_fake(OP, _fake, lib=_library)
torch.library.register_autograd(OP, _backward, setup_context=_save, lib=_library)
