"""LLVM IR text to a position-independent ELF object."""

import ctypes
import re
from typing import Any, Final

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from castiron.format.levels import Level

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

_DEFINITION: Final = re.compile(r"^(define .*)\{[ \t]*$", re.MULTILINE)

# Without builtins, no loop becomes a call of libc. llvmlite cannot add a string attribute to a parsed function.
_ATTRIBUTES: Final = 'nounwind "no-builtins" "min-legal-vector-width"="512"'

# llvmlite holds one lock around every call. LLVM needs none between threads that share no context, so the slow
# calls go straight to the library, and ctypes releases the interpreter lock for them.
_UNLOCKED: Final = ffi.lib._lib


def compile_object(ir_text: str, level: Level) -> bytes:
    """Each `define` must end its line with the opening brace. Threads may call this at once."""
    with llvm.create_context() as context, _target_machine(level) as machine:
        header = f'target triple = "{level.triple}" target datalayout = "{machine.target_data}" '
        with llvm.parse_assembly(header + _DEFINITION.sub(rf"\1{_ATTRIBUTES} {{", ir_text), context) as module:
            module.verify()
            _bind_locally(module)
            _optimize(module, machine)
            return _emit(module, machine)


def _target_machine(level: Level) -> Any:
    return llvm.Target.from_triple(level.triple).create_target_machine(
        level.llvm_cpu, level.llvm_features, opt=2, reloc="pic", codemodel="small"
    )


def _bind_locally(module: Any) -> None:
    """Everything ends up in one image, so nothing needs to go through a global offset table."""
    for value in (*module.functions, *module.global_variables):
        if value.linkage not in (llvm.Linkage.internal, llvm.Linkage.private) and not value.name.startswith("llvm."):
            value.visibility = "hidden"


def _optimize(module: Any, machine: Any) -> None:
    """The code comes vectorised, so LLVM's quickest simplification pipeline is enough.

    It has SROA, CSE, instcombine, LICM and full unrolling. Strength reduction is part of code generation.
    """
    with llvm.create_pipeline_tuning_options(speed_level=1) as tuning:
        with llvm.create_pass_builder(machine, tuning) as builder, llvm.create_new_module_pass_manager() as inliner:
            inliner.add_always_inliner_pass()
            inliner.add_global_dead_code_eliminate_pass()
            _UNLOCKED.LLVMPY_RunNewModulePassManager(inliner, module, builder)
        for function in module.functions:
            if not function.is_declaration:
                # A builder keeps pointers into the run that it last served, so each run has its own.
                with llvm.create_pass_builder(machine, tuning) as builder, builder.getFunctionPassManager() as passes:
                    _UNLOCKED.LLVMPY_RunNewFunctionPassManager(passes, function, builder)


def _emit(module: Any, machine: Any) -> bytes:
    with ffi.OutputString() as message:
        buffer = _UNLOCKED.LLVMPY_TargetMachineEmitToMemory(machine, module, 1, message)
        assert buffer, str(message)
    code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code
