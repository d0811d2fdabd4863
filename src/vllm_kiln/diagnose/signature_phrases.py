"""The phrases that signatures are written in: plain words, `*` for a gap and `<<regex>>` for the rest."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Self

from vllm_kiln.diagnose.logtext import Block

# What may stand between two words of a message that was wrapped and then had each line prefixed.
_PREFIXES = (
    r"\([^()\n]{1,60}pid=[^()\n]{1,60}\)",  # vLLM's and Ray's processes
    r"(?:error|warning|info|critical) \d\d-\d\d",  # vLLM's logger, whose time and [file:line] follow
    r"\[[^\[\]\n]{1,80}\]:?",
    r"\d{4}-\d\d-\d\dt?|\d\d:\d\d:\d\d[\d.,]*+(?:z|[+-][\d:]++)?",
    r"#\d++|\d++\.\d++",  # docker build
    r"[\w.-]{1,60}+ *+\|",  # docker compose
    r"[a-z]{3} ++\d++ [\d:]{8} \S++ \S+\]:",  # journalctl
    r"debug|std(?:out|err) [fp]|[>|]|\xe2\x94\x82",  # uv, Kubernetes, quoted mail and boxes
)
_BETWEEN = rf"(?i:\s++|{'|'.join(_PREFIXES)})"
_QUOTE = r"""(?:\\u201[89cd]|\\?['"`]|\xe2\x80[\x98\x99\x9c\x9d])"""
_TOKEN = re.compile(r"<<.*?>>(?!>)| ?\* ?| |[A-Za-z]+|.")
_VARIES = re.compile(r"""^<<|[*'"`]""")
_LOOKAROUND = re.compile(r"<<\(\?<?[!=]")


class Phrase:
    def __init__(self, text: str) -> None:
        self.text = " ".join(text.split())
        self._tokens: list[str] = _TOKEN.findall(self.text)
        # A word that touches a gap or a regex may be part of a longer one.
        padded = ["", *self._tokens, ""]
        self._whole = [
            token.isascii() and token.isalpha() and not (_is_joining(before, -1) or _is_joining(after, 0))
            for before, token, after in zip(padded, self._tokens, padded[2:], strict=False)
        ]
        self._words = {token.lower().encode() for token, whole in zip(self._tokens, self._whole, strict=True) if whole}
        literal = "".join(" " if _VARIES.search(token) else token for token in self._tokens)
        self._runs = [run for run in literal.encode().lower().split() if not run.isalpha()]
        # Most phrases are never looked for, so each is compiled when it first is.
        self._pattern = cache(self._compile)

    @classmethod
    def parse(cls, text: object) -> Self:
        if not isinstance(text, str):
            raise ValueError("write the phrase in quotes")
        phrase = cls(text)
        if ("<", "<") in pairwise(phrase._tokens):
            raise ValueError(f"'{text}' has a << with no >>")
        if not any(token.isalnum() for token in phrase._tokens):
            raise ValueError(f"'{text}' needs a plain word to look for")
        try:
            re.compile("".join(f"x(?:{token[2:-2]})" for token in phrase._tokens if token.startswith("<<")).encode())
        except (re.error, OverflowError) as error:
            raise ValueError(f"'{text}' holds a bad regular expression ({error})") from None
        return phrase

    def _compile(self, fold: bool) -> re.Pattern[bytes]:
        parts = []
        last = len(self._tokens) - 1
        for number, token in enumerate(self._tokens):
            if token.startswith("<<"):
                parts.append(f"(?i:{token[2:-2]})")
            elif "*" in token:
                parts.append("(?s:.{0,200}?)" if 0 < number < last else "")
            elif token == " ":
                # Tools pad their colons differently from one release to the next.
                parts.append(_BETWEEN + ("{0,16}" if self._tokens[number + 1] == ":" else "{1,16}"))
            elif token in "'\"`":
                parts.append(_QUOTE)
            else:
                word = re.escape(token.lower() if fold and token.isascii() else token)
                # The look-behind comes second, so that `re` can still scan for the word itself.
                parts.append(word + f"(?<![A-Za-z]{word})" * (self._whole[number] and number == 0))
                parts.append("(?![A-Za-z])" * (self._whole[number] and number == last))
        return re.compile("".join(parts).encode())

    def find(self, block: Block, start: int = 0, exact_case: bool = False) -> Iterator[re.Match[bytes]]:
        # One pass for the block's words spares nearly every phrase a pass of its own.
        if not self._words <= block.words or not all(run in block.vocabulary for run in self._runs):
            return iter(())
        return self._pattern(fold=not exact_case).finditer(block.searchable if exact_case else block.folded, start)

    def describe(self) -> str:
        def show(token: str) -> str:
            if not token.startswith("<<"):
                return token.replace("*", "...")
            if re.fullmatch(r"[\w |-]+", token[2:-2]):
                return f"({token[2:-2]})"
            return "" if _LOOKAROUND.match(token) else "..."

        return "".join(map(show, self._tokens)).strip()


def _is_joining(token: str, side: int) -> bool:
    return (token.startswith("<<") and not _LOOKAROUND.match(token)) or (token[side:][:1] == "*")
