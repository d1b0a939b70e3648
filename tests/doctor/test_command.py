"""The command, and how it isolates its checks."""

import json
import signal

import psutil
import pytest

from classifiers.doctor import ranks
from classifiers.doctor.checks import CHECKS, Check, choose_checks
from classifiers.doctor.report import examine
from tests.helpers import ROOT, Process, command, refused, wait_for, write


def fault(name, function=None, needs=None, seconds=60):
    return Check(name, f"tests.doctor.faults:{function or name}", needs, seconds=seconds)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_hang_a_crash_and_an_error_are_results_and_the_rest_still_runs(monkeypatch, capsys):
    monkeypatch.setattr(ranks, "_GRACE_SECONDS", 1)
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("NCCL_DEBUG", "WARN")
    monkeypatch.setenv("NCCL_TOKEN", "hunter2")
    checks = [fault("first", "passes"), fault("second", "passes"), fault("hangs", seconds=1)]
    checks += [fault("after", "passes", "hangs"), fault("later", "passes", "after")]
    checks += [fault("crashes"), fault("raises"), fault("last", "passes")]
    report = examine(checks, "cpu", 2)

    results = report["checks"]
    statuses = " ".join(result["status"] for result in results.values())
    assert statuses == "ok ok hung skipped skipped crashed failed ok" and not report["passed"]
    assert "in hangs" in results["hangs"]["ranks"][1]["log"]
    assert results["later"]["summary"] == "needs `hangs` to pass"
    assert results["crashes"]["summary"].startswith("rank 1: the process was killed by SIGKILL")
    assert results["raises"]["summary"] == "rank 1: RuntimeError: nothing in ~/data"
    assert "Traceback" in results["raises"]["ranks"][1]["log"]
    assert "Not passed: 3 ok, 2 skipped, 1 failed, 1 hung, 1 crashed." in capsys.readouterr().out
    assert report["environment"]["NCCL_DEBUG"] == "WARN"
    assert "hunter2" not in json.dumps(report) and "someone" not in json.dumps(report)

    first, second, last = (
        [rank["facts"] for rank in results[name]["ranks"]] for name in ("first", "second", "last")
    )
    assert first[0]["pid"] == second[0]["pid"] != last[0]["pid"]
    wait_for(lambda: all(is_gone(pid) for facts in first + last for pid in facts.values()), 20)


def test_it_reports_a_torch_that_kills_its_process(tmp_path, monkeypatch):
    write(tmp_path / "broken/torch.py", "import os; os._exit(3)")
    monkeypatch.syspath_prepend(tmp_path / "broken")
    result = command("doctor", "--json", tmp_path / "a.json")
    results = json.loads((tmp_path / "a.json").read_text())["checks"]
    assert result.code == 1 and "CRASHED" in result.output and "`make setup`" in result.output
    assert [name for name in results if results[name]["status"] != "skipped"] == [
        "packages",
        "shared-memory",
    ]


def test_choosing_checks():
    names = [check.name for check in choose_checks(["resume", "pixels"], ["pixels"])]
    assert names == ["packages", "devices", "collectives", "resume"]
    assert "Did you mean sync-bn?" in refused("doctor", "--only", "syncbn")
    assert "no check to run" in refused("doctor", "--only", "step", "--skip", "step")


def test_the_manual_has_every_check():
    manual = (ROOT / "docs/doctor.md").read_text()
    assert [check.name for check in CHECKS if f"`{check.name}`" not in manual] == []


@pytest.mark.drill
def test_two_processes_on_the_cpu(tmp_path):
    arguments = ["--num-gpus", 2, "--device", "cpu", "--skip", "compile", "cores", "shared-memory"]
    arguments += ["--json", tmp_path / "a.json"]
    process = Process([ROOT / "tools/doctor.py", *arguments], tmp_path / "log")
    try:
        assert process.wait(600).code == 0, process.output
        wait_for(lambda: not process.family(), 20)
    finally:
        process.close()
    results = json.loads((tmp_path / "a.json").read_text())["checks"]
    others = {name for name, result in results.items() if result["status"] != "ok"}
    assert others - {"speed"} == {"hardware", "copies", "sync-bn"}  # which may warn


@pytest.mark.drill
def test_killing_the_command_leaves_no_process(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    process = Process([ROOT / "tools/doctor.py", "--num-gpus", 2], tmp_path / "log")
    try:
        wait_for(lambda: len(process.family()) >= 3)
        process.popen.send_signal(signal.SIGKILL)
        wait_for(lambda: not process.family(), 20)
    finally:
        process.close()
