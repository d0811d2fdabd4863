"""Which names of one C++ source could reach another that is compiled with it. Whatever is in doubt counts."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

_COMMENT_OR_TEXT = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|(?<!\w)'(?:\\.|[^'\\\n])+'""", re.DOTALL)
_DIRECTIVE = re.compile(r"(?m)^[ \t]*#[ \t]*(\w*)[ \t]*(\w*)(?:.*\\\r?\n)*.*")
_INCLUDE = re.compile(r'(?m)^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)')
_ROCM = r"(?:defined[ (]*)?(?:USE_ROCM|__HIP\w+)\b\)?"
_IF_ROCM = re.compile(rf"(?:ifdef|if|elif)\s+{_ROCM}\s*(?:&&[^|]*)?")
_IF_NOT_ROCM = re.compile(rf"(?:ifndef\s+|if\s+!\s*){_ROCM}\s*")
# A member, and a name of a library's own namespace, is not found among vLLM's.
_FOREIGN = re.compile(r"(?:\.|->)\s*\w+|\b(?:std|torch|c10|cub|cuda)(?:::\w+)+")
_NAME = re.compile(r"\b[^\W\d]\w*")
_TOKEN = re.compile(r"\w+|::|->|<<|[<>=!]=|\S")
_NOT_A_NAME = re.compile(r"__\w+__|alignas|const|decltype|enum|final|noexcept|sizeof|static_assert|struct|union")
_CLOSING = {"(": ")", "[": "]", "{": "}"}


@dataclass(frozen=True)
class ScannedFile:
    includes: tuple[str, ...]
    # Those that are still defined at its end.
    macros: frozenset[str]
    # At namespace scope. The namespaces themselves are not told apart.
    declared: frozenset[str]
    used_namespaces: frozenset[str]
    mentioned: frozenset[str]
    looked_up: frozenset[str]


def _drop_rocm(code: str) -> Iterator[str]:
    """Drop ROCm's branches, since they declare CUDA's own names, which every source mentions."""
    # For each open #if: whether this branch is dead, and whether all later ones are.
    branches: list[tuple[bool, bool]] = []
    for line in code.splitlines():
        directive = line.strip().removeprefix("#").strip() if line.lstrip().startswith("#") else ""
        if directive.startswith("if"):
            branches.append((bool(_IF_ROCM.fullmatch(directive)), bool(_IF_NOT_ROCM.fullmatch(directive))))
        elif directive.startswith("el") and branches:
            branches[-1] = (branches[-1][1] or bool(_IF_ROCM.fullmatch(directive)), branches[-1][1])
        elif directive.startswith("endif"):
            del branches[-1:]
        if not any(dead for dead, _ in branches):
            yield line


def _skip_to(closing: str, tokens: Iterator[str]) -> list[str]:
    """Skip to the closing bracket, and give the tokens that stand directly within the pair."""
    within: list[str] = []
    for token in tokens:
        if token == closing:
            return within
        within.append(token)
        if token in _CLOSING:
            _skip_to(_CLOSING[token], tokens)
    raise ValueError("The brackets do not match")


def _list_statements(code: str) -> Iterator[list[str]]:
    """List the statements at namespace scope, without what their brackets hold."""
    tokens = iter(_TOKEN.findall(code))
    words: list[str] = []
    for token in tokens:
        if token == "{" and ("namespace" in words or words == ["extern"]):
            words = []
            continue
        words.append(token)
        within = _skip_to(_CLOSING[token], tokens) if token in _CLOSING else []
        if token == "{" and "enum" in words and not {"class", "struct"} & {*words}:
            yield from ([name, ";"] for name in within)
        if token in "{};":
            yield words
            words = []


def _find_declared(statement: Sequence[str]) -> Iterator[str]:
    angles = 0
    in_value = False
    for before, word, after in zip(("", *statement), statement, statement[1:], strict=False):
        if word == "operator":
            yield word
            return
        angles += 0 if in_value else (word == "<") - (word == ">")
        in_value = not angles and (word == "=" or (in_value and word != ","))
        if angles or in_value or not word.isidentifier() or _NOT_A_NAME.fullmatch(word):
            continue
        specialised = after == "<" and before in ("struct", "class")
        macro_call = after == "(" and word.isupper()
        if specialised or (after in "(=;{[,:" and not macro_call and (before != "::" or statement[0] == "using")):
            yield word


def scan(text: str) -> ScannedFile:
    code = "\n".join(_drop_rocm(_COMMENT_OR_TEXT.sub(lambda found: found[0] if found[0][0] == '"' else " ", text)))
    includes = tuple(_INCLUDE.findall(code))
    code = _COMMENT_OR_TEXT.sub(" ", code)
    last = {name: verb for verb, name in _DIRECTIVE.findall(code) if verb in ("define", "undef")}
    mentioned = frozenset(_NAME.findall(code))
    try:
        statements = list(_list_statements(_DIRECTIVE.sub("", code)))
    except (ValueError, RecursionError):
        # The branches of an #if may each open a bracket.
        statements = [[name, ";"] for name in mentioned]
    opening = [words for words in statements if words[:2] == ["using", "namespace"]]
    return ScannedFile(
        includes=includes,
        macros=frozenset(name for name, verb in last.items() if verb == "define"),
        declared=frozenset(name for words in statements if words not in opening for name in _find_declared(words)),
        used_namespaces=frozenset("".join(words[2:-1]) for words in opening),
        mentioned=mentioned,
        # An operator is called without its name.
        looked_up=frozenset(("operator", *_NAME.findall(_FOREIGN.sub(" ", code)))),
    )


def _join(sets: Iterable[frozenset[str]]) -> frozenset[str]:
    return frozenset().union(*sets)


class IncludeTree:
    """This scans the files below one include folder, each once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._scanned: dict[Path, ScannedFile] = {}

    def find_closure(self, source: Path) -> dict[Path, ScannedFile]:
        """Find the source and the files of this tree that it includes, under any #if."""
        found: dict[Path, ScannedFile] = {}
        waiting = [source.resolve()]
        while waiting:
            if (path := waiting.pop()) in found:
                continue
            if path not in self._scanned:
                self._scanned[path] = scan(path.read_text(errors="replace"))
            found[path] = self._scanned[path]
            places = (folder / name for name in found[path].includes for folder in (path.parent, self._folder))
            waiting += (place.resolve() for place in places if place.is_file())
        return found


def find_leaks(one: dict[Path, ScannedFile], other: dict[Path, ScannedFile]) -> frozenset[str]:
    """Find what the first closure adds that could change the meaning of the second."""
    added = [one[path] for path in one.keys() - other.keys()]
    own = [other[path] for path in other.keys() - one.keys()]
    # A header that both include is read once, under the macros of whichever comes first.
    macros = _join(file.macros for file in added) & _join(file.mentioned for file in other.values())
    names = _join(file.declared for file in added) & _join(file.looked_up for file in own)
    opened = _join(file.used_namespaces for file in added) - _join(file.used_namespaces for file in other.values())
    return macros | names | opened
