"""The manual against the product: its commands, options, names, files and links."""

import re
from dataclasses import fields

import check_manual
import pytest
import write_commands
from support import ROOT
from typer.main import get_command

import vllm_kiln
from vllm_kiln.cli.main import make_application

PAGES = {page: page.read_text() for page in check_manual.PAGES}
CHANGELOG = ROOT / "CHANGELOG.md"
OPTIONS = {
    name: {option for parameter in command.params for option in parameter.opts if option.startswith("--")}
    for name, command in get_command(make_application()).commands.items()
}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def list_code_lines(text):
    blocks = re.findall(r"^```(?:sh|console.*?)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    spans = re.findall(r"`([^`\n]+)`", text)
    return [line.partition(" #")[0] for line in "".join(blocks).splitlines() + spans]


def find_mistakes(text):
    for line in list_code_lines(text):
        if found := re.search(r"vllm-kiln ([a-z]+)([^|)]*)", line):
            if found[1] in OPTIONS:
                yield from set(re.findall(r"(?<= )--[\w-]+", found[2].partition(" -- ")[0])) - OPTIONS[found[1]]
            else:
                yield found[1]


def list_anchors(text):
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.+)", text)}


def list_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        yield (page.parent / path).resolve() if path else page, anchor


def list_transcripts_by_cost():
    """Part each page's quick commands into those that fetch a real release and those that fetch nothing."""
    for page, text in PAGES.items():
        parted = {}
        for command, shown in check_manual.list_transcripts(text):
            needs_release = bool(re.search(r"vllm==|vllm-kiln setup", command))
            parted.setdefault(needs_release, []).append((command, shown))
        for needs_release, transcripts in parted.items():
            yield pytest.param(transcripts, id=page.name, marks=[pytest.mark.release] if needs_release else [])


def test_a_wrong_command_or_option_is_noticed():
    text = "```sh\nvllm-kiln build --profile thor --fast  # --slow\n```\nThen `vllm-kiln serve`."
    assert list(find_mistakes(text)) == ["--fast", "serve"]


@each_page
def test_commands_exist(page):
    assert list(find_mistakes(PAGES[page])) == []


@each_page
def test_files_exist(page):
    paths = re.findall(r"(?<![\w/.~-])(?:scripts|tests|src|patches)/[\w/.-]*\w", PAGES[page])
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_architecture_names_files_that_exist():
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", PAGES[ROOT / "docs/architecture.md"])
    missing = [path for path in paths if not ((ROOT / "src/vllm_kiln" / path).exists() or (ROOT / path).exists())]
    assert paths
    assert missing == []


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in list_links(page):
        assert target.exists(), target
        assert not anchor or anchor in list_anchors(target.read_text()), f"{target}#{anchor}"


def test_the_readme_links_every_page():
    readme = ROOT / "README.md"
    assert PAGES.keys() - {target for target, _ in list_links(readme)} == {readme}


def test_every_page_that_a_message_names_exists():
    files = (file for file in (ROOT / "src").rglob("*") if file.suffix in (".py", ".toml"))
    named = {page for file in files for page in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", file.read_text())}
    assert "docs/profiles.md" in named
    assert [page for page in named if ROOT / page not in PAGES] == []


def test_every_public_name_and_field_of_a_request_is_documented():
    shown = set(re.findall(r"`(\w+)", PAGES[ROOT / "docs/api.md"]))
    assert {*vllm_kiln.__all__, *(field.name for field in fields(vllm_kiln.Request))} - shown == set()


def test_the_page_of_commands_is_current():
    assert write_commands.PAGE.read_text() == write_commands.make_page(), "Run scripts/write_commands.py"


@pytest.mark.parametrize(
    ("shown", "agrees"),
    [
        ("[  0:36] Gate 1 passed: 63 units\n...\nWheel: a.whl ...", True),
        ("[  0:36] Gate 1 passed: 64 units\n...", False),
        ("...\nWheel: a.whl (1 MB)\n[  0:36] Gate 1 passed: 63 units\n...", False),
        ("[  0:36] Gate 1 passed: 63 units\nWheel: a.whl (1 MB)", False),
    ],
)
def test_shown_output_may_differ_only_in_its_times_and_where_it_says_so(shown, agrees):
    printed = "[ 12:01] Gate 1 passed: 63 units\nPacking\n\nWheel:  a.whl (1 MB)\n"
    assert check_manual.is_as_shown(shown, printed) is agrees


@pytest.mark.parametrize("transcripts", list(list_transcripts_by_cost()))
def test_the_quick_commands_print_what_the_manual_shows(transcripts):
    assert list(check_manual.find_stale(transcripts)) == []
