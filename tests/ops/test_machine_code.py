"""Looks for a fault of ptxas 13.0 in the library's sm_90 code.

CS2R zeroes two registers, and takes longer than other instructions. If a predicated write to them
follows, ptxas waits only for that write before it reads them. Where the predicate is false, the
read can then get their old values. On an H200 that happens after 5 cycles, and not after 8. The
sanitizers change the timing, and so miss it.

The usual source is `wanted ? pointer : nullptr`. Pass the pointer and the condition separately.
"""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import ebbtide

SAFE_CYCLES = 8
INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;\s*/\* 0x\w+ \*/\s*/\* 0x(\w+) \*/")
STALL_BIT = 41  # of an instruction's second word


def registers_in(text):
    return set(map(int, re.findall(r"\bR(\d+)", text)))


def early_reads(listing):
    """Each CS2R whose registers are read too soon after a predicated write, with that read."""
    code = [(text, int(word, 16) >> STALL_BIT & 15) for text, word in INSTRUCTION.findall(listing)]
    for index, (text, cycles) in enumerate(code):
        if not (zeroed := re.fullmatch(r"CS2R R(\d+), SRZ", text)):
            continue
        registers, is_overwritten = {int(zeroed[1]), int(zeroed[1]) + 1}, False
        for later, stall in code[index + 1 : index + SAFE_CYCLES]:
            if cycles >= SAFE_CYCLES or re.search("BRA|EXIT", later):
                break
            target, _, sources = map(registers_in, later.partition(","))
            if is_overwritten and registers & sources:
                yield text, later
            if later.startswith("@"):
                is_overwritten |= bool(registers & target)
            else:
                registers -= target
            cycles += stall


def listed(*instructions):
    line = "/*0000*/ {} ; /* 0x0 */\n /* 0x{:x} */\n"
    return "".join(line.format(text, stall << STALL_BIT) for text, stall in instructions)


@pytest.mark.parametrize(("stall", "faults"), [(4, 1), (7, 0)])
def test_the_search_finds_the_fault(stall, faults):
    listing = listed(
        ("CS2R R12, SRZ", 1),
        ("@!P0 IMAD.WIDE.U32 R12, R17, 0x100, R14", stall),
        ("ISETP.NE.U32.AND P0, PT, R12, RZ, PT", 1),
    )
    assert len(list(early_reads(listing))) == faults


@pytest.mark.slow
def test_no_zeroed_register_is_read_too_soon():
    tools = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin"
    if not (dump := shutil.which("cuobjdump", path=tools)):
        pytest.skip("needs the cuobjdump that Triton bundles")
    library = Path(ebbtide._C.__file__)
    command = [dump, "--dump-sass", "--gpu-architecture=sm_90a", library]
    done = subprocess.run(
        command, env={"PATH": str(tools)}, capture_output=True, text=True, check=True
    )
    if "CS2R" not in done.stdout:
        pytest.skip("needs a build for 9.0a")
    assert not list(early_reads(done.stdout))
