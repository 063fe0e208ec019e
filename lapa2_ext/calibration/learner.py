"""The loss of calibration: say what the rule demands, and otherwise what the plain model would."""

import difflib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from lapa2_ext.calibration.examples import MATERIAL, Example, Teacher, plain_chat
from lapa2_ext.control.heads import Heads, Role
from lapa2_ext.control.messages import Messages
from lapa2_ext.control.steering import Steering
from lapa2_ext.engine import forced
from lapa2_ext.engine.generate import generate
from lapa2_ext.hf import models, origins, soft, support
from lapa2_ext.hf.head_files import save_heads
from lapa2_ext.hf.models import Model
from lapa2_ext.prompts.requests import RequestBuilder
from lapa2_ext.training.checkpoint import digest
from lapa2_ext.training.loop import Settings
from lapa2_ext.training.run import TrainingRun

_GROUPS = 2  # of examples in a step, unless there are more processes
_STEPS, _SLOW_STEPS = 150, 40  # the aim is half an hour for a 360M model on two cores
_ANSWER_TOKENS = 48
_LEARNING_RATE = 0.12
_ADAM = {"betas": (0.8, 0.98), "weight_decay": 0.1}

_VALUE_SCALE = 0.22  # a head has many weights on the value, so each learns more slowly
# The weight of the divergence from the plain model. That is the KL in both directions: from the
# plain model alone, it would hardly mind a new token such as a forbidden name.
_KL_WEIGHT = 0.5
# The weight of a wish to end early. The divergence hardly feels it, but between two sentences,
# where many tokens share the probability, a little is enough to end a greedy reply.
_EOS_PENALTY = 8.0
_MOST_DEMANDED = 5  # the weight of all the tokens that a rule changed in one reply
_FIRST_DEMANDED = 3.0  # of the first, which decides whether the others are reached
_TOLERANCE = 0.07  # generalized cross-entropy's q: a token out of reach teaches little


class HeadLearner(nn.Module):
    """Maps groups of examples to their losses. A group is one pass, so its lengths should agree."""

    def __init__(self, model: Model, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__()
        support.require_steerable(model)
        if reason := support.unsupported_reason(model):
            raise ValueError(f"the heads cannot be calibrated, because {reason}")
        config, (_, values) = models.text_config(model), soft.keys_and_values(model, [0])
        size, *others = {layer.shape[2] for layer in values}
        if others:
            raise ValueError("the heads cannot be calibrated, because their sizes differ by layer")
        shape = (config.num_hidden_layers, config.num_attention_heads, len(Role))
        self.on_values = nn.Parameter(torch.zeros(*shape, size, device=model.device))
        self.constants = nn.Parameter(torch.zeros(*shape, 2, device=model.device))
        self._model = lambda: model  # so that it is no submodule
        self._tokenizer, self._origin = tokenizer, origins.origin_of(model)
        self._end = _end_of_turn(model, tokenizer)

    def heads(self) -> Heads:
        return Heads(self._origin, torch.cat([self.on_values * _VALUE_SCALE, self.constants], 3))

    def forward(self, groups: Sequence[Sequence[Example]]) -> Tensor:
        return torch.stack([self._loss(examples) / len(examples) for examples in groups])

    def _loss(self, examples: Sequence[Example]) -> Tensor:
        replies, demands = zip(*map(self._demands, examples), strict=True)
        log_p = self._log_p([x.messages for x in examples], replies, self.heads())
        with torch.no_grad():
            plain = self._log_p([plain_chat(x.messages[-1]["content"]) for x in examples], replies)
        tokens = torch.tensor([x for own in replies for x in own], device=log_p.device)
        demand = log_p.new_tensor([x for own in demands for x in own])
        misses = -(_TOLERANCE * log_p.gather(1, tokens[:, None])[:, 0]).expm1() / _TOLERANCE
        log_p, plain = log_p[demand == 0], plain[demand == 0]
        excess = log_p.exp() - plain.exp()
        drift, haste = (excess * (log_p - plain)).sum(), excess[:, self._end].relu().sum()
        return (misses * demand).sum() + _KL_WEIGHT * drift + _EOS_PENALTY * haste

    def _demands(self, example: Example) -> tuple[list[int], list[float]]:
        """The reply's tokens, and the weight of each: 0 where the rule changed nothing."""
        reply, plain = (
            self._tokenizer.encode(x, add_special_tokens=False)
            for x in (example.reply, example.plain)
        )
        reply += self._end
        plain += self._end * (not example.ends)  # then the plain model decides how it goes on
        weights = [1.0] * len(reply)
        matcher = difflib.SequenceMatcher(None, plain, reply, autojunk=False)
        for was, now, size in matcher.get_matching_blocks()[:-1]:
            weights[now : now + size] = [0.0] * size
            weights[now] = 0.5 if was or now else 0.0  # here the reply returns to the answer
        first = next((i for i, weight in enumerate(weights) if weight), None)
        scale = _MOST_DEMANDED / max(sum(weights), _MOST_DEMANDED)
        return reply, [
            x * (_FIRST_DEMANDED if i == first else scale) for i, x in enumerate(weights)
        ]

    def _log_p(
        self, chats: Sequence[Messages], replies: Sequence[list[int]], heads: Heads | None = None
    ) -> Tensor:
        """[all the replies' tokens, vocabulary]. Without heads, there is no bias."""
        model, builder = self._model(), RequestBuilder(self._tokenizer)
        steering = Steering(boost=float(heads is not None), heads=heads)
        requests = [builder.from_prompt(chat, steering, "an example")[0] for chat in chats]
        logits = forced.without_cache(model, requests, replies, models.chosen_layers(model, None))
        return torch.cat(logits).float().log_softmax(dim=1)


def _end_of_turn(model: Model, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Of the model's end tokens, the one that its template puts after a reply."""
    chat = [*plain_chat("Hello.")[1:], {"role": "assistant", "content": "Welcome."}]
    after = tokenizer.apply_chat_template(chat, tokenize=False).rpartition("Welcome.")[2]
    ends = [*models.token_list(model.generation_config.eos_token_id), tokenizer.eos_token_id]
    written = [x for x in tokenizer.encode(after, add_special_tokens=False) if x in ends]
    return [x for x in (*written, *ends) if x is not None][:1]


def calibrate(
    run: TrainingRun, model: Model, tokenizer: PreTrainedTokenizerBase, steps: int | None, seed: int
) -> None:
    learner, questions = HeadLearner(model, tokenizer), MATERIAL["questions"]
    is_slow = model.device.type == "cpu" and model.dtype != torch.bfloat16
    steps = steps or (_SLOW_STEPS if is_slow else _STEPS)
    settings = Settings(steps, max(_GROUPS, run.accelerator.num_processes), _LEARNING_RATE, seed)

    run.say(f"asking the model {len(questions)} questions")
    options: dict[str, Any] = {
        "do_sample": False,
        "max_new_tokens": _ANSWER_TOKENS,
        "batch_size": 64,
    }
    results = generate(model, tokenizer, map(plain_chat, questions), boost=0, **options)
    answers = {x: said for x, y in zip(questions, results, strict=True) if (said := y.text.strip())}
    if not answers:
        raise ValueError("the model answers nothing, so no example can be made")
    groups = Teacher(answers, seed).groups(steps * settings.batch_size)
    model.requires_grad_(False)
    sources = {"model": digest(origins.origin_of(model).weights), "lessons": digest(MATERIAL)}
    run.train(learner, groups, settings, sources, **_ADAM)
    note = "; pass it as --heads, or heads= in Python"
    run.finish(lambda path: save_heads(path, learner.heads()), note)
