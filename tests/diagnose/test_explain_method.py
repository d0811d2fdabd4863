"""How `explain` finds the first real error, and what it makes of the machine that a log names."""

import io
import re
import shlex

import pytest
from support import ROOT
from typer.main import get_command

from vllm_kiln.cli.main import make_application
from vllm_kiln.diagnose.explain import explain_file, explain_stream
from vllm_kiln.diagnose.logfacts import LogFacts
from vllm_kiln.diagnose.remedies import fill_remedy
from vllm_kiln.diagnose.signatures import load_catalogue
from vllm_kiln.gpus.matching import find_profile

CATALOGUE = load_catalogue()
COMMANDS = get_command(make_application()).commands
ENGINE_FAILED = "(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above.\n"
NO_IMAGE = "RuntimeError: CUDA error: no kernel image is available for execution on the device\n"
NCCL = "RuntimeError: NCCL error: remote process exited or there was a network error"


def explain(log):
    return explain_stream(io.BytesIO(log.encode()), CATALOGUE)


def traceback(error, process="Worker_TP0 pid=7", level="ERROR", function="forward"):
    frame = f'  File "/v/lib/python3.12/site-packages/vllm/layer.py", line 12, in {function}'
    lines = ("Traceback (most recent call last):", frame, error)
    return "".join(f"({process}) {level} 01-02 03:04:05 [core.py:1] {line}\n" for line in lines)


@pytest.mark.parametrize(
    "before",
    [
        traceback("Exception: WorkerProc initialization failed due to an exception.", "EngineCore pid=2"),
        "error: subprocess-exited-with-error\n",
        traceback("subprocess.CalledProcessError: Command '['ninja']' returned non-zero exit status 1."),
        traceback("KeyError: 'probe'") + "\nDuring handling of the above exception, another exception occurred:\n",
        traceback("AssertionError", level="WARNING"),
        '    except ImportError:\n    raise RuntimeError(f"NCCL error: {text}")\n',
    ],
    ids=["another process", "pip", "a tool's exit", "a caught probe", "a warning", "source lines"],
)
def test_the_first_real_error_is_quoted_with_its_frame(before):
    [finding] = explain(before + traceback("TypeError: odd", function="pack") + ENGINE_FAILED)
    assert finding.id == "unknown"
    assert finding.evidence[0].endswith("TypeError: odd")
    assert "pack, at vllm/layer.py:12" in finding.message


@pytest.mark.parametrize(
    "heading", ["EngineCore hit an exception: ", "ERROR:    Exception in ASGI application\n", "I get this error:\n"]
)
def test_the_heading_of_a_traceback_is_not_an_error_of_its_own(heading):
    log = f'{heading}Traceback (most recent call last):\n  File "a.py", line 1, in f\n{NCCL}'
    assert [finding.id for finding in explain(log)] == ["nccl-failed"]


@pytest.mark.parametrize("end", ["\n\nmore", "\nCall Stack (most recent call first):\n  a.cmake:1"])
def test_a_cmake_error_is_quoted_with_its_message(end):
    [finding] = explain(f"CMake Error at a.cmake:8 (message):\n  The moon\n  is down.{end}")
    assert finding.evidence == ("line 1: CMake Error at a.cmake:8 (message): The moon is down.",)


def test_the_message_is_quoted_rather_than_the_line_that_raises_it():
    source = "    raise GatedRepoError(\n"
    [finding] = explain(f"{source}huggingface_hub.errors.GatedRepoError: 401\n")
    assert finding.evidence == ("line 2: huggingface_hub.errors.GatedRepoError: 401",)
    assert [finding.id for finding in explain(source)] == ["not-build-model-gated"]


def test_a_known_cause_in_a_harmless_line_does_not_hide_the_real_error():
    noise = "ERROR 01-02 03:04:05 [a.py:1] Error retrieving safetensors: Repo id must be in the form 'name'\n"
    assert [(finding.id, finding.severity) for finding in explain(noise + traceback(NCCL))] == [
        ("nccl-failed", "error"),
        ("not-build-model-download", "note"),
    ]


def test_an_error_that_a_handler_logged_wins_over_the_later_one_that_gives_up():
    [finding] = explain("Error during start: odd\nRuntimeError: cannot load the model after 3 retries\n")
    assert (finding.id, finding.evidence) == ("unknown", ("line 1: Error during start: odd",))


def test_a_log_of_wrappers_alone_says_that_the_cause_is_not_in_it():
    [finding] = explain(ENGINE_FAILED)
    assert finding.id == "unknown"
    assert "only passes on another" in finding.message


def test_a_symptom_in_another_worker_does_not_hide_an_unknown_first_error():
    first = traceback("TypeError: odd")
    second = traceback(NCCL, "Worker_TP1 pid=8")
    [finding] = explain(first + second)
    assert (finding.id, [line.split(":")[0] for line in finding.evidence]) == ("unknown", ["line 3", "also line 6"])
    assert [finding.id for finding in explain(second + first)] == ["nccl-failed"]
    assert [finding.id for finding in explain(first + "INFO: a request\n" * 5000 + second)] == ["nccl-failed"]


def test_an_unexplained_error_is_named_by_the_code_that_raised_it(tmp_path):
    def raised(error, *paths):
        return "".join(f'  File "/v/{path}", line 3, in run\n' for path in paths) + error + "\n"

    lora = "vllm/lora/layers.py"
    [finding] = explain(raised("TypeError: odd", lora) + traceback(NCCL))
    assert (finding.id, len(finding.evidence)) == ("failed-in-lora", 2)
    assert f"run, at /v/{lora}:3" in finding.message
    for log, cause in [
        (raised("RuntimeError: odd", lora, "torch/_ops.py"), "failed-in-lora"),
        (raised("TypeError: odd", lora, "mine.py"), "unknown"),
        (raised("OSError: odd", lora), "unknown"),
        (raised(NCCL, lora), "nccl-failed"),
        (traceback("TypeError: odd") + raised("TypeError: later", lora), "unknown"),
    ]:
        assert [finding.id for finding in explain(log)] == [cause]
    (tmp_path / "log").write_text(raised("TypeError: odd", lora))
    assert explain_file(tmp_path / "log") == []


def test_a_known_cause_shows_an_unknown_error_before_it():
    [finding] = explain(traceback("TypeError: odd") + traceback(NO_IMAGE))
    assert finding.id == "kernel-arch-missing"
    assert finding.evidence[1].startswith("earlier line 3:")


def test_a_caller_with_its_own_failure_is_not_given_a_warning_as_the_cause(tmp_path):
    log = tmp_path / "engine.log"
    warning = traceback("AssertionError: CUDA_HOME is not set", level="WARNING")
    log.write_text(warning)
    assert explain_file(log) == []
    log.write_text(warning + NO_IMAGE)
    [finding] = explain_file(log, profile=find_profile("thor"))
    assert "--profile thor" in finding.remedy


@pytest.mark.parametrize(
    ("line", "profile"),
    [
        ("Found GPU0 NVIDIA GB10 which is of cuda capability 12.1.", "spark"),
        ("Device: NVIDIA Thor", "thor"),
        ("GPU 0: NVIDIA RTX PRO 6000 Blackwell", "rtx-blackwell"),
        ("GPU 0: NVIDIA H100 80GB HBM3", "hopper"),
        ("SymmMemCommunicator: Device capability 8.6 not supported", "ampere"),
        ("Config file not found at /configs/E=8,N=7,device_name=NVIDIA_GeForce_RTX_5090.json", "rtx-blackwell"),
        ('NVIDIA Jetson AGX Orin\nFile "/v/lib/python3.10/site-packages/vllm/a.py", line 1', "orin-jp6"),
        ('NVIDIA Jetson AGX Orin\nFile "/v/lib/python3.12/site-packages/vllm/a.py", line 1', "orin"),
        ("copying configs/E=8,N=7,device_name=NVIDIA_H200.json", "auto"),
        ("GPU 0: NVIDIA GeForce RTX 3090\nGPU 1: NVIDIA GeForce RTX 5090", "auto"),
        ("Device capability 6.1", "auto"),
        ("GPU 0: NVIDIA A100-SXM4-80GB", "a100"),
        ("GPU 0: NVIDIA RTX 6000 Ada Generation", "ada"),
        ("GPU 0: NVIDIA GeForce RTX 4070 Ti SUPER with 16 GB", "ada"),
        ("GPU 0: NVIDIA RTX 6000", "auto"),
        ("GPU 0: Tesla V100-PCIE-32GB\nGPU 1: NVIDIA A30", "auto"),
    ],
)
def test_the_remedy_has_the_profile_of_the_logs_gpu(line, profile):
    [finding] = explain(f"{line}\n{NO_IMAGE}")
    assert f"`vllm-kiln build --profile {profile}`" in finding.remedy


def test_the_remedy_has_the_logs_release_and_its_environment_if_that_is_here(tmp_path):
    frame = f'File "{tmp_path}/lib/python3.12/site-packages/vllm/a.py", line 1, in f\n'
    assert "$(command -v python3)" in explain(frame + "ld: cannot find -lcudart")[0].remedy
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").touch()
    assert f"doctor --fix --python {tmp_path}/bin/python`" in explain(frame + "ld: cannot find -lcudart")[0].remedy
    [finding] = explain("Initializing a V1 LLM engine (v0.35.0)\nRuntimeError: cudaErrorUnsupportedPtxVersion")
    assert "retarget vllm==0.35.0 " in finding.remedy


@pytest.mark.parametrize(
    ("gpu", "op", "says", "rebuild"),
    [
        ("NVIDIA Thor", "gptq_marlin_repack", "Marlin, which runs on its GPU, sm_110", True),
        ("NVIDIA GB10", "machete_prepack_B", "Machete, which is not made for its GPU, sm_121", False),
        ("NVIDIA H100", "machete_prepack_B", "Machete, which runs on its GPU, sm_90", True),
        ("NVIDIA Thor, LLM engine (v0.35.0)", "sm100_cutlass_mla_decode", "refuses on sm_110", False),
    ],
)
def test_a_rebuild_is_advised_only_for_a_kernel_that_the_gpu_can_use(gpu, op, says, rebuild):
    [finding] = explain(f"{gpu}\nNotImplementedError: Could not run '_C::{op}' with arguments from the 'CUDA' backend")
    assert says in finding.message
    assert ("vllm-kiln build" in finding.remedy) == rebuild


def test_a_guard_is_held_against_the_gpu():
    [finding] = explain("NVIDIA Thor\nThis kernel only supports sm100f.\n")
    assert "admits sm_100f, and the log's GPU is sm_110" in finding.message


@pytest.mark.parametrize(
    ("gpu", "backend", "kind"),
    [
        ("NVIDIA GB10", "FLASHINFER_CUTLASS", "fp4-moe-on-sm12x"),
        ("NVIDIA B200", "FLASHINFER_CUTLASS", "kernel-fault"),
        ("NVIDIA GB10", "MARLIN", "kernel-fault"),
    ],
)
def test_a_fault_is_put_down_to_a_kernel_only_where_the_gpu_and_the_backend_fit(gpu, backend, kind):
    start = f"{gpu}\nUsing '{backend}' NvFp4 MoE backend\n" + "a request\n" * 40_000
    assert [
        finding.id for finding in explain(start + traceback("CUDA error: an illegal instruction was encountered"))
    ] == [kind]


def test_other_braces_in_a_remedy_stay():
    filled = fill_remedy("-O '{\"mode\": 0}' {user} {profile}", LogFacts(), find_profile("thor"))
    assert filled == "-O '{\"mode\": 0}' {user} thor"


@pytest.mark.parametrize("profile", [None, "spark"])
def test_every_command_in_a_remedy_is_whole_and_parses(profile):
    target = profile and find_profile(profile)
    remedies = " ".join(fill_remedy(signature.remedy, LogFacts(), target) for signature in CATALOGUE.signature)
    commands = re.findall(r"`vllm-kiln ([^`]+)`", remedies)
    assert len(commands) == remedies.count("vllm-kiln ") > 50
    for command in set(commands):
        name, *arguments = shlex.split(command)
        assert not re.search(r"\b[A-Z]+\b|[{}]", command), f"a blank is left in {command}"
        given = COMMANDS[name].make_context(name, arguments).params
        assert given.get("python") or not given.get("fix"), command
        assert name != "install" or given["venv"], command


def test_no_sample_log_gets_a_remedy_with_a_blank():
    remedies = [finding.remedy for log in (ROOT / "tests/logs").glob("*.log") for finding in explain(log.read_text())]
    assert len(remedies) > 40
    assert not [remedy for remedy in remedies if re.search(r"\{\w+\}|--profile P\b|WHEEL |DIR`", remedy)]
