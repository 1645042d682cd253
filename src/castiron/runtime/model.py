"""A compiled model, loaded."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from castiron.errors import InputError, LoadError, RunError
from castiron.format.container import naming, open_container
from castiron.format.program import Port
from castiron.runtime.constants import BufferReport
from castiron.runtime.export import UNSET, ModelExport
from castiron.runtime.linked import LinkedModule

if TYPE_CHECKING:
    from castiron.runtime.state import State


class Interface(NamedTuple):
    """What one function of a model takes and gives. Values that a state carries are in neither."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    metadata: Mapping[str, str]


class Model:
    """Any number of threads may call it at once. `inputs`, `outputs` and `metadata` describe `main`, or else
    its first function.
    """

    def __init__(self, module: LinkedModule, path: str, fingerprint: int, options: Mapping[str, Any]) -> None:
        exports = module.program.exports.values()
        self._exports = {each.name: ModelExport(each) for each in exports if each.inputs is not None}
        if not self._exports:
            raise LoadError("the module was not compiled from a model", fix="run it with castiron.VirtualMachine")
        self._module: LinkedModule | None = module
        self._path, self._fingerprint, self._options = path, fingerprint, options
        self._stateful = bool(module.program.globals)
        self._default = next(iter(self._exports)) if len(self._exports) == 1 else "main"
        self.functions = {name: Interface(e.inputs, e.outputs, e.metadata) for name, e in self._exports.items()}
        self.inputs, self.outputs, self.metadata = self.functions.get("main") or next(iter(self.functions.values()))
        self.variant: str | None = module.target
        self.threads: int = module.executable.threads if module.executable else 1
        self.constant_buffers: tuple[BufferReport, ...] = tuple(module.constants.report)

    def run(
        self,
        feeds: Mapping[str, object],
        *,
        function: str | None = None,
        outputs: Sequence[str] | None = None,
        state: "State | None" = None,
    ) -> dict[str, Any]:
        """Gives the outputs by name: all of them in the model's order, or those asked for. They are the caller's."""
        module = self._open_module()
        try:
            export = self._exports[self._default if function is None else function]
        except (KeyError, TypeError):
            cause = "the model has several functions" if function is None else f"the model has no function {function!r}"
            raise InputError(cause, fix=f"pass one of {list(self._exports)} as `function`") from None
        try:
            args = [feeds[name] for name in export.input_names] if len(feeds) == len(export.input_names) else None
        except (KeyError, IndexError, TypeError):
            args = None
        if args is None:
            args = _arguments(export, feeds)
        if outputs is not None:
            outputs = _wanted_outputs(export, outputs)
        if state is not None:
            if not hasattr(state, "_advance"):
                raise InputError(f"state cannot be {type(state).__name__}", fix="make one with model.new_state()")
            values = state._advance(module, export, args)
        elif export.carried:
            raise InputError("the model carries values from call to call", fix="pass state=model.new_state()")
        else:
            values = export.call(module, args, [None] * len(module.program.globals) if self._stateful else [])
        results = dict(zip(export.output_names, values, strict=True))
        return results if outputs is None else {name: results[name] for name in outputs}

    def new_state(self, values: Mapping[str, object] | None = None) -> "State":
        """A value that is not given starts from its input's initializer, or else as zeros."""
        from castiron.runtime.state import new_state  # brings in threading, which other models can do without

        return new_state(self._open_module(), {} if values is None else values)

    def close(self) -> None:
        """Calls in progress finish, and the last of them frees the memory."""
        self._module = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[..., "Model"], tuple[object, ...]]:
        """A model is pickled as its path and options."""
        self._open_module()
        return _load_again, (self._path, self._fingerprint, self._options)

    def _open_module(self) -> LinkedModule:
        module = self._module
        if module is None:
            raise RunError("the model is closed", fix="load it again")
        return module


def load(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    device: str = "cpu",
    seed: int | None = None,
    custom_ops: Mapping[str, Callable[..., object]] | None = None,
    constants: str = "auto",
    verify: bool = True,
) -> Model:
    """Maps a .iron file. It holds machine code, so trust it as you would a shared library."""
    container = open_container(path, always_map=constants == "map")
    options: dict[str, Any] = {
        "threads": threads,
        "device": device,
        "seed": seed,
        "constants": constants,
        "verify": verify,
    }
    with naming(path):
        module = LinkedModule(container, custom_ops, "custom_ops", **options)
        options["custom_ops"] = custom_ops
        return Model(module, os.path.abspath(path), container.fingerprint, options)


def _load_again(path: str, fingerprint: int, options: Mapping[str, Any]) -> Model:
    model = load(path, **options)
    if model._fingerprint != fingerprint:
        fix = "load the new file with castiron.load, or give each version of a model a path of its own"
        raise LoadError("the file has been replaced since the pickled model was loaded", where=path, fix=fix)
    return model


def _arguments(export: ModelExport, feeds: object) -> list[object]:
    names = ", ".join(map(repr, export.input_names[:12])) + ", ..." * (len(export.input_names) > 12)
    fix = f"the inputs are {names}" if names else "the model has no inputs"
    if not isinstance(feeds, Mapping):
        raise InputError(f"the inputs must be a dict of arrays by name, not {type(feeds).__name__}", fix=fix)
    if unknown := [name for name in feeds if name not in export.input_names]:
        if any(port.name in unknown for port in export.carried):
            fix = "give the first value of what the state carries to model.new_state()"
        raise InputError(f"the model has no input {', '.join(map(repr, unknown[:8]))}", fix=fix)
    return [feeds.get(name, UNSET) for name in export.input_names]


def _wanted_outputs(export: ModelExport, outputs: Sequence[str]) -> list[str]:
    names = list(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str) else [outputs]
    for name in names:
        if not isinstance(name, str) or name not in export.output_names:
            raise InputError(f"the model has no output {name!r}", fix=f"the outputs are {list(export.output_names)}")
    return names
