"""`lapa2 chat`."""

import contextlib
import dataclasses
import secrets
import sys
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from lapa2_ext.cli import common
from lapa2_ext.cli import steering_options as shared
from lapa2_ext.control import values

if TYPE_CHECKING:
    from lapa2_ext.control.messages import Messages
    from lapa2_ext.control.steering import Steering
    from lapa2_ext.engine.engine import Engine

_HELP = "/boost X sets the boost, /reset forgets the conversation, and /quit or Ctrl-D ends it."


def chat(
    system: Annotated[str | None, Option(help="The system message, which is boosted.")] = None,
    span: shared.SpanOption = None,
    boost: shared.BoostOption = 1.0,
    guidance: shared.GuidanceOption = 0.0,
    never: shared.NeverOption = None,
    heads: shared.HeadsOption = None,
    prefill: shared.PrefillOption = False,
    floor: shared.FloorOption = None,
    alpha: shared.AlphaOption = None,
    bias: shared.BiasOption = None,
    model: Annotated[
        str, Option(help="A Hugging Face name or a folder.")
    ] = common.DEFAULT_CHAT_MODEL,
    seed: Annotated[
        int | None, Option(min=0, max=2**63 - 1, help="Repeats a conversation.")
    ] = None,
    greedy: shared.GreedyOption = False,
    temperature: shared.TemperatureOption = None,
    top_k: shared.TopKOption = None,
    top_p: shared.TopPOption = None,
    max_new_tokens: shared.MaxNewTokensOption = 256,
    device: common.DeviceOption = "auto",
    dtype: common.DTypeOption = common.DType.auto,
) -> None:
    """Talk to a model whose system message keeps its hold.

    Between turns, /boost X sets the boost, /reset forgets the conversation, and /quit ends it.
    Ctrl-C drops the reply that is being written.
    """
    options = shared.sampling_options(greedy, 1, temperature=temperature, top_k=top_k, top_p=top_p)

    from transformers import DynamicCache, TextStreamer

    from lapa2_ext.control.spans import row_of_spans
    from lapa2_ext.control.steering import Steering
    from lapa2_ext.engine.engine import Engine
    from lapa2_ext.hf import models, support
    from lapa2_ext.jobs.schedule_flags import ScheduleFlags

    steering = Steering(
        (values.text("--system", system),),
        spans=row_of_spans(span or None),
        rule_schedule=ScheduleFlags(floor, alpha, bias, None, prefill, heads).schedules()[1],
        guidance=values.not_negative("--guidance", guidance),
        boost=values.number("--boost", boost),
        never=values.never("--never", never),
    )
    network, tokenizer = common.load_model(model, device, dtype)
    if not tokenizer.chat_template:
        raise ValueError(f"model {model!r} has no chat template; try {common.DEFAULT_CHAT_MODEL}")
    streamer = TextStreamer(tokenizer, skip_prompt=True, **shared.PLAIN_TEXT)
    options |= {"max_new_tokens": max_new_tokens, "streamer": streamer}
    if support.obstacle(network) is None:  # any other model would read the whole chat again anyway
        options[models.CACHE] = DynamicCache(config=network.config)
    seed = secrets.randbits(32) if seed is None else seed
    if not _Conversation(Engine(network, tokenizer, options, heads=heads), steering, seed).run():
        raise typer.Exit(1)


@dataclasses.dataclass
class _Conversation:
    """The engine keeps its KV cache, and a reply is that of the whole transcript read afresh."""

    engine: "Engine"
    steering: "Steering"
    seed: int
    turns: "Messages" = dataclasses.field(default_factory=list)

    def run(self) -> bool:
        """Whether it went well. At a terminal, the user has seen each error and gone on."""
        is_terminal, failed = sys.stdin.isatty(), False
        if is_terminal:
            import readline  # noqa: F401 (it gives `input` editing and a history)

            print(_HELP, file=sys.stderr)
        with contextlib.suppress(EOFError):
            while (line := input("> " * is_terminal).strip()) not in ("/quit", "/exit"):
                try:
                    self._take(line)
                except ValueError as error:
                    common.report("error", error)
                    failed = True
        return is_terminal or not failed

    def _take(self, line: str) -> None:
        from lapa2_ext.jobs.cells import number

        match line.split(maxsplit=1):
            case []:
                pass
            case ["/help"]:
                print(_HELP, file=sys.stderr)
            case ["/reset"]:
                self.turns.clear()
            case ["/boost", *value]:
                if value:
                    boost = values.number("the boost", number("the boost", value[0]))
                    self.steering = dataclasses.replace(self.steering, boost=boost)
                print(f"the boost is {self.steering.boost:g}", file=sys.stderr)
            case _:
                self._answer([*self.turns, {"role": "user", "content": line}])

    def _answer(self, turns: "Messages") -> None:
        group = self.engine.prepare(turns, self.steering, "the chat")
        try:
            (reply,) = self.engine.run([group], len(turns) // 2, self.seed)
        except KeyboardInterrupt:
            self.engine.options["streamer"].end()
            print("stopped; this turn is forgotten", file=sys.stderr)
        else:
            self.turns = [*turns, {"role": "assistant", "content": reply.text}]
