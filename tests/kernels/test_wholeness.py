"""A wheel held against its own RECORD, tags, imports and registrations."""

import runpy
import subprocess
import zipfile
from collections import Counter
from ctypes.util import find_library
from dataclasses import replace
from pathlib import Path

import pytest
from support import ROOT, kiln, make_wheel, small_profile

from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.values import Minor
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.kernels.elf import read_library
from vllm_kiln.kernels.portability import check_portability
from vllm_kiln.kernels.subject import open_subject
from vllm_kiln.kernels.verify import Check, verify
from vllm_kiln.policy.known import may_be_kernel

DAMAGES = runpy.run_path(ROOT / "scripts/damage_wheel.py")
Damage = DAMAGES["Damage"]
MAIN = "vllm/_C.abi3.so"
FA2 = "vllm/vllm_flash_attn/_vllm_fa2_C.abi3.so"
PYTHON = {
    "vllm/__init__.py": "from . import envs\nfrom .version import VERSION\n",
    "vllm/envs.py": "LEVEL = 1\n",
    "vllm/version.py": "VERSION = '0.35.0'\n",
    "vllm/platforms/__init__.py": "PLATFORM = 'vllm.platforms.cuda'\n",
    "vllm/platforms/cuda.py": (
        "import torch\nimport vllm._C\nfrom ..ops import (\n    norm,  # Not scale.\n    quantise,\n)\n"
        "WORKER = 'vllm.v1.worker.gpu_worker'\n\ndef import_kernels():\n    import vllm._moe_C\n"
    ),
    "vllm/ops/__init__.py": "from vllm.ops.layers import norm\nfrom .marlin import gemm as quantise\n",
    "vllm/ops/layers.py": "from vllm.envs import LEVEL\n\ndef norm(): pass\n",
    "vllm/ops/marlin.py": "def gemm():\n    import vllm._rocm_C\n",
    "vllm/v1/worker/gpu_worker.py": "from vllm.vllm_flash_attn import attend\n# vllm.third_party.triton_kernels\n",
    "vllm/vllm_flash_attn/__init__.py": "from .interface import attend\n",
    "vllm/vllm_flash_attn/interface.py": (
        "try:\n    from . import _vllm_fa2_C\n    from . import _vllm_fa3_C\nexcept ImportError:\n    pass\n"
        "def attend(): pass\n"
    ),
    "vllm/third_party/triton_kernels/__init__.py": "",
    "vllm/models/rare.py": "from vllm.models.helper import help\n",
    "vllm/models/helper.py": "def help(): pass\n",
}


def kernels(name):
    instances = "".join(f"template __global__ void {name}<{number}>(float*);\n" for number in range(6))
    return f"__device__ int n;\ntemplate <int i> __global__ void {name}(float* x) {{ x[i] = n++; }}\n{instances}"


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    families = ["core", "moe", "marlin", "fa2", "cutlass_int8_sm80"]
    return find_profile(str(small_profile(tmp_path_factory.mktemp("profile"), "ampere", families)))


@pytest.fixture(scope="module")
def sound(x86, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    unit = x86.unit
    main = [
        unit("csrc/bindings.cpp", ""),
        unit("csrc/layernorm.cu", "sm_80 sm_110 sm_120"),
        unit("csrc/quantization/marlin/marlin.cu", "sm_80 compute_80"),
        unit("csrc/quantization/cutlass/scaled_mm_c2x.cu", "sm_80 compute_89"),
        unit(kernels("activation_kernel"), "sm_86", "--compress-mode=size"),
        unit(kernels("copy_blocks_kernel"), "sm_80 sm_86"),
    ]
    libraries = {
        MAIN: main,
        "vllm/_moe_C.abi3.so": [unit("csrc/moe/topk.cu", "sm_80 sm_110 sm_120")],
        FA2: [unit("externals/flash_attention.cu", "sm_80 compute_80")],
    }
    files = {name: x86.library(folder / name, *objects) for name, objects in libraries.items()}
    return make_wheel(folder, "x86_64", files | PYTHON)


@pytest.fixture
def victim(sound, profile, tmp_path):
    return DAMAGES["Victim"](sound, profile, tmp_path / "libraries")


@pytest.fixture
def judged(victim, profile, tmp_path):
    def judge(damage, strict=False, driver="13.0"):
        with open_subject(victim.write(damage, tmp_path), tmp_path) as subject:
            return verify(subject, Check(profile, Minor.parse(driver), strict))

    return judge


def found(report):
    """But for the warning that every wheel of the tests' CUDA 13.0 gets."""
    findings = (finding for finding in report.findings if finding.id != "compiler-fault")
    return {finding.id: (finding.severity, finding.evidence) for finding in findings if finding.severity != "note"}


@pytest.mark.skipif(get_host_cpu() != "x86_64", reason="loads x86-64 libraries")
def test_the_sound_wheel_passes_and_really_imports(judged, sound, x86, tmp_path):
    assert found(judged(Damage(), strict=True)) == {}
    zipfile.ZipFile(sound).extractall(tmp_path / "site")
    code = "import vllm.platforms.cuda as cuda, vllm.v1.worker.gpu_worker\n"
    code += "cuda.import_kernels(); print(vllm._moe_C.__name__)"
    done = subprocess.run([x86.toolchain.python, "-c", code], cwd=tmp_path / "site", capture_output=True, text=True)
    assert done.stdout == "vllm._moe_C\n", done.stderr


def test_none_of_500_damaged_wheels_passes(sound, profile, tmp_path):
    trials = list(DAMAGES["run_trials"](sound, profile, 500, tmp_path))
    assert [(kind, members) for kind, members, passed in trials if passed] == []
    assert len(Counter(kind for kind, _, _ in trials)) == len(DAMAGES["KINDS"])


def test_a_wheel_with_no_python_fails_every_feature(judged):
    report = judged(Damage(dict.fromkeys(PYTHON)))
    assert found(report) == {"module-missing": ("error", ("vllm is missing",))}
    assert {feature.verdict for feature in report.features.values()} == {"fails"}


def test_a_module_that_is_named_only_in_a_string_is_missed_too(judged):
    report = judged(Damage({"vllm/third_party/triton_kernels/__init__.py": None}))
    assert found(report) == {"module-missing": ("error", ("vllm.third_party.triton_kernels is missing",))}


@pytest.mark.parametrize(("strict", "severity"), [(False, "warning"), (True, "error")])
def test_a_module_that_start_up_does_not_need_is_a_warning(judged, strict, severity):
    evidence = ("vllm.models.helper is missing, and vllm.models.rare imports it",)
    assert found(judged(Damage({"vllm/models/helper.py": None}), strict)) == {"module-missing": (severity, evidence)}


@pytest.mark.parametrize(
    ("gpu", "files", "expected"),
    [
        ("ampere", {}, ("project-not-built", "note")),
        ("hopper", {}, ("module-missing", "error")),
        ("ampere", {"vllm/third_party/deep_gemm/__init__.py": b""}, ("module-missing", "error")),
    ],
)
def test_a_project_that_is_not_built_for_the_gpu_is_no_damage(victim, tmp_path, gpu, files, expected):
    importer = {"vllm/models/rare.py": b"from vllm.third_party.deep_gemm.utils import cast\n"}
    with open_subject(victim.write(Damage(importer | files), tmp_path), tmp_path) as subject:
        findings = verify(subject, Check(find_profile(gpu), Minor(13, 0), strict=True)).findings
    about_importer = (finding for finding in findings if "vllm.models.rare" in str(finding.evidence))
    assert [(finding.id, finding.severity) for finding in about_importer] == [expected]


def test_python_files_as_windows_saves_them_give_the_same_verdict(judged):
    saved = {name: text.replace("\n", "\r\n").encode("utf-8-sig") for name, text in PYTHON.items()}
    assert found(judged(Damage(saved), strict=True)) == {}
    assert set(found(judged(Damage(saved | {"vllm/envs.py": None})))) == {"module-missing"}


def test_the_host_code_says_how_many_kernels_a_zeroed_container_held(judged, victim):
    box = next(kernel.container for kernel in victim.kernels if "activation_kernel" in kernel.name)
    report = judged(victim.written(MAIN, (box.offset, bytes(box.size))))
    assert found(report)["container-lost"] == ("error", (f"{MAIN}: 4 of 5 are left",))
    assert any(
        finding.message.startswith("Core kernels (core): 6 of 13 kernels have neither") for finding in report.findings
    )
    assert report.features["Attention"].verdict == "fails"


def test_a_system_library_under_a_modules_name_is_an_error(tmp_path):
    zlib = next(Path("/usr/lib").rglob(find_library("z")))
    (tmp_path / "_C.abi3.so").write_bytes(zlib.read_bytes())
    result = kiln("verify", tmp_path / "_C.abi3.so", "-p", "ampere" if get_host_cpu() == "x86_64" else "orin", "--json")
    assert [finding["id"] for finding in result.errors()] == ["library-unusable"]


def test_zstd_needs_a_12_4_driver(judged):
    assert "compression-too-new" in found(judged(Damage(), driver="12.3"))
    assert "compression-too-new" not in found(judged(Damage(), driver="12.4"))


def test_doctor_holds_an_environment_against_its_record(sound, tmp_path):
    subprocess.run(["python3", "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    site = next((tmp_path / "venv").glob("lib/*/site-packages"))
    zipfile.ZipFile(sound).extractall(site)

    def findings():
        found = kiln("doctor", "--python", tmp_path / "venv", "-p", "ampere", "--json").json["findings"]
        wanted = ("record", "files-edited", "module-missing")
        return {finding["id"]: finding["severity"] for finding in found if finding["id"] in wanted}

    (site / "vllm/mine.py").touch()
    (site / "vllm/envs.py").write_text("LEVEL = 2\n")
    assert findings() == {"files-edited": "warning"}
    (site / "vllm/envs.py").unlink()
    assert findings() == {"record": "error", "module-missing": "error"}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("_Z4axpyPf", True),
        ("_ZN4vllm4normIfEEvPT_", True),
        ("_ZN19_GLOBAL__N__0_4a_cu4normEv", True),
        ("_ZN4vllm10kNibbleLUTE", False),
        ("_ZL5table", False),
        ("_ZN4cuda5emptyIiEE", False),
        ("_ZZN4vllm1fEvE5local", False),
    ],
)
def test_a_registered_variable_is_not_taken_for_a_kernel(name, expected):
    assert may_be_kernel(name) is expected


def test_manylinux_allows_zlib_and_not_what_only_looks_like_cuda(victim):
    library = read_library(MAIN, victim.files[MAIN])
    names = ("libz.so.1", "libatomic.so.1", "libcublasLt.so.13", "libcurl.so.4", "libcups.so.2", "libnvme.so.1")
    [finding] = check_portability([replace(library, needed=names)])
    assert finding.evidence == tuple(f"{MAIN}: {name}" for name in names[3:])
