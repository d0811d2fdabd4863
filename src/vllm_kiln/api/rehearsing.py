"""`rehearse`."""

from collections.abc import Sequence

from vllm_kiln.api.arguments import Models, PathLike, ProfileLike, working
from vllm_kiln.base.errors import InputError
from vllm_kiln.base.progress import Reporter
from vllm_kiln.base.values import ensure_list
from vllm_kiln.host.gpu import choose_driver, find_target
from vllm_kiln.records.rehearsal import Rehearsal
from vllm_kiln.simulator import run
from vllm_kiln.simulator.models import open_models, read_shell_variables
from vllm_kiln.sources.official import fetch_named_wheel


def rehearse(
    subject: PathLike,
    profile: ProfileLike,
    models: Models = (),
    *,
    serve_options: Sequence[str] = (),
    driver_cuda: str | None = None,
    eager: bool = False,
    timeout: int | None = None,
    memory_mib: int | None = None,
    cache_dir: PathLike | None = None,
    reporter: Reporter | None = None,
) -> Rehearsal:
    """Start each model in a wheel, an environment or `vllm==X`, on a simulated GPU. A failure is in the report.

    `serve_options` are the words that follow `vllm serve MODEL`.
    """
    if isinstance(serve_options, str):
        raise InputError("serve_options is one string.", 'Give a list of words, such as ["--dtype", "float16"].')
    if serve_options and not models:
        raise InputError("Options of `vllm serve` need a model.", "Name one with --model, such as sample:dense.")
    if any(limit is not None and limit < 1 for limit in (timeout, memory_mib)):
        raise InputError("timeout and memory_mib must be 1 or more.", "Leave one out to have its default.")
    target = find_target(profile)
    setting = run.Setting(target, choose_driver(target, driver_cuda), eager, timeout, memory_mib)
    with working(cache_dir, reporter) as cache:
        opened = open_models(ensure_list(models), list(map(str, serve_options)), read_shell_variables())
        return run.rehearse(cache, fetch_named_wheel(cache, subject, target.cpu), setting, opened)
