"""Each program gives the same output and exit code with and without `opentelemetry-instrument`.

A new case is one more row in one of the four tables beside this file.
"""

import difflib
import re

import pytest
from harm import other_tools, the_process, users_code, wrappers
from support.frameworks import needs

PROGRAMS = other_tools.PROGRAMS | users_code.PROGRAMS | wrappers.PROGRAMS | the_process.PROGRAMS
SUMMARY = re.compile(r"^otel-train: train (completed|failed|interrupted) .*\n(  .*\n)*", re.MULTILINE)


def differences(plain, watched):
    return "".join(difflib.unified_diff(plain.splitlines(True), watched.splitlines(True), "plain", "watched", n=0))


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_is_the_same_either_way(run_script, receiver, name):
    program = PROGRAMS[name]
    needs(*program.needs)
    options = {"code": program.code, "fresh": program.is_fresh, "OTEL_TRAIN_EXIT_TIMEOUT": "60"}
    options |= receiver.variables | program.variables
    options["OTEL_TRAIN_SKIP_CHECKS"] = "gradients_not_cleared"  # that silences the warning, and the hooks still look
    plain = run_script(program.source, instrumented=False, **options)
    assert plain.stdout
    assert receiver.requests == 0

    watched = run_script(program.source, **options)
    assert differences(plain.stdout, watched.stdout) == ""
    if program.same_stderr:
        assert differences(plain.stderr, SUMMARY.sub("", watched.stderr)) == ""
    assert "internal error" not in watched.stderr
    assert bool(receiver.telemetry.spans("training.step")) == program.trains
