"""The loss of a summariser under the length bias. Only the decoder's layers learn.

It is the mean token loss, plus the summed log loss of ending or going on at each step. Those few
decisions are what teaches the length, and in the mean alone they would be drowned out.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lapa2_ext.hf import loading
from lapa2_ext.related.summarization.balanced import Pair
from lapa2_ext.related.summarization.summarizer import Summarizer

_ENDING_WEIGHT = 0.5
_REMEMBERED_BYTES = 2 * 2**30  # of the encoder's states


class SummaryLearner(nn.Module):
    """There is no dropout, so a resumed run equals an unbroken one."""

    def __init__(self, summarizer: Summarizer, mixed_precision: bool | None) -> None:
        super().__init__()
        if mixed_precision is None:
            mixed_precision = loading.has_bfloat16(summarizer.model.device)
        self._summarizer, self._mixed_precision = summarizer, mixed_precision
        model = summarizer.model.eval().requires_grad_(False)
        model.get_decoder().requires_grad_(True)
        for table in (model.get_decoder().get_input_embeddings(), model.get_output_embeddings()):
            table.requires_grad_(False)
        self.weights = nn.ParameterList(x for x in model.parameters() if x.requires_grad)
        most = _REMEMBERED_BYTES // (4 * summarizer.window * model.config.hidden_size)
        self._states = functools.lru_cache(most)(self._encode)

    def forward(self, pairs: Sequence[Pair]) -> Tensor:
        """The losses, in the order of the summaries' lengths. Two halves need less padding."""
        pairs = sorted(pairs, key=lambda pair: len(pair.summary))
        halves = pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]
        with torch.autocast(self.weights[0].device.type, torch.bfloat16, self._mixed_precision):
            return torch.cat([self._losses(half) for half in halves if half])

    def _losses(self, pairs: Sequence[Pair]) -> Tensor:
        summarizer, (sources, summaries) = self._summarizer, zip(*pairs, strict=True)
        rows = [[*summarizer.decoder_opening, *ids, summarizer.end] for ids in summaries]
        states = nn.utils.rnn.pad_sequence([*map(self._states, sources)], batch_first=True)
        with summarizer.aiming_at([*map(len, summaries)], sources):
            logits = summarizer.model(
                encoder_outputs=(states,),
                attention_mask=summarizer.inputs(sources)["attention_mask"],
                decoder_input_ids=summarizer.padded(rows, summarizer.end)[:, :-1],
                use_cache=False,
            ).logits
        targets = summarizer.padded(rows, -1)[:, 1:]
        is_token = targets >= 0
        picked = torch.stack([targets.clamp(min=0), torch.full_like(targets, summarizer.end)], 2)
        wanted, ends = logits.log_softmax(2, torch.float32).gather(2, picked).unbind(2)
        goes_on = torch.log1p(-ends.exp() * (1 - 1e-6))
        ending = torch.where(targets == summarizer.end, ends, goes_on)
        each: Tensor = wanted / is_token.sum(1, keepdim=True) + _ENDING_WEIGHT * ending
        return -(each * is_token).sum(1)

    @torch.no_grad()
    def _encode(self, source: tuple[int, ...]) -> Tensor:
        output = self._summarizer.model.get_encoder()(**self._summarizer.inputs([source]))
        states: Tensor = output.last_hidden_state[0]
        return states
