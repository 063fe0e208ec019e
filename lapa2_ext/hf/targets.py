"""From the arguments of `steer` and of one `generate()` call to the boosts of each row."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lapa2_ext.control import values
from lapa2_ext.control.boosts import Boost
from lapa2_ext.control.values import PerRow
from lapa2_ext.hf import models
from lapa2_ext.hf.chat import Template
from lapa2_ext.hf.tokens import DecodedRow


@dataclass(frozen=True)
class Prompts:
    """What a `generate()` call starts from."""

    ids: Tensor | None  # [rows, width]: the last slots of `real`, or all of them
    real: Tensor  # bool [rows, slots]: False on padding

    @classmethod
    def of(cls, model: Any, options: dict[str, Any]) -> "Prompts":
        ids = options.get("inputs")
        ids = options.get("input_ids") if ids is None else ids
        embeds, mask = options.get("inputs_embeds"), options.get("attention_mask")
        given = ids if embeds is None else embeds
        if not isinstance(given, Tensor) or given.dim() < 2:
            raise ValueError("steering needs input_ids of shape [rows, tokens], or inputs_embeds")
        if mask is None:
            mask = torch.ones(given.shape[:2], device=given.device)
            pad, eos = (
                models.token_list(models.generation_setting(model, options, name))
                for name in ("pad_token_id", "eos_token_id")
            )
            if ids is not None and pad and pad[0] not in eos:
                mask = ids != pad[0]  # as generate() infers it
        if mask.dim() != 2:
            raise ValueError(
                f"steering needs a 2D attention_mask to count tokens, not a {mask.dim()}D one"
            )
        if len(mask) != len(given) or mask.shape[1] < given.shape[1]:
            raise ValueError(
                f"attention_mask has shape {list(mask.shape)}, "
                f"but the prompts have {list(given.shape[:2])}"
            )
        return cls(ids, mask.bool())

    def known_ids(self, row: int) -> list[int]:
        """The row's real tokens, less any that only the cache holds."""
        if self.ids is None or not self.ids.shape[1]:
            raise ValueError("a text cannot be found in inputs_embeds; pass span= instead")
        return self.ids[row][self.real[row, -self.ids.shape[1] :].to(self.ids.device)].tolist()

    def ids_at(self, row: int, positions: range, virtual: int) -> list[int]:
        """No tokens, if the positions are virtual, or only embeddings or a cache hold them."""
        if self.ids is None or not self.ids.shape[1]:
            return []
        ids = self.known_ids(row)
        first = positions.start - virtual - (int(self.real[row].sum()) - len(ids))
        return ids[first : first + len(positions)] if first >= 0 else []


@dataclass(frozen=True)
class Targets:
    """The checked arguments of `steer`. With neither prefix nor span, the target is implied."""

    tokenizer: Any
    prefix: PerRow[str | None] | None
    span: PerRow[range | None] | None
    alpha: PerRow[float | None]
    anchor: PerRow[bool]
    anchor_alpha: float | None

    def boosts(self, prompts: Prompts, virtual: int) -> list[list[Boost]]:
        """PEFT lays a row out as `virtual` tokens, padding, text."""
        count = len(prompts.real)
        rows = []
        for row, (alpha, anchor) in enumerate(
            zip(self.alpha.for_rows(count), self.anchor.for_rows(count), strict=True)
        ):
            target, prompt = (_shifted(s, virtual) for s in self._locate(prompts, row, virtual))
            rows.append([Boost(target, alpha)] if target else [])
            if (own := values.anchor_alpha(anchor, self.anchor_alpha, alpha)) is not None:
                if not prompt:
                    raise ValueError(
                        f"row {row} has no prompt after its span for the anchor to boost"
                    )
                rows[-1].append(Boost(prompt, own))
        return rows

    def _locate(
        self, prompts: Prompts, row: int, virtual: int
    ) -> tuple[range | None, range | None]:
        """The target and the anchor's span, counted from the first token of the row's text."""
        count, length = len(prompts.real), int(prompts.real[row].sum())
        target: range | None
        if self.span is not None:
            target = self.span.for_rows(count)[row]
            if target and target.stop > length:
                raise ValueError(
                    f"span ({target.start}, {target.stop}) runs past "
                    f"the {length} tokens of row {row}"
                )
        elif self.prefix is not None:
            prefix = self.prefix.for_rows(count)[row]
            target = None
            if prefix is not None:
                ids = prompts.known_ids(row)
                target = _shifted(DecodedRow(self.tokenizer, ids).find(prefix), length - len(ids))
                if target is None:
                    raise ValueError(
                        f"prefix {prefix!r} was not found in row {row}; the prompt must contain it"
                    )
        elif virtual:
            target = range(-virtual, 0)
        else:
            return self._locate_messages(prompts.known_ids(row), row, length)
        return target, range(target.stop if target else 0, length)

    def _locate_messages(
        self, ids: list[int], row: int, length: int
    ) -> tuple[range | None, range | None]:
        template, decoded = Template.of(self.tokenizer), DecodedRow(self.tokenizer, ids)
        system = template.system_characters(decoded)
        if system is None:
            raise ValueError(f"no system message was found in row {row}; pass prefix= or span=")
        text = decoded.text[system.start : system.stop]
        if template.is_default(text):
            warnings.warn(f"steering the chat template's default system message, {text!r}", None, 2)
        target, prompt = (
            _shifted(found and decoded.tokens_of(found.start, found.stop), length - len(ids))
            for found in (system, template.last_user_characters(decoded))
        )
        return target, prompt


def _shifted(span: range | None, by: int) -> range | None:
    return span and range(span.start + by, span.stop + by)
