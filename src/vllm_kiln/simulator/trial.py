"""One model's trial: a start of the engine and, if that stopped for no certain reason, the starts that tell why."""

import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_kiln.base.findings import has_errors
from vllm_kiln.simulator import blame
from vllm_kiln.simulator.engine import Engine, Table
from vllm_kiln.simulator.models import Model, find_draft
from vllm_kiln.simulator.other_files import CODE, PROCESSOR
from vllm_kiln.simulator.outcome import Circumstances, Trial, judge
from vllm_kiln.simulator.shrink import count_fewest_layers

_TOWER_KEY = re.compile(r"vision|visual|audio|image|num_mel_bins|thinker")
_MISSED_TOKEN = re.compile(r"KeyError: '(\W.*\W)'")
_MOST_TOKENS = 8


@dataclass(frozen=True)
class Stage:
    """This is what all the models on one GPU share."""

    engine: Engine
    circumstances: Circumstances
    logs: Path
    eager: bool
    wants_recipes: bool


class _Files:
    """This writes the files with which one start is made, once vLLM has said what the model is."""

    def __init__(self, model: Model, folder: Path, as_given: bool) -> None:
        self.whole = folder / "whole"
        self._model = model
        self._folder = folder
        self._as_given = as_given
        self.layers: int | None = None
        self.draft: Model | None = None
        self._is_trusted = False
        model.write(self.whole, None)
        # For some models, vLLM asks the processor as soon as it reads the config.
        if any(map(_TOWER_KEY.search, model.files["config.json"])):
            model.copy_files(self.whole, PROCESSOR)

    def _write(self, model: Model, name: str, fewest: int | None, count: int | None = None) -> tuple[Path, int | None]:
        folder = self._folder / name
        layers = model.write(folder, None if self._as_given else fewest, count)
        if self._is_trusted:
            model.copy_files(folder, CODE)
        return folder, layers

    def reply(self, question: Table) -> Table:
        match question:
            case {"trusts_code": True}:
                return self._bring_code()
            case {"headers_of": folder}:
                model = self.draft if self.draft and Path(folder).name == "draft" else self._model
                return {"headers": model.headers}
        return self._write_short(question)

    def _bring_code(self) -> Table:
        """Only now, since parts of vLLM have run a model's code without being allowed to."""
        self._is_trusted = True
        self._model.copy_files(self.whole, CODE)
        return {"has_code": self._model.has_its_code_in(self.whole)}

    def _write_short(self, reading: Table) -> Table:
        self.draft = find_draft(reading["speculation"])
        draft_config = self.draft.files["config.json"] if self.draft else {}
        fewest = count_fewest_layers(reading["layer_types"], reading["speculation"].get("method"), draft_config)
        folder, self.layers = self._write(self._model, "model", fewest, reading["layers"])
        if reading["needs_processor"]:
            self._model.copy_files(folder, PROCESSOR)
        # A draft that reads its target's layers counts on all of its own.
        is_tied = count_fewest_layers(None, None, draft_config) > count_fewest_layers(None, None, {})
        draft = self._write(self.draft, "draft", None if is_tied else 0)[0] if self.draft else None
        return {"model": folder, "draft": draft}


def _start(
    stage: Stage, model: Model, name: str, *, towers: bool, as_given: bool = False, tokens: tuple[str, ...] = ()
) -> Trial:
    """Start it cut down or, with `as_given`, whole and only as far as its weights."""
    suffix = ".whole" if as_given else "" if towers else ".text"
    log = stage.logs / (re.sub(r"[^\w.]+", "-", model.name).strip("-.")[-100:] + f"{suffix}.log")
    with tempfile.TemporaryDirectory() as scratch:
        files = _Files(model, Path(scratch), as_given)
        job = {"model": files.whole, "options": model.serve_options, "quantization": model.quantization}
        job |= {"cwd": Path.cwd(), "eager": stage.eager, "recipes": stage.wants_recipes}
        job |= {"towers": towers, "as_given": as_given, "tokens": tokens}
        start = stage.engine.start(job, files.reply, model.variables, log)
    # Only vLLM's code for the model knows all the tokens that a made-up tokenizer must have.
    missed = _MISSED_TOKEN.fullmatch(start.answer.get("error", "")) if "made_up_processor" in start.answer else None
    if missed and missed[1] not in tokens and len(tokens) < _MOST_TOKENS:
        return _start(stage, model, name, towers=towers, as_given=as_given, tokens=(*tokens, missed[1]))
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
