"""Runs real coding agents against a scripted model, with the settings in docs/serving.md.

It is not part of the suite. The agents must be on the PATH, and KDTREE_KIMI_FILES must be set:

    unshare --map-root-user --net python -m tests.agents.run SCRATCH claude codex kimi
"""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

from PIL import Image

from tests.agents.script import FAREWELL, TASK
from tests.support import commands
from tests.support.replicas import answers, bring_loopback_up
from tests.support.servers import Remote, wait_until

KEY = "open-sesame"
# Each agent's heading in the docs, the file that its settings go to, and a run without questions.
AGENTS = {
    "claude": ("Claude Code", "settings.sh", '. ~/settings.sh; claude -p "$0" --allowedTools Bash'),
    "codex": ("Codex", ".codex/config.toml", 'codex exec --skip-git-repo-check "$0"'),
    "kimi": ("Kimi Code", "settings.sh", '. ~/settings.sh; kimi -p "$0"'),
}
MUST_HAPPEN = (
    *("read a command's output", "saw the screenshot", "sub-agent", "read the sub-agent's answer"),
    *("compaction", "went on from the summary"),
)


def first_block_under(heading):
    page = (commands.ROOT / "docs/serving.md").read_text()
    return re.search(rf"^#+ {heading}\n.*?```\w+\n(.*?)```", page, re.S | re.M)[1]


def write_project(folder):
    folder.mkdir(parents=True)
    (folder / "note.txt").write_text("seven pears\n")
    Image.effect_mandelbrot((1280, 800), (-2, -1, 1, 1), 50).save(folder / "screen.png")
    for index in range(60):  # short enough for each agent to pass on whole, and rich in tokens
        lines = (random.randbytes(40).hex() for _ in range(330))
        (folder / f"long-{index}.txt").write_text("\n".join(lines))


def run_session(agent, scratch):
    heading, settings, command = AGENTS[agent]
    write_project(scratch / "project")
    (path := scratch / "home" / settings).parent.mkdir(parents=True)
    path.write_text(first_block_under(heading))
    flags = ["--served-model-name", "moonshotai/Kimi-K2.6", "--api-key", KEY]
    flags += re.findall(r"(--[a-z-]+) '(.*)'", first_block_under("Coding agents"))[0]
    with (scratch / "server.log").open("w") as log:
        server = commands.start("-m", "tests.agents.server", agent, scratch, *flags, stderr=log)
    try:
        wait_until(lambda: server.poll() is not None or answers(Remote(8000), "/health"))
        env = {"PATH": os.environ["PATH"], "HOME": str(scratch / "home"), "KDTREE_API_KEY": KEY}
        with (scratch / "agent.log").open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            line = "timeout", "100", "bash", "-c", command, TASK
            return subprocess.run(line, cwd=scratch / "project", env=env, **streams).returncode
    finally:
        server.terminate()
        server.wait(60)


def report(agent, scratch, status):
    """Returns whether the session had all that it must."""
    requests = list(map(json.loads, (scratch / "requests.jsonl").read_text().splitlines()))
    kinds = [request["kind"] for request in requests]
    faults = [f"never: {each}" for each in MUST_HAPPEN if each not in kinds]
    faults += [kind for kind in kinds if kind.startswith("forbidden")]
    faults += re.findall(r"POST \S+ [45]\d\d .*", (scratch / "server.log").read_text())
    if status or FAREWELL not in (scratch / "agent.log").read_text():
        faults.append(f"it did not finish; the status was {status}")
    tokens = [request["tokens"] for request in requests]
    share = sum(request["cached"] for request in requests) / sum(tokens)
    version = subprocess.getoutput(f"{agent} --version").splitlines()[-1]
    print(f"{version}: {len(requests)} requests, up to {max(tokens):,} tokens, {share:.0%} cached")
    print(*faults or ["ok"], sep="\n", flush=True)
    return not faults


def main(scratch, *agents):
    bring_loopback_up()
    passed = []
    for agent in agents:
        shutil.rmtree(own := Path(scratch).resolve() / f"kdtree-{agent}", ignore_errors=True)
        passed.append(report(agent, own, run_session(agent, own)))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
