"""One model's trial: a start of the engine and, if that stopped for no certain reason, the starts that tell why."""

import ast
import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_kiln.base.findings import has_errors
from vllm_kiln.simulator import blame
from vllm_kiln.simulator.engine import Engine
from vllm_kiln.simulator.models import Model
from vllm_kiln.simulator.outcome import Circumstances, Trial, judge
from vllm_kiln.simulator.start_files import StartFiles

_MISSED_TEXT = re.compile(r"KeyError: ('\W.*')")
_MISSED_ROLE = re.compile(r"AttributeError: .* has no attribute '?(\w+_token)(_id)?'?(\. Did you mean.*)?")
_MOST_TOKENS = 12


@dataclass(frozen=True)
class Stage:
    """This is what all the models on one GPU share."""

    engine: Engine
    circumstances: Circumstances
    logs: Path
    triton_cache: Path
    eager: bool
    wants_recipes: bool


def find_missed_token(error: str) -> str | None:
    """Find the token that a model's code asked its tokenizer for: its text, or its role, such as `audio_bos_token`."""
    if text := _MISSED_TEXT.fullmatch(error):
        with suppress(SyntaxError, ValueError):
            return str(ast.literal_eval(text[1]))
    return role[1] if (role := _MISSED_ROLE.fullmatch(error)) else None


def _start(
    stage: Stage, model: Model, name: str, *, towers: bool, as_given: bool = False, tokens: tuple[str, ...] = ()
) -> Trial:
    """Start it cut down or, with `as_given`, whole and only as far as its weights."""
    suffix = ".whole" if as_given else "" if towers else ".text"
    log = stage.logs / (re.sub(r"[^\w.]+", "-", model.name).strip("-.")[-100:] + f"{suffix}.log")
    with tempfile.TemporaryDirectory() as scratch:
        files = StartFiles(model, Path(scratch), as_given)
        job = {"model": files.whole, "options": model.serve_options, "quantization": model.quantization}
        job |= {"cwd": Path.cwd(), "eager": stage.eager, "recipes": stage.wants_recipes}
        job |= {"towers": towers, "as_given": as_given, "tokens": tokens, "triton_cache": stage.triton_cache}
        start = stage.engine.start(job, files.reply, model.variables, log)
    # Only vLLM's code for the model knows all the tokens that a made-up tokenizer must have.
    missed = find_missed_token(start.answer.get("error", "")) if "made_up_processor" in start.answer else None
    if missed and missed not in tokens and len(tokens) < _MOST_TOKENS:
        return _start(stage, model, name, towers=towers, as_given=as_given, tokens=(*tokens, missed))
    circumstances = stage.circumstances
    lacking = (
        family
        for each in filter(None, (model, files.draft))
        for family in each.list_lacking_families(circumstances.profile, circumstances.subject)
    )
    is_refused = blame.is_refusal(start) and (as_given or start.answer["stage"] == "reading")
    return Trial(name, circumstances, start, files.layers, tuple(dict.fromkeys(lacking)), is_refused)


def _is_settled(trial: Trial) -> bool:
    return trial.start.finished or has_errors(judge(trial)[1])


def _start_and_confirm(stage: Stage, model: Model, name: str, towers: bool) -> Trial:
    trial = _start(stage, model, name, towers=towers)
    if _is_settled(trial) or not blame.is_refusal(trial.start):
        return trial
    # The refusal may be of the shorter model, or of the small batches that it was given.
    whole = _start(stage, model, name, towers=towers, as_given=True)
    return whole if whole.is_refused else trial


def try_model(stage: Stage, model: Model, name: str) -> Trial:
    trial = _start_and_confirm(stage, model, name, towers=True)
    if _is_settled(trial) or not trial.start.lacks_towers:
        return trial
    text = _start_and_confirm(stage, model, name, towers=False)
    return replace(text, with_towers=trial.start) if _is_settled(text) else trial
