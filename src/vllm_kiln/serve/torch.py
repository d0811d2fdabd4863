"""torch and the libraries that are compiled against it, from an index that has them for one CUDA."""

import re
from collections.abc import Mapping, Sequence

from vllm_kiln.base.errors import BuildError
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.redaction import quote_login
from vllm_kiln.serve.installer import Entry, Installer
from vllm_kiln.serve.pylock import list_hashes

# vLLM serves text and images without these, and with their builds for the CPU it serves sound and video too.
_OPTIONAL = ("torchaudio", "torchcodec")
FAMILY = ("torch", "torchvision", *_OPTIONAL)


def _find_build(installer: Installer, name: str, requirement: str, index: str) -> tuple[str, Entry] | None:
    places = [index]
    # PyTorch keeps its builds for the CPU beside those for each CUDA, and they load with any torch.
    if name in _OPTIONAL and (beside := re.sub(r"/cu\d+/?$", "/cpu", index)) != index:
        places.append(beside)
    for place in places:
        options = (f"--default-index={quote_login(place)}", f"--index={quote_login(place)}", "--no-build")
        if entries := installer.look_up([requirement], *options, failure=f"Asking {place} for {name} failed"):
            return place, entries[0]
    return None


def install_from_index(
    installer: Installer, wanted: Mapping[str, str], index: str, locked: Mapping[str, Entry], options: Sequence[str]
) -> dict[str, str | None]:
    """Install each requirement, and give its version, or None if it is left out. None of them comes from PyPI."""
    get_reporter().step(f"Installing torch from {index}")
    builds = {name: _find_build(installer, name, requirement, index) for name, requirement in wanted.items()}
    present = installer.read_packages()
    arguments: dict[str, list[str]] = {}
    for name, build in builds.items():
        if build:
            place, entry = build
            arguments.setdefault(place, []).append(f"{name}=={entry['version']}")
            # Two indexes can have different files under one version.
            if name in present and not list_hashes(locked.get(name, {})) & list_hashes(entry):
                arguments[place].append(f"--reinstall-package={name}")
        elif name in _OPTIONAL:
            get_reporter().warn(
                f"{index} has no {wanted[name]}, so it is left out, and models that read sound or video may not start. "
                f"PyPI's can refuse to load with this torch. To try it, pass --with {name}"
            )
        else:
            raise BuildError(
                f"{index} is not a package index, or has no {wanted[name]} for Python {installer.environment.version} "
                "on this machine.",
                "Check that address and its login, or name another with --torch-index.",
            )
    # Apart from the rest: such an index also has stale copies of common packages, which uv would prefer.
    for place, listed in arguments.items():
        alone = () if place == index else ("--no-deps",)
        failure = f"Installing torch from {place} failed"
        installer.install(*options, *alone, *listed, index=(f"--index={quote_login(place)}",), failure=failure)
    return {name: build[1]["version"] if build else None for name, build in builds.items()}
