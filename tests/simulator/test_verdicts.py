"""What a rehearsal makes of each way in which the toy's engine can end, and of the options of `vllm serve`."""

import ast
import json
from dataclasses import replace
from pathlib import Path

import pytest
from support import kiln, small_profile
from test_rehearse import model

from vllm_kiln.api import rehearsing
from vllm_kiln.base.errors import InputError
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.values import Minor
from vllm_kiln.diagnose.signatures import load_catalogue
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.records.rehearsal import ModelResult
from vllm_kiln.simulator import blame
from vllm_kiln.simulator.inside.options import SIZES
from vllm_kiln.simulator.models import find_draft, open_models, read_shell_variables
from vllm_kiln.simulator.run import Setting, rehearse
from vllm_kiln.simulator.trial import find_missed_token

pytestmark = pytest.mark.skipif(get_host_cpu() != "x86_64", reason="runs x86-64 wheels")
OWN_CODE = {"AutoConfig": "mine.Config", "AutoTokenizer": ["mine.Tokenizer", None]}


@pytest.fixture(scope="module")
def rtx(tmp_path_factory):
    return small_profile(tmp_path_factory.mktemp("profile"), "rtx-blackwell", ["core", "marlin"])


@pytest.fixture(scope="module")
def report(cache, x86_wheel, rtx, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    def make(name, *options, **settings):
        return replace(open_models([model(folder, name, **settings)], options)[0], name=name)

    def draft(name):
        return "--speculative-config", json.dumps({"model": name})

    models = [
        make("told", "--dtype=float16", "--tensor-parallel-size", "2", *draft("sample:dense"), toy_tells=True),
        make("crashes", toy_runs=["sh", "-c", "kill -SEGV $PPID"]),
        make("two GPUs", "--tensor-parallel-size", "2", "--trust-remote-code", "--load-format", "dummy"),
        make("bad option", "--dtype", "float17"),
        make("secret", "--hf-tokn", "https://me:hunter2@example.com"),
        make("unknown", model_type="unheard_of"),
        make("other revision", "--revision", "old", model_type="unheard_of"),
        make("too many requests", "--max-num-seqs", "2000"),
        make("per cent", "--gpu-memory-utilization", "90"),
        make("needs a package", toy_imports="timm_of_the_toy"),
        make("needs a library", toy_imports="vllm._absent"),
        make("own code", auto_map=OWN_CODE),
        make("trusted code", "--trust-remote-code", auto_map=OWN_CODE),
        make("absent code", "--trust-remote-code", auto_map=OWN_CODE | {"AutoModel": "org/other--mine.Model"}),
        make("too short when cut", toy_needs_layers=30),
        make("too short", toy_needs_layers=31),
        make("reads back", toy_reads_back=64),
        make("checks weights", toy_checks_weights=True),
        make("quantised draft", *draft("sample:awq")),
        make("told later", toy_tells=True),
        replace(make("variable", toy_tells=True), variables={"VLLM_TOY": "set"}),
    ]
    for name in ("own code", "trusted code", "absent code"):
        (folder / name / "mine.py").write_text(f"print('The code of {name} ran.')")
    return rehearse(cache, x86_wheel, Setting(find_profile(str(rtx)), Minor(12, 9)), models)


def read_told(report, name):
    return ast.literal_eval(report.models[name].error.partition(": ")[2])


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        *((name, "starts") for name in ("two GPUs", "trusted code")),
        *((name, "fails") for name in ("bad option", "unknown", "own code", "too short", "quantised draft")),
        *((name, "fails") for name in ("too many requests", "per cent", "needs a library")),
        *((name, "not-shown") for name in ("other revision", "needs a package")),
        *((name, "not-shown") for name in ("crashes", "absent code", "too short when cut", "reads back")),
    ],
)
def test_only_what_the_real_gpu_would_meet_too_is_a_failure(report, name, verdict):
    assert (report.models[name].verdict, report.models[name].started) == (verdict, verdict == "starts")
    about = [finding for finding in report.findings if f" {name} starts:" in finding.message]
    assert [finding.severity for finding in about] == ["warning"] * (verdict == "not-shown")


def test_the_report_counts_only_real_starts(report):
    assert (report.ok, report.all_start, report.started) == (False, False, ("two GPUs", "trusted code"))


def test_options_a_shortened_draft_and_variables_reach_the_engine(report):
    assert read_told(report, "told")[:4] == ("float16", 1, 2, None)
    assert read_told(report, "variable")[:4] == ("auto", 1, None, "set")


def test_models_share_one_import_even_after_a_crash_unless_their_variables_differ(report):
    first, later, other = (read_told(report, name)[4] for name in ("told", "told later", "variable"))
    assert first == later != other
    assert report.models["crashes"].error == "died of SIGSEGV"


def test_what_was_set_aside_is_reported(report):
    assert report.models["two GPUs"].unchecked == ("the work of several GPUs (--tensor-parallel-size)",)


def test_a_models_own_code_is_out_of_the_engines_reach_unless_the_user_trusts_it(report):
    [log] = (found.remedy.rpartition(" is ")[2] for found in report.findings if "With own code," in found.message)
    said = {name: Path(log).with_name(f"{name}-code.log").read_text() for name in ("own", "trusted")}
    assert ("ran." in said["own"], said["trusted"].count("The code of trusted code ran.")) == (False, 2)
    assert (report.models["trusted code"].unchecked, len(report.models["absent code"].unchecked)) == ((), 1)


def test_a_refused_option_is_given_in_the_parsers_words_and_without_secrets(report):
    refusals = [finding.evidence[0] for finding in report.findings if finding.id == "options-refused"]
    assert "invalid choice: 'float17'" in refusals[0]
    assert "--hf-tokn" in refusals[1]
    assert "hunter2" not in report.model_dump_json()


def test_a_computed_value_reads_as_zero_and_not_as_the_tensor_that_was_there_before(report):
    # It lies in the freed tensor's place, what is computed there reads as 0, and what is copied there as itself.
    assert read_told(report, "reads back") == (True, {0}, {7})


def test_while_weights_load_small_results_are_true_and_large_tensors_pass_their_tests(report):
    assert read_told(report, "checks weights") == ([4.0], True, 3)


def test_the_command_takes_options_after_two_dashes_and_only_warns_of_what_is_not_shown(x86_wheel, rtx, tmp_path):
    told = model(tmp_path, "told", toy_tells=True)
    result = kiln("rehearse", x86_wheel, "-p", rtx, "-m", told, "--", "--dtype", "float16")
    said = " ".join((result.out + result.err).split())
    assert (result.code, "('float16'," in said, "starts 0 of 1" in said) == (0, True, True)
    assert ("not shown" in said, "DOES NOT START" in said) == (True, False)


def test_the_shells_settings_and_relative_paths_hold_and_replaced_sizes_are_named(x86_wheel, rtx, tmp_path):
    told = model(tmp_path, "told", toy_tells=True)
    (tmp_path / "chat.jinja").touch()
    words = ("--json", "--", "--chat-template", "chat.jinja", "--max-num-seqs", "64")
    settings = {"VLLM_TOY": "set"}
    result = kiln("rehearse", x86_wheel, "-p", rtx, "-m", told, *words, cwd=tmp_path, env=settings)
    [said] = result.json["models"].values()
    assert ("'set'," in said["error"], said["unchecked"]) == (True, [f"{SIZES} (--max-num-seqs)"])


def test_no_secret_and_no_place_of_the_users_reaches_the_engine(monkeypatch):
    for name in ("VLLM_BATCH_INVARIANT", "VLLM_API_KEY", "VLLM_CACHE_ROOT", "VLLM_HOST_IP", "VLLM_KILN_CACHE"):
        monkeypatch.setenv(name, "1")
    assert read_shell_variables() == {"VLLM_BATCH_INVARIANT": "1"}


@pytest.mark.parametrize(("models", "options"), [("sample:dense", "--dtype float16"), ((), ["--dtype", "float16"])])
def test_options_must_be_words_and_need_a_model(models, options):
    with pytest.raises(InputError, match=r"[oO]ptions"):
        rehearsing.rehearse("a.whl", "rtx5090", models, serve_options=options)


@pytest.mark.parametrize("speculation", [{}, {"model": "ngram"}, {"method": "custom_class", "model": "my.Proposer"}])
def test_a_method_of_speculation_is_not_looked_up_as_a_model(speculation):
    assert find_draft(speculation) is None


@pytest.mark.parametrize(("started", "verdict"), [(True, "starts"), (False, "fails")])
def test_a_stored_result_without_a_verdict_gets_one(started, verdict):
    stored = {"started": started, "layers": 2, "kernels": [], "flashinfer": {}, "error": ""}
    assert ModelResult.model_validate_json(json.dumps(stored)).verdict == verdict


def test_the_causes_that_prove_a_failure_are_ones_that_explain_knows():
    known = {signature.id for signature in load_catalogue().signature}
    assert (blame.WHEEL_CAUSES | blame.COMPILER_CAUSES) - known == set()


@pytest.mark.parametrize(
    ("error", "token"),
    [
        ("KeyError: '[IMG_BREAK]'", "[IMG_BREAK]"),
        (r"KeyError: '\n'", "\n"),
        ("AttributeError: TokenizersBackend has no attribute audio_bos_token", "audio_bos_token"),
        ("AttributeError: Backend has no attribute audio_bos_token. Did you mean: 'add_bos_token'?", "audio_bos_token"),
        ("AttributeError: 'Tokenizer' object has no attribute 'boi_token_id'", "boi_token"),
        ("KeyError: 'hidden_size'", None),
        ("KeyError: '<a>' isn't in 'b'", None),
        ("AttributeError: 'Config' object has no attribute 'tokens'", None),
    ],
)
def test_a_made_up_tokenizer_learns_only_tokens_from_an_error(error, token):
    assert find_missed_token(error) == token
