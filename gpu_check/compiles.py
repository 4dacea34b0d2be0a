"""`python -m gpu_check.compiles CARD...` compiles each kernel for cards that are not here, and tabulates its needs.

Only Triton's driver is replaced. So a launch is specialised, compiled and held against the card's shared memory by the
code that would do so on the card, and then does nothing.
"""

import argparse
import contextlib
import multiprocessing
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

from gpu_check.cases import CASES
from sparsa.kernels.backends import forced

# The shared memory that one program may ask for, in KiB, by compute capability.
CARDS = {75: 64, 80: 163, 86: 99, 90: 227}
_LAUNCH_FIELDS = 9  # the grid, the stream, the function and the hooks come before a kernel's own arguments


class Needs(NamedTuple):
    """What one specialisation of a kernel takes of a card."""

    kernel: str
    case: str
    shared: int  # bytes for each program
    registers: int  # for each thread
    spilled: int  # bytes for each thread
    has_atomics: bool
    uses_tensor_cores: bool


class Driver:
    """The part of Triton's CUDA driver that a launch calls."""

    def __init__(self, capability: int) -> None:
        self.capability, self.utils, self.case = capability, self, ""
        self.loaded: list[Needs] = []

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": CARDS[self.capability] * 1024}

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        from triton.runtime.jit import mangle_type

        self.kernel = source.fn.fn.__module__.rpartition(".")[2] + "." + source.fn.fn.__name__.lstrip("_")

        def launcher(*arguments: Any) -> None:
            """Hold the arguments against what was compiled: a warm launch does not pass through Triton's checks."""
            for n, (kind, x) in enumerate(zip(source.signature.values(), arguments[_LAUNCH_FIELDS:], strict=True)):
                if kind == "constexpr":
                    assert source.constants[n,] == x, (metadata.name, n)
                elif kind.startswith("*"):
                    assert mangle_type(x) == kind and not (source.attrs.get((n,)) and x.data_ptr() % 16), (
                        metadata.name,
                        n,
                    )

        return launcher

    def load_binary(self, name: str, binary: bytes, shared: int, device: int) -> tuple[int, int, int, int, int]:
        from triton import knobs

        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(binary)
            file.flush()
            command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", file.name]
            tools = {"PATH": os.path.dirname(knobs.nvidia.nvdisasm.path)}
            text = subprocess.check_output(command, text=True, env=tools, stderr=subprocess.DEVNULL)
        registers, spilled = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", text)[0])
        atomics, tensor_cores = (bool(re.search(words, text)) for words in (r" (ATOM\w*|REDG?)\.", r" [HD]G?MMA"))
        self.loaded.append(Needs(self.kernel, self.case, shared, registers, spilled, atomics, tensor_cores))
        return 1, 1, registers, spilled // 4, min(65536 // registers, 1024)

    def unload_module(self, module: int) -> None:
        pass


@contextlib.contextmanager
def pretending(capability: int) -> Iterator[Driver]:
    """Send work on CPU tensors to the GPU's kernels, compiled for a card. Triton must not have been imported."""
    os.environ["TRITON_INTERPRET"] = "0"
    import triton

    triton.runtime.driver.set_active(driver := Driver(capability))
    with forced("gpu"):
        yield driver


def _compile_here(capability: int, cases: str) -> list[Needs]:
    with pretending(capability) as driver:
        for driver.case in filter(re.compile(cases).search, CASES):
            case = CASES[driver.case]
            call = case.on("cpu", case.inputs(small=True), computes=False)
            call(), call()
    return driver.loaded


def compile_for(capability: int, cases: str = "") -> list[Needs]:
    """Compile what the cases that match launch. It takes a fresh process, as Triton chooses its driver once."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_compile_here, capability, cases).result()


def table(by_card: dict[int, list[Needs]]) -> str:
    """The most that any specialisation of each kernel needs: KiB shared / registers / bytes spilled."""
    lines = [["Kernel", *(f"sm_{card} ({CARDS[card]} KiB)" for card in by_card)], ["---"] * (len(by_card) + 1)]
    for kernel in sorted({needs.kernel for found in by_card.values() for needs in found}):
        lines.append([f"`{kernel}`"])
        for found in by_card.values():
            shared, registers, spilled = map(max, zip(*[needs[2:5] for needs in found if needs.kernel == kernel]))
            lines[-1].append(f"{-(-shared // 1024)} / {registers} / {spilled}")
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    from gpu_check import compiles  # a child process finds its work by this name

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cards", nargs="*", type=int, default=list(CARDS), help=f"of {list(CARDS)}")
    parser.add_argument("--cases", default="", help="a regular expression")
    parser.add_argument("--each", action="store_true", help="list every specialisation too")
    options = parser.parse_args()
    results = {card: compiles.compile_for(card, options.cases) for card in options.cards}
    if options.each:
        print(*(f"sm_{card} {needs}" for card, found in results.items() for needs in found), sep="\n")
    print(table(results))
