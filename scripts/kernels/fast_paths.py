"""Checks the update kernels' fast paths in the SASS that nvcc generated with `-lineinfo`.

A path's instructions are those of one iteration of the loop over warp tiles, so they include the
loop overhead and the dispatch to the path.
"""

import re
import subprocess
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

ELEMENTS_PER_ITERATION = 8  # for one thread

# Paths are identified by the lines of this file that their instructions were inlined through.
SOURCE_FILE = Path(__file__).parents[2] / "cuda/warp_tile.cuh"
# The call with the pack size, then the call with the constant that names the tensor types.
FAST_PATH_CALLS = re.compile(r"try_packs<Moment, PACK( / 2)?>.*try_specialized<Moment>\((\w+)")
# The slow path names its operands `pack`, and the fast paths `packs`.
SLOW_PATH_OPERANDS = " pack."

# Instructions per element on any architecture, by tensor types and moment format.
MAX_INSTRUCTIONS: dict[str, dict[str, float]] = {
    "F32_WEIGHTS": {"f32": 50, "bf16": 62, "int8": 89.9},
    "BF16_MASTER": {"f32": 58, "bf16": 67, "int8": 89.9},
    "BF16_STOCHASTIC": {"f32": 60, "bf16": 66, "int8": 89.9},
    "BF16_F32_GRADS": {"f32": 57, "bf16": 68, "int8": 95},
    "F16_MASTER": {"f32": 76, "bf16": 86, "int8": 110},
    "F32_EMA": {"f32": 56, "bf16": 68, "int8": 96},
    "BF16_EMA": {"f32": 64, "bf16": 74, "int8": 100},
}
# These share a pipeline with half the throughput of the floating-point one.
INTEGER_OR_LOGIC = re.compile(r"P?LOP|V?IADD|LEA|SHF\b|PRMT|SGXT|F?SEL|[IF]SETP|V?IMNMX")


@dataclass
class Kernel:
    """SASS instructions, each with the lines of `SOURCE_FILE` that it was inlined through."""

    instructions: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)

    def get_opcode(self, index: int) -> str:
        return re.sub(r"^@\S+ +", "", self.instructions[index]).split()[0]

    def get_successors(self, index: int) -> list[int]:
        text, opcode = self.instructions[index], self.get_opcode(index)
        if not opcode.startswith(("BRA", "BRX", "EXIT", "RET")):
            return [index + 1]
        targets = [self.labels[label] for label in re.findall(r"\.L_x_\d+", text)]
        is_conditional = text.startswith("@") or (opcode.startswith("BRA") and "," in text)
        return [*targets, index + 1] if is_conditional else targets

    def find_shortest_path(self, start: int, is_end: Callable[[int], bool]) -> list[int]:
        """Returns the indices after `start`, up to and including the nearest that `is_end`."""
        queue, visited = deque([[start]]), set[int]()
        while True:
            path = queue.popleft()
            for successor in self.get_successors(path[-1]):
                if is_end(successor):
                    return [*path[1:], successor]
                if successor not in visited:
                    visited.add(successor)
                    queue.append([*path, successor])

    def is_fast_path_store(self, index: int) -> bool:
        is_store = self.get_opcode(index).startswith("STG")
        return is_store and SLOW_PATH_OPERANDS not in self.sources[index]

    def find_fast_paths(self) -> Iterator[tuple[str, int, list[str]]]:
        """Yields each path's tensor types, pack size and opcodes, starting after its warp vote."""
        for index, source in enumerate(self.sources):
            match = FAST_PATH_CALLS.search(source)
            if match and self.get_opcode(index).startswith("VOTE"):
                # After the vote, a path stores or falls back to the slow path. Follow the stores.
                iteration = self.find_shortest_path(index, self.is_fast_path_store)
                iteration += self.find_shortest_path(iteration[-1], index.__eq__)
                pack_size = ELEMENTS_PER_ITERATION // (2 if match[1] else 1)
                yield match[2], pack_size, list(map(self.get_opcode, iteration))


def disassemble_update_kernels(cubin: Path) -> dict[str, Kernel]:
    """Returns the update kernels by moment format."""
    command = ["nvdisasm", "--print-code", "--print-line-info-inline", str(cubin)]
    listing = subprocess.check_output(command, text=True)
    source_lines = SOURCE_FILE.read_text(encoding="utf-8").splitlines()
    line_number = re.compile(rf'## File "[^"]*{re.escape(SOURCE_FILE.name)}", line (\d+)')
    kernels = {}
    section = r"(?ms)^\.text\.fused_adam_update_(\w+):$(.*?)(?=^//-----|\Z)"
    for moments, body in re.findall(section, listing):
        kernel = kernels[moments] = Kernel()
        # Each group of instructions follows the comments that give its source locations.
        for locations, code in re.findall(r"((?:\s*//## .*\n)+)((?:(?!\s*//## ).*\n)+)", body):
            source = "".join(source_lines[int(line) - 1] for line in line_number.findall(locations))
            for label, text in re.findall(r"(?m)^(\S+):$|/\*\w+\*/\s+(.*?) *;", code):
                if label:
                    kernel.labels[label] = len(kernel.instructions)
                else:
                    kernel.instructions.append(text)
                    kernel.sources.append(source)
    return kernels


def check_path(opcodes: list[str], moments: str, max_instructions: float) -> Iterator[str]:
    per_element = len(opcodes) / ELEMENTS_PER_ITERATION
    if per_element > max_instructions:
        yield f"instruction count: {per_element} per element, expected at most {max_instructions}"
    roots = [index for index, opcode in enumerate(opcodes) if opcode == "MUFU.RSQ"]
    if len(roots) != ELEMENTS_PER_ITERATION:
        yield f"parse error: {len(roots)} MUFU.RSQ, expected {ELEMENTS_PER_ITERATION}"
        return
    if any(opcode.startswith("LDG") for opcode in opcodes[roots[0] :]):
        yield "late load: an LDG follows the first MUFU.RSQ"
    if any(opcode.startswith(("BRA", "CALL")) for opcode in opcodes[roots[0] : roots[-1]]):
        yield "branch: a BRA or CALL is between the first MUFU.RSQ and the last"
    # For each pack of 4, both int8 moments load and store a word of codes and a block scale.
    max_narrow = 16 if moments == "int8" else 0
    narrow = [op for op in opcodes if re.match("LDG|STG", op) and not re.search(r"\.(64|128)", op)]
    if len(narrow) > max_narrow:
        yield f"narrow access: {len(narrow)} of under 8 bytes, expected at most {max_narrow}"


def check_fast_paths(cubin: Path) -> tuple[list[str], str]:
    """Returns the violations, and a table of instruction counts."""
    violations = []
    table = [f"{'instructions per element':<42}{'all':>6}  integer or logic"]
    kernels = disassemble_update_kernels(cubin)
    for moments in "f32", "bf16", "int8":
        paths = sorted(kernels[moments].find_fast_paths())
        for types in MAX_INSTRUCTIONS.keys() - {types for types, _, _ in paths}:
            violations.append(f"parse error: no fast path for {types} with {moments} moments")
        for types, pack_size, opcodes in paths:
            name = f"{types}, {moments} moments, packs of {pack_size}"
            for violation in check_path(opcodes, moments, MAX_INSTRUCTIONS[types][moments]):
                violations.append(f"{violation} ({name})")
            counts = len(opcodes), len(list(filter(INTEGER_OR_LOGIC.match, opcodes)))
            columns = (f"{count / ELEMENTS_PER_ITERATION:6.1f}" for count in counts)
            table.append(f"{name:<42}{''.join(columns)}")
    return violations, "\n".join(table)
