"""Write docs/commands.md from the command line's own definitions: `write_commands.py [OUTPUT]`."""

import re
import sys
from pathlib import Path

from typer.main import get_command

from vllm_kiln.cli.main import application

PAGE = Path(__file__).parent.parent / "docs/commands.md"
VALUES = {"str": "TEXT", "int": "N"}
HEAD = """\
# Commands and options

<!-- Written by scripts/write_commands.py from the command line's definitions. Edit those. -->

`vllm-kiln COMMAND --help` prints the same facts. In a clone, `uvx nox -s COMMAND -- OPTIONS` does what
`vllm-kiln COMMAND OPTIONS` does. [Formats](formats.md) has the exit codes and the JSON.
"""


def _remarks(brackets: re.Match[str]) -> str:
    """The default and whether it is required, without the range of a number."""
    kept = (remark for remark in brackets[1].split("; ") if remark.startswith(("default", "required")))
    return " ".join(f"{remark[0].upper()}{remark[1:]}." for remark in kept)


def row(parameter, context) -> str:
    spelling, meaning = parameter.get_help_record(context)
    spelling = re.sub(r"<(?:list\[)?(\w+)\]?( range)?>", lambda kind: VALUES.get(kind[1], kind[1].upper()), spelling)
    if parameter.param_type_name == "argument":
        spelling = parameter.name.upper()
    meaning = re.sub(r"\[([^]]*)\]$", _remarks, meaning)
    return "| `{}` | {} |".format(spelling.replace("|", r"\|"), " ".join(meaning.split()))


def section(name: str, command) -> str:
    context = command.context_class(command)
    rows = (row(parameter, context) for parameter in command.params if parameter.name != "help")
    return "\n".join([f"## `{name}`", "", command.help, "", "| Argument or option | Meaning |", "|---|---|", *rows, ""])


def page() -> str:
    commands = dict(get_command(application()).commands)
    plan = commands.pop("plan")
    sections = {name: section(name, command) for name, command in commands.items()}
    sections["plan"] = f"## `plan`\n\n{plan.help} It takes the options of [`build`](#build).\n"
    return "\n".join([HEAD, *(sections[name] for name in sorted(sections))])


if __name__ == "__main__":
    Path(sys.argv[1] if sys.argv[1:] else PAGE).write_text(page(), encoding="utf-8")
