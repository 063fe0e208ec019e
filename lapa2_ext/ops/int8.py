"""A matrix of 8-bit weights that stands in for a layer's own. csrc/kernels/cpu has its kernel.

Each output has one scale for every 32 inputs, as in llama.cpp's Q8_0. The tensor keeps the shape
and dtype of the original, so a model's code needs no change: products and lookups read the 8 bits,
and any other operation gets a dequantised copy.
"""

import warnings
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from lapa2_ext.ops import kernels

BLOCK = 32  # the inputs that share a scale, and the outputs of a panel
_VALUES = BLOCK * BLOCK  # a block's bytes, which its bfloat16 scales follow
_SLICE = 2**18  # weights are converted so many at a time, which stay in the cache

aten = torch.ops.aten


def packed(matrix: Tensor) -> Tensor:
    """From [outputs, inputs] to uint8 [panels, blocks, bytes], as `WeightBlock` in launch.h."""
    panels, count = (-(-size // BLOCK) for size in matrix.shape)
    blocks = matrix.new_empty(panels, count, _VALUES + 2 * BLOCK, dtype=torch.uint8)
    step = max(_SLICE // (count * _VALUES), 1)
    for own, part in zip(blocks.split(step), matrix.split(step * BLOCK), strict=True):
        padding = 0, -part.shape[1] % BLOCK, 0, -len(part) % BLOCK
        part = functional.pad(part.float(), padding).reshape(-1, BLOCK, count, BLOCK)
        # Rounded up, so that no value lies past 127.
        scales = (part.abs().amax(dim=3, keepdim=True).clamp(min=1e-30) / 126.5).bfloat16()
        values = (part / scales.float()).round_().to(torch.int8).contiguous()
        own_values, own_scales = _by_output(own)
        own_values.copy_(values.view(torch.int32))
        own_scales.copy_(scales)
    return blocks


def unpacked(blocks: Tensor, outputs: Tensor, inputs: int) -> Tensor:
    """float32 [..., inputs]: the weights of each of these outputs."""
    values, scales = (x[outputs // BLOCK, outputs % BLOCK] for x in _by_output(blocks))
    return (values.contiguous().view(torch.int8) * scales.float()).flatten(-2)[..., :inputs]


def _by_output(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the values, four to an int32, and of the scales: [panels, 32, blocks, 8 or 1]."""
    quads = blocks[..., :_VALUES].view(torch.int32).view(*blocks.shape[:2], -1, BLOCK)
    scales = blocks[..., None, _VALUES:].view(torch.bfloat16)
    return quads.permute(0, 3, 1, 2), scales.permute(0, 3, 1, 2)


def refuse(what: str) -> NoReturn:
    raise ValueError(f"a model with int8 weights cannot {what}; load it again in another dtype")


class Int8Weight(Tensor):
    blocks: Tensor
    outputs: int
    inputs: int
    is_transposed: bool  # it is [inputs, outputs], as in GPT-2

    @staticmethod
    def __new__(
        cls: "type[Int8Weight]",
        blocks: Tensor,
        shape: torch.Size,
        dtype: torch.dtype,
        is_transposed: bool,
    ) -> "Int8Weight":
        self: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=blocks.device)
        self.blocks, self.is_transposed = blocks, is_transposed
        self.outputs, self.inputs = reversed(shape) if is_transposed else shape
        return self  # type: ignore[no-any-return]

    @classmethod
    def of(cls, weight: Tensor, is_transposed: bool = False) -> "Int8Weight":
        matrix = weight.detach().t() if is_transposed else weight.detach()
        return cls(packed(matrix), weight.shape, weight.dtype, is_transposed)

    def dequantized(self) -> Tensor:
        matrix = self._matrix()
        return (matrix.t() if self.is_transposed else matrix).contiguous()

    def element_size(self) -> int:
        """For `get_memory_footprint`. The scales add a sixteenth."""
        return 1

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Int8Weight(shape={list(self.shape)}, dtype={self.dtype})"

    def _rows(self, outputs: Tensor) -> Tensor:
        return unpacked(self.blocks, outputs, self.inputs).to(self.dtype)

    def _matrix(self) -> Tensor:
        """[outputs, inputs], whether or not the weight is transposed."""
        return self._rows(torch.arange(self.outputs, device="cpu"))

    def _times(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if isinstance(reason := kernels.extension(), str):
            warnings.warn(f"int8 weights are slow, because {reason}", RuntimeWarning, 1)
        if isinstance(reason, str) or not x.numel():
            return functional.linear(x, self._matrix(), bias)
        bias = None if bias is None else bias.to(x.dtype)
        out: Tensor = _Product.apply(x.contiguous(), self.blocks, self.outputs, bias)
        return out

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            match args, kwargs or None:
                case (x, Int8Weight(is_transposed=False) as weight, bias), None if (
                    func is functional.linear
                ):
                    return weight._times(x, bias)
                case (bias, x, Int8Weight(is_transposed=True) as weight), None if (
                    func is torch.addmm and bias.dim() == 1
                ):
                    return weight._times(x, bias)
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, cls):
            if func is aten.embedding.default and not first.is_transposed:
                _require_rows(args[1], first.outputs)
                return first._rows(args[1])
            if func in (aten.detach.default, aten.clone.default, aten._to_copy.default):
                if (device := kwargs.get("device") or first.device).type != "cpu":
                    refuse(f"move to {device}")
                dtype = kwargs.get("dtype") or first.dtype
                return cls(first.blocks, first.shape, dtype, first.is_transposed)
            if func._schema.is_mutable:
                refuse("have its weights changed")
        args, kwargs = tree_map_only(cls, cls.dequantized, (args, kwargs))
        return func(*args, **kwargs)

    # `Module.to` and `torch.compile` take a subclass apart with these two.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["blocks"], (self.dtype, self.is_transposed)

    @classmethod
    def __tensor_unflatten__(
        cls, parts: dict[str, Tensor], others: Any, shape: torch.Size, strides: object
    ) -> "Int8Weight":
        return cls(parts["blocks"], shape, *others)


def _require_rows(ids: Tensor, count: int) -> None:
    """The last panel's padding would pass for rows."""
    torch._assert_async(((ids >= 0) & (ids < count)).all(), "a token is outside the vocabulary")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        return torch.ops.lapa2_kernels.int8_linear.default(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        refuse("be trained, nor train anything else")


def _fake(x: Tensor, blocks: Tensor, outputs: int, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], outputs)


if not isinstance(kernels.extension(), str):
    torch.library.register_fake("lapa2_kernels::int8_linear", _fake)
