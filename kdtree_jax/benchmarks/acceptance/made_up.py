"""Writes made-up batch files to train and compare drafters on. A language model wrote the forms.

`general` and `narrow` are for training. `other` shares no subject or form with `general`, and
`narrow-held-out` shares no table or column with `narrow`.
"""

import argparse
import json
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path

from kdtree_jax.benchmarks.acceptance import topics
from kdtree_jax.cli import command

_GENERAL_FORMS = """\
Explain {topic} to {reader}.
What should {reader} know about {topic}?
Give me {count} interesting facts about {topic}.
What are the most common misunderstandings about {topic}?
Write a short essay on {topic}.
Compare {topic} with {second}.
Is there any connection between {topic} and {second}?
Write a story about {character} and {topic}.
Write a poem about {topic} for {reader}.
Write a dialogue in which {character} asks about {topic}.
Draft an email to {reader} about {topic}.
Outline a talk on {topic} in {count} parts.
Write {count} quiz questions on {topic}, with answers.
Summarize the history of {topic}.
Why do people care about {topic}?
What are the benefits and the drawbacks of {topic}?
How could {character} start learning about {topic}?
Write the opening of a news article about {topic}.
I have to teach {reader} about {topic} tomorrow. What should I do?
What might change about {topic} in the next {count} decades?
Describe {topic} as {character} would see it.
My friend says that {topic} is more important than {second}. Do you agree?
Write a blog post about {topic} and {second}.
Define {count} terms that are related to {topic}.
Write a {language} function that {task}.
Pat has {large} coins and gives {count} to each of {small} friends. How many are left?
""".splitlines()
_OTHER_FORMS = """\
Tell me about {topic}.
I am new to {topic}. Where do I begin?
Which mistakes do people make with {topic}?
Write a letter to a friend about your love of {topic}.
What makes {topic} difficult?
Make up a tale in which {topic} saves the day.
Suggest a weekend plan built around {topic}.
How has {topic} shaped everyday life?
""".splitlines()
_SQL_FORMS = """\
the {count} rows with the highest {number}
the average {number} for each {text}
how many rows have {number} above {large}
every distinct {text}, in alphabetical order
the sum of {number} for each {text}, largest first
the rows whose {number} is between {small} and {large}
each {text} that appears more than {count} times
the {text} of the row with the lowest {number}
""".splitlines()
_STYLES = (
    *("", "", "", " Be brief.", " Go into detail."),
    *(" Use simple words.", " Give an example.", " Keep a friendly tone."),
)


def _numbers(rng: random.Random) -> dict[str, int]:
    return {"count": rng.randint(3, 8), "small": rng.randint(2, 9), "large": rng.randint(80, 999)}


def _general(rng: random.Random) -> str:
    topic, second = rng.sample(topics.GENERAL, 2)
    prompt = rng.choice(_GENERAL_FORMS).format(
        topic=topic,
        second=second,
        reader=rng.choice(topics.READERS),
        character=rng.choice(topics.CHARACTERS),
        language=rng.choice(["Python", "JavaScript", "Java", "C"]),
        task=rng.choice(topics.CODE_TASKS),
        **_numbers(rng),
    )
    return prompt + rng.choice(_STYLES)


def _other(rng: random.Random) -> str:
    return rng.choice(_OTHER_FORMS).format(topic=rng.choice(topics.OTHER))


def _sql(rng: random.Random, *, held_out: bool) -> str:
    def choose(names: list[str]) -> str:
        border = len(names) * 3 // 4
        return rng.choice(names[border:] if held_out else names[:border])

    table, number, text = map(choose, (topics.TABLES, topics.NUMBER_COLUMNS, topics.TEXT_COLUMNS))
    wanted = rng.choice(_SQL_FORMS).format(number=number, text=text, **_numbers(rng))
    return (
        f"The table {table} has the columns id, {text} and {number}. "
        f"Write an SQL query that returns {wanted}, and explain it."
    )


_FILES: dict[str, tuple[Callable[[random.Random], str], int]] = {
    "general": (_general, 16_000),
    "other": (_other, 128),
    "narrow": (partial(_sql, held_out=False), 1_500),
    "narrow-held-out": (partial(_sql, held_out=True), 128),
}


def write_files(folder: Path) -> None:
    """Entries alternate between temperatures 0 and 1, so that a drafter learns from both."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, (make, count) in _FILES.items():
        rng = random.Random(name)
        prompts: dict[str, None] = {}
        while len(prompts) < count:
            prompts[make(rng)] = None
        with (folder / f"{name}.jsonl").open("x") as file:
            for index, prompt in enumerate(prompts):
                messages = [{"role": "user", "content": prompt}]
                print(json.dumps({"messages": messages, "temperature": index % 2}), file=file)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("folder", type=Path)
    write_files(parser.parse_args(argv).folder)


if __name__ == "__main__":
    command.run(main)
