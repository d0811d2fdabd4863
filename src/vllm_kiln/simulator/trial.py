"""One model's trial: a start of the engine and, if that stopped for no certain reason, the starts that tell why."""

import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_kiln.base.findings import has_errors
from vllm_kiln.simulator import blame
from vllm_kiln.simulator.engine import Engine, Table
from vllm_kiln.simulator.models import Model, find_draft
from vllm_kiln.simulator.outcome import Circumstances, Trial, judge
from vllm_kiln.simulator.shrink import count_fewest_layers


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
        self._model = model
        self._folder = folder
        self._as_given = as_given
        self.layers: int | None = None
        self.draft: Model | None = None

    def _write(self, model: Model, name: str, fewest: int) -> tuple[Path, int | None]:
        folder = self._folder / name
        return folder, model.write(folder, None if self._as_given else fewest)

    def write(self, reading: Table) -> Table:
        self.draft = find_draft(reading["speculation"])
        draft_config = self.draft.files["config.json"] if self.draft else {}
        fewest = count_fewest_layers(reading["layer_types"], reading["speculation"].get("method"), draft_config)
        folder, self.layers = self._write(self._model, "model", fewest)
        if reading["needs_processor"]:
            self._model.link_processor_files(folder)
        # A draft that reads its target's layers counts on all of its own.
        is_tied = count_fewest_layers(None, None, draft_config) > count_fewest_layers(None, None, {})
        draft = self._write(self.draft, "draft", 1000 if is_tied else 0)[0] if self.draft else None
        return {"model": folder, "draft": draft}


def _start(stage: Stage, model: Model, name: str, *, towers: bool = True, as_given: bool = False) -> Trial:
    """Start it cut down or, with `as_given`, whole and only as far as its weights."""
    suffix = ".whole" if as_given else "" if towers else ".text"
    log = stage.logs / (re.sub(r"[^\w.]+", "-", model.name).strip("-.")[-100:] + f"{suffix}.log")
    with tempfile.TemporaryDirectory() as scratch:
        whole = Path(scratch, "whole")
        model.write(whole, None)
        files = _Files(model, Path(scratch), as_given)
        job = {"model": whole, "options": model.serve_options, "quantization": model.quantization, "cwd": Path.cwd()}
        job |= {"eager": stage.eager, "recipes": stage.wants_recipes, "towers": towers, "as_given": as_given}
        start = stage.engine.start(job, files.write, model.variables, log)
    circumstances = stage.circumstances
    lacking = (
        family
        for each in filter(None, (model, files.draft))
        for family in each.list_lacking_families(circumstances.profile, circumstances.subject)
    )
    needs_code = "auto_map" in model.files["config.json"]
    is_refused = blame.is_refusal(start) and (as_given or start.answer["stage"] == "reading")
    return Trial(name, circumstances, start, files.layers, tuple(dict.fromkeys(lacking)), is_refused, needs_code)


def _is_settled(trial: Trial) -> bool:
    return trial.start.finished or has_errors(judge(trial)[1])


def try_model(stage: Stage, model: Model, name: str) -> Trial:
    trial = _start(stage, model, name)
    if _is_settled(trial):
        return trial
    # The refusal may be of the shorter model, or of the small batches that it was given.
    if blame.is_refusal(trial.start) and (whole := _start(stage, model, name, as_given=True)).is_refused:
        return whole
    if trial.start.answer.get("has_towers") and not trial.start.answer.get("tower_ran"):
        text = _start(stage, model, name, towers=False)
        return replace(text, with_towers=trial.start) if _is_settled(text) else trial
    return trial
