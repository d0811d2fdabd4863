"""Variables as a shell, a systemd unit and a Docker env file each read them."""

import re
import shlex
from enum import StrEnum

from vllm_kiln.base.errors import InputError
from vllm_kiln.host.variables import Variables

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Where some container runtimes mount the driver.
_MOUNTED_DRIVER = "/usr/local/nvidia/lib64"
_SYSTEMD_ESCAPES = str.maketrans({'"': r"\"", "\\": r"\\", "%": "%%"})


class Format(StrEnum):
    SHELL = "shell"
    SYSTEMD = "systemd"
    DOCKER = "docker"


def _render_exports(variables: Variables) -> list[str]:
    lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.values.items()]
    # An empty entry in a search path would mean the current folder.
    for name, folders in variables.paths.items():
        lines.append(f'export {name}={shlex.quote(":".join(folders))}"${{{name}:+:${name}}}"')
    return lines


def expand_values(variables: Variables, style: Format) -> dict[str, str]:
    """End the search paths in the system's usual folders, for readers that expand nothing."""
    driver = {"LD_LIBRARY_PATH": _MOUNTED_DRIVER} if style == Format.DOCKER else {}
    return variables.prepend_to({"PATH": _SYSTEM_PATH, **driver})


def render(variables: Variables, style: Format) -> str:
    if style == Format.SHELL:
        return "\n".join(_render_exports(variables))
    values = expand_values(variables, style)
    if broken := [name for name, value in values.items() if re.search(r"[\r\n]", value)]:
        raise InputError(f"{broken[0]} has a line break, which a {style} file cannot hold.", "Rename that folder.")
    lines = [f"{name}={value}" for name, value in values.items()]
    if style == Format.SYSTEMD:
        lines = ["[Service]", *(f'Environment="{line.translate(_SYSTEMD_ESCAPES)}"' for line in lines)]
    return "\n".join(lines)
