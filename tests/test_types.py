import subprocess
import sys

import pytest

PROGRAM = """
import otel_train

@otel_train.traced_step
def bare(batch: list[int], *, scale: float = 1.0) -> float: return scale

@otel_train.traced_step(samples=len)
async def configured(batch: str) -> dict[str, float]: return {}

async def use() -> None:
    reveal_type(bare([1], scale=2.0))
    reveal_type(await configured("a"))
    reveal_type(next(otel_train.step_iterator([b"a"])))
    bare("wrong")
"""


@pytest.mark.any_release
@pytest.mark.subprocess
def test_a_type_checker_sees_through_the_api(tmp_path):
    (tmp_path / "mypy.ini").write_text("[mypy]\n[mypy-torch.*,jax.*,numpy.*]\nfollow_imports=skip")
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "--cache-dir=cache", "-c", PROGRAM]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout.replace("builtins.", "")
    for revealed in ("float", "dict[str, float]", "bytes"):
        assert f'Revealed type is "{revealed}"' in report
    assert report.count("error:") == report.count("[arg-type]") == 1
