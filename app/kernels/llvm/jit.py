"""From LLVM IR to a function that can be called, through a cache of machine code on disk."""

import ctypes
import itertools
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite
from llvmlite import binding

from app.kernels.cache import KernelCache

_NUMBERS = itertools.count()


class Compiled:
    """Its code is unloaded when the last reference to it goes."""

    def __init__(self, machine_code: bytes) -> None:
        library = binding.JITLibraryBuilder().add_object_img(machine_code).add_current_process()
        self._library = library.export_symbol("kernel").link(_linker(), f"k{next(_NUMBERS)}")
        # ctypes lets go of the GIL for the call.
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
        self.call: Callable[[int], None] = signature(self._library["kernel"])


@cache
def _processor() -> tuple[str, str]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


@cache
def _machine() -> Any:
    name, features = _processor()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(name, features, opt=2, reloc="pic", codemodel="small")


@cache
def _linker() -> Any:
    return binding.create_lljit_compiler(_machine(), use_jit_link=True)


@cache
def _disk() -> KernelCache:
    return KernelCache("generated")


def _machine_code(source: str) -> bytes:
    """The source is vectorised already, so a few cheap passes do."""
    machine, module = _machine(), binding.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions(2)))
    return bytes(machine.emit_object(module))


def compiled(source: str) -> Compiled:
    key = f"{llvmlite.__version__} {_processor()}\n{source}"
    return Compiled(_disk().load_or_compile(key, lambda: _machine_code(source)))


def has_feature(name: str) -> bool:
    return f"+{name}" in _processor()[1].split(",")
