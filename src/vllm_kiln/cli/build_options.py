"""The options that commands share with `build`, made from the fields of a `Request`."""

from collections.abc import Callable, Collection, Mapping
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

from typer import Option

from vllm_kiln.gpus.profile import Profile
from vllm_kiln.host.gpu import find_target
from vllm_kiln.pipeline.options import Trait
from vllm_kiln.pipeline.request import OPTIONS, Request

Handler = Callable[..., None]


def _declare(name: str) -> Parameter:
    """Declare the option as text, since `Request` reads and checks the values."""
    option = OPTIONS[name]
    default = getattr(Request, name)
    kind = bool if default is False else list[str] | None if default == () else str | None
    note = " May be repeated." if default == () else f" Default: {default}" if default else ""
    declared = Option(*option.flags, metavar=option.metavar, help=option.help + note)
    unset = False if kind is bool else None
    return Parameter(name, Parameter.KEYWORD_ONLY, default=unset, annotation=Annotated[kind, declared])


def taking_build_options(trait: Trait = Trait.NONE, names: Collection[str] = OPTIONS) -> Callable[[Handler], Handler]:
    """Give a command those of the named options that have this trait. It gets their values in its `**options`."""

    def decorate(command: Handler) -> Handler:
        own = [parameter for parameter in signature(command).parameters.values() if parameter.name != "options"]
        added = [_declare(name) for name, option in OPTIONS.items() if trait in option.traits and name in names]
        vars(command)["__signature__"] = Signature([*own, *added])
        return command

    return decorate


def make_request(profile: str | Profile, options: Mapping[str, Any]) -> Request:
    return Request(find_target(profile), **{name: value for name, value in options.items() if value is not None})
