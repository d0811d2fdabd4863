"""What a user asks for beside the wheel: vLLM's extras, and the requirements of `--with`."""

import re
from collections.abc import Iterable

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from vllm_kiln.base.errors import InputError, refusing, suggest_choices
from vllm_kiln.base.files import expand_user
from vllm_kiln.base.redaction import quote_login
from vllm_kiln.serve.installer import Installer
from vllm_kiln.serve.packages import name_of
from vllm_kiln.serve.wheel import WheelNeeds

_EXTRAS = re.compile(r"(?i)(vllm|.*\.whl(?:[?#][^\[]*)?)\s*\[([\w\s,.-]*)\]((?:\s*[=@].*)?)")
_PULL_REQUEST = re.compile(r"(?:git\+)?(https?://\S+?)/pull/(\d+)(?:/(?:files|commits|changes))?/?(?:[?#].*)?")
_NAMED = re.compile(r"([\w.-]+\s*(?:\[[\w\s,.-]*\])?)\s*@\s*(\S.*)")
_REMEDY = "Write it as for pip, such as 'soundfile>=0.13', git+URL@REF or a wheel's path, or give a pull request's URL."


def split_extras(wanted: str) -> tuple[str, tuple[str, ...]]:
    """Take the extras out of `vllm[audio]==X` or `NAME.whl[audio]`."""
    if not (match := _EXTRAS.fullmatch(wanted.strip())):
        return wanted, ()
    return match[1] + match[3].strip(), tuple(map(canonicalize_name, match[2].replace(",", " ").split()))


def require_extras(wheel: WheelNeeds, extras: Iterable[str]) -> None:
    for extra in extras:
        if extra not in wheel.extras:
            remedy = suggest_choices(extra, sorted(wheel.extras)) if wheel.extras else "Leave it out."
            raise InputError(f"{wheel.path.name} has no extra '{extra}'.", remedy)


def _make_url(place: str) -> str:
    if (pull := _PULL_REQUEST.fullmatch(place)) and "@refs/" not in place:
        place = f"git+{pull[1]}@refs/pull/{pull[2]}/head"
    if re.match(r"[a-z+]+://", place):
        return quote_login(place)
    if not (path := expand_user(place)).exists():
        raise InputError(f"--with names {place}, and there is no such file or folder.", _REMEDY)
    return path.resolve().as_uri()


def normalise_requirement(text: str) -> str:
    """Write one `--with` as a requirement or a bare URL, which is how uv reads it. A path becomes a URL."""
    text = text.strip()
    if not text or not text.isprintable() or text.startswith("-"):
        raise InputError(f"--with is {text!r}, which is not a requirement.", _REMEDY)
    if named := _NAMED.fullmatch(text):
        text = f"{named[1].strip()} @ {_make_url(named[2])}"
    elif "/" in text or text.endswith((".whl", ".tar.gz", ".zip")) or text in (".", ".."):
        return _make_url(text)
    with refusing(InvalidRequirement, f"--with is '{text}', which is not a requirement.", _REMEDY):
        return str(Requirement(text))


def parse_requirements(texts: Iterable[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Check each `--with`, and give vLLM's extras and the other requirements."""
    extras: list[str] = []
    requirements = []
    for text in texts:
        name, listed = split_extras(text)
        if name.lower() == "vllm":
            extras += listed
        else:
            requirements.append(normalise_requirement(text))
    return tuple(extras), tuple(requirements)


def pin_requirement(installer: Installer, text: str) -> Requirement:
    """Give a URL the name of its package, and replace a git ref by the commit that it has now."""
    if "://" in text:
        pinned = installer.resolve([text], "--no-strip-extras", failure=f"--with {text} cannot be fetched or read")
        text = pinned.strip() or text
    need = Requirement(text)
    if name_of(need) == "vllm":
        raise InputError(f"--with {text} is a vLLM.", "Give it in the wheel's place. For extras, write 'vllm[NAME]'.")
    return need


def is_clash(need: Requirement, other: Requirement) -> bool:
    """Say whether one of them names a version that the other rules out."""
    return any(
        not second.specifier.contains(clause.version, prereleases=True)
        for first, second in ((need, other), (other, need))
        for clause in first.specifier
        if clause.operator == "==" and "*" not in clause.version
    )
