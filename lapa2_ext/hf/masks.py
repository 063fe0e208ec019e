"""Attention masks that are never built whole.

For a padded batch or a sliding window, transformers builds a mask of queries times keys. Ours gives
it a tensor that holds only the recipe. Our attention asks that for one block at a time, and a model
that computes with the mask itself gets the real one. On a GPU, a causal mask also says what it
is, so that the op can take its place.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from lapa2_ext.ops.mask_blocks import CausalMask, MaskBlocks, of_block, surveyed
from lapa2_ext.ops.prefill import BLOCK_ELEMENTS, GPU_BLOCK_ELEMENTS


class LazyMask(Tensor):
    blocks: MaskBlocks
    whole: Tensor | None = None  # once the model has used it, and perhaps changed it

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls.built, (args, kwargs or {}))
        return func(*args, **kwargs)

    def built(self) -> Tensor:
        if self.whole is None:
            self.whole = self.blocks.block(slice(None), slice(None)).contiguous()
        return self.whole


def mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Tensor] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> Tensor | None:
    """In the place of transformers' `sdpa_mask`."""
    if isinstance(q_offset, Tensor) and q_offset.dim() == 2:  # the engine's: one for each row
        mask_function, q_offset = _by_row(mask_function, q_offset[:, 0]), q_offset.new_zeros(())
    place = (q_offset, kv_offset, mask_function, attention_mask)
    is_step = q_length <= 2  # a token, and perhaps its span-masked query
    if is_step and isinstance(q_offset, Tensor):  # to decide on a skip, the host would read it
        options["allow_is_causal_skip"] = False
    shape, device = (batch_size, 1, q_length, kv_length), options.get("device", "cpu")
    is_for_op = _is_gpu(device) and _is_causal(mask_function, options.get("local_size"))
    is_small = is_step or (math.prod(shape) <= BLOCK_ELEMENTS and not is_for_op)
    if is_small or torch.compiler.is_compiling() or options.get("allow_is_bidirectional_skip"):
        small: Tensor | None = masking_utils.sdpa_mask(
            batch_size, q_length, kv_length, *place, **options
        )
        return small
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if options.get("allow_is_causal_skip", True) and masking_utils._ignore_causal_mask_sdpa(
        padding, q_length, kv_length, q_offset, kv_offset, options.get("local_size")
    ):
        return None
    offset = int(q_offset)  # a static cache's is a tensor, which it goes on to change

    def blocks(rows: slice, queries: slice) -> Tensor:
        r, i = range(batch_size)[rows], range(q_length)[queries]
        block: Tensor = masking_utils.sdpa_mask(
            *(len(r), len(i), kv_length, offset + i.start, kv_offset),
            lambda row, *others: mask_function(row + r.start, *others),
            None if attention_mask is None else attention_mask[rows],
            **options | {"allow_is_causal_skip": False},
        )
        return block

    lazy = Tensor._make_wrapper_subclass(LazyMask, shape, dtype=torch.bool, device=device)
    if is_for_op and math.prod(shape) <= GPU_BLOCK_ELEMENTS:  # built once, for all layers
        whole = blocks(slice(None), slice(None))
        lazy.blocks = of_block(lambda rows, queries: whole[rows, :, queries], whole)
    else:
        lazy.blocks = surveyed(blocks, batch_size, q_length)
    if is_for_op:
        real = None if padding is None else padding[:, kv_offset : kv_offset + kv_length].bool()
        lazy.blocks.causal = CausalMask(
            offset + q_length - kv_offset, real, options.get("local_size")
        )
    return lazy


def _is_gpu(device: torch.device | str) -> bool:
    return torch.device(device).type != "cpu"


def _is_causal(mask_function: Callable[..., Tensor], window: int | None) -> bool:
    """Whether it is that alone, or that within the sliding window."""
    if window is None or not inspect.isfunction(mask_function):
        return window is None and mask_function is masking_utils.causal_mask_function
    sliding = masking_utils.sliding_window_causal_mask_function(window)
    return _recipe(mask_function) == _recipe(sliding)


def _recipe(part: Any) -> object:
    """A function as its code and all that it closes over. A tensor equals nothing."""
    if inspect.isfunction(part):
        return part.__code__, [_recipe(cell.cell_contents) for cell in part.__closure__ or ()]
    if isinstance(part, tuple):
        return [*map(_recipe, part)]
    return part if isinstance(part, int) else object()


def _by_row(mask_function: Callable[..., Tensor], offsets: Tensor) -> Callable[..., Tensor]:
    return lambda row, head, query, key: mask_function(row, head, query + offsets[row], key)


def explicit_mask(*args: Any, **options: Any) -> Tensor | None:
    options["allow_is_causal_skip"] = False
    return mask(*args, **options)
