"""Makes the calls that are recorded beside a golden file. It needs only the runtime, so an emulator can run it."""

import json
import sys
from pathlib import Path

import numpy as np

import castiron
from castiron.runtime.interpreter.sequences import TensorSequence


def plain(value):
    """What json can write."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, tuple | list | TensorSequence):
        return list(map(plain, value))
    if isinstance(value, bytes | np.dtype):
        return {"bytes": value.hex()} if isinstance(value, bytes) else {"dtype": value.name}
    return value.tolist() if isinstance(value, np.ndarray) else value


def replay_program(path):
    vm = castiron.VirtualMachine(path, seed=0)
    for each in json.loads(path.with_suffix(".json").read_text()):
        # As text, which tells 1 from 1.0 and True, and 0.0 from -0.0.
        assert repr(plain(vm[each["function"]]())) == repr(each["result"]), each["function"]


def scale(x, by):
    return x * by


def replay_model(path, **options):
    """Gives the variant that ran."""
    model = castiron.load(path, custom_ops={"com.example.Neg": np.negative, "com.example.Scale": scale}, **options)
    state = model.new_state()
    for each in json.loads(path.with_suffix(".json").read_text()):
        try:
            outputs = model.run(each["feeds"], function=each["function"], state=state)
        except castiron.RunError as error:
            if "error" in each and each["error"] in str(error):
                continue
            raise
        assert list(outputs) == list(each["outputs"])
        for port in model.functions[each["function"]].outputs:
            if port.key or port.dtype == object:
                assert plain(outputs[port.name]) == each["outputs"][port.name]
                continue
            expected = np.array(each["outputs"][port.name], port.dtype)
            np.testing.assert_allclose(outputs[port.name], expected, rtol=0, atol=1e-5, strict=True)
    return model.variant


if __name__ == "__main__":
    device, *paths = sys.argv[1:]
    print(*{replay_model(Path(path), device=device) for path in paths})
