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
FLAGS = {
    "cortex-m0plus": ["-mcpu=cortex-m0plus", "-mthumb", "-mfloat-abi=soft"],
    "cortex-m4f": ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"],
    "cortex-m7": ["-mcpu=cortex-m7", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv5-d16"],
    "cortex-m33": ["-mcpu=cortex-m33", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv5-sp-d16"],
    "riscv32": ["-march=rv32imac", "-mabi=ilp32"],
}
_BOARDS = {
    # The micro:bit's Cortex-M0 has the same instructions. It is given more memory.
    "cortex-m0plus": "microbit -global nrf51-soc.flash-size=0x400000"
    " -global nrf51-soc.sram-size=0x200000",
    "cortex-m4f": "mps2-an386",
    "cortex-m7": "mps2-an500",
    "cortex-m33": "mps2-an505",
}
# Cores with nothing beyond what the target assumes.
_CORES = {"armv7": "cortex-a7", "riscv32": "sifive-e31", "riscv64": "sifive-u54"}
_CORTEX_M, _RISCV32 = (Path(__file__).with_name(name) for name in ("cortex_m4f", "riscv32"))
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
    if target in _BOARDS:
        return _run_on_cortex_m(target, arguments, folder, check, **board)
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
    elif target == "riscv32":
        compiler = [program("riscv64-unknown-elf-gcc"), *FLAGS[target], "-ffreestanding"]
        compiler += ["-nostdlib", "-I", _RISCV32, _RISCV32 / "start.c"]
        arguments, runner = (*arguments, "-lgcc"), [program("qemu-riscv32"), "-cpu", _CORES[target]]
    else:
        machine, abi = ("arm", "gnueabihf") if target == "armv7" else (chosen.architecture, "gnu")
        if chosen.has("avx512f"):
            pytest.skip("QEMU has no AVX-512")
        compiler = [program(f"{machine}-linux-{abi}-gcc"), "-static"]
        runner = [program(f"qemu-{machine}"), "-cpu", _CORES.get(target, "max")]
    run(*compiler, *arguments, folder=folder)
    return run(*runner, Path(folder) / "main.exe", folder=folder, check=check, **_WINE)


def _run_on_cortex_m(target, arguments, folder, check, flash=2**22, ram=2**21, stack=2**18):
    """Linking fails if the program exceeds `flash` or `ram`, which includes the `stack`."""
    symbols = {"flash_bytes": flash, "ram_bytes": ram, "stack_bytes": stack}
    if target == "cortex-m33":  # It starts in the secure state, whose memory has other addresses.
        symbols |= {"flash_start": 0x10000000, "ram_start": 0x38000000}
    linking = [f"-Wl,--defsym={name}={value}" for name, value in symbols.items()]
    linking += ["-T", _CORTEX_M / "board.ld", "-nostartfiles", "--specs=rdimon.specs"]
    compiler = program("arm-none-eabi-gcc"), *FLAGS[target]
    run(*compiler, *linking, _CORTEX_M / "start.c", *arguments, folder=folder)
    board = "-M", *_BOARDS[target].split(), "-nodefaults", "-display", "none", "-semihosting"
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
