"""Write docs/commands.md from the command line's own definitions: `write_commands.py [OUTPUT]`."""

import re
import sys
from pathlib import Path

from typer.main import get_command

from vllm_kiln.cli.main import make_application

PAGE = Path(__file__).parent.parent / "docs/commands.md"
VALUES = {"str": "TEXT", "int": "N"}
# Most commands take these, so the page describes them once.
SHARED = ("--cache-dir", "--json")
HEAD = """\
# Commands and options

<!-- Written by scripts/write_commands.py from the command line's definitions. Edit those. -->

`vllm-kiln COMMAND --help` prints the same facts. In a clone, `uvx nox -s COMMAND -- OPTIONS` does what
`vllm-kiln COMMAND OPTIONS` does. [Formats](formats.md) has the exit codes and the JSON. Most commands take these two:
"""


def describe_default(brackets: re.Match[str]) -> str:
    """Give the default and whether it is required, without the range of a number."""
    kept = (remark for remark in brackets[1].split("; ") if remark.startswith(("default", "required")))
    return " ".join(f"{remark[0].upper()}{remark[1:]}." for remark in kept)


def make_row(parameter, context) -> str:
    spelling, meaning = parameter.get_help_record(context)
    spelling = re.sub(r"<(?:list\[)?(\w+)\]?( range)?>", lambda kind: VALUES.get(kind[1], kind[1].upper()), spelling)
    if parameter.param_type_name == "argument":
        spelling = parameter.name.upper()
    meaning = re.sub(r"\[([^]]*)\]$", describe_default, meaning)
    return "| `{}` | {} |".format(spelling.replace("|", r"\|"), " ".join(meaning.split()))


def make_table(command, shared: bool) -> str:
    context = command.context_class(command)
    parameters = (parameter for parameter in command.params if (parameter.opts[0] in SHARED) == shared)
    rows = "".join(f"{make_row(parameter, context)}\n" for parameter in parameters if parameter.name != "help")
    return rows and f"\n| Argument or option | Meaning |\n|---|---|\n{rows}"


def make_section(name: str, command) -> str:
    if name == "plan":
        return f"## `plan`\n\n{command.help} It takes the options of [`build`](#build).\n"
    shared = " and ".join(f"`{parameter.opts[0]}`" for parameter in command.params if parameter.opts[0] in SHARED)
    note = f" It accepts {shared}." if shared else ""
    return f"## `{name}`\n\n{command.help}{note}\n{make_table(command, shared=False)}"


def make_page() -> str:
    commands = get_command(make_application()).commands
    sections = (make_section(name, commands[name]) for name in sorted(commands))
    return "\n".join([HEAD + make_table(commands["build"], shared=True), *sections])


if __name__ == "__main__":
    Path(sys.argv[1] if sys.argv[1:] else PAGE).write_text(make_page(), encoding="utf-8")
