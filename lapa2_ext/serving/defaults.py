"""A settings file's part in every request, under either engine."""

import re
from collections.abc import Mapping
from typing import Any

from lapa2_ext.checks.check import checks_from
from lapa2_ext.control.messages import checked_messages, systems_of, text_of
from lapa2_ext.control.steering import IN_JSON, Steering
from lapa2_ext.serving import plugin, settings

# The request's field for each of the file's options that has one.
FIELDS = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "stop_strings": "stop"}
FIELDS |= {"num_return_sequences": "n"}
FIELDS |= {x: x for x in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed")}
_HANDLED = {*FIELDS, "do_sample", "model", "heads", "system", "batch_size"}


class Defaults:
    def __init__(self, file: Mapping[str, Any]) -> None:
        """With no settings at all, only a request that has a `lapa2` key is steered."""
        self._file, self._system = file, file.get("system")
        self._steering = {x: y for x, y in file.items() if x in IN_JSON and x != "system"}
        self._parsed = Steering.from_json(self._steering)
        self.options = {x: y for x, y in file.items() if x not in _HANDLED and x not in IN_JSON}

    def require_vllm_can_run(self) -> None:
        for name in (*self.options, *(self._steering.keys() - set(settings.VLLM_KEYS))):
            raise ValueError(f"vLLM cannot run the settings file's {name}")
        settings.parse(self._steering)

    def changes(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """What to change in a request that has set these fields. Its `lapa2` key becomes whole, or
        None if it is not to be steered."""
        given, messages = fields.get(plugin.NAME), fields.get("messages")
        client = settings.of_client({} if given is None else given)
        changes = {y: self._file[x] for x, y in FIELDS.items() if x in self._file}
        changes |= {"temperature": 0.0} if self._file.get("do_sample") is False else {}
        changes = {name: x for name, x in changes.items() if fields.get(name) is None}
        if not self._file.keys() - {"heads"}:
            return changes
        if messages is not None and self._system and not systems_of(checked_messages(messages)):
            changes["messages"] = messages = [
                {"role": "system", "content": self._system},
                *messages,
            ]
        own = {name: x for name, x in (given or {}).items() if x is not None}
        merged = self._for_prompt(messages, fields.get("prompt"))
        if own.keys() & {"alpha", "schedule"}:
            merged = {name: x for name, x in merged.items() if name not in ("alpha", "schedule")}
        merged |= own | self._with_the_files_checks(client, own)
        has_rule = merged.keys() & {"spans", "examples", "prefix"} or "method" in self.options
        if not (has_rule or systems_of(messages or "")):
            merged |= {"boost": 0}
        return changes | {plugin.NAME: merged}

    def shown(self, failed: list[str]) -> list[str]:
        """A client is not told which word the file's checks ban."""
        banning = {x.name for x in self._parsed.require if x.parsed.kind == "never"}
        return ["never" if name in banning else name for name in failed]

    def without_secrets(self, cause: str) -> str:
        """An error may quote the prompt, in which the file's texts stand."""
        has_texts = self._file.keys() & {"system", "examples", "prefix", "documents"}
        return re.sub(r"(?s); the nearest match is .*", "", cause) if has_texts else cause

    def _for_prompt(self, messages: Any, prompt: Any) -> dict[str, Any]:
        """A span of the file counts only where the request has its text."""
        own, texts = {**self._steering}, str(prompt)
        if messages is None:
            own.pop("examples", None)
        else:
            texts = "\0".join(map(text_of, [*checked_messages(messages), *self._parsed.examples]))
        spans = [x.to_json() for x in self._parsed.spans or () if (x.text or "") in texts]
        own.pop("spans", None)
        return own | ({"spans": spans} if spans or self._parsed.spans == () else {})

    def _with_the_files_checks(self, client: Steering, own: dict[str, Any]) -> dict[str, Any]:
        """A client adds to them, and cannot weaken them."""
        file = self._parsed
        kept: dict[str, Any] = {"never": [*file.never, *client.never]} if file.never else {}
        if not file.require:
            return kept
        if file.fallback is not None and own.get("fallback", file.fallback) != file.fallback:
            raise ValueError("the server has a fallback of its own, which a request cannot replace")
        checks = checks_from([*file.require, *client.require])
        return kept | {
            "require": [x.to_json() for x in checks],
            "tries": max(file.tries, own.get("tries", 1)),
        }
