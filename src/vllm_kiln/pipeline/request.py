"""What the user asks to have built. Its fields are the one list of `build`'s options."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Self, get_type_hints

from pydantic import ConfigDict, Field, PositiveInt, ValidationError, model_validator
from pydantic.dataclasses import dataclass
from pydantic_core import ArgsKwargs

from vllm_kiln.base.documents import describe_problems
from vllm_kiln.base.errors import InputError
from vllm_kiln.base.process import get_host_cpu
from vllm_kiln.base.values import Minor, MinorField
from vllm_kiln.gpus.profile import ANY_CASE
from vllm_kiln.host.machine import Capacity, measure_capacity
from vllm_kiln.pipeline.options import (
    ONE_OR_MANY,
    LockChoice,
    Option,
    ProfileChoice,
    PullRequests,
    PythonChoice,
    Text,
    Trait,
    UserPath,
    UserPaths,
    VersionText,
    Words,
)
from vllm_kiln.records.pins import CutlassRoute, ExternalsChoice
from vllm_kiln.sources import commits
from vllm_kiln.sources.cutlass import UPSTREAM
from vllm_kiln.sources.urls import VLLM_REPOSITORY
from vllm_kiln.toolchain.own import Own

_RULE = Trait.DECIDED_BY_LOCK | Trait.MATRIX
_COMPILE_RULE = _RULE | Trait.SHAPES_COMPILE
_LOCATION = Trait.REPRODUCE | Trait.MATRIX
_MACHINE = Trait.REPRODUCE | Trait.BENCH


@dataclass(frozen=True, config=ConfigDict(extra="forbid", defer_build=True))
class Request:
    """This asks for a build. Each field also goes by the name of its option, such as `patch` for `patches`."""

    profile: ProfileChoice
    vllm: Annotated[
        Text | None,
        Option(
            "--vllm SOURCE",
            "A release, `latest`, GIT_URL@REF, a GitHub page, a folder or a .tar.gz. Default: the profile's.",
            _MACHINE,
        ),
    ] = None
    cuda: Annotated[
        MinorField | None,
        Option(
            "--cuda X.Y",
            "The compiler's series. Default: upstream's, or the next that has no known fault.",
            _COMPILE_RULE,
        ),
    ] = None
    python: Annotated[
        PythonChoice | None,
        Option(
            "--python X.Y|PATH", "A version, or an environment whose torch to build against.", _RULE | Trait.REPRODUCE
        ),
    ] = None
    cuda_home: Annotated[
        UserPath | None, Option("--cuda-home PATH", "A CUDA toolkit to build with, in place of ours.", Trait.REPRODUCE)
    ] = None
    release_wheel: Annotated[
        UserPath | None,
        Option("--release-wheel FILE", "The wheel to take externals from. Default: the index's.", _LOCATION | _MACHINE),
    ] = None
    cutlass: Annotated[
        Annotated[CutlassRoute, ANY_CASE] | None,
        Option(
            "--cutlass pinned|bundled",
            "Default: pinned if git can reach it, else bundled.",
            _COMPILE_RULE | Trait.BENCH,
        ),
    ] = None
    cutlass_url: Annotated[Text, Option("--cutlass-url URL", "Where to clone the pinned CUTLASS from.", _LOCATION)] = (
        UPSTREAM
    )
    patches: Annotated[UserPaths, Option("--patch FILE", "A diff to apply to vLLM.", _LOCATION)] = ()
    pr: Annotated[PullRequests, Option("--pr N|URL", "A pull request to apply.", _RULE)] = ()
    pr_repo: Annotated[Text, Option("--pr-repo URL", "Where pull requests are fetched from.", _LOCATION)] = (
        VLLM_REPOSITORY
    )
    skip_patches: Annotated[Words, Option("--skip-patch NAME", "One of our patches to leave out.", _RULE)] = ()
    with_patches: Annotated[Words, Option("--with-patch NAME", "One of our opt-in patches to apply.", _RULE)] = ()
    externals: Annotated[
        Annotated[ExternalsChoice, ANY_CASE] | None,
        Option(
            "--externals release|source|none",
            "Default: each project from an official wheel with its pin, or else from source.",
            _COMPILE_RULE,
        ),
    ] = None
    external: Annotated[
        tuple[Text, ...],
        ONE_OR_MANY,
        Option(
            "--external NAME=WHERE",
            "A git URL or a folder to compile one external project from.",
            _MACHINE | Trait.MATRIX | Trait.SHAPES_COMPILE,
        ),
    ] = ()
    families: Annotated[
        Words,
        Option("--families NAMES", "Build only these quantisation families or formats, or `none`.", _COMPILE_RULE),
    ] = ()
    for_model: Annotated[
        UserPaths, Option("--for-model MODEL", "Build only the kernels that this model can launch.", _COMPILE_RULE)
    ] = ()
    debug_info: Annotated[
        bool, Option("--debug-info", "Keep symbols and debug information for host code.", _COMPILE_RULE & ~Trait.MATRIX)
    ] = False
    locked: Annotated[LockChoice | None, Option("--locked FILE", "Use exactly the inputs of this kiln.lock.")] = None
    reuse_release: Annotated[
        bool,
        Option(
            "--reuse-release",
            "For a change to Python only: take every library from an official wheel.",
            _RULE,
        ),
    ] = False
    rehearse: Annotated[
        bool, Option("--rehearse", "Gate 3: publish the wheel only if vLLM starts on a simulated GPU.", Trait.MATRIX)
    ] = False
    compare: Annotated[
        bool,
        Option("--compare", "Show, kernel by kernel, that the wheel holds the official wheel's code.", Trait.MATRIX),
    ] = False
    jobs: Annotated[
        PositiveInt | None, Option("--jobs -j N", "Most jobs at once. Default: MAX_JOBS, or all cores.", _MACHINE)
    ] = None
    memory: Annotated[
        Annotated[float, Field(ge=0.5, le=1e6)] | None,
        Option("--memory GIB", "The memory budget. Default: what is available.", _MACHINE),
    ] = None
    distribute: Annotated[
        bool, Option("--distribute", "Compile on the workers of a `cluster`.", Trait.SHAPES_COMPILE)
    ] = False
    cluster: Annotated[UserPath, Option("--cluster DIR", "The folder that `cluster` wrote, for --distribute.")] = Path(
        "cluster"
    )
    vllm_version: Annotated[
        VersionText | None, Option("--vllm-version V", "The version of a source that has no usable tag.", _RULE)
    ] = None
    torch: Annotated[
        VersionText | None, Option("--torch V", "Build against this torch, and not the one that vLLM pins.", _RULE)
    ] = None
    commit_wheels: Annotated[
        Text, Option("--commit-wheels URL", "Where vLLM's wheels for each commit are.", _LOCATION)
    ] = commits.UPSTREAM
    line_info: Annotated[
        bool, Option("--line-info", "Add the kernels' source lines, for a profiler.", _COMPILE_RULE & ~Trait.MATRIX)
    ] = False

    @model_validator(mode="wrap")
    @classmethod
    def _take_options(cls, given: ArgsKwargs, validate: Callable[[ArgsKwargs], Self]) -> Self:
        fields = {option.flags[0][2:].replace("-", "_"): name for name, option in OPTIONS.items()}
        keywords = {fields.get(key, key): value for key, value in (given.kwargs or {}).items()}
        try:
            return validate(ArgsKwargs(given.args, keywords))
        except ValidationError as error:
            flags = {name: option.flags[0] for name, option in OPTIONS.items()}
            problems = describe_problems(error, lambda place: flags.get(place.partition(".")[0], place))
            raise InputError(f"{problems}.", "`vllm-kiln build --help` shows what each option takes.") from None

    @property
    def is_editable(self) -> bool:
        """Say whether the libraries are for a checkout, and not for a wheel."""
        return False

    @property
    def python_version(self) -> Minor | None:
        return self.python if isinstance(self.python, Minor) else None

    @cached_property
    def own(self) -> Own:
        return Own(self.python if isinstance(self.python, Path) else None, self.cuda_home)

    def list_given(self, trait: Trait, /, **harmless: object) -> list[str]:
        """List the options with this trait whose value is neither the default nor the `harmless` one."""
        values = {name: getattr(self, name) for name, option in OPTIONS.items() if trait in option.traits}
        given = (name for name, value in values.items() if value not in (getattr(Request, name), harmless.get(name)))
        return [
            OPTIONS[name].flags[0] + (f" {values[name]}" if isinstance(values[name], str) else "") for name in given
        ]

    def measure_capacity(self) -> Capacity:
        limits = measure_capacity(self.jobs, round(self.memory * 1024) if self.memory else None)
        on_the_device = self.profile.platform.shared_memory and self.profile.cpu == get_host_cpu()
        if on_the_device and self.memory is None:
            # The GPU's driver draws on the same RAM, and stalls the machine when there is none.
            return replace(limits, memory_mib=limits.memory_mib * 9 // 10)
        return limits


TYPES = get_type_hints(Request, include_extras=True)
OPTIONS: dict[str, Option] = {name: hint.__metadata__[-1] for name, hint in TYPES.items() if name != "profile"}
