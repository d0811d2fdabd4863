"""A rehearsal: one start of the engine for each model, and the report."""

import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.findings import Finding, has_errors, sample, sort_by_severity
from vllm_kiln.base.process import Command, MemoryLimitError, describe_ending, make_environment, supervise_within
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.matching import find_device
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.host.machine import measure_capacity
from vllm_kiln.kernels.subject import Distribution, Subject, open_subject
from vllm_kiln.kernels.wholeness import check_wholeness
from vllm_kiln.records.rehearsal import ModelResult, Recipe, Rehearsal
from vllm_kiln.simulator.gpu import SimulatedGpu, answering
from vllm_kiln.simulator.models import Model, choose_samples, list_called_families
from vllm_kiln.simulator.outcome import EngineRun, judge
from vllm_kiln.simulator.runtime import Runtime, prepare_environment, prepare_wheel
from vllm_kiln.simulator.tools import name_entry

LIMIT_SECONDS = 900
EMULATED_LIMIT_SECONDS = 7200
# Of the available memory. An engine that runs away is stopped before the system kills some other program.
_MEMORY_SHARE = 0.9
_SETTINGS = {
    # One process, which asks nothing of the network.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # It would compile a kernel for each of hundreds of batch sizes. Those that are launched are still compiled.
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    **dict.fromkeys(("HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS", "FLASHINFER_NO_DOWNLOAD"), "1"),
    **dict.fromkeys(("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS", "PYTHONUNBUFFERED", "PYTHONNOUSERSITE"), "1"),
}


@dataclass(frozen=True)
class Setting:
    profile: Profile
    driver: Minor
    # Without torch.compile and CUDA graphs, which vLLM uses by default.
    eager: bool = False
    limit_seconds: int | None = None
    memory_mib: int | None = None

    def split_by_gpu(self) -> list["Setting"]:
        return [replace(self, profile=member) for member in self.profile.members]


def _start(command: Command, log: Path, variables: dict[str, str], cwd: Path, seconds: int, mib: int | None) -> str:
    """Run the engine, and say how it ended, in case it leaves no answer."""
    mib = mib or int(measure_capacity(jobs=1).memory_mib * _MEMORY_SHARE)
    with log.open("wb") as stream:
        try:
            return describe_ending(supervise_within(seconds, command, stream, variables, cwd, mib), seconds)
        except MemoryLimitError:
            return f"took more than the {mib / 1024:.1f} GiB of memory that it may have, and was stopped"


def _run_engine(cache: Cache, runtime: Runtime, setting: Setting, model: Model, recipes: bool = False) -> EngineRun:
    profile = setting.profile
    sites = tuple(site.resolve() for site in (runtime.package, *runtime.environment.sites))
    gpu = SimulatedGpu(profile, setting.driver, runtime.tools.include / "cuda.h", sites)
    limit = setting.limit_seconds or (EMULATED_LIMIT_SECONDS if runtime.emulator else LIMIT_SECONDS)
    # Triton's and vLLM's own caches go under this home, and never the user's.
    home_entry = name_entry("home", runtime.environment.prefix, profile.gpu)
    home = cache.folder(home_entry, lambda _: None)
    log = home / (re.sub(r"[^\w.]+", "-", model.name).strip("-.")[-100:] + ".log")
    # In /tmp, since a socket's path must be short.
    with cache.locked(home_entry), tempfile.TemporaryDirectory() as name:
        python, folder, question, answer, socket = map(Path(name).joinpath, ("python", "model", "in", "out", "gpu"))
        layers = model.write_shrunk(folder)
        runtime.write_python(python)
        request = {"python": python, "model": folder, "eager": setting.eager, "options": model.make_engine_options()}
        question.write_text(json.dumps(request | {"recipes": recipes}, default=str))
        variables = make_environment() | runtime.variables | _SETTINGS | {"HOME": str(home), "TMPDIR": name}
        variables |= {"KILN_DEVICE_SOCKET": str(socket), "KILN_DEVICE_NAME": find_device(profile).name}
        variables |= {"TRITON_LIBCUDA_PATH": str(runtime.simulator), "TORCHINDUCTOR_CACHE_DIR": str(home / "inductor")}
        with answering(gpu, socket):
            command: Command = [python, "-P", Path(__file__).with_name("engine.py"), question, answer]
            ending = _start(command, log, variables, Path(name), limit, setting.memory_mib)
        said = json.loads(answer.read_bytes()) if answer.exists() else {}
    lacking = model.list_lacking_families(profile, runtime.subject)
    return EngineRun(model.name, profile, setting.driver, runtime.subject.vllm, gpu, layers, log, said, ending, lacking)


def _note_limits(results: Sequence[ModelResult]) -> Iterator[Finding]:
    if modules := {name: units for result in results for name, units in result.flashinfer.items()}:
        message = "The first start on the GPU will compile these modules of FlashInfer. Their kernels were not checked."
        remedy = "`vllm-kiln install --model MODEL` compiles them ahead."
        evidence = sample((f"{name}: {units} units" for name, units in modules.items()), 20)
        yield Finding.note("flashinfer-jit", message, remedy, evidence)
    message = "The GPU was simulated: no kernel was run, and no number was checked."
    yield Finding.note("simulated", message, "On the real GPU, run `vllm-kiln smoke`.")


def _require_startable(subject: Subject, profile: Profile) -> Distribution:
    if not isinstance(subject, Distribution) or not subject.libraries:
        raise InputError(f"{subject.name} is not a whole vLLM.", "Give a wheel, an environment or vllm==VERSION.")
    if cpus := {library.cpu for library in subject.libraries} - {profile.cpu}:
        message = f"{subject.name} is for the {min(cpus)} CPU, and {profile.name} is {profile.cpu}."
        raise InputError(message, "Give the wheel for that CPU, or another --profile.")
    if faults := [fault for fault in check_wholeness(subject, profile, "warning") if fault.id in ("record", "tags")]:
        raise InputError(f"{subject.name} is damaged.", "Download or build it again.", faults)
    return subject


def require_devices(profile: Profile) -> None:
    for member in profile.members:
        find_device(member)


def _prepare(cache: Cache, path: Path, profile: Profile) -> Runtime:
    require_devices(profile)
    with cache.scratch() as scratch, open_subject(path, scratch) as opened:
        subject = _require_startable(opened, profile)
    return (prepare_environment if subject.site_packages else prepare_wheel)(cache, path, subject, profile)


def find_flashinfer_recipes(cache: Cache, python: Path, setting: Setting, models: Sequence[Model]) -> list[Recipe]:
    """Find a recipe for each module that these models would have FlashInfer compile in that environment."""
    runtime = _prepare(cache, python, setting.profile)
    recipes: dict[str, object] = {}
    for one_gpu, model in product(setting.split_by_gpu(), models):
        get_reporter().step(f"Starting {model.name} on a simulated GPU, to see what FlashInfer would compile")
        run = _run_engine(cache, runtime, one_gpu, model, recipes=True)
        recipes |= run.answer.get("recipes", {})
        if not run.finished:
            get_reporter().warn(f"{model.name} did not start, so some may be missed. The log is {run.log}")
    return list(map(Recipe.model_validate, recipes.values()))


def rehearse(cache: Cache, path: Path, setting: Setting, models: Sequence[Model]) -> Rehearsal:
    """Start each model or, if there is none, each sample for the profile's families."""
    profile = setting.profile
    runtime = _prepare(cache, path, profile)
    subject = runtime.subject
    results = {}
    findings = []
    for one_gpu in setting.split_by_gpu():
        for model in models or choose_samples(one_gpu.profile, subject):
            name = f"{model.name} on {one_gpu.profile.name}" if profile.combines else model.name
            get_reporter().step(f"Starting {name}" + (" under qemu" if runtime.emulator else ""))
            results[name], found = judge(replace(_run_engine(cache, runtime, one_gpu, model), model=name))
            findings += found
    launched = {kernel.family for result in results.values() for kernel in result.kernels}
    if not models and (idle := [name for name in list_called_families(profile, subject) if name not in launched]):
        findings.append(Finding.note("not-launched", f"No sample launched {', '.join(idle)}.", "`verify` covers them."))
    findings += _note_limits(list(results.values()))
    return Rehearsal(
        ok=not has_errors(findings),
        subject=subject.name,
        profile=profile.name,
        driver_cuda=setting.driver,
        eager=setting.eager,
        models=results,
        findings=tuple(sort_by_severity(findings)),
    )
