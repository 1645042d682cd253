"""castiron run"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final

import click

import castiron
from castiron.cli import options
from castiron.cli.calls import ModelCall
from castiron.cli.differences import compare_outputs, print_differences
from castiron.cli.tensors import Array, files_among, flatten, plan_outputs, read_values, write_arrays
from castiron.cli.terminal import element_of, print_json, print_table, type_of

_SHOWN_VALUES: Final = 12


@click.command("run")
@click.argument("path", type=options.FILE)
@options.inputs
@click.option(
    "-o", "--output", "targets", multiple=True, metavar="[NAME=]FILE", help="A .npy or .npz file. Repeatable."
)
@click.option(
    "--expect", multiple=True, metavar="[NAME=]VALUE", help="Exit with 1 unless an output is this. Repeatable."
)
@options.tolerance
@click.option("--make-up", is_flag=True, help="Make up the inputs that are not given, sized by --dims and --shapes.")
@options.dims
@options.shapes
@options.function
@options.loading
@options.as_json
def command(
    path: Path,
    given: Sequence[str],
    targets: Sequence[str],
    expect: Sequence[str],
    tolerance: float,
    make_up: bool,
    dims: Mapping[str, int],
    shapes: Mapping[str, Sequence[int | str]],
    function: str | None,
    as_json: bool,
    **loading: Any,
) -> None:
    """Runs a .iron file once.

    \b
    Examples:
      castiron run model.iron --input pixel_values=@cat.npy --output logits.npy
      castiron run model.iron -i x=2x3xf32=1,2,3,4,5,6 --expect y=@output_0.pb
      castiron run model.iron -i @inputs.npz -o outputs.npz
    """
    if not make_up:
        options.refuse_if_given("dims", "sizes made-up inputs, so it needs --make-up")
        options.refuse_if_given("shapes", "sizes made-up inputs, so it needs --make-up")
    if not expect:
        options.refuse_if_given("tolerance", "needs --expect")
    with castiron.load(path, **loading) as model:
        call = ModelCall(model, function, given)
        if make_up:
            call.make_up(dims, shapes, loading["seed"])
        call.require_all_inputs()
        inputs = [path, *call.input_files, *files_among(expect, call.output_ports)]
        files = plan_outputs(targets, call.output_ports, inputs)
        expected = read_values(expect, call.output_ports, "output")
        outputs = call.run()
    for file, names in files.items():
        write_arrays(file, flatten({name: outputs[name] for name in names}))
    differences = compare_outputs(outputs, expected, tolerance)
    arrays = flatten(outputs)
    if as_json:
        described = {name: _described(array, with_values=not files) for name, array in arrays.items()}
        print_json({"outputs": described, "differences": [each._asdict() for each in differences]})
    elif differences:
        print_differences(differences)
    else:
        print_table(["Output", "Type", "Values"], [(name, type_of(a), _glimpse(a)) for name, a in arrays.items()])
    if not all(each.matches for each in differences):
        raise click.exceptions.Exit(1)


def _described(array: Array, *, with_values: bool) -> dict[str, Any]:
    return {"dtype": element_of(array), "shape": array.shape} | ({"values": array.tolist()} if with_values else {})


def _glimpse(array: Array) -> str:
    first = [
        f"{value:.6g}" if isinstance(value, float) else repr(value) for value in array.flat[:_SHOWN_VALUES].tolist()
    ]
    return " ".join(first + ["..."] * (array.size > _SHOWN_VALUES))
