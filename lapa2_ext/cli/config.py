"""`--config`: a settings file beside a command's flags, each of which beats it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

if TYPE_CHECKING:
    from lapa2_ext.control.steering import Steering

Flag = Annotated[
    Path | None,
    Option("--config", metavar="FILE", help="A settings file in TOML. A flag beats it."),
]

_SCHEDULE, _TEXT = ("floor", "alpha", "bias", "heads"), ("prefix", "system", "method", "prefixes")
_SAMPLING = ("temperature", "top_k", "top_p")
_RIVALS = {  # the flags that beat a setting, beside that of its own name
    **dict.fromkeys(("schedule", "alpha", "heads"), _SCHEDULE),
    **dict.fromkeys(("prefix", "system", "method"), _TEXT),
    **dict.fromkeys(_SAMPLING, ("greedy",)),
    "spans": ("span",),
    "do_sample": ("greedy", "samples", *_SAMPLING),
    "num_return_sequences": ("greedy", "samples"),
}


class Config:
    """What is left of the file. A command takes each setting out, and at last all the options."""

    def __init__(self, context: Context, path: Path | None) -> None:
        self.settings: dict[str, Any] = {}
        if path is None:
            return
        from lapa2_ext import settings_file

        sources = {name: context.get_parameter_source(name) for name in context.params}
        given = {name for name, source in sources.items() if source and source.name != "DEFAULT"}
        for name, value in settings_file.read(path).items():
            if given.isdisjoint((name, *_RIVALS.get(name, ()))):
                self.settings[name] = value

    def take(self, name: str, flag: Any) -> Any:
        value = self.settings.pop(name, flag)
        return Path(value) if name == "heads" and value is not None else value

    def take_steering(self, of_flags: "Steering") -> "Steering":
        """A prefix, a system message and a method must have been taken."""
        from lapa2_ext.control.steering import IN_JSON

        if "method" in self.settings:
            raise ValueError("this command takes no method, and the settings file has one")
        own = {name: self.settings.pop(name) for name in IN_JSON if name in self.settings}
        return of_flags.replace(**own)
