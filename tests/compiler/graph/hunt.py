"""Tries more seeds than the tests do.

python -m tests.compiler.graph.hunt KIND FIRST_SEED STOP_SEED [--target NAME] [--device NAME] [--show]
"""

import argparse
import sys
import tempfile
import traceback

import onnx

from tests.compiler.graph.random_graphs import folded_case, random_case
from tests.compiler.graph.random_networks import random_network
from tests.compiler.graph.random_wiring import random_wiring
from tests.compiler.graph.running import check_case

GENERATORS = {
    "graphs": lambda seed: random_case(seed, operators=20),
    "folded": lambda seed: folded_case(seed, operators=20),
    "networks": random_network,
    "wiring": random_wiring,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kind", choices=GENERATORS)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--target", default="host")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--show", action="store_true", help="print each model, and each failure in full")
    options, failures = parser.parse_args(), 0
    for seed in range(options.first, options.stop):
        case = GENERATORS[options.kind](seed)
        print(onnx.printer.to_text(case.model.graph) if options.show else seed, end="\r", file=sys.stderr, flush=True)
        try:
            with tempfile.TemporaryDirectory() as folder:
                check_case(case, folder, options.target, options.device)
        except Exception as error:
            failures += 1
            print(f"seed {seed}:", traceback.format_exc() if options.show else repr(error)[:240], flush=True)
    print(f"{failures} of {options.stop - options.first} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
