"""Verify official wheels against each profile of their CPU, and print a Markdown table of what is wrong.

`survey_releases.py WHEEL...`. Run it on a new release: an error in core or moe for a GPU that the wheel
was built for means that families.toml must learn a kernel.
"""

import sys
from pathlib import Path

from vllm_kiln.cache.store import Cache
from vllm_kiln.gpus.profile import read_profiles
from vllm_kiln.kernels.subject import open_subject
from vllm_kiln.kernels.verify import Check, verify
from vllm_kiln.records.report import Report


def summarise(report: Report) -> str:
    families = report.families.items()
    failing = {name: family.status for name, family in families if family.verdict == "fails" and not family.refused}
    if "core" in failing and sum(status != "jit" for status in failing.values()) > 3:
        failing = {"core": failing["core"], "most others": failing["core"]}
    by_status = {status: [name for name in failing if failing[name] == status] for status in failing.values()}
    parts = [f"{status.replace('jit', 'PTX too new')}: {', '.join(names)}" for status, names in by_status.items()]
    grave = (finding.id for finding in report.findings if finding.severity != "note")
    parts += [id_ for id_ in grave if not id_.startswith(("kernels", "ptx"))]
    slow = [name for name, family in families if family.verdict == "slow to start"]
    return "; ".join(parts) or "passes" + (f"; JIT: {', '.join(slow)}" if slow else "")


def main(wheels: list[str]) -> None:
    print("| vLLM | Profile | Result |\n|---|---|---|")
    for wheel in wheels:
        with open_subject(Path(wheel), Cache.at(None).root / "scratch") as subject:
            for profile in read_profiles():
                if profile.cpu == subject.libraries[0].cpu:
                    report = verify(subject, Check(profile, profile.platform.driver_cuda))
                    print(f"| {subject.vllm} | {profile.name} | {summarise(report)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
