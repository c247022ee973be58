import re
from pathlib import Path

import pytest

import otel_train

pytestmark = pytest.mark.any_release

ROOT = Path(__file__).parents[1]
DOCS, INTERNAL = ROOT / "docs", ROOT / "src" / "otel_train" / "_internal"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md")])


def test_the_reference_is_current(run_script):
    assert run_script(DOCS / "make_reference.py", instrumented=False).stdout == (DOCS / "reference.md").read_text()


def test_the_api_page_covers_every_function_and_its_first_example_runs(run_script):
    page = (DOCS / "api.md").read_text()
    assert [name for name in otel_train.__all__ if name != "__version__" and f"`{name}" not in page] == []
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert "100 steps, 2 epochs, 2 evaluations, 2 checkpoints" in run_script(example, instrumented=False).stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    assert [(file.name, anchor) for file, anchor in targets if not file.exists() or anchor not in anchors(file)] == []


def anchors(file):
    headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if file.suffix == ".md" else []
    return {"", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", [DOCS / "architecture.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_every_file_that_a_contributor_is_sent_to_exists(page):
    paths = re.findall(r"`([\w.-]+/[\w./-]*)`", page.read_text())
    assert paths
    assert [path for path in paths if not (ROOT / path).exists() and not (INTERNAL / path).exists()] == []
