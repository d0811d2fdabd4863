"""Git addresses, as people type them and as they copy them from a browser."""

import re
from urllib.parse import unquote

from vllm_kiln.base.redaction import find_login

VLLM_REPOSITORY = "https://github.com/vllm-project/vllm.git"
_URL_AND_REF = re.compile(r"(?:git\+)?(\w+://[^/]*/[^@]*|[\w.-]+@[\w.-]+:[^@]+)(?:@(.+))?")
_REPOSITORY = r"(?i:https?)://[^/]+/[^/@]+/[^/@]+"
_PULL_REQUEST = rf"({_REPOSITORY})/pull/0*([1-9]\d*)(?:\.diff|\.patch|/files|/commits|/changes|/checks)?"
# Each of a repository's pages, and the ref that it shows.
_PAGES = {
    rf"({_REPOSITORY})/(?:commit|pull/\d+/(?:commits|changes))/([0-9a-fA-F]+)": "{}",
    _PULL_REQUEST: "refs/pull/{}/head",
    rf"({_REPOSITORY})/(?:tree|commits|releases/tag)/(.+)": "{}",
}


def _match_page(pattern: str, text: str) -> tuple[str, str] | None:
    """Give the page's repository, with its login, and the pattern's second group."""
    login = find_login(text.partition("://")[2])
    page = re.split(r"[?#]", text.replace(f"://{login}", "://", 1))[0].rstrip("/")
    if not (match := re.fullmatch(pattern, page)):
        return None
    return match[1].replace("://", f"://{login}", 1).removesuffix(".git") + ".git", match[2]


def split_url(text: str) -> tuple[str, str] | None:
    """Split URL@REF, or the address of a pull request, a branch, a tag or a commit, into a repository and a ref."""
    for pattern, ref in _PAGES.items():
        if page := _match_page(pattern, text):
            return page[0], ref.format(unquote(page[1]))
    # A browser adds these to a repository's first page. Any other query may be a token.
    text = re.sub(r"(\?tab=[\w-]+(#[\w-]+)?|#readme)$", "", text)
    login = find_login(text.partition("://")[2])
    match = _URL_AND_REF.fullmatch(text.replace(f"://{login}", "://", 1))
    return (match[1].replace("://", f"://{login}", 1), match[2] or "HEAD") if match else None


def split_pull_request(text: str, repository: str = VLLM_REPOSITORY) -> tuple[str, int]:
    """Give the repository and the number of a pull request's URL, or of its number in `repository`."""
    if number := re.fullmatch(r"#?0*([1-9]\d*)", text.strip()):
        return repository, int(number[1])
    if page := _match_page(_PULL_REQUEST, text.strip()):
        return page[0], int(page[1])
    raise ValueError("it must be a pull request's number or URL")
