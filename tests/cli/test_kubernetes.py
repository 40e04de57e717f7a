"""The command of the manual's Kubernetes recipe, as two pods on loopback, and what its policy makes of their ends."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from ppfleetx.cli.launch.launcher import reserved_port
from tests.support.runs import FIXTURES, read_metrics, tiny_settings, write_config

PAGE = Path(__file__).parents[2] / "docs" / "schedulers.md"
_, JOB = yaml.safe_load_all(re.search(r"```yaml\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])
EXPECTED = json.loads((FIXTURES / "gpt2" / "expected.json").read_text())["sgd"]["loss"]


def run_pods(shared, **overrides):
    """For each pod, the action of the policy's first rule that matches its exit status."""
    write_config(shared / "run.yaml", tiny_settings(shared / "unused", **overrides))
    (container,) = JOB["spec"]["template"]["spec"]["containers"]
    script = container["args"][0].replace("ppfleetx", f"{sys.executable} -m ppfleetx").replace("--nproc 8", "--nproc 1")
    variables = os.environ | {one["name"]: one["value"] for one in container["env"]}
    with reserved_port() as port:
        command = [*container["command"], script.replace("/shared", ".").replace("train-0.train", f"127.0.0.1:{port}")]
        pods = [
            subprocess.Popen(command, cwd=shared, env=variables | {"JOB_COMPLETION_INDEX": str(index)})
            for index in range(JOB["spec"]["completions"])
        ]
        try:
            statuses = [pod.wait(180) for pod in pods]
        finally:
            for pod in pods:
                pod.kill()
                pod.wait()
    actions = {0: "Succeeded"}
    for rule in JOB["spec"]["podFailurePolicy"]["rules"]:
        for status in rule.get("onExitCodes", {"values": []})["values"]:
            actions.setdefault(status, rule["action"])
    return [actions.get(status, "Count") for status in statuses]


def test_an_eviction_is_no_failure_and_its_pod_ends_before_the_next_starts():
    assert JOB["spec"]["podReplacementPolicy"] == "Failed"
    first = JOB["spec"]["podFailurePolicy"]["rules"][0]
    assert (first["action"], first["onPodConditions"][0]["type"]) == ("Ignore", "DisruptionTarget")


@pytest.mark.exhaustive
def test_stopped_pods_are_replaced_and_lose_nothing(tmp_path):
    assert run_pods(tmp_path, Engine__time_limit=0.001) == ["Ignore", "Ignore"]
    assert run_pods(tmp_path) == ["Succeeded", "Succeeded"]
    assert [line["loss"] for line in read_metrics(tmp_path / "run")] == pytest.approx(EXPECTED, abs=1e-4)


@pytest.mark.exhaustive
def test_a_misspelt_key_fails_the_job(tmp_path):
    assert run_pods(tmp_path, Engine__max_stepz=6) == ["FailJob", "FailJob"]
