"""`lapa2 chat`."""

import contextlib
import dataclasses
import re
import secrets
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from lapa2_ext.cli import flags, inputs

if TYPE_CHECKING:
    from lapa2_ext.control.messages import Messages
    from lapa2_ext.control.steering import Steering
    from lapa2_ext.engine.engine import Engine, RequestGroup

_HELP = (
    "/why explains the last reply, /boost X sets the boost, /reset forgets the conversation, and "
    "/quit or Ctrl-D ends it. To send a line that starts with /, type // there."
)


def chat(
    system: flags.System = None,
    span: flags.Span = None,
    boost: flags.Boost = 1.0,
    guidance: flags.Guidance = 0.0,
    never: flags.Never = None,
    examples: flags.Examples = None,
    heads: flags.Heads = None,
    prefill: flags.Prefill = False,
    floor: flags.Floor = None,
    alpha: flags.Alpha = None,
    bias: flags.Bias = None,
    model: Annotated[
        str, Option(help="A Hugging Face name or a folder.")
    ] = flags.DEFAULT_CHAT_MODEL,
    seed: Annotated[
        int | None, Option(min=0, max=2**63 - 1, help="Repeats a conversation.")
    ] = None,
    greedy: flags.Greedy = False,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    max_new_tokens: flags.MaxNewTokens = 256,
    device: flags.Device = "auto",
    dtype: flags.Precision = flags.DType.auto,
) -> None:
    """Talk to a model whose system message keeps its hold.

    Between turns, /why explains the last reply, /boost X sets the boost, /reset forgets the
    conversation, and /quit ends it. Ctrl-C drops the reply that is being written.
    """
    options = flags.sampling_options(greedy, 1, temperature=temperature, top_k=top_k, top_p=top_p)

    from transformers import DynamicCache

    from lapa2_ext.engine.engine import Engine
    from lapa2_ext.engine.printer import ReplyPrinter
    from lapa2_ext.hf import models, support
    from lapa2_ext.jobs.rows import steering_of_flags

    given: dict[str, Any] = {"system": system, "boost": boost, "guidance": guidance, "never": never}
    given["examples"] = inputs.examples_in(examples)
    steering = steering_of_flags(floor, alpha, bias, heads, prefill, span, **given)
    network, tokenizer = inputs.load_model(model, device, dtype, heads)
    if not tokenizer.chat_template:
        raise ValueError(f"model {model!r} has no chat template; try {flags.DEFAULT_CHAT_MODEL}")
    options |= {"max_new_tokens": max_new_tokens, "streamer": ReplyPrinter()}
    if support.obstacle(network) is None:  # any other model would read the whole chat again anyway
        options[models.CACHE] = DynamicCache(config=network.config)
    seed = secrets.randbits(32) if seed is None else seed
    if not _Conversation(Engine(network, tokenizer, options), steering, seed).run():
        raise typer.Exit(1)


@dataclasses.dataclass
class _Conversation:
    """The engine keeps its KV cache, and a reply is that of the whole transcript read afresh."""

    engine: "Engine"
    steering: "Steering"
    seed: int
    turns: "Messages" = dataclasses.field(default_factory=list)
    last: "tuple[RequestGroup, list[int]] | None" = None  # the last reply's request and tokens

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
                    inputs.report("error", error)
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
                self.turns, self.last = [], None
            case ["/why"]:
                self._explain()
            case ["/boost", *value]:
                if value:
                    self.steering = self.steering.replace(boost=number("the boost", value[0]))
                print(f"the boost is {self.steering.boost:g}", file=sys.stderr)
            case [word, *_] if re.fullmatch(r"/[\w?-]*", word):
                raise ValueError(f"{line} is no command. {_HELP}")
            case _:
                text = line[1:] if line.startswith("//") else line
                self._answer([*self.turns, {"role": "user", "content": text}])

    def _explain(self) -> None:
        from lapa2_ext.explanation.explain import explain_reply

        if self.last is None:
            raise ValueError("there is no reply to explain yet")
        with contextlib.suppress(KeyboardInterrupt):
            print(explain_reply(self.engine, *self.last))

    def _answer(self, turns: "Messages") -> None:
        from lapa2_ext.hf.call import ending_on_error

        group = self.engine.prepare(turns, self.steering, "the chat")
        try:
            with ending_on_error(self.engine.options["streamer"]):
                (reply,) = self.engine.run([group], len(turns) // 2, self.seed)
        except KeyboardInterrupt:
            print("stopped; this turn is forgotten", file=sys.stderr)
        else:
            self.turns = [*turns, {"role": "assistant", "content": reply.answer}]
            self.last = group, reply.token_ids
