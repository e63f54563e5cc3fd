"""What the scripted model says to each agent: a session with a command, a screenshot, a sub-agent,
and then long outputs until the agent compacts its history."""

import json
import re

TASK = "Look at the project."
SUBTASK = "Count the errands."
SUBANSWER = "There are forty-two errands."
SUMMARY = "So far the orchard was surveyed."
FAREWELL = "The session is complete."
_ASKS_FOR_A_SUMMARY = re.compile(
    r"summary of the conversation|checkpoint compaction|handoff summary", re.I
)
_MOST_LONG_OUTPUTS = 60


def _wait_for_codexs_agent(prompt):
    ids = re.findall(r'"agent_id": ?"(.*?)"', prompt)
    return "multi_agent_v1.wait_agent", {"targets": ids[-1:]}


def _tools(agent, project):
    """Each agent's own way to run a command, to see an image, and to delegate."""
    image = str(project / "screen.png")
    task = {"description": "Count", "prompt": SUBTASK}
    return {
        "claude": (
            lambda line: ("Bash", {"command": line}),
            ("Read", {"file_path": image}),
            [
                ("ToolSearch", {"query": "select:NotebookEdit", "max_results": 1}),
                ("Agent", task | {"subagent_type": "general-purpose"}),
            ],
        ),
        "codex": (
            lambda line: ("exec_command", {"cmd": line}),
            ("view_image", {"path": image}),
            [("multi_agent_v1.spawn_agent", {"message": SUBTASK}), _wait_for_codexs_agent],
        ),
        "kimi": (
            lambda line: ("Bash", {"command": line}),
            ("ReadMediaFile", {"path": image}),
            [("Agent", task)],
        ),
    }[agent]


class Script:
    def __init__(self, agent, project):
        self._steps = self._session(*_tools(agent, project))
        next(self._steps)

    def answer(self, prompt, images):
        """The kind of request, and the model's text."""
        users = re.findall(r"<\|im_user\|>(.*?)<\|im_end\|>", prompt, re.S)
        last_turn = prompt.split("<|im_end|>")[-2]
        call = None
        if (
            "<|im_user|>" in last_turn
            and _ASKS_FOR_A_SUMMARY.search(last_turn[-6000:])
            and ("<|tool_call_begin|>" in prompt)
        ):
            kind, text = "compaction", f"<summary>{SUMMARY}</summary>"
        elif "tool_declare" not in prompt:
            kind, text = "aside", "Fine."
        elif any(SUBTASK in turn for turn in users) and SUBTASK + '"' not in prompt:
            kind, text = "sub-agent", SUBANSWER
        else:
            kind, call = self._steps.send((prompt, images))
            text = "" if call else FAREWELL
        if call:
            name, arguments = call
            text += (
                f"<|tool_calls_section_begin|><|tool_call_begin|>functions.{name}:"
                f"{prompt.count('<|tool_call_begin|>')}<|tool_call_argument_begin|>"
                f"{json.dumps(arguments)}<|tool_call_end|><|tool_calls_section_end|>"
            )
        thought = "Let me see.</think>" if prompt.endswith("<think>") else ""
        return kind, f"{thought}{text}<|im_end|>"

    def _session(self, run, look, delegate):
        """It is sent each prompt, and yields what that showed and the next call."""
        yield
        prompt, _ = yield "start", run("cat note.txt")
        _, images = yield "read a command's output" * ("seven pears" in prompt), look
        shown = "saw the screenshot" * (images == 1)
        for call in delegate:
            prompt, _ = yield shown, call(prompt) if callable(call) else call
            shown = ""
        for index in range(_MOST_LONG_OUTPUTS):
            if SUMMARY in prompt:
                break
            shown = "read the sub-agent's answer" * (SUBANSWER in prompt)
            prompt, _ = yield shown, run(f"cat long-{index}.txt")
        while True:
            yield "went on from the summary" * (SUMMARY in prompt), None
