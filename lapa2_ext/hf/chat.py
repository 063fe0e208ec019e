"""Finding the messages of a chat among its token ids, by the markers of its template."""

import re
from dataclasses import dataclass
from typing import Any

import jinja2

from lapa2_ext.hf.tokens import DecodedRow

_SYSTEM, _USER = "LaPA2SystemText", "LaPA2UserText"


def render(tokenizer: Any, system: str | None, user: str) -> str:
    """The text of a chat of one turn, up to where the reply starts."""
    if not tokenizer.chat_template:
        raise ValueError("the tokenizer has no chat template, so no system message; use a prefix")
    messages = [{"role": "user", "content": user}]
    if system is not None:
        messages.insert(0, {"role": "system", "content": system})
    try:
        return str(
            tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        )
    except jinja2.TemplateError as error:
        raise ValueError(f"the chat template refuses a system message: {error}") from error


@dataclass(frozen=True)
class Template:
    """A chat reads: before_system, system message, before_user, user's message, after_user."""

    tokenizer: Any
    before_system: str
    before_user: str
    after_user: str

    @classmethod
    def of(cls, tokenizer: Any) -> "Template":
        match = re.fullmatch(
            f"(.*?){_SYSTEM}(.*?){_USER}(.*)", render(tokenizer, _SYSTEM, _USER), re.DOTALL
        )
        if match is None:
            raise ValueError("the chat template leaves out the system message; use a prefix")
        return cls(tokenizer, *match.groups())

    @property
    def user_opening(self) -> str:
        """The marker before a user's turn, without the one that closes the system message."""
        closing = self._first_marker(self.before_user)
        return self.before_user.strip().removeprefix(closing).strip() or closing

    def is_default(self, system: str) -> bool:
        """Whether the template inserts this system message by itself."""
        return render(self.tokenizer, None, _USER) == render(self.tokenizer, system, _USER)

    def system_characters(self, row: DecodedRow) -> range | None:
        """Where the system message's text lies in `row.text`."""
        opening = self.before_system.removeprefix(self.tokenizer.bos_token or "").strip()
        closing = self._first_marker(self.before_user)
        if not opening or not closing:
            raise ValueError(
                "the chat template merges the system message into the user's turn; "
                "pass its text as prefix="
            )
        at = row.text.find(opening)
        return self._up_to(closing, row, at + len(opening)) if at >= 0 else None

    def last_user_characters(self, row: DecodedRow) -> range | None:
        """Where the text of the user's last message lies in `row.text`."""
        opening = self.user_opening
        at = row.text.rfind(opening)
        if at < 0:
            return None
        return self._up_to(self._first_marker(self.after_user), row, at + len(opening))

    def _first_marker(self, markers: str) -> str:
        """The special token with which `markers` starts, or all of it if there is none."""
        markers = markers.strip()
        special = [token for token in self.tokenizer.get_added_vocab() if markers.startswith(token)]
        return max(special, key=len, default=markers)

    @staticmethod
    def _up_to(closing: str, row: DecodedRow, start: int) -> range | None:
        stop = row.text.find(closing, start) if closing else len(row.text)
        message = row.text[start:stop]
        if stop < 0 or not message.strip():
            return None
        return range(stop - len(message.lstrip()), start + len(message.rstrip()))
