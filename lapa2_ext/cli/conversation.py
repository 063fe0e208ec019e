"""The `Chat` of `lapa2 chat`, which reads its user's lines and commands from standard input."""

import contextlib
import re
import sys

from lapa2_ext.cli import inputs
from lapa2_ext.control.messages import SYSTEM_ROLES, Messages
from lapa2_ext.engine.chat import Chat
from lapa2_ext.engine.streamer import ReplyPrinter
from lapa2_ext.explanation.explain import explain_reply
from lapa2_ext.jobs.cells import number

_HELP = (
    "/why explains the last reply, /boost X sets the boost, /reset forgets the conversation, and "
    "/quit or Ctrl-D ends it. To send a line that starts with /, type // there."
)


class Conversation(Chat):
    def run(self) -> bool:
        """Whether it went well. At a terminal, the user has seen each error and gone on."""
        is_terminal, failed = sys.stdin.isatty(), False
        if is_terminal:
            with contextlib.suppress(ImportError):  # Windows has none, and needs none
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
        match line.split(maxsplit=1):
            case []:
                pass
            case ["/help"]:
                print(_HELP, file=sys.stderr)
            case ["/reset"]:
                self.messages = [x for x in self.messages if x["role"] in SYSTEM_ROLES]
                self.last = None
            case ["/why"]:
                self._explain()
            case ["/boost", *value]:
                if value:
                    self.settings["boost"] = number("the boost", value[0])
                print(f"the boost is {self.settings.get('boost', 1):g}", file=sys.stderr)
            case [word, *_] if re.fullmatch(r"/[\w?-]*", word):
                raise ValueError(f"{line} is no command. {_HELP}")
            case _:
                self._answer(line[1:] if line.startswith("//") else line)

    def _answer(self, text: str) -> None:
        try:
            reply = self.send(text, streamer=ReplyPrinter())
        except KeyboardInterrupt:
            print("stopped; this turn is forgotten", file=sys.stderr)
            return
        self._last_settings = {**self.settings}
        if reply.failed and self.settings.get("fallback"):
            print(f"no try passed {', '.join(reply.failed)}", file=sys.stderr)
        if reply.finish_reason == "length" and sys.stdin.isatty():
            print("the reply was cut off; --max-new-tokens sets the limit", file=sys.stderr)

    def _explain(self) -> None:
        if self.last is None:
            raise ValueError("there is no reply to explain yet")
        engine, steering = self._engine_for(self._last_settings)
        group = engine.prepare(self.last.prompt, steering)
        with contextlib.suppress(KeyboardInterrupt):
            print(explain_reply(engine, group, self.last))

    def _prompt_number(self, messages: Messages) -> int:
        """Each turn samples with random numbers of its own."""
        return sum(message["role"] == "assistant" for message in messages)
