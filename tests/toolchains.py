"""Builds C programs on exported objects, and runs them natively or emulated; and runs Node.

A program works in the folder that it is given. It should read and write binary data as files,
which behave alike on every platform, a microcontroller included.
"""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, program

from dunnock.formats.objects.targets import TARGETS
from dunnock.runtime.native import llvm

HOST_SYSTEM = {"win32": "windows", "darwin": "macos"}.get(sys.platform, "linux")
CORTEX_M4F_FLAGS = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
_BOARD = Path(__file__).with_name("cortex_m4f")
_WINE = {
    "WINEPREFIX": os.environ.get("WINEPREFIX", str(ROOT / "build/windows/prefix")),
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe=",
}


def run(*command, folder, given=b"", check=True, **environment):
    result = subprocess.run(
        [*map(str, command)],
        input=given,
        cwd=folder,
        capture_output=True,
        timeout=200,
        env=os.environ | environment,
    )
    assert not check or result.returncode == 0, (result.returncode, result.stderr.decode())
    return result


def host_compiler():
    return program("gcc" if platform.system() == "Windows" else "cc")


def run_c(*arguments, folder, target=None, system=None, check=True, **board):
    """Compile `arguments`, such as "main.c", "net.o" and flags, for a platform, and run them."""
    arguments = "-Wall", "-Werror", *arguments, "-o", "main.exe"
    if target == "cortex-m4f":
        return _run_on_cortex_m4f(arguments, folder, check, **board)
    host = llvm.host()
    chosen = TARGETS.get(target, host)
    system = system or ("linux" if target else HOST_SYSTEM)
    same_processor = chosen.architecture == host.architecture
    features = [feature[1:] for feature in chosen.features.split(",") if feature.startswith("+avx")]
    if same_processor and not all(map(host.has, features)):
        pytest.skip(f"needs a processor of the level {target}")
    if same_processor and system == HOST_SYSTEM:
        compiler, runner = [host_compiler()], []
    elif HOST_SYSTEM != "linux" or (system == "windows" and not same_processor):
        pytest.skip(f"needs an emulator of {system} on {target}")
    elif system == "windows":
        Path(_WINE["WINEPREFIX"]).mkdir(parents=True, exist_ok=True)
        compiler, runner = [program("x86_64-w64-mingw32-gcc")], [program("wine")]
    else:
        machine, abi = ("arm", "gnueabihf") if target == "armv7" else (chosen.architecture, "gnu")
        if chosen.has("avx512f"):
            pytest.skip("QEMU has no AVX-512")
        compiler = [program(f"{machine}-linux-{abi}-gcc"), "-static"]
        runner = [program(f"qemu-{machine}"), "-cpu", "cortex-a7" if target == "armv7" else "max"]
    run(*compiler, *arguments, folder=folder)
    return run(*runner, Path(folder) / "main.exe", folder=folder, check=check, **_WINE)


def _run_on_cortex_m4f(arguments, folder, check, flash=2**22, ram=2**22, stack=2**18):
    """Linking fails if the program exceeds `flash` or `ram`, which includes the `stack`."""
    sizes = {"flash": flash, "ram": ram, "stack": stack}
    linking = [f"-Wl,--defsym={name}_bytes={size}" for name, size in sizes.items()]
    linking += ["-T", _BOARD / "board.ld", "-nostartfiles", "--specs=rdimon.specs"]
    compiler = program("arm-none-eabi-gcc"), *CORTEX_M4F_FLAGS
    run(*compiler, *linking, _BOARD / "start.c", *arguments, folder=folder)
    board = "-M", "mps2-an386", "-nodefaults", "-display", "none", "-semihosting"
    emulator = program("qemu-system-arm"), *board, "-kernel", "main.exe"
    return run(*emulator, folder=folder, check=check)


def run_node(script, *, folder, check=True):
    """Run `script` as an ES module in `folder`. It has `read(file, Type)` and `write(file, x)`."""
    preamble = """
        import { readFileSync, writeFileSync as write } from "node:fs";
        const read = (file, Type = Uint8Array) =>
            new Type(new Uint8Array(readFileSync(file)).buffer);
    """
    (Path(folder) / "main.mjs").write_text(preamble + script, "utf-8")
    return run(program("node"), "main.mjs", folder=folder, check=check)
