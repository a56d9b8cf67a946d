"""Stands in for NVRTC: the same source and macros, built by g++ into a shared library."""

import hashlib
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

_SHIM = Path(__file__).parents[3] / "shim.h"
# A misaligned 128-bit access, or an index past a shared array, traps as it would fault on a GPU.
_FLAGS = (
    "-O0 -pipe -std=c++17 -fPIC -fno-strict-aliasing -fno-gnu-unique "
    "-fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error"
)
# Python has loaded the C and maths libraries, and reading them would double the linker's time.
_LINKING = "-shared -Wl,-Bsymbolic -nostdlib -lgcc"


class NVRTCError(RuntimeError):
    pass


def getVersion():
    """It is part of each key in the cache, so these never pass for real cubins."""
    return "emulated", hashlib.sha256(_SHIM.read_bytes() + Path(__file__).read_bytes()).hexdigest()


def createProgram(src, name, headers, include_names):
    return SimpleNamespace(source=src, log="", library=b"")


def compileProgram(prog, options):
    exports = ""
    for kernel in prog.source.split("\nKERNEL ")[1:]:
        name = re.match(r"(?:__launch_bounds__\(.+?\)\s+)?(\w+)", kernel)[1]
        waits = bool(re.search("__syncthreads|__shfl|shuffled|exchanged|over_|fold[(]", kernel))
        exports += f"EXPORT({name}, {int(waits)})\n"
    passed = [option for option in options if option[:2] in ("-D", "-I")]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernels.so")
        command = ["g++", *_FLAGS.split(), *passed, "-include", _SHIM]
        command += ["-xc++", "-", "-o", library, *_LINKING.split()]
        done = subprocess.run(command, input=prog.source + exports, text=True, capture_output=True)
        prog.log = done.stderr
        if done.returncode:
            raise NVRTCError
        prog.library = library.read_bytes()


def getCUBIN(prog):
    return prog.library


def getProgramLog(prog):
    return prog.log


def destroyProgram(prog):
    prog.library = b""
