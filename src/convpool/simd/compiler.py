"""From a Python function that emits vector code to machine code in this process."""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import llvmlite.binding as llvm

from convpool.simd.machine import Machine
from convpool.simd.values import BOOL, INT, Listing, Type, Value, constant, listing, statement

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

# A fork in the middle of a compile would leave the child with LLVM locked for ever.
_compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling._at_fork_reinit,  # type: ignore[attr-defined]
    )

# Every function takes 64-bit integers, addresses among them, and returns a truth value.
Body = Callable[..., Value | None]


def call(address: Value, arguments: Sequence[Value]) -> Value:
    """Inside a kernel: call another compiled function."""
    function, result = (f"%{listing.get().fresh_name()}" for _ in range(2))
    statement(f"{function} = inttoptr {address} to ptr")
    statement(f"{result} = call i1 {function}({', '.join(map(str, arguments))})")
    return Value(Type(BOOL), result)


def write(body: Body, arguments: int, machine: Machine) -> str:
    """Run `body` to obtain its LLVM text."""
    parameters = [Value(Type(INT), f"%argument{i}") for i in range(arguments)]
    code = Listing()
    token = listing.set(code)
    try:
        result = body(*parameters)
    finally:
        listing.reset(token)
    # Left to itself, LLVM splits 512-bit vectors in two on Intel processors.
    bits = 8 * machine.vector_bytes
    width = f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
    return "\n".join(
        [
            *code.declarations,
            f"define zeroext i1 @run({', '.join(map(str, parameters))}) nounwind {width} {{",
            *code.variables,
            *code.lines,
            f"ret {constant(0, BOOL) if result is None else result}",
            "}",
        ]
    )


def _new_target(machine: Machine) -> llvm.TargetMachine:
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        machine.cpu, machine.features, opt=2, jit=True
    )


# A target that has compiled anything holds large tables, so one does all the compiling.
_target = functools.cache(_new_target)


@contextmanager
def _optimised(text: str, machine: Machine) -> Iterator[llvm.ModuleRef]:
    """A context of its own lets all of the module's memory go afterwards."""
    target = _target(machine)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(target.target_data)
        # Kernels are vectorised and unrolled as written, so a few tidying passes are all they need.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_loop_rotate_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
        yield module


@contextmanager
def _in_written_order() -> Iterator[None]:
    """LLVM's scheduler would start all of a block's loads at once, and run out of registers.

    The option is the whole process's, so it goes back to normal for other users of llvmlite.
    """
    with _compiling:
        llvm.set_option("convpool", "-enable-misched=false")
        try:
            yield
        finally:
            llvm.set_option("convpool", "-enable-misched=true")


def assembly(text: str, machine: Machine) -> str:
    """The instructions that `text` becomes, on this processor or on another."""
    with _in_written_order(), _optimised(text, machine) as module:
        return str(_target(machine).emit_assembly(module))


class Code:
    """A compiled function. Its `address` can be called for as long as this object lives."""

    def __init__(self, body: Body, arguments: int, machine: Machine) -> None:
        self.text = write(body, arguments, machine)
        with _in_written_order(), _optimised(self.text, machine) as module:
            compiled = llvm.ObjectFileRef.from_data(_target(machine).emit_object(module))
            # The engine only loads the code, though it cannot be made without a module.
            engine = llvm.create_mcjit_compiler(module, _new_target(machine))
            engine.remove_module(module)
            weakref.finalize(self, engine.close).atexit = False
            engine.add_object_file(compiled)
            engine.finalize_object()
            self.address: int = engine.get_function_address("run")
