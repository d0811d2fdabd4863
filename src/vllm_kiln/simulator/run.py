"""A rehearsal: one start of the engine for each model, and the report."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_kiln.base.errors import InputError
from vllm_kiln.base.findings import Finding, has_errors, sample, sort_by_severity
from vllm_kiln.base.progress import get_reporter
from vllm_kiln.base.values import Minor
from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.matching import find_device
from vllm_kiln.gpus.profile import Profile
from vllm_kiln.host.machine import measure_capacity
from vllm_kiln.kernels.subject import Distribution, Subject, open_subject
from vllm_kiln.kernels.wholeness import check_wholeness
from vllm_kiln.records.rehearsal import ModelResult, Recipe, Rehearsal
from vllm_kiln.simulator.engine import Engine, Limits
from vllm_kiln.simulator.gpu import SimulatedGpu
from vllm_kiln.simulator.models import Model, choose_samples, list_called_families
from vllm_kiln.simulator.outcome import Circumstances, judge
from vllm_kiln.simulator.runtime import Runtime, prepare_environment, prepare_wheel
from vllm_kiln.simulator.tools import name_entry
from vllm_kiln.simulator.trial import Stage, try_model

LIMIT_SECONDS = 900
EMULATED_LIMIT_SECONDS = 7200
# Of the available memory. An engine that runs away is stopped before the system kills some other program.
_MEMORY_SHARE = 0.9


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


def _choose_limits(setting: Setting, runtime: Runtime) -> Limits:
    seconds = setting.limit_seconds or (EMULATED_LIMIT_SECONDS if runtime.emulator else LIMIT_SECONDS)
    # A stated limit may count on swap, but nothing lifts a cgroup's.
    room = measure_capacity(1, setting.memory_mib).memory_mib
    return Limits(seconds, room if room == setting.memory_mib else int(room * _MEMORY_SHARE))


@contextmanager
def _staging(cache: Cache, runtime: Runtime, setting: Setting, wants_recipes: bool) -> Iterator[Stage]:
    profile = setting.profile
    sites = tuple(site.resolve() for site in (runtime.package, *runtime.environment.sites))
    gpu = SimulatedGpu(profile, setting.driver, runtime.tools.include / "cuda.h", sites)
    home_entry = name_entry("home", runtime.environment.prefix, profile.gpu)
    home = cache.folder(home_entry, lambda _: None)
    triton_cache = cache.folder(name_entry("triton", profile.gpu), lambda _: None)
    circumstances = Circumstances(runtime.subject, profile, setting.driver)
    with cache.locked(home_entry), closing(Engine(runtime, gpu, home, _choose_limits(setting, runtime))) as engine:
        yield Stage(engine, circumstances, home, triton_cache, setting.eager, wants_recipes)


def _drop_modules(result: ModelResult, compiled: Collection[str]) -> ModelResult:
    left = {name: units for name, units in result.flashinfer.items() if name not in compiled}
    return result.model_copy(update={"flashinfer": left})


def _note_compiled(modules: Collection[str]) -> Iterator[Finding]:
    if modules:
        message = "These modules of FlashInfer were compiled after the rehearsal, so their kernels were not checked."
        remedy = "`vllm-kiln rehearse` on this environment now checks them."
        yield Finding.note("flashinfer-compiled", message, remedy, sample(modules, 20))


def _note_limits(results: Sequence[ModelResult]) -> Iterator[Finding]:
    if modules := {name: units for result in results for name, units in result.flashinfer.items()}:
        message = "The first start on the GPU will compile these modules of FlashInfer. Their kernels were not checked."
        remedy = "`vllm-kiln install --model MODEL` compiles them ahead, except those in the CuTe DSL."
        evidence = sample((f"{name}: {units} units" for name, units in modules.items()), 20)
        yield Finding.note("flashinfer-jit", message, remedy, evidence)
    message = "The GPU was simulated: no kernel was run, and no number was checked. cuBLAS and cuDNN were left out."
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


def rehearse(
    cache: Cache,
    path: Path,
    setting: Setting,
    models: Sequence[Model],
    compile_ahead: Callable[[list[Recipe]], None] | None = None,
) -> Rehearsal:
    """Start each model or, if there is none, each sample for the profile's families.

    `compile_ahead` is given a recipe for each module that FlashInfer would compile for the models that do not fail.
    """
    profile = setting.profile
    runtime = _prepare(cache, path, profile)
    subject = runtime.subject
    results: dict[str, ModelResult] = {}
    findings = []
    recipes: dict[str, object] = {}
    for one_gpu in setting.split_by_gpu():
        with _staging(cache, runtime, one_gpu, wants_recipes=bool(compile_ahead)) as stage:
            for model in models or choose_samples(one_gpu.profile, subject):
                name = f"{model.name} on {one_gpu.profile.name}" if profile.combines else model.name
                get_reporter().step(f"Starting {name}" + (" under qemu" if runtime.emulator else ""))
                trial = try_model(stage, model, name)
                results[name], found = judge(trial)
                findings += found
                recipes |= {} if has_errors(found) else trial.start.answer.get("recipes", {})
    if compile_ahead:
        compile_ahead(list(map(Recipe.model_validate, recipes.values())))
        results = {name: _drop_modules(result, recipes) for name, result in results.items()}
        findings += _note_compiled(recipes)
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
