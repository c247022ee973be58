"""Gives a resumed run that counted from 1 again the step numbers of its job, line by line as its record is read."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from msgspec.structs import replace

from otel_train._internal.schema import catalog
from otel_train._internal.schema import record_format as lines

_STEP_FIELDS: dict[type, str] = {
    lines.Step: "number",
    **dict.fromkeys([lines.Evaluation, lines.Checkpoint], "step_number"),
    **dict.fromkeys([lines.Event, lines.Standstill, lines.Replica, lines.Layers, lines.Rise, lines.Mistake], "step"),
}
_STEP_METRICS = {each.name for each in (catalog.FIRST_NONFINITE_STEP, catalog.MISTAKE_STEP, catalog.RESUME_STEP)}
_STEP_ATTRIBUTES = catalog.STEP_NUMBER, catalog.CHECKPOINT_STEP
_NUMBER = r"\d+(?:,\d{3})*"
_STEPS_IN_WORDS = re.compile(rf"(?<![^ ])[Ss]teps? {_NUMBER}(?: to {_NUMBER})?(?![\w/]|\.\w)")


class Numbering(NamedTuple):
    shift: int = 0
    job_plan: int | None = None  # set if the run was told the whole job's length, and took that for its own

    def applied(self, line: Any) -> Any:
        if type(line) is lines.Progress:
            return self._progress(line)
        changes = self._nested(line)
        if field := _STEP_FIELDS.get(type(line)):
            changes[field] = getattr(line, field) + self.shift
        return replace(line, **changes) if changes else line

    def _progress(self, line: lines.Progress) -> lines.Progress:
        step, left = line.step + self.shift, line.remaining
        if self.job_plan and left:
            left = left * (self.job_plan - step) / (self.job_plan - line.step) if step <= self.job_plan else None
        saved = None if line.saved_step is None else line.saved_step + self.shift
        return line._replace(step=step, remaining=left, saved_step=saved)

    def _nested(self, line: Any) -> dict[str, Any]:
        match line:
            case lines.Curves():
                return {"points": {name: list(map(self._point, points)) for name, points in line.points.items()}}
            case lines.Extremes():
                return {name: self._point(getattr(line, name)) for name in ("last", "lowest", "highest")}
            case lines.Repeats():
                return {"steps": [step + self.shift for step in line.steps]}
            case lines.BestSave():
                return {"files": list(map(self.applied, line.files))}
            case lines.Mistake():
                return {"evidence": self._words(line.evidence)}
            case lines.Event():
                steps = {k: v + self.shift for k in _STEP_ATTRIBUTES if type(v := line.attributes.get(k)) is int}
                return {"text": self._words(line.text), "attributes": line.attributes | steps}
            case lines.Reading():
                return self._of_reading(line)
        return {}

    def _of_reading(self, line: lines.Reading) -> dict[str, Any]:
        shifted = _STEP_METRICS if self.job_plan else {*_STEP_METRICS, catalog.PLANNED_STEPS.name}
        points = [(k, v + self.shift if k in shifted and v is not None else v, more) for k, v, more in line.points]
        info = dict(line.info)
        if self.job_plan and info.pop(catalog.filled(catalog.WITHDRAWN, "planned_steps"), None):
            points.append((catalog.PLANNED_STEPS.name, self.job_plan, {}))  # by its own count it ended short of that
        return {
            "points": points,
            "info": info,
            "extremes": line.extremes and {name: self.applied(each) for name, each in line.extremes.items()},
            "rise": self.applied(line.rise),
            "best_saves": {name: self.applied(each) for name, each in line.best_saves.items()},
            "mistakes": list(map(self.applied, line.mistakes)),
        }

    def _point(self, point: lines.CurvePoint | None) -> lines.CurvePoint | None:
        return point and (point[0] + self.shift, point[1], point[2])

    def _words(self, text: str) -> str:
        def shifted(number: re.Match[str]) -> str:
            return f"{int(number[0][:30].replace(',', '')) + self.shift:,}"

        return _STEPS_IN_WORDS.sub(lambda steps: re.sub(_NUMBER, shifted, steps[0]), text)


AS_RECORDED = Numbering()
