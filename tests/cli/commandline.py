"""Runs the command in this process."""

import json
import os
import sys

import onnx
import pytest
from click.testing import CliRunner

from castiron.cli.main import main
from tests.sources import parse

COMMAND = [sys.executable, "-c", "from castiron.cli.main import main; main()"]
"""For the tests that need it in a process of its own."""


def invoke(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def report(*arguments, status=0):
    return json.loads(invoke(*arguments, "--json", status=status), parse_constant=pytest.fail)


def build(model, name="model"):
    onnx.save(parse(model) if isinstance(model, str) else model, f"{name}.onnx")
    invoke("compile", f"{name}.onnx", "--target", "host")
    return f"{name}.iron"


def vulkan_device():
    devices = [each["device"] for each in report("devices")["vulkan"] if not each["missing_features"]]
    if not devices and not os.environ.get("CI"):
        pytest.skip("there is no Vulkan device")
    return devices[0]
