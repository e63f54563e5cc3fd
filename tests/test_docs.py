import re

import pytest

from tests.support import commands

PAGES = [commands.ROOT / "README.md", *sorted(commands.ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_the_examples_run(page):
    commands.python("-c", "\n".join(EXAMPLE.findall(page.read_text())))


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / path if path else page).read_text()
            headings = [h.lower().replace(" ", "-") for h in re.findall(r"^#+ (.*)", text, re.M)]
            assert not anchor or anchor in [re.sub("[`.']", "", h) for h in headings], (
                page,
                anchor,
            )
