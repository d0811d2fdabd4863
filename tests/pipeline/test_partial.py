"""`--families` and `--for-model`."""

import json
import subprocess
import zipfile

import pytest
from support import kiln

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.process import get_host_cpu, make_environment
from vllm_kiln.base.progress import Reporter
from vllm_kiln.gpus.matching import find_profile
from vllm_kiln.kernels.subject import Subject, read_wheel
from vllm_kiln.models.config import find_needs, read_model_files
from vllm_kiln.models.selection import find_unused_families
from vllm_kiln.policy.parts import LeftOut
from vllm_kiln.smoke.host import Host, TorchGpu
from vllm_kiln.smoke.suite import Suite

DENSE = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
MOE = {"model_type": "qwen3_vl", "text_config": {"num_experts": 128}}
FP4 = {"num_bits": 4, "type": "float", "group_size": 16}


def kept(profile, names=(), models=()):
    profile = find_profile(profile)
    return {*find_unused_families(profile, ["none"], ())} - {*find_unused_families(profile, names, models)}


def read_needs(path):
    return find_needs(read_model_files(path), str(path))


def method(name):
    return {"quantization_config": {"quant_method": name}}


def compressed(weights, inputs):
    group = {"weights": weights, "input_activations": inputs}
    return {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}}


@pytest.mark.parametrize(
    ("profile", "config", "families"),
    [
        ("thor", DENSE, ""),
        ("thor", MOE, ""),
        ("thor", DENSE | {"num_experts": 0, "quantization_config": None}, ""),
        ("thor", DENSE | method("AWQ"), "marlin"),
        ("thor", MOE | method("gptq"), "marlin marlin_moe"),
        ("thor", DENSE | method("fp8"), "cutlass_fp8_sm100"),
        ("ampere", DENSE | method("fp8"), "marlin"),
        ("thor", MOE | method("fp8"), "cutlass_fp8_sm100 cutlass_moe_sm100 marlin marlin_moe"),
        ("spark", {"num_local_experts": 32} | method("mxfp4"), "marlin marlin_moe marlin_fp8"),
        ("spark", DENSE | compressed(FP4, FP4), "nvfp4_sm120"),
        ("spark", DENSE | compressed(FP4, None), "marlin marlin_fp8"),
        ("orin", DENSE | compressed({"num_bits": 8, "type": "int"}, {"num_bits": 8}), "cutlass_int8_sm80"),
        ("thor", DENSE | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "nvfp4_sm100"),
    ],
)
def test_a_model_keeps_the_families_that_it_calls(tmp_path, profile, config, families):
    (tmp_path / "config.json").write_text(json.dumps(config, indent=1).replace("\n", "\r\n"), encoding="utf-8-sig")
    (tmp_path / "model.safetensors").touch()
    assert kept(profile, models=[read_needs(tmp_path)]) == set(families.split())


def test_modelopt_settings_beside_the_config_count(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DENSE))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert read_needs(tmp_path / "config.json").formats == {"fp8"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "is not JSON"),
        ("[]", "not a JSON object"),
        ('{"bos_token": "a"}', "not a model's config"),
        ('{"quantization_config": "awq"}', "this form of quantisation"),
    ],
)
def test_a_config_that_names_no_known_kernels_is_refused(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_needs(tmp_path)


def test_families_are_named_by_family_or_format():
    assert kept("thor", ["Marlin-MoE, core"]) == {"marlin", "marlin_moe"}
    assert kept("thor", ["hadacore", "awq"]) == {"hadacore", "marlin", "marlin_moe"}
    result = kiln("plan", "--profile", "thor", "--families", "marlen", "--offline")
    assert result.code == 2
    assert "Did you mean 'marlin'" in result.err


@pytest.mark.skipif(get_host_cpu() != "x86_64", reason="loads x86-64 libraries")
def test_a_partial_wheel_loads_and_says_what_it_lacks(profiles, x86, x86_wheel, toy, tmp_path):
    with (toy / "csrc/entry.cu").open("a") as entry:
        entry.write("""
            #include <stdexcept>
            void int8_gemm();
            extern "C" void call_int8() {
              try { int8_gemm(); } catch (const std::exception& error) { puts(error.what()); }
            }""")
    with (toy / "csrc/quantization/cutlass/scaled_mm_c2x.cu").open("a") as unit:
        unit.write("void int8_gemm() {}\n")
        unit.write('#if 0\nSTABLE_TORCH_LIBRARY_IMPL(toy, CPU, m) {\n  m.impl("gemm", 0);\n}\n#endif\n')
    # As in vLLM, the MoE library is a Python module without its kernels too.
    (toy / "csrc/moe/bindings.cpp").write_text('#include "ops.h"\nPYTHON_MODULE(_moe_C)\n')
    with (toy / "CMakeLists.txt").open("a") as lists:
        lists.write("target_sources(_moe_C PRIVATE csrc/moe/bindings.cpp)\n")
    (tmp_path / "config.json").write_text(json.dumps(DENSE | method("awq")))
    options = ["--profile", profiles["ampere"], "--vllm", toy, "--release-wheel", x86_wheel, "--cutlass", "bundled"]
    built = kiln("build", *options, "--for-model", tmp_path, "--out", tmp_path, "--json")
    assert built.code == 0, built.err
    (wheel,) = tmp_path.glob("vllm-0.35.0+ampere.cu130.partial.k*.whl")
    family, *parts = json.loads((tmp_path / "kiln.lock").read_text())["compilation"]["left_out"]
    assert (family, parts[0], parts[-1]) == ("cutlass_int8_sm80", "marlin_u4b8", "experts")

    report = kiln("verify", wheel, "--profile", profiles["ampere"], "--strict", "--json")
    assert report.code == 0
    assert report.json["families"]["cutlass_int8_sm80"]["verdict"] == "left out"
    assert report.json["features"]["INT8 W8A8"]["verdict"] == "left out"
    assert report.json["features"]["MoE"]["verdict"] == "left out"
    assert report.json["features"]["AWQ and GPTQ"]["verdict"] == "works"
    assert "left-out" in {finding["id"] for finding in report.json["findings"]}

    library = zipfile.ZipFile(wheel).extract("vllm/_C.abi3.so", tmp_path)
    call = f"import ctypes, torch; ctypes.CDLL({library!r}).call_int8()"
    call += "; torch.library.define('toy::gemm', '(Tensor x) -> ()'); torch.ops.toy.gemm(torch.ones(1))"
    said = subprocess.run([x86.toolchain.python, "-c", call], env=make_environment(), capture_output=True, text=True)
    assert "was built without cutlass_int8_sm80" in said.stdout, said.stderr
    assert "RuntimeError: This vLLM wheel was built without cutlass_int8_sm80 and the kernels of" in said.stderr

    # A left-out unit is compiled as plain C++.
    libraries = read_wheel(wheel, tmp_path / "tree").libraries
    assert [len(library.containers) for library in libraries if "_moe_C" in library.name] == [0]


def test_smoke_does_not_fail_a_family_that_was_left_out(tmp_path):
    gpu = TorchGpu(name="Thor", capability="11.0", torch="2.14.0", torch_cuda="13.0")
    host = Host(python=tmp_path / "never-run", gpu=gpu, vllm_site=None)
    suite = Suite(Subject("partial", (), "0.35.0", left_out=LeftOut(("marlin",))), host, find_profile("thor"), False, 1)
    outcome = suite.run(["marlin"], Reporter()).families["marlin"]
    assert (outcome.status, outcome.unused) == ("not-run", True)
