"""What real NVRTC makes of modules. It runs in a process of its own, which has no emulator."""

import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.support import ROOT

_KERNEL = re.compile(r"function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers", re.S)


def usage_of(modules, architecture="90"):
    """For each module: its cubin, its PTX, and by kernel the registers and the bytes spilled."""
    command, modules = [sys.executable, "-m", __name__, architecture], list(modules)
    done = subprocess.run(command, input=pickle.dumps(modules), cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return dict(zip(modules, pickle.loads(done.stdout), strict=True))


def _usage(module):
    from app.kernels.cuda.compiling import compiled, cubin_in, nvrtc

    with compiled(module, sys.argv[1], "--ptxas-options=-v") as program:
        found = _KERNEL.findall(nvrtc.getProgramLog(program))
        kernels = {name: (int(registers), int(spilled)) for name, spilled, registers in found}
        return cubin_in(program), nvrtc.getPTX(program).decode(), kernels


if __name__ == "__main__":
    with ThreadPoolExecutor(2) as team:
        pickle.dump(list(team.map(_usage, pickle.load(sys.stdin.buffer))), sys.stdout.buffer)
