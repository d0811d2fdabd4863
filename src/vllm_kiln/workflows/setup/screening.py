"""What a serve line does not take from vLLM's recipe, and what is said of that."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from vllm_kiln.base.findings import Finding
from vllm_kiln.models.config import CONFIG, ModelFiles
from vllm_kiln.models.options import ServeOption, ServeOptions
from vllm_kiln.models.recipes import Recipe, Serving

# A recipe's are for a node of eight GPUs, and this machine decides.
_LAYOUT = r"parallel-(size|backend)|expert-parallel|executor-backend|^nnodes$"
# These run a stranger's code, or let a request read this machine's files. Only the user may add them.
_TRUSTING = r"^trust-|^allowed-local-media-path$"
# These name files that an installed vLLM does not have.
_LOCAL_FILES = r"^(chat-template|lora-modules|tool-parser-plugin|reasoning-parser-plugin)$"
# vLLM refuses these without the plugin that brings their parser.
_FROM_PLUGIN = {
    "tool-parser-plugin": r"^(tool-call-parser|enable-auto-tool-choice)$",
    "reasoning-parser-plugin": r"^reasoning-parser$",
}
_WITHHELD = "recipe-option-withheld"


def _list_withheld(options: ServeOptions, given: ServeOptions) -> Iterator[tuple[list[ServeOption], str]]:
    """List the options that the user has not given too, each with those that need it, and the reason."""
    reasons = {_TRUSTING: "trusts code or requests from elsewhere", _LOCAL_FILES: "names a file that is not installed"}
    for pattern, reason in reasons.items():
        for option in options.matching(pattern):
            if option.name not in given:
                needing = options.matching(_FROM_PLUGIN[option.name]) if option.name in _FROM_PLUGIN else []
                yield [option, *needing], reason


def _list_switches(serving: Serving, recipe: Recipe, requirements: Sequence[str]) -> list[str]:
    """List the variables that turn on a package which only the recipe's own steps would install."""
    steps = " ".join(recipe.list_install_commands()).lower()
    switched = {
        name: name.removeprefix("VLLM_USE_").lower() for name, value in serving.variables.items() if value == "1"
    }
    return [
        name for name, package in switched.items() if package in steps and package not in " ".join(requirements).lower()
    ]


def _describe_scope(serving: Serving) -> str:
    if serving.needs_image:
        return "for the model alone, since those for this GPU need a container image with other kernels"
    return "for this GPU" if serving.knows_gpu else "for the model alone, since it has none for this GPU"


def screen(
    serving: Serving, recipe: Recipe, name: str, files: ModelFiles, given: ServeOptions, requirements: Sequence[str]
) -> tuple[Serving, list[Finding]]:
    """Keep what can serve here as it is, and name what is left to the user."""
    message = f"The line for {name} has the options of vLLM's {recipe.path}, {_describe_scope(serving)}."
    findings = [Finding.note("recipe", message)]
    dropped = serving.options.matching(f"{_LAYOUT}|{_TRUSTING}|{_LOCAL_FILES}")
    for options, reason in _list_withheld(serving.options, given):
        dropped += options
        # With no code in the model's repository, the option does nothing.
        is_idle = options[0].name == "trust-remote-code" and "auto_map" not in files[CONFIG]
        message = f"The recipe's {shlex.join(ServeOptions(tuple(options)).words)} is left out, since it {reason}."
        remedy = "If you want it, add it after -- at the end of this command."
        findings.append(Finding.of("note" if is_idle else "warning", _WITHHELD, message, remedy))
    switches = _list_switches(serving, recipe, requirements)
    for switch in switches:
        message = f"The recipe's {switch}=1 is left out, since it needs a package that vLLM does not bring."
        findings.append(Finding.warning(_WITHHELD, message, "If you want it, add that package with --with."))
    if commands := recipe.list_install_commands():
        message = "The recipe also has these steps, which `setup` does not run."
        remedy = "Add the packages that you need with --with."
        findings.append(Finding.warning("recipe-needs-more", message, remedy, commands))
    variables = {name: value for name, value in serving.variables.items() if name not in switches}
    return replace(serving, options=serving.options.without(dropped), variables=variables), findings
