"""The echo guard and `never` in a worker. A step with a guarded request waits for the device."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lapa2_ext.prompts.echo import OPENING_TOKENS, EchoGuard
from lapa2_ext.prompts.never import Ban, forbid
from lapa2_ext.prompts.vocabulary import vocabulary_of
from lapa2_ext.serving.payload import Payload


class Guards:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, state: Any) -> None:
        """`state` is vLLM's record of each slot's tokens."""
        self._vocabulary, self._state = vocabulary_of(tokenizer), state
        self._echoes: dict[int, EchoGuard] = {}
        self._bans: dict[int, tuple[Ban, int]] = {}  # with the tokens that the prompt has begun

    def set(self, slot: int, payload: Payload | None) -> bool:
        """Whether the slot's new request has a guard."""
        self._echoes.pop(slot, None)
        self._bans.pop(slot, None)
        if payload is not None and payload.echoes:
            self._echoes[slot] = EchoGuard(torch.tensor([payload.echoes], device="cpu"))
        if payload is not None and payload.never:
            self._bans[slot] = Ban(self._vocabulary, payload.never), payload.begun
        return slot in self._echoes or slot in self._bans

    def apply(self, logits: Tensor, context: Any) -> Tensor:
        """A request has a row of logits for its last token, and one for each draft after that."""
        if (self._echoes.keys() | self._bans.keys()).isdisjoint(context.idx_mapping_np.tolist()):
            return logits
        columns = context.expanded_idx_mapping, context.pos, context.expanded_local_pos
        fed = context.input_ids.tolist()
        for row, (slot, position, drafts) in enumerate(
            zip(*map(Tensor.tolist, columns), strict=True)
        ):
            if slot not in self._echoes and slot not in self._bans:
                continue
            ban, begun = self._bans.get(slot, (None, 0))
            reply, committed = int(self._state.prompt_len.np[slot]) - begun, position - drafts
            first = max(min(reply, committed) - OPENING_TOKENS, 0)
            ids = self._state.all_token_ids.gpu[slot, first:committed].tolist()
            ids += fed[row - drafts : row + 1]
            if guard := self._echoes.get(slot):
                last = torch.tensor([ids[-OPENING_TOKENS:]], device=logits.device)
                logits[row] = guard(last, logits[row, None])[0]
            if ban is not None:
                forbid(logits[row], ban.tokens_after(ids[reply - first :]))
        return logits
