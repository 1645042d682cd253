import re
from pathlib import Path

from castiron.format.opcodes import OPCODES
from castiron.format.signatures import BUILTIN_PREFIX, BUILTINS
from tests.format.promises import schema
from tests.sources import compiled, lookup

FORMAT, BYTECODE = (
    Path(__file__).parents[2].joinpath("docs", name).read_text() for name in ("format.md", "bytecode.md")
)


def run_examples(page):
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    return names


def test_the_small_reader_reads_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compiled(tmp_path, {"größe": lookup()}).rename("model.iron")
    names = run_examples(FORMAT)
    assert names["exports"] == ["größe"]
    assert set(names["weights"]) == {each.raw_data for each in lookup().graph.initializer}


def test_the_builder_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "bind" in run_examples(BYTECODE)["vm"]


def test_every_instruction_and_builtin_is_listed():
    rows = [f"| {op.number:#04x} | `{op.name}` | `{op.signature}` | {op.meaning} |" for op in OPCODES]
    rows += [f"| `{name.removeprefix(BUILTIN_PREFIX)}` | `{signature}` |" for name, signature in BUILTINS.items()]
    assert [row for row in rows if row not in BYTECODE] == []


def test_every_field_of_the_schema_is_listed():
    records = schema()
    for slot, (name, kind) in enumerate(records["Module"]):
        fields = ", ".join(f"`{field}`" for field, _ in records.get(kind.strip("[]"), []))
        assert f"| {slot} | `{name}` | {fields}" in FORMAT
