"""What `setup` refuses, and the line that it writes for a model and a machine."""

import json
import shlex
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stub_driver import RTX_3090, RTX_5090, Card, write_driver
from support import write_files

from vllm_kiln.base.errors import GateError, InputError
from vllm_kiln.host.gpu import Hardware, detect_hardware
from vllm_kiln.models.options import ServeOptions
from vllm_kiln.models.recipes import find_recipe
from vllm_kiln.pipeline.request import Request
from vllm_kiln.workflows.setup.line import Wanted, open_wanted
from vllm_kiln.workflows.setup.machine import Machine
from vllm_kiln.workflows.setup.origin import Origin, open_origin
from vllm_kiln.workflows.setup.planning import Goal, write_lines

DATA = Path(__file__).parents[1] / "data/setup"
MODELS = json.loads((DATA / "models.json").read_text())
ANSWERS = tomllib.loads((DATA / "answers.toml").read_text())
NO_GPU = Hardware("x86_64", (), (), None, None, False, False, "", False)
SMALL = MODELS["Qwen--Qwen3-0.6B"]["config.json"]
FP8_27B = MODELS["two-3090s"]["config.json"]
SOURCE = {
    "vllm/model_executor/models/registry.py": """
_MODELS = {"Qwen3ForCausalLM": ("a", "A"), "Qwen3MoeForCausalLM": ("a", "A"), **_MORE}
_MORE: dict = {"Qwen3_5ForConditionalGeneration": ("b", "B")}
_FORMER = {"OldForCausalLM": "0.22.0", "BartModel": "https://example.org/bart-plugin"}
""",
    "vllm/config/model.py": '("ForCausalLM", ("generate", "none")), ("Model", ("pooling", "embed"))',
    "vllm/model_executor/layers/quantization/__init__.py": 'QuantizationMethods = Literal["fp8", "inc"]',
    "vllm/engine/arg_utils.py": "human_readable_int_or_auto",
}
RECIPE = """
meta: {hardware: {dgx_spark_gb10: verified, rtx_5090: verified}}
model:
  model_id: Org/Small
  base_args: [--trust-remote-code, --allowed-local-media-path, /, --tensor-parallel-size, 8, --max-num-seqs, 64]
  base_env:
features:
  tools: {args: [--tool-call-parser, small, --chat-template, examples/small.jinja]}
  spec_decoding: {modes: {a: {args: [-sc, '{"a": 1}'], variants: [other]}, b: {args: [-sc, '{"b": 1}']}}}
  long_context: {args: [--max-model-len, 1M]}
opt_in_features: [long_context]
hardware_overrides: {blackwell: {extra_args: [--block-size, 128]}}
variants:
  default:
    vram_minimum_gb: 2
    extra_args: [--moe-backend, fast]
    hardware_overrides:
      dgx_spark_gb10:
        extra_args: [--max_num_seqs=8, --gpu-memory-utilization, 0.5]
        extra_env: {FAST: 1, NIC: $IFACE}
      rtx_5090: {extra_args: [--only-in-the-image], install: {pip: false}}
  other: {model_id: Else/Small-Huge, vram_minimum_gb: 80}
"""
PLUGGED = """
model: {model_id: Org/Plugged, base_env: {VLLM_USE_QUICK: 1}}
dependencies: [{command: uv pip install quick}]
features:
  tools: {args: [--enable-auto-tool-choice, --tool-parser-plugin, tools.py, --tool-call-parser, own]}
  reasoning: {args: [--reasoning-parser-plugin, reasoning.py, --reasoning-parser, own]}
variants: {default: {}}
"""


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    recipes = {"recipes/models/Org/Small.yaml": RECIPE, "recipes/models/Org/Plugged.yaml": PLUGGED}
    write_files(tree := tmp_path_factory.mktemp("source"), recipes)
    return Origin("0.36.0", lambda name: SOURCE.get(name, ""), tree, None, None)


def answer(origin, card, wanted, hardware=NO_GPU, requirements=()):
    """The line, or None, and the findings by their ids."""
    machine = Machine.describe_from(card, hardware, None, None, None)
    try:
        [line], findings = write_lines(Goal(machine, Request(machine.profile), [wanted], [], (), requirements), origin)
    except GateError as error:
        return None, {finding.id: finding for finding in error.findings}
    return line, {finding.id: finding for finding in findings}


@pytest.fixture
def ask(origin, warnings_offline):
    def ask(card, config, options="", name="org/model", **more):
        return answer(origin, card, Wanted(name, {"config.json": config}, tuple(shlex.split(options))), **more)

    return ask


@pytest.mark.parametrize(
    ("card", "options", "line"),
    [
        (
            "spark",
            "",
            "FAST=1 vllm serve org/small --moe-backend fast --block-size 128 --max_num_seqs=8 "
            """--gpu-memory-utilization 0.5 --tool-call-parser small -sc '{"b": 1}'""",
        ),
        (
            "spark",
            "--trust-remote-code --gpu_memory_utilization=0.3 --max-num-seqs 2 --speculative-config.c 1",
            "FAST=1 vllm serve org/small --moe-backend fast --block-size 128 --tool-call-parser small "
            "--trust-remote-code --gpu_memory_utilization=0.3 --max-num-seqs 2 --speculative-config.c 1",
        ),
        ("rtx5090", "", "vllm serve org/small --max-num-seqs 64 --tool-call-parser small"),
        ("rtx3090+rtx3090", "", "vllm serve org/small --max-num-seqs 64 --tool-call-parser small"),
        ("thor", "", "vllm serve org/small --max-num-seqs 64 --tool-call-parser small --gpu-memory-utilization 0.8"),
    ],
)
def test_a_recipe_gives_its_options_for_that_gpu_and_the_users_win(ask, card, options, line):
    assert str(ask(card, SMALL, options, "org/small")[0]) == line


def test_what_a_recipe_trusts_is_left_out_and_named(origin, warnings_offline):
    machine = Machine.describe_from("spark", NO_GPU, None, None, None)
    wanted = Wanted("org/small", {"config.json": SMALL | {"auto_map": {}}})
    _, findings = write_lines(Goal(machine, Request(machine.profile), [wanted]), origin)
    withheld = [finding.message.split()[2] for finding in findings if finding.severity == "warning"]
    assert withheld == ["--trust-remote-code", "--allowed-local-media-path", "--chat-template"]


def test_the_users_config_file_wins_too(ask, tmp_path):
    (tmp_path / "serve.yaml").write_text("max_num_seqs: 2\r\ntensor-parallel-size: 2\r\n")
    line, _ = ask("rtx3090+rtx3090", SMALL, f"--config {tmp_path}/serve.yaml", "org/small")
    assert (line.options.words[:-1], line.gpus) == (("--tool-call-parser", "small", "--config"), 2)


@pytest.mark.parametrize(
    ("model", "variant"),
    [
        ("else/small-huge", "other"),
        ("/models/Org--Small", "default"),
        ("/hub/models--Else--Small-Huge/snapshots/abc", "other"),
        ("/models/Small", "default"),
        ("stranger/Small", None),
    ],
)
def test_a_recipe_is_found_by_a_models_name_or_its_folders(origin, model, variant):
    assert getattr(find_recipe(origin.tree, model), "variant_name", None) == variant


def test_a_recipe_of_another_form_is_passed_over(tmp_path, warnings_offline):
    write_files(tmp_path, {"recipes/models/Org/Small.yaml": "model: Org/Small"})
    assert (find_recipe(tmp_path, "Org/Small"), len(warnings_offline)) == (None, 1)


def test_the_recipes_least_memory_counts_and_its_smaller_copies_are_named(ask):
    _, findings = ask("rtx5090", {"model_type": "qwen3"}, name="Else/Small-Huge")
    assert "smaller copies: Org/Small. It would fit on 4 of these GPUs" in findings["model-too-large"].remedy


def test_a_recipes_figure_that_the_config_contradicts_refuses_nothing(ask):
    line, findings = ask("rtx5090", SMALL, name="Else/Small-Huge")
    assert line and "may not fit" in findings["model-barely-fits"].message


@pytest.mark.parametrize(
    ("options", "packages", "line"),
    [
        ("", [], "vllm serve org/plugged"),
        (
            "--reasoning-parser-plugin p.py",
            [],
            "vllm serve org/plugged --reasoning-parser own --reasoning-parser-plugin p.py",
        ),
        ("", ["Quick>=2"], "VLLM_USE_QUICK=1 vllm serve org/plugged"),
    ],
)
def test_what_needs_a_file_or_a_package_that_is_not_there_is_left_out(ask, options, packages, line):
    assert str(ask("rtx5090", SMALL, options, "org/plugged", requirements=packages)[0]) == line


@pytest.mark.parametrize(
    ("card", "config", "most"),
    [
        ("rtx5090", FP8_27B, "16"),
        ("rtx5090", SMALL | {"mamba_n_heads": 128, "mamba_d_head": 64, "mamba_d_state": 256}, "128"),
        ("rtx5090", SMALL, ""),
        ("rtx5090", SMALL | {"linear_num_value_heads": 4, "full_attention_interval": 2}, ""),
    ],
)
def test_a_hybrid_model_is_sent_no_more_requests_than_there_is_room_for_the_states_of(ask, card, config, most):
    assert ask(card, config)[0].options.get("max-num-seqs") == most


@pytest.mark.parametrize(
    ("card", "share"), [("pro6000", ""), ("A100 40GB", ""), ("rtx5090", "0.95"), ("A100 29GB", None)]
)
def test_a_release_that_takes_a_fixed_share_is_given_more_where_that_is_needed(origin, warnings_offline, card, share):
    source = SOURCE | {"vllm/config/cache.py": "gpu_memory_utilization: float = Field(default=0.92, gt=0, le=1)"}
    older = replace(origin, read=lambda name: source.get(name, ""))
    line, _ = answer(older, card, Wanted("org/model", {"config.json": FP8_27B}))
    assert (line and line.options.get("gpu-memory-utilization")) == share


def test_float32_takes_twice_the_memory(ask):
    config = SMALL | {"num_hidden_layers": 500}
    assert [bool(ask("rtx3090", config, options)[0]) for options in ("", "--dtype float32")] == [True, False]


@pytest.mark.parametrize(("options", "is_named"), [("", True), ("--trust-remote-code", False)])
def test_a_model_with_its_own_code_is_named_before_the_wait(ask, options, is_named):
    _, findings = ask("rtx5090", SMALL | {"auto_map": {"AutoConfig": "mine.Config"}}, options)
    assert ("model-has-own-code" in findings) == is_named


def test_the_start_of_a_secret_options_name_hides_its_value_too(ask):
    assert str(ask("rtx5090", SMALL, "--hf-tok hunter2")[0]).endswith('--hf-tok "${HF_TOKEN:?}"')


@pytest.mark.parametrize(
    ("changes", "options", "remedy"),
    [
        ({"architectures": ["NewForCausalLM"]}, "", "--vllm latest"),
        ({"architectures": ["NewForCausalLM"]}, "--model-impl transformers", None),
        ({"architectures": ["OldForCausalLM"]}, "", "--vllm 0.22.0"),
        ({"architectures": ["BartModel"]}, "", "--with git+https://example.org/bart-plugin"),
        ({"architectures": ["Qwen3Model"]}, "", None),
        ({"quantization_config": {"quant_method": "exl3"}}, "", "--vllm latest"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "", "--with vllm-bnb-plugin"),
        ({"quantization_config": {"quant_method": "Auto-Round"}}, "", None),
        ({}, "-tp 2", "--nnodes 2"),
        ({}, "--quantization exl3", "--vllm latest"),
        ({}, "--quantization None", None),
    ],
)
def test_what_this_vllm_or_machine_lacks_is_refused_with_what_would_work(ask, changes, options, remedy):
    line, findings = ask("spark", SMALL | changes, options)
    assert [remedy in finding.remedy for finding in findings.values()] == ([True] if remedy else [])
    assert (line is None) == bool(remedy)


@pytest.mark.parametrize(("package", "severity"), [("its-plugin", "warning"), ("vllm[audio]", "error")])
def test_a_plugin_may_bring_an_architecture(ask, package, severity):
    _, findings = ask("spark", SMALL | {"architectures": ["New"]}, requirements=[package])
    assert findings["model-unknown-architecture"].severity == severity


@pytest.mark.parametrize(
    ("card", "options", "added"),
    [
        ("rtx3090", "", None),
        ("RTX 5080", "", None),
        ("Orin 32GB", "", None),
        ("rtx3090", "-tp 2", "--max-model-len auto --max-num-seqs 128 -tp 2"),
        ("rtx3090", "--cpu-offload-gb 10", "--max-model-len auto --cpu-offload-gb 10"),
        ("pro6000", "--gpu-memory-utilization 0.25", None),
        ("A100 40GB", "", "--max-model-len auto --max-num-seqs 64"),
        ("RTX 3060+RTX 3060+RTX 3060", "", "--pipeline-parallel-size 3 --max-model-len auto --max-num-seqs 32"),
        ("rtx3090+rtx5090", "--max-model-len 8k", "--tensor-parallel-size 2 --max-num-seqs 128 --max-model-len 8k"),
    ],
)
def test_29_gib_go_where_they_fit(ask, card, options, added):
    line, findings = ask(card, FP8_27B, options)
    assert (line and shlex.join(line.options.words), "model-too-large" in findings) == (added, not added)


def test_experts_that_cannot_be_split_in_whole_blocks_are_shared_out(ask):
    line, _ = ask("+".join(["RTX 3060"] * 4), MODELS["Qwen--Qwen3-30B-A3B-FP8"]["config.json"])
    assert line.options.words[:3] == ("--tensor-parallel-size", "4", "--enable-expert-parallel")


@pytest.mark.parametrize(("card", "share"), [("spark", "0.8"), ("Orin Nano", "0.55")])
def test_the_cpu_keeps_some_of_a_shared_memory(ask, card, share):
    assert ask(card, SMALL)[0].options.get("gpu-memory-utilization") == share


@pytest.mark.parametrize(
    ("cards", "visible", "gpus", "is_chosen"),
    [
        ([RTX_3090, RTX_3090], None, 2, False),
        ([RTX_3090, RTX_3090], "1", None, False),
        ([RTX_5090, Card("NVIDIA RTX A6000", "8.6", 49140)], None, 1, True),
    ],
)
def test_only_visible_gpus_count_and_the_largest_is_chosen(ask, tmp_path, monkeypatch, cards, visible, gpus, is_chosen):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in (write_driver(tmp_path, cards) | ({"CUDA_VISIBLE_DEVICES": visible} if visible else {})).items():
        monkeypatch.setenv(name, value)
    hardware = detect_hardware(cpu="x86_64")
    line, _ = ask("auto", FP8_27B, hardware=hardware)
    assert (line and line.gpus) == gpus
    assert (line.variables if line else {}) == ({"CUDA_VISIBLE_DEVICES": hardware.visible[1].uuid} if is_chosen else {})


def test_a_config_is_served_by_its_folder(tmp_path, monkeypatch):
    write_files(tmp_path, {"a b/config.json": json.dumps(SMALL), "other.json": json.dumps(SMALL)})
    monkeypatch.chdir(tmp_path)
    assert open_wanted("a b/config.json", ()).name == f"{tmp_path}/a b"
    with pytest.raises(InputError, match="serves a folder"):
        open_wanted("other.json", ())


WORDS = st.lists(st.sampled_from(["--a", "--no-a", "--a=1", "--a.b", "--b_c", "--b-c", "-tp", "-1", "", "{}", "x y"]))


@given(WORDS, WORDS)
def test_joining_keeps_every_later_word_and_no_earlier_option_that_it_replaces(earlier, later):
    joined = ServeOptions.parse(["--a", *earlier]) | ServeOptions.parse(["--no-a", *later])
    kept = ServeOptions.parse(joined.words[: -len(later) - 1])
    assert (joined.words[-len(later) - 1 :], "a" in kept) == (("--no-a", *later), False)


@pytest.fixture(scope="module")
def release(cache):
    machine = Machine.describe_from("spark", NO_GPU, None, None, None)
    return open_origin(cache, Request(machine.profile, "0.36.0"), machine, None)


@pytest.mark.release
@pytest.mark.parametrize("name", ANSWERS)
def test_the_answers_for_a_spark_an_rtx_5090_and_two_rtx_3090s(release, tmp_path, name):
    write_files(tmp_path / name, {file: json.dumps(content) for file, content in MODELS[name].items()})
    wanted = open_wanted(str(tmp_path / name), ())
    answers = []
    for card, text in zip(("spark", "rtx5090", "rtx3090+rtx3090"), ANSWERS[name].get("has", [""] * 3), strict=True):
        line, findings = answer(release, card, wanted)
        answers.append(("tight" if "model-barely-fits" in findings else line.gpus) if line else ", ".join(findings))
        assert text in str(line or findings)
        assert "trust-remote-code" not in str(line)
    assert answers == ANSWERS[name]["answers"]
