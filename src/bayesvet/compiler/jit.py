"""Turns LLVM text into machine code. Equal text is compiled once, so a refit to other data compiles nothing."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from functools import cache

import llvmlite.binding as llvm

from bayesvet.runtime.forks import hold_across_forks

_CACHED_PROGRAMS = 64
_MAX_OPTIMISED_LINES = 40_000  # beyond this, LLVM's good register allocator takes minutes
_lock = threading.RLock()
hold_across_forks(_lock)
hold_across_forks(llvm.ffi.lib._lock._lock)  # llvmlite acquires it for every call, from finalisers too.
_unused: list[tuple[llvm.ExecutionEngine, llvm.ContextRef]] = []
_programs: OrderedDict[str, MachineCode] = OrderedDict()


@cache
def _host() -> tuple[str, str]:
    """The processor to compile for. Numba's settings are obeyed, so that one switch limits all generated code."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name = os.environ.get("NUMBA_CPU_NAME")
    if name is None:
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    return name, os.environ.get("NUMBA_CPU_FEATURES", "")


def create_target_machine(
    triple: str | None = None, cpu: str = "", features: str = "", level: int = 1
) -> llvm.TargetMachine:
    """This processor or, given a triple, another."""
    if triple is None:
        triple, (cpu, features) = llvm.get_process_triple(), _host()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, opt=level, jit=True
    )


def optimise_module(text: str, machine: llvm.TargetMachine, context: llvm.ContextRef) -> llvm.ModuleRef:
    """The code arrives vectorised and fused, so it needs only its small arrays moved to registers."""
    module = llvm.parse_assembly(text, context=context)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


class MachineCode:
    """One compiled function. Its address is valid for as long as this object lives."""

    def __init__(self, text: str, function: str, symbols: Mapping[str, int] | None = None) -> None:
        with _lock:
            _free_unused()
            machine = create_target_machine(level=int(text.count("\n") <= _MAX_OPTIMISED_LINES))
            context = llvm.create_context()
            for name, address in (symbols or {}).items():
                llvm.add_symbol(name, address)
            engine = llvm.create_mcjit_compiler(optimise_module(text, machine, context), machine)
            weakref.finalize(self, _unused.append, (engine, context)).atexit = False
            engine.finalize_object()
            self.address: int = engine.get_function_address(function)


def _free_unused() -> None:
    """Under the lock and in this order. The garbage collector would keep to neither."""
    while _unused:
        engine, context = _unused.pop()
        engine.close()
        context.close()


def compile_cached(text: str, function: str, symbols: Mapping[str, int]) -> MachineCode:
    with _lock:
        code = _programs.pop(text, None) or MachineCode(text, function, symbols)
        _programs[text] = code
        if len(_programs) > _CACHED_PROGRAMS:
            _programs.popitem(last=False)
        return code


def clear_cache() -> None:
    """Forget all compiled models, as a benchmark must before each timed fit."""
    with _lock:
        _programs.clear()
