"""Assembles PTX with NVIDIA's tools, and counts what a thread of it costs."""

import re
import subprocess
import tempfile
from importlib import resources
from pathlib import Path
from typing import NamedTuple

# These run on other pipes: float arithmetic, the integer products and sums that share its units,
# memory, shuffles, and what a warp does once. All else is charged to the integer pipe.
_OTHER_PIPES = re.compile(
    r"[FH](ADD|MUL|FMA)|IMAD|VIADD$|LD|ST|SHFL|C?REDUX|U|S2U?R|R2UR|BAR|FENCE|ELECT|EXIT"
)


class Assembly(NamedTuple):
    registers: int
    spilled_bytes: int
    instructions: list[str]  # their names, with modifiers

    @property
    def on_integer_pipe(self):
        return [each for each in self.instructions if not _OTHER_PIPES.match(each)]

    @property
    def wide_loads(self):
        """How many loads of 16 bytes it has."""
        return sum(name.startswith(("LD.E.128", "LDG.E.128")) for name in self.instructions)


def assemble(sm, ptx):
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        log = _run("ptxas", "--verbose", f"--gpu-name=sm_{sm}a", "-o", cubin, source).stderr
        listing = _run("nvdisasm", "--print-code", cubin).stdout
    names = re.findall(r"^\s*/\*\w+\*/\s+(?:@!?\w+\s+)?([\w.]+)", listing, re.MULTILINE)
    while names[-1] != "EXIT":  # Padding follows it.
        names.pop()
    return Assembly(
        registers=int(re.search(r"(\d+) registers", log)[1]),
        spilled_bytes=sum(map(int, re.findall(r"(\d+) bytes spill", log))),
        instructions=[name for name in names if name != "NOP"],
    )


def _run(tool, *arguments):
    program = resources.files("nvidia.cu13") / "bin" / tool
    return subprocess.run([program, *arguments], check=True, capture_output=True, text=True)
