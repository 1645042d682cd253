"""The programs in examples/."""

import itertools
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import castiron
from benchmarks.workloads import models_folder
from tests.models import llama

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(folder, name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_exec_builder(capsys):
    example = runpy.run_path(EXAMPLES / "exec_builder.py", run_name="__main__")
    values, vectors = np.linalg.eig(example["LINKS"])
    steady = vectors[:, values.real.argmax()].real
    assert capsys.readouterr().out.endswith(f"{(steady / steady.sum()).round(4)}\n")


def test_custom_operator(capsys):
    runpy.run_path(EXAMPLES / "custom_operator.py", run_name="__main__")
    assert capsys.readouterr().out == "outliers: [ 57. -40.]\n"


def test_generating_with_state_gives_the_tokens_of_the_reference(tmp_path):
    example, graph = runpy.run_path(EXAMPLES / "generate_text.py"), llama.build()
    castiron.compile(graph.model(), tmp_path / "llama.iron", target="host", state=example["CACHE"])
    prompt = [3, 1, 4]
    tokens = list(itertools.islice(example["generate"](castiron.load(tmp_path / "llama.iron"), prompt), 8))
    text = np.array([prompt + tokens[:-1]])
    logits = llama.reference(graph.weights, **llama.inputs(1, text.size, 0) | {"input_ids": text})["logits"]
    assert tokens == logits[0, len(prompt) - 1 :].argmax(1).tolist()


@pytest.mark.slow
def test_semantic_search_with_minilm(tmp_path):
    assert "skillet" in run(tmp_path, "semantic_search.py", "How do I look after a pan?").splitlines()[0]
    assert "Vienna" in run(tmp_path, "semantic_search.py", "getting to Austria by rail").splitlines()[0]


@pytest.mark.slow
def test_generating_text_with_smollm(tmp_path):
    assert "Paris" in run(
        tmp_path, "generate_text.py", models_folder() / "smollm.onnx", "What is the capital of France?"
    )
    (tmp_path / "build/smollm.iron").unlink()  # pytest keeps its folders, and this is large
