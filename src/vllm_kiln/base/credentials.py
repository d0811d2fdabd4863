"""Where a text holds tokens, keys and passwords outside a URL: known by their shape, or by the name before them."""

import re
from collections.abc import Iterator

# Hugging Face, GitHub, GitLab, NVIDIA, OpenAI and its like, PyPI, AWS, and JSON web tokens.
_SHAPE = re.compile(
    r"\b(?:(?:hf_(?:oauth_)?|api_org_|gh[pousr]_|sk-)[A-Za-z0-9]{30,}+"
    r"|(?:github_pat_|glpat-|nvapi-|sk-(?:proj|ant|or)-|pypi-Ag)[\w-]{20,}+"
    r"|A[KS]IA[A-Z0-9]{16}\b|(?<!-)eyJ[\w-]{10,}+\.eyJ[\w.-]++)"
)
# What stands before the password in curl's USER:PASSWORD.
_CURL_LOGIN = re.compile(
    r"""(\bcurl\b(?:\\\r?\n|.){0,400}?\s(?:-[A-Za-z]{0,8}u ?|--(?:proxy-)?user[ =])"""
    r"""\\?["']?[^\s:]*+:)(?!\$|//)[^\s"'\\]++"""
)
_QUOTE = r"""(?:\\{0,3}["'])"""
# The last word of a secret's name, and what parts the name from its value.
_NAME_END = re.compile(
    r"(?P<word>token|secret|passw(?:or)?d|passphrase|authorization|cookie|bearer"
    r"|api[ _-]?keys?|(?:access|secret|private|license|master|auth|account)[_-]?key|otlp\w{0,9}_headers)"
    rf"(?:(?P<assigns>{_QUOTE}\]? ?[:=] ?|=| ?[:=] ?(?=\[?b?{_QUOTE}))|(?P<labels> ?: ++| = )"
    rf"|(?P<lists>{_QUOTE},\s{{0,80}}+(?=b?{_QUOTE}))|(?P<space>[ \t]++(?:\\\r?\n\s*+)?))",
    re.IGNORECASE,
)
_NAME_START = re.compile(r"(?<![\w-])[\w-]*+\Z")
_MOST_NAME_LETTERS = 60
_NEXT_KEY = re.compile(rf" ++|,\s{{0,80}}+(?={_QUOTE})")
# A model's tokens are no secrets.
_OF_A_MODEL = re.compile(
    r"(?:^|[_-])(?:bos|eos|eot|pad|unk|sep|cls|mask|special|image|video|audio|start|end|stop|first|next|last|new|per)"
    r"[_-]?token$"
)
# Switches, variables, placeholders, options, and the words of a sentence that only mentions the name.
_NO_SECRET = re.compile(
    r"""(?:None|True|False|null|true|false|\$[A-Z_][A-Z0-9_]*|\d?>\S*|[-=|&#]{1,2}|--[a-z][a-z0-9=-]*|-[a-z]{1,3}"""
    r"|an?|and|or|of|to|is|in|if|it|for|from|the|that|with|when|was|must|token|option|argument)"
    r"""(?=[,;.:)\]}]*+(?![^\s"'`\\]))|\$[({]|[<{=]|\[\*+\]"""
)
_OPENING = re.compile(
    rf"(?:(?P<list>\[)(?=b?{_QUOTE})|b?(?P<quote>{_QUOTE}))?(?:(?i:bearer|basic|token|digest|negotiate) ++)?"
)
_LIST = re.compile(r"[^\]\r\n]++")
# The punctuation that ends it belongs to the sentence.
_WORD = re.compile(r"""(?:[,;.)\]}]*+[^\s"'`\\,;.)\]}])++""")


def _names_secret(name: str, ending: re.Match[str]) -> bool:
    if _OF_A_MODEL.search(name):
        return False
    if ending["space"]:
        return name.startswith("--") or name == "bearer"
    if ending["lists"]:
        return name.startswith(("--", "x-"))
    # On their own, these two are everyday words, and an option before a colon starts a usage error.
    return not ending["labels"] or not (name in ("token", "secret") or name.startswith("--"))


def _find_value(text: str, position: int) -> tuple[int, int, int] | None:
    """Find where the secret at `position` starts and ends, and where its closing quote ends."""
    opening = _OPENING.match(text, position)
    if not opening or _NO_SECRET.match(text, opening.end()):
        return None
    quote = opening["quote"] or ""
    pattern = re.compile(rf"(?:(?!{re.escape(quote)})\\?[^\r\n])++") if quote else _LIST if opening["list"] else _WORD
    value = pattern.match(text, opening.end())
    return (*value.span(), value.end() + len(quote)) if value else None


def _find_named(text: str) -> Iterator[tuple[int, int]]:
    done = 0
    for ending in _NAME_END.finditer(text):
        if ending.start() < done:
            continue
        before = _NAME_START.search(text[max(0, ending.start() - _MOST_NAME_LETTERS) : ending.start()])
        name = ((before[0] if before else "") + ending["word"]).lower()
        value = _find_value(text, ending.end()) if _names_secret(name, ending) else None
        while value:
            start, end, done = value
            yield start, end
            # vLLM's --api-key takes several keys.
            gap = _NEXT_KEY.match(text, done) if name in ("--api-key", "--api_key") else None
            value = gap and _find_value(text, gap.end())


def hide_credentials(text: str, mark: str) -> str:
    """Put `mark` in the place of each."""
    pieces = []
    done = 0
    for start, end in _find_named(text):
        pieces += [text[done:start], mark]
        done = end
    text = _CURL_LOGIN.sub(lambda login: login[1] + mark, "".join(pieces) + text[done:])
    return _SHAPE.sub(mark, text)
