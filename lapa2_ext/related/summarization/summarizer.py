"""An encoder-decoder with its tokenizer: its window, its special tokens and its LAAM note."""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lapa2_ext.hf import loading, models, support
from lapa2_ext.related.summarization import laam

Ids = list[int]

_NOTE, _FORMAT_VERSION = "laam", 1  # a key of config.json, so that it goes where the model goes
_USUAL_WINDOW, _NO_LIMIT = 512, 10**6


class Summarizer:
    """Sources and summaries come and go without special tokens."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model, self.tokenizer = models.without_compile(model), tokenizer
        config = models.base_of(self.model).config
        if not config.is_encoder_decoder or not self.model.can_generate():
            raise ValueError(
                f"{type(self.model).__name__} is not a summariser; load an encoder-decoder, "
                "such as T5 or BART, with AutoModelForSeq2SeqLM"
            )
        loading.require_usable(tokenizer)
        note = getattr(config, _NOTE, None)
        if note is not None and (version := note.get("format_version")) != _FORMAT_VERSION:
            raise ValueError(
                f"the model's LAAM settings have format version {version}, "
                f"but this release reads {_FORMAT_VERSION}; upgrade lapa2_ext"
            )
        self.is_biased = note is not None
        task = (getattr(config, "task_specific_params", None) or {}).get("summarization", {})
        self._prefix: str = (note or task).get("prefix", "")
        self.window: int = note["window"] if note else _window(config, tokenizer)
        self.end: int = tokenizer.eos_token_id
        self._before_source, self._after_source = self._around(
            tokenizer(self._prefix.rstrip()).input_ids
        )
        self.decoder_opening = self._decoder_opening()
        # For a source's own tokens.
        self.room = self.window - len(self._before_source) - len(self._after_source)
        positions = _positions(config, "decoder") or _NO_LIMIT
        self.longest_summary: int = positions - len(self.decoder_opening) - 1

    def write_note(self, **training: Any) -> None:
        note = {"format_version": _FORMAT_VERSION, "prefix": self._prefix, "window": self.window}
        setattr(self.model.config, _NOTE, note | {"training": training})

    def encode(self, text: str) -> Ids:
        """A special token's name in the text is text."""
        ids: Ids = self.tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        support.require_known(self.model, ids)
        return ids

    def decode(self, ids: Ids) -> str:
        plain = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(ids, **plain)).strip()

    def inputs(self, sources: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        rows = [[*self._before_source, *source, *self._after_source] for source in sources]
        return {
            "input_ids": self.padded(rows, self.tokenizer.pad_token_id or 0),
            "attention_mask": self.padded([[1] * len(row) for row in rows], 0),
        }

    def padded(self, rows: Sequence[Ids], value: int) -> Tensor:
        width = max(map(len, rows))
        filled = [row + [value] * (width - len(row)) for row in rows]
        return torch.tensor(filled, device=self.model.device)

    def aiming_at(
        self, lengths: Sequence[int], sources: Sequence[Sequence[int]]
    ) -> AbstractContextManager[None]:
        if not self.is_biased:
            return contextlib.nullcontext()
        return laam.length_aware(
            self.model,
            [len(self.decoder_opening) + length for length in lengths],
            [len(self._before_source) + len(source) + 1 for source in sources],
        )

    def _around(self, ids: Ids) -> tuple[Ids, Ids]:
        """What stands before an empty text and after it. mBART puts its language code last."""
        at = ids.index(self.end) if self.end in ids else len(ids)
        return ids[:at], ids[at:] or [self.end]

    def _decoder_opening(self) -> Ids:
        """The start token and any language code. With none named, it is the source's language."""
        settings, tokenizer = self.model.generation_config, self.tokenizer
        has_target = getattr(tokenizer, "tgt_lang", "") is not None
        empty = tokenizer(text_target="") if has_target else tokenizer("")
        before, after = self._around(empty.input_ids)
        if settings.forced_bos_token_id is not None:
            before = [settings.forced_bos_token_id]
        for start in (settings.decoder_start_token_id, *after[1:], settings.bos_token_id):
            if start is not None:
                return [start, *before]
        raise ValueError("the model's generation config names no decoder_start_token_id")


def _positions(config: Any, side: str) -> int | None:
    """Of the "encoder" or the "decoder"."""
    own = getattr(config, f"max_{side}_position_embeddings", None)
    return own or getattr(getattr(config, side, config), "max_position_embeddings", None)


def _window(config: Any, tokenizer: PreTrainedTokenizerBase) -> int:
    if hasattr(config, "max_encoder_position_embeddings"):  # LED, whose tokenizer may be BART's
        multiple = max(models.token_list(config.attention_window))  # it pads its input to that
        return int(config.max_encoder_position_embeddings // multiple * multiple)
    limits = (tokenizer.model_max_length, _positions(config, "encoder"))
    return int(min((x for x in limits if x and x < _NO_LIMIT), default=_USUAL_WINDOW))
