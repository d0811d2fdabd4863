"""`explain`. The labels in tests/logs are model-labelled."""

import gzip
import io
import json
import subprocess
import textwrap
import tomllib
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import KILN, ROOT, kiln, write_files

from vllm_kiln.base.errors import InputError
from vllm_kiln.cli.explain import explain as explain_command
from vllm_kiln.diagnose.explain import explain_file, explain_stream
from vllm_kiln.diagnose.logtext import BLOCK_BYTES, MARGIN
from vllm_kiln.diagnose.signature_phrases import Phrase
from vllm_kiln.diagnose.signatures import load_catalogue

LOGS = ROOT / "tests/logs"
CATALOGUE = load_catalogue()
WORDINGS = tomllib.loads((LOGS / "wordings.toml").read_text())
HARMLESS = WORDINGS.pop("harmless")
CASES = {
    case["file"]: (case["kind"], (LOGS / case["file"]).read_text())
    for case in json.loads((LOGS / "expected.json").read_text())["cases"]
} | {f"{kind}-{number}": (kind, text) for kind, texts in WORDINGS.items() for number, text in enumerate(texts)}
NO_IMAGE = "RuntimeError: CUDA error: no kernel image is available for execution on the device\n"
GPU_OOM = "torch.OutOfMemoryError: CUDA out of memory.\n"
STARTED = "INFO:     Application startup complete.\n"
PROGRESS = "[12/335] Building CUDA object CMakeFiles/_C.dir/csrc/cache_kernels.cu.o\n"


def explain(log, catalogue=CATALOGUE):
    return explain_stream(io.BytesIO(log if isinstance(log, bytes) else log.encode()), catalogue)


def verdicts(log, catalogue=CATALOGUE):
    return [(finding.id, finding.severity) for finding in explain(log, catalogue)]


def prefixed(prefix):
    return lambda text: "".join(f"{prefix}{line}\n" for line in text.splitlines())


def wrapped(text):
    options = {"subsequent_indent": "  ", "break_long_words": False, "break_on_hyphens": False}
    return "\n".join(
        line if "WARNING" in line else textwrap.fill(line, 76, **options) for line in text.splitlines()
    )  # Nothing wraps vLLM's own log lines.


SAME_LINES = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bare cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "powershell": lambda text: text.encode("utf-16"),
    "colour": lambda text: text.replace(" ", "\x1b[m\x1b[K \x1b[01;31m\x1b[K"),
    "colour without escapes": lambda text: text.replace(" ", "[0m [1;36m"),
    "no-break spaces": lambda text: text.replace(" ", "\u00a0"),
    "actions": prefixed("2026-03-01T10:00:00.1234567Z "),
    "docker": prefixed("#14 812.3 "),
}
OTHER_LINES = {
    "one line": lambda text: " ".join(text.splitlines()),
    "json": json.dumps,
    "wrapped": wrapped,
    "wrapped in docker in actions": lambda text: prefixed("2026-03-01T10:00:00.1Z #14 812.3 ")(wrapped(text)),
    "wrapped in uv": lambda text: prefixed("DEBUG ")(wrapped(text)),
    "wrapped in compose": lambda text: prefixed("vllm-1  | ")(wrapped(text)),
}


@pytest.mark.parametrize("name", CASES)
def test_a_log_gets_its_cause_and_no_other_however_it_was_saved(name):
    kind, text = CASES[name]
    [clean] = explain(text)
    assert (clean.id, clean.severity) == (kind, {"healthy": "note", "ccache-miss": "warning"}.get(kind, "error"))
    if kind != "healthy":
        number, quoted = clean.evidence[0].removeprefix("line ").split(": ", 1)
        assert quoted.strip(".")[:40] in text.splitlines()[int(number) - 1]
    for form, save in (SAME_LINES | OTHER_LINES).items():
        findings = explain(save(text))
        assert [finding.id for finding in findings] == [kind], form
        if form in SAME_LINES and clean.evidence:
            assert findings[0].evidence[0].split(":")[0] == clean.evidence[0].split(":")[0], form


@pytest.mark.parametrize("text", HARMLESS, ids=range(len(HARMLESS)))
def test_what_only_looks_like_a_failure_leaves_a_started_server_healthy(text):
    for form, save in ({"plain": str} | SAME_LINES | OTHER_LINES).items():
        assert verdicts(save(STARTED + text)) == [("healthy", "note")], form


@pytest.mark.parametrize("text", [PROGRESS, "the answers are all exclamation marks"])
def test_a_text_with_no_error_and_no_success_is_not_called_healthy(text):
    [finding] = explain(text)
    assert (finding.id, finding.severity, finding.evidence) == ("unknown", "error", ())


def test_every_line_counts_only_in_a_text_with_no_error_and_no_success(tmp_path):
    warning = "WARNING 01-02 03:04:05 [a.py:1] ModuleNotFoundError: No module named 'deep_ep'\n"
    assert verdicts(warning) == [("python-module-missing", "error")]
    assert verdicts(warning + "TypeError: odd\n") == [("unknown", "error")]
    assert verdicts(warning + PROGRESS * 10_000 + STARTED) == [("healthy", "note")]
    (tmp_path / "log").write_text(warning)
    assert explain_file(tmp_path / "log") == []


def test_every_signature_has_a_log():
    ids = {signature.id for signature in CATALOGUE.signature}
    assert ids - {kind for kind, _ in CASES.values()} == {"unknown-exit", "unknown-wrapped"}


@pytest.mark.parametrize(
    ("source", "flags", "kind"),
    [
        ("int x;", ["-arch=sm_70"], "arch-dropped-by-toolkit"),
        ("int x;", ["-arch=sm_130"], "toolkit-too-old-for-arch"),
        ("#include <Python.h>", [], "python-headers-missing"),
        ("int x = y;", [], "unknown"),
        (
            '__global__ void k() { asm("{.reg .b8 r; .reg .f32 a; cvt.rn.satfinite.e2m1x2.f32 r, a, a;}"); }',
            ["-arch=sm_121"],
            "arch-suffix-missing",
        ),
    ],
)
def test_what_the_real_nvcc_prints(arm, tmp_path, source, flags, kind):
    (tmp_path / "a.cu").write_text(source + "\n")
    env = {"PATH": "/usr/bin:/bin"} | arm.toolchain.environment()
    done = subprocess.run([arm.toolchain.nvcc, *flags, "-c", "a.cu"], cwd=tmp_path, env=env, capture_output=True)
    assert verdicts(done.stdout + done.stderr) == [(kind, "error")]


@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
@pytest.mark.parametrize(("folder", "kind"), [("deep_gemm", "deepgemm-lacks-include"), ("csrc", "include-left-out")])
def test_what_the_real_gcc_prints_of_a_missing_include(tmp_path, locale, folder, kind):
    write_files(
        tmp_path, {f"{folder}/a.cpp": "struct Args { __nv_fp8_e4m3* y; };\nvoid* get(Args a) { return a.y; }\n"}
    )
    env = {"PATH": "/usr/bin:/bin", "LC_ALL": locale}
    done = subprocess.run(["c++", "-fsyntax-only", f"{folder}/a.cpp"], cwd=tmp_path, env=env, capture_output=True)
    assert verdicts(done.stderr) == [(kind, "error")]


def test_a_symptom_is_evidence_even_when_it_comes_first():
    [finding] = explain(NO_IMAGE + "Orin with CUDA capability sm_87 is not compatible with the current PyTorch\n")
    assert finding.id == "torch-lacks-arch"
    assert [line.split(":")[0] for line in finding.evidence] == ["line 2", "also line 1"]


def test_unrelated_causes_come_in_the_order_of_the_log():
    assert verdicts(GPU_OOM + NO_IMAGE) == [("not-build-gpu-oom", "error"), ("kernel-arch-missing", "error")]


@pytest.mark.parametrize("gap", ["", PROGRESS * 10_000], ids=["close", "far"])
def test_what_a_run_survived_is_a_note_until_it_strikes(gap):
    assert verdicts(GPU_OOM + gap + STARTED) == [("healthy", "note"), ("not-build-gpu-oom", "note")]
    [again] = explain(GPU_OOM + gap + STARTED + gap + GPU_OOM)
    assert again.severity == "error"
    assert again.evidence[0].startswith(f"line {3 + 2 * gap.count('[')}:")


def test_a_warning_is_blamed_only_if_the_log_has_no_error_of_its_own():
    warning = "WARNING 01-02 03:04:05 [a.py:1] ImportError: libnvrtc.so.12: cannot open shared object file\n"
    assert verdicts(warning + GPU_OOM) == [("not-build-gpu-oom", "error"), ("cuda-major-mismatch", "note")]
    assert verdicts(warning + "RuntimeError: failed\n") == [("unknown", "error"), ("cuda-major-mismatch", "note")]
    assert verdicts(warning + "RuntimeError: Engine core initialization failed.\n") == [
        ("cuda-major-mismatch", "error")
    ]


def test_an_unknown_failure_quotes_its_first_error_without_credentials():
    [finding] = explain(PROGRESS + "FAILED: a.o\nerror: odd reply from https://me:secret@host/\nValueError: later\n")
    assert (finding.id, finding.evidence) == ("unknown", ("line 3: error: odd reply from https://host/",))


def test_progress_bars_do_not_count_as_lines():
    [finding] = explain("start\n" + "10%\r20%\r" + NO_IMAGE)
    assert finding.evidence == (f"line 2: {NO_IMAGE.strip()}",)


@settings(max_examples=25)
@given(edge=st.sampled_from([BLOCK_BYTES, BLOCK_BYTES - MARGIN]), shift=st.integers(-110, 10))
def test_a_message_is_found_across_the_edge_of_a_block(edge, shift):
    lines, rest = divmod(edge + shift, 1000)
    log = ("." * 999 + "\n") * lines + " " * rest + NO_IMAGE.replace(" i", " \x1b[1;31mi") + "." * 3 * MARGIN
    [finding] = explain(log)
    assert finding.evidence[0].startswith(f"line {lines + 1}:")
    assert NO_IMAGE.strip() in finding.evidence[0]


def test_memory_does_not_grow_with_one_long_line():
    def peak(megabytes):
        log = (b"x" * 999 + b" ") * 1000 * megabytes + NO_IMAGE.encode()
        tracemalloc.start()
        [finding] = explain(log)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert finding.id == "kernel-arch-missing"
        assert len(finding.evidence[0]) < 500
        return most

    assert peak(20) < peak(2) + (1 << 20)


@given(st.binary(max_size=200))
def test_noise_before_a_cause_does_not_hide_it(noise):
    assert "kernel-arch-missing" in [finding.id for finding in explain(noise + b"\n" + NO_IMAGE.encode())]


@given(
    st.lists(st.sampled_from(["a", "B", " ", "*", "<<", ">>", "(", ")", "|", "\\", ":", "'", "é", "?"])).map("".join)
)
def test_a_phrase_is_refused_or_compiles(text):
    try:
        phrase = Phrase.parse(text)
    except ValueError as error:
        assert text in str(error)
    else:
        assert phrase._compile(fold=True).groups == phrase._compile(fold=False).groups


def test_explain_file_reads_from_an_offset_and_gives_only_known_causes(tmp_path):
    log = tmp_path / "build.log"
    log.write_text(GPU_OOM + NO_IMAGE + "error: something new\n")
    [finding] = explain_file(log, len(GPU_OOM))
    assert (finding.id, finding.evidence[0][:7]) == ("kernel-arch-missing", "line 2:")
    assert explain_file(log, len(GPU_OOM + NO_IMAGE)) == explain_file(log, 10_000) == []


def signature(id_, phrase, extra=""):
    return f"[[signature]]\nid = '{id_}'\nmessage = 'M.'\nremedy = 'R.'\n{extra}\nmatch = [{{any = ['{phrase}']}}]\n"


def test_users_signatures_replace_win_ties_and_may_form_a_ring(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text(
        "format = 1\n"
        + signature("not-build-gpu-oom", "pool * is dry", "severity = 'warning'")
        + signature("ours", "no kernel image")
        + signature("hen", "cluck", "follows = ['egg']")
        + signature("egg", "crack", "follows = ['hen']")
    )
    catalogue = load_catalogue([path])
    assert verdicts("Pool 7 is dry", catalogue) == [("not-build-gpu-oom", "warning")]
    assert verdicts(NO_IMAGE, catalogue) == [("ours", "error")]
    assert verdicts("crack\ncluck", catalogue) == [("egg", "error")]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("format = 2\n", "format 1"),
        ("format = 1\n" + signature("a", "x <<(>>"), "bad regular expression"),
        ("format = 1\n" + signature("a", "x <<y"), "no >>"),
        ("format = 1\n" + signature("a", "*"), "needs a plain word"),
        ("format = 1\n" + signature("a", "x", "follows = ['disk-ful']"), "Did you mean 'disk-full'"),
        ("format = 1\n" + signature("a", "x", "colour = 1"), "unknown key"),
        ("format = 1\n" + signature("a", "x") * 2, "twice"),
    ],
)
def test_a_bad_signature_file_is_refused(tmp_path, text, complaint):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(InputError) as caught:
        load_catalogue([tmp_path / "bad.toml"])
    assert complaint in caught.value.message + caught.value.remedy


def test_an_empty_log_is_not_called_healthy():
    with pytest.raises(InputError, match="empty"):
        explain("\r\n \n")


def test_the_command(tmp_path):
    healthy = kiln("explain", LOGS / "rtx5090-build-and-serve.log", "--json")
    assert (healthy.code, healthy.json["ok"]) == (0, True)

    (tmp_path / "mine.toml").write_text("format = 1\n" + signature("ours", "licence expired"))
    command = [*KILN, "explain", "-", "--signatures", tmp_path / "mine.toml"]
    piped = subprocess.run(command, input="ok\nLicence expired [bold]\n", capture_output=True, text=True)
    assert (piped.returncode, piped.stdout) == (1, "error: M.\n    line 2: Licence expired [bold]\n  -> R.\n")


@pytest.mark.parametrize(("name", "complaint"), [("log.gz", "not text"), ("absent", "No such file"), ("", "directory")])
def test_an_unreadable_log_is_bad_input(tmp_path, name, complaint):
    (tmp_path / "log.gz").write_bytes(gzip.compress(CASES["thor-no-kernel-image.log"][1].encode(), mtime=0))
    with pytest.raises(InputError, match=complaint):
        explain_command(str(tmp_path / name))


def test_the_list_has_a_line_for_each_cause(capsys):
    explain_command(list_all=True)
    known = {f"{known.id}: {known.message}" for known in CATALOGUE.signature if not known.id.startswith("unknown")}
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(known)
    explain_command(list_all=True, json=True)
    causes = json.loads(capsys.readouterr().out)["signatures"]
    assert {f"{cause['id']}: {cause['message']}" for cause in causes} == known


def test_a_search_needs_every_word_in_any_field_and_any_case(tmp_path):
    mine = tmp_path / "mine.toml"
    mine.write_text("format = 1\n" + signature("ours", "Licence * expired") + signature("theirs", "licence missing"))
    result = kiln("explain", "--search", "LICENCE  m. r. Ours", "--signatures", mine)
    assert (result.code, result.out) == (0, "ours: M.\n    Licence ... expired\n  -> R.\n\n")


def test_a_search_gives_a_remedy_that_runs():
    result = kiln("explain", "--search", "no kernel image is available", "--json")
    [cause] = [cause for cause in result.json["signatures"] if cause["id"] == "kernel-arch-missing"]
    assert "`vllm-kiln build --profile auto`" in cause["remedy"]
    assert any("no kernel image" in phrase for phrase in cause["phrases"])


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "exactly one of"),
        ({"log": "build.log", "list_all": True}, "exactly one of"),
        ({"log": "image", "search": "kernel"}, "exactly one of"),
        ({"search": "kernel marmalade"}, "No known cause"),
        ({"search": " "}, "exactly one of"),
    ],
)
def test_a_look_up_that_cannot_be_answered_is_bad_input(options, complaint):
    with pytest.raises(InputError, match=complaint):
        explain_command(**options)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ValueError: Pooling is not supported here\n" + PROGRESS * 100, "not-build-feature-refused"),
        ("Pooling is not supported here\n", "not-build-feature-refused"),
        ("Pooling is not supported here\n" + PROGRESS * 100, "unknown"),
        ("INFO 01-02 03:04:05 [a.py:1] Pooling is not supported here\n", "unknown"),
        ("Pooling is not supported here\nTypeError: odd\n", "unknown"),
        ("a:1:1 [0] NCCL INFO NET/Plugin: libnccl-net.so: cannot open shared object file\n", "unknown"),
    ],
    ids=["an error's message", "an excerpt", "a long log", "a logged line", "beside an error", "a harmless line"],
)
def test_a_loose_phrase_counts_only_in_an_errors_message_or_an_excerpt(text, cause):
    assert verdicts(text) == [(cause, "error")]


def test_the_narrower_of_two_weak_signatures_in_one_message_wins():
    text = "RuntimeError: This is not supported: it requires DeepGEMM.\n"
    assert verdicts(text) == [("deepgemm-missing", "error")]


@pytest.mark.parametrize("line", ["Wheel: dist/vllm-0.36.0.whl (120 MB)", "It is ready. To serve:"])
def test_our_own_finished_build_or_install_is_healthy(line):
    assert verdicts(PROGRESS + line) == [("healthy", "note")]
