"""Write docs/troubleshooting.md from the built-in signatures: `write_troubleshooting.py [OUTPUT]`."""

import sys
import textwrap
from pathlib import Path

from vllm_kiln.diagnose.logfacts import LogFacts
from vllm_kiln.diagnose.remedies import blanks, filled
from vllm_kiln.diagnose.signatures import UNKNOWN, Signature, load_catalogue

PAGE = Path(__file__).parent.parent / "docs/troubleshooting.md"
HEAD = """\
# Troubleshooting

<!-- Written by scripts/write_troubleshooting.py from src/vllm_kiln/diagnose/catalogue/. Edit those. -->

Run [`vllm-kiln explain LOG`](explain.md), or search this page for the earliest error in your log.
The commands are written for the machine with the GPU, with vLLM's environment active; elsewhere, put a name from
`vllm-kiln profiles` in the place of `auto`. No remedy here has been tried on a GPU.
"""
BLANKS = blanks(LogFacts(), None)


def wrapped(text: str) -> str:
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)


def section(signature: Signature) -> str:
    phrases = dict.fromkeys(
        phrase.readable() + (f"   [near: {rule.near[0].readable()}, or the like]" if rule.near else "")
        for rule in signature.match
        for phrase in rule.any
    )
    causes = ", ".join(f"[{cause}](#{cause})" for cause in signature.follows)
    needs = (
        f" The log must also hold `{signature.elsewhere[0].readable()}`, or the like." if signature.elsewhere else ""
    )
    parts = [
        f"### {signature.id}",
        "\n".join(["```text", *phrases, "```"]),
        wrapped(signature.message + needs + (f" It can be a symptom of {causes}." if causes else "")),
        wrapped(f"**Remedy.** {filled(signature.remedy, BLANKS)}"),
    ]
    return "\n\n".join(parts) + "\n"


def group(signature: Signature) -> str:
    if signature.weak:
        return "Symptoms with several causes"
    return "Not the build" if signature.id.startswith("not-build-") else "The build and its environment"


def page() -> str:
    groups: dict[str, list[str]] = {}
    for signature in sorted(load_catalogue().signature, key=lambda signature: signature.weak):
        if signature.id not in UNKNOWN:
            groups.setdefault(group(signature), []).append(section(signature))
    return "\n".join([HEAD, *(part for title, sections in groups.items() for part in (f"## {title}\n", *sections))])


if __name__ == "__main__":
    Path(sys.argv[1] if sys.argv[1:] else PAGE).write_text(page(), encoding="utf-8")
