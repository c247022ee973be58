import re
from pathlib import Path

import otel_train

DOCS = Path(__file__).parents[1] / "docs"


def test_the_reference_is_current(run_script):
    assert run_script(DOCS / "make_reference.py", instrumented=False).stdout == (DOCS / "reference.md").read_text()


def test_the_api_page_covers_every_function_and_its_first_example_runs(run_script):
    page = (DOCS / "api.md").read_text()
    assert [name for name in otel_train.__all__ if name != "__version__" and f"`{name}" not in page] == []
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert "100 steps, 2 epochs, 2 evaluations, 2 checkpoints" in run_script(example, instrumented=False).stderr
