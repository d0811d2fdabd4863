"""Run gate 1 for releases against profiles, and print a Markdown table.

`plan_matrix.py 0.27.1,0.35.0 thor,spark [OPTIONS FOR PLAN...]`. Reasons for failures go to stderr.
"""

import json
import subprocess
import sys


def cell(release: str, profile: str, options: list[str]) -> str:
    command = [sys.executable, "-m", "vllm_kiln", "plan", "--vllm", release, "--profile", profile, "--json", *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == 0:
        return f"{len(json.loads(done.stdout)['units'])} units"
    print(f"{release} for {profile}:\n{done.stderr}", file=sys.stderr, flush=True)
    return "refused" if done.returncode == 2 else "fails"


def main(releases: str, profiles: str, *options: str) -> None:
    names = profiles.split(",")
    print("| vLLM | " + " | ".join(names) + " |\n" + "|---" * (len(names) + 1) + "|")
    for release in releases.split(","):
        print(f"| {release} | " + " | ".join(cell(release, name, list(options)) for name in names) + " |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
