"""The one function that takes secrets out of a text. Findings, errors, progress and output all pass through it."""

import re
from urllib.parse import quote

from vllm_kiln.base.credentials import hide_credentials

HIDDEN = "***"
# pathlib leaves a URL one slash, and requests quotes one without its host.
_START = r"://|(?i:(?<=http)|(?<=https)):/|(?<=with url): (?=/)"
_URL = re.compile(rf'({_START})((?:(?!(?:https?|ssh|git|file)://)[^\s"<>])*)')
_HOST = r"(?:(?:[\w-]+\.)+[A-Za-z]{2,}|\d+(?:\.\d+){3}|localhost|\[[\w:.]+\])(?::\d+)?"
_END = r"(?![^/?#'),:;.])"
_ANY_HOST = rf"(?:{_HOST}|[\w.-]*(?::\d+)?)"
# Tried in turn. An @ also starts a git ref, so a login takes in a slash only if it has no sound reading without.
_LOGINS = tuple(
    re.compile(pattern)
    for pattern in (
        rf"((?:[^/]*@)?){_HOST}(?![^/?#])",
        rf"([^/].*?(?<!\.git)@){_HOST}/",
        rf"((?:[^/]*@)?){_ANY_HOST}(?:/|\W*$)",
        rf"([^/:]*:.*?@){_ANY_HOST}{_END}",
        r"((?:[^/]*@)?)",
    )
)
# A ref that follows it stays, since a lock needs it.
_QUERY = re.compile(r"(?:\?|#(?=[^=]*=))[^']*?(?=(?:@[^@=&']*)?(?:'|$))")
_PATH_TOKENS = re.compile(
    r"(?<=/t/)[^/@]+(?=/[^/])|(?<=/priv/)[^/]+(?=/)"
    r"|(?<=^dl\.cloudsmith\.io/)(?!(?:public|basic)/)[^/]+|(?<=\.fury\.io/)[^/]+(?=/[^/]+/)"
    # In an index's address, whatever is long and mixes letters with digits.
    r"|(?<=/)(?=[^/]*\d)(?=[^/]*[A-Za-z])(?:[\w=+%]{16,}|[\w=+%-]{30,})(?=/(?:.*/)?\+?simple\b)"
)
# What is left of a URL that lacks its scheme, or of which only the file's name is quoted.
_BARE = re.compile(
    rf"(?<![^\s'\"=(])[\w.%-]{{1,256}}:[^\s@/]{{1,256}}(?<!\.git)@(?={_HOST})"
    r"|(?:(?<=\.whl)|(?<=\.gz)|(?<=\.git))\?[\w-]+=[^\s']*"
)


def find_login(address: str) -> str:
    """Find the `USER:PASSWORD@` that starts what follows a URL's scheme, if there is one."""
    return next(match[1] for pattern in _LOGINS if (match := pattern.match(address)))


def _redact_url(url: re.Match[str]) -> str:
    start, address = url.groups()
    address = _QUERY.sub("", address.removeprefix(find_login(address)))
    is_file = start == "://" and address.startswith("/")
    return start + (address if is_file else _PATH_TOKENS.sub(HIDDEN, address))


def redact(text: str) -> str:
    """Remove the user, password and query of any URL, and hide the tokens and keys in its path or anywhere else."""
    text = _URL.sub(_redact_url, text) if "/" in text else text
    text = _BARE.sub("", text) if "@" in text or "?" in text else text
    return hide_credentials(text, HIDDEN)


def make_presentable(text: str) -> str:
    """Remove the secrets, and any surrogate from a file name, which JSON cannot carry."""
    return redact(text).encode(errors="replace").decode()


def quote_login(url: str) -> str:
    """Quote the login, since a tool would take part of a password with / or @ for the host, and print it as that."""
    scheme, separator, address = url.partition("://")
    if not (login := find_login(address)):
        return url
    return scheme + separator + quote(login[:-1], safe=":%", errors="replace") + address[len(login) - 1 :]
