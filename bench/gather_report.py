"""Joins what the steps of gpu_report.sh left behind into one JSON file.

It imports the standard library only, so that a failed build is reported too.
"""

import json
import sys
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

LOG_TAIL = 4000
TIMED_OUT = (124, 137)


def _tests(files: list[Path]) -> dict[str, Any]:
    passed, skipped, failed = 0, 0, {}
    cases = (c for file in files for c in ElementTree.parse(file).iterfind(".//testcase[@name]"))
    for case in cases:
        if faults := case.findall("failure") + case.findall("error"):
            failed[f"{case.get('classname')}::{case.get('name')}"] = faults[0].get("message")
        elif case.find("skipped") is not None:
            skipped += 1
        else:
            passed += 1
    return {"passed": passed, "skipped": skipped, "failed": failed}


def gather(steps: Path) -> dict[str, dict[str, Any]]:
    report = {}
    for name, status, seconds in map(str.split, (steps / "status").read_text().splitlines()):
        step: dict[str, Any] = {"status": int(status), "seconds": int(seconds)}
        if step["status"]:
            step["timed_out"] = step["status"] in TIMED_OUT
            step["log"] = (steps / f"{name}.log").read_text(errors="replace")[-LOG_TAIL:]
        if junit := sorted((steps / name).glob("*.xml")):
            step |= _tests(junit)
        if (results := steps / name / "results.json").exists():
            step |= json.loads(results.read_text())
        report[name] = step
    return report


if __name__ == "__main__":
    steps, path = map(Path, sys.argv[1:])
    report = gather(steps)
    path.write_text(json.dumps(report, indent=1) + "\n")
    print(f"The report is in {path}")
    sys.exit(any(step["status"] for step in report.values()))
