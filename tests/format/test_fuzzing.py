"""Damage behind the checksums. Whatever the readers accept, the VM must be able to run. No native code runs here."""

import contextlib
import random
import tempfile
import zlib

import numpy as np
import pytest

import castiron
from castiron.format import bytecode, text
from castiron.format.container import HEADER, Container
from castiron.format.integrity import find_damage
from castiron.format.tables import read_tables
from castiron.runtime.interpreter.invocation import Invocation
from castiron.runtime.linked import LinkedModule
from tests.compiler.bytecode.programs import assorted, module_bytes
from tests.sources import compiled, floats, lookup, parse

STEPS = 200
EDGES = [0, 1, 2, -1, -2, 255, 2**31, 2**32, 2**62, 2**63 - 1, -(2**63)]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    graph = "g (float[n] x, float[n] sum) => (float[n] next, float[n] y) { next = Add(x, sum)  y = Neg(x) }"
    folder = tmp_path_factory.mktemp("fuzzing")
    models = [compiled(folder, lookup()), compiled(folder, parse(graph, sum=floats(1)), state={"next": "sum"})]
    programs = [assorted().get(optimize=optimize) for optimize in (False, True)]
    return [*(path.read_bytes() for path in models), *map(module_bytes, programs)]


def mutate_words(rng, words):
    position = rng.randrange(len(words))
    old = int(words[position])
    near = [old + rng.choice([-1, 1]) * rng.choice([1, 256, 65536]), old ^ 1 << rng.randrange(20)]
    new = rng.choice([rng.choice(EDGES), int(rng.choice(words)), *near])
    words[position] = min(max(new, -(2**63)), 2**63 - 1)


def mutated(rng, original):
    """A changed file whose checksums are right again."""
    data = bytearray(original)
    *head, _, offset, size = HEADER.unpack_from(data)
    metadata = memoryview(data)[offset : offset + size]
    tables = read_tables(metadata)
    segment = tables["segments"][0]
    words = np.frombuffer(data, "<i8", segment["size"] // 8, segment["offset"])
    for _ in range(rng.choice([1, 1, 2, 4])):
        where = rng.random()
        if where < 0.4:
            mutate_words(rng, words)
            segment["checksum"] = zlib.crc32(words)
        elif where < 0.85:
            table = rng.choice([each for each in tables.values() if each.size and each.itemsize >= 8])
            mutate_words(rng, table.view("<i8"))
        else:  # the FlatBuffer's own offsets are near its start
            metadata[rng.randrange(rng.choice([160, size]))] = rng.randrange(256)
    HEADER.pack_into(data, 0, *head, zlib.crc32(metadata), offset, size)
    return data


class OutOfSteps(BaseException):
    """A changed jump can make a valid endless loop."""


def run_briefly(container):
    options = {"threads": None, "device": "cpu", "seed": 0, "constants": "auto", "verify": False}
    module = LinkedModule(container, {}, "imports", **options)
    budget = iter(range(STEPS))

    def counted(step):
        def run(frame):
            if next(budget, None) is None:
                raise OutOfSteps
            return step(frame)

        return run

    for index in module.code:
        module.routine(index).steps[:] = map(counted, module.routine(index).steps)
    for export in container.program.exports.values():
        parameters = container.program.functions[export.function].signature.parameters
        variables = [module.constants.variable(each.initial) for each in container.program.globals]
        with contextlib.suppress(OutOfSteps, castiron.RunError, castiron.InputError):
            Invocation(module, variables).invoke(export.function, [3 if t == "int" else np.ones(4) for t in parameters])


def is_accepted(data):
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(data)
        try:
            container = Container(file.fileno())
            find_damage(file.name, container)
            text.as_text(container.program, annotated=True)
            text.as_data(container.program)
            if not container.program.variants:
                run_briefly(container)
        except castiron.LoadError:
            return False
    return True


@pytest.mark.parametrize("count", [2000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_changed_tables_and_bytecode(count, originals):
    assert all(map(is_accepted, originals))
    rng = random.Random(count)
    accepted = sum(is_accepted(mutated(rng, rng.choice(originals))) for _ in range(count))
    assert count // 20 < accepted < count // 2  # so the changes reach both the checks and what lies behind them


def test_the_decoder_takes_any_words():
    rng, decoded = random.Random(0), 0
    for _ in range(5000):
        words = [rng.choice([rng.randrange(0x42) | rng.randrange(3) << 16, rng.choice(EDGES)]) for _ in range(4)]
        with contextlib.suppress(bytecode.InvalidCode):
            assert bytecode.encode(bytecode.decode(words)) == words
            decoded += 1
    assert decoded > 100


def test_each_function_cut_at_every_word(originals):
    data = bytearray(originals[2])
    *head, _, offset, size = HEADER.unpack_from(data)
    metadata = memoryview(data)[offset : offset + size]
    for row in read_tables(metadata)["functions"]:
        whole = row[8]
        for length in range(whole):
            row[8] = length
            HEADER.pack_into(data, 0, *head, zlib.crc32(metadata), offset, size)
            assert not is_accepted(data)
        row[8] = whole
