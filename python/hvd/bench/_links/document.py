"""The results as JSON."""

import json
import math
from collections.abc import Mapping
from typing import Any

from hvd.bench._links import text
from hvd.bench._links.matrix import matrix
from hvd.bench._links.survey import Survey
from hvd.bench._links.verdict import Measure

_KEYS: dict[Measure, str] = {"bandwidth": "bandwidth_gbit_per_s", "latency": "latency_us"}
_DIRECTIONS = {"bandwidth": ("sending", "receiving"), "latency": ("both",)}


def as_json(setup: Mapping[str, Any], survey: Survey) -> bytes:
    entries = [_entry(key, value) for key, value in {**setup, **document(survey)}.items()]
    return ("{\n" + ",\n".join(entries) + "\n}\n").encode()


def _entry(key: str, value: Any) -> str:
    """A line for each row of a matrix, where `indent` would take one for each cell."""
    if value and isinstance(value, list):
        return f'  "{key}": [\n    ' + ",\n    ".join(map(json.dumps, value)) + "\n  ]"
    return f'  "{key}": {json.dumps(value)}'


def document(survey: Survey) -> dict[str, Any]:
    names, verdict = survey.names, survey.verdict

    def finding(measure: Measure, value: float) -> dict[str, Any]:
        ratio = value / getattr(verdict.median, measure)
        return {"measure": measure, _KEYS[measure]: value, "ratio_to_median": ratio}

    def rows(measure: Measure) -> list[list[float | None]]:
        cells = matrix(survey, measure).tolist()
        return [[None if math.isnan(cell) else cell for cell in row] for row in cells]

    def median(measure: Measure) -> float | None:
        return getattr(verdict.median, measure) if verdict.findings else None

    found = verdict.findings.items()
    return {
        "hosts": list(names),
        "sampled": survey.is_sampled,
        "judged": bool(verdict.findings),
        "slow_below_percent": round(survey.threshold * 100),
        "verdict": text.findings(survey),
        "slow_hosts": [names[host] for host in verdict.slow_hosts],
        "slow_host_details": [
            {"host": names[host], "direction": _DIRECTIONS[measure][end], **finding(measure, value)}
            for measure, findings in found
            for (host, end), value in findings.sides.items()
            if end < len(_DIRECTIONS[measure])
        ],
        "slow_links": [
            {"from": names[sender], "to": names[receiver], **finding(measure, value)}
            for measure, findings in found
            for (sender, receiver), value in findings.links.items()
        ],
        "groups": {
            measure: [[names[host] for host in group] for group in findings.groups]
            for measure, findings in found
            if findings.groups
        },
        "cleared_links": [{"from": names[a], "to": names[b]} for a, b in survey.cleared],
        **{f"median_{key}": median(measure) for measure, key in _KEYS.items()},
        **{key: rows(measure) for measure, key in _KEYS.items()},
    }
