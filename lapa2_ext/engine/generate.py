"""`generate`: from prompts to steered texts."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from lapa2_ext.control.messages import Messages
from lapa2_ext.control.methods import Method
from lapa2_ext.control.schedules import Schedule
from lapa2_ext.control.spans import Spans
from lapa2_ext.control.steering import Examples, Never, Require
from lapa2_ext.control.values import DEFAULT_TRIES
from lapa2_ext.engine.engine import Engine
from lapa2_ext.engine.result import Result
from lapa2_ext.hf.call import ending_on_error
from lapa2_ext.hf.head_files import HeadsFile
from lapa2_ext.hf.models import Model

_NO_SETTINGS = ("model", "tokenizer", "prompts", "seed", "generation_options")


def generate(
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    prompts: str | Messages | Iterable[str | Messages],
    *,
    spans: Spans = None,
    boost: float | Sequence[float] = 1.0,
    guidance: float | Sequence[float] = 0.0,
    never: Never = None,
    examples: Examples = None,
    require: Require = None,
    tries: int = DEFAULT_TRIES,
    fallback: str | Sequence[str | None] | None = None,
    heads: HeadsFile | None = None,
    prefix: str | Sequence[str | None] | None = None,
    system: str | Sequence[str | None] | None = None,
    method: Method | None = None,
    alpha: float | Sequence[float | None] | None = None,
    schedule: Schedule | None = None,
    anchor: bool | Sequence[bool] = False,
    anchor_alpha: float | None = None,
    prefill: bool | None = None,
    echo_guard: bool | None = None,
    chat: bool = False,
    reference_layout: bool = False,
    layers: Iterable[int] | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    **generation_options: Any,
) -> list[Result]:
    """Continue each prompt, with the attention kept on parts of it.

    `spans`, `boost`, `guidance`, `never`, `examples`, `require`, `fallback`, `prefix`, `system`,
    `alpha` and `anchor` also take one value for each prompt.

    Args:
        prompts: each is a text, or a chat as a list of messages.
        spans: the `Span`s or texts to boost; by default, the prefix or the system message.
        boost: multiplies every bias. 0 is off, and a negative one suppresses.
        guidance: also favour the tokens that the spans make likelier, by this much. Try 1.
        never: texts that may not appear in a reply, in any case.
        examples: turns that keep the rule, as a list of messages. They go after the system
            message, and are steered with it.
        require: checks that a reply must pass, each a description such as "words<40", a function
            of the reply or a `Check`. A reply that fails is mended, or tried again.
        tries: the most tries for one reply.
        fallback: the text of a reply that no try has made pass. By default that is the best try,
            and you get a warning. Either way its `failed` names the checks.
        heads: a file from `lapa2 calibrate`, to use in the place of the default.
        prefix: a text to put before the prompt.
        system: a system message. The prompt is then the user's turn of a chat.
        method: a prefix method such as `Air(...)`, in the place of `prefix` or `system`.
        alpha: use the paper's rule at this strength. 0 is off.
        schedule: the rule for the spans that have none, if there is no alpha.
        anchor: boost the prompt as well, or a chat's last user message.
        anchor_alpha: the anchor's strength, which turns it on; by default `alpha`, or else 0.5.
        prefill, echo_guard: replace these two arguments of every schedule.
        chat: make the prompt the user's turn, and each text prefix a system message.
        reference_layout: use the tokens and spans of the LaPA² authors' code.
        layers: the layers to bias, by number; by default, as the schedule has it.
        batch_size: prompts that run at a time; by default, as many as make 16 texts. There are
            never more than 16 texts for each of them.
        seed: makes sampling repeatable at any batch size. By default torch's generator gives one.
        generation_options: those of transformers' `generate()`, such as `num_return_sequences`.
            The defaults are 256 new tokens, and top-k 200 sampling unless the model's own
            settings sample. `tools`, `documents` and the variables that the chat template reads
            go to the template, as does all of `chat_template_kwargs`.

    Returns:
        One result for each sample, in the order of the prompts.
    """
    keywords = {name: x for name, x in locals().items() if name not in _NO_SETTINGS}
    with ending_on_error(generation_options.get("streamer")):
        listed = listed_prompts(prompts)
        engine, steerings = Engine.for_call(
            model, tokenizer, len(listed), keywords | generation_options
        )
        return engine.run_all(listed, steerings, seed)


def listed_prompts(prompts: Any) -> list[Any]:
    """One text or one chat stands for a list of it."""
    listed = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    return [listed] if listed and isinstance(listed[0], Mapping) else listed
