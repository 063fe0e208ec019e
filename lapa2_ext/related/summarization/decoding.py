"""From sources that fit the window to summaries, in the stock `generate()`."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import LogitsProcessor

from lapa2_ext.related.summarization.summarizer import Ids, Summarizer


class _Ending(LogitsProcessor):  # type: ignore[misc]
    """Bars the end token before each row's `least` tokens, and forces it at its `most`."""

    def __init__(self, summarizer: Summarizer, least: Sequence[int], most: Sequence[int]) -> None:
        self._end, self._opening = summarizer.end, len(summarizer.decoder_opening)
        self._bounds = torch.tensor([least, most], device=summarizer.model.device)

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        least, most = self._bounds.repeat_interleave(len(ids) // self._bounds.shape[1], dim=1)
        count = ids.shape[1] - self._opening
        end = scores[:, self._end].masked_fill(count < least, -torch.inf)
        scores = scores.masked_fill((count >= most)[:, None], -torch.inf)
        scores[:, self._end] = end.masked_fill(count >= most, 0)
        return scores


def decode(
    summarizer: Summarizer,
    sources: Sequence[Ids],
    lengths: Sequence[int],
    most: Sequence[int],
    exact: bool,
    beams: int,
) -> list[Ids]:
    """The model aims at `lengths`, and is stopped at `most`."""
    ending = _Ending(summarizer, lengths if exact else [1] * len(lengths), most)
    opening = summarizer.padded([summarizer.decoder_opening] * len(sources), 0)
    invisible = set(summarizer.tokenizer.all_special_ids) - {summarizer.end}
    with summarizer.aiming_at(lengths, sources):
        rows = summarizer.model.generate(
            **summarizer.inputs(sources),
            decoder_input_ids=opening,
            decoder_start_token_id=summarizer.decoder_opening[0],
            logits_processor=[ending],
            num_beams=beams,
            no_repeat_ngram_size=3,
            suppress_tokens=sorted(invisible),
            # The rest overrules what a checkpoint may ask for.
            max_length=opening.shape[1] + max(most) + 1,
            max_new_tokens=None,
            min_length=0,
            min_new_tokens=None,
            length_penalty=1.0,
            early_stopping=beams > 1,
            do_sample=False,
            num_return_sequences=1,
            forced_bos_token_id=None,
            eos_token_id=summarizer.end,
            cache_implementation=None,
            return_dict_in_generate=False,
        )
    new = rows[:, opening.shape[1] :].tolist()
    return [[*itertools.takewhile(summarizer.end.__ne__, row)] for row in new]
