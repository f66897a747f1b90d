"""The GPU kernel as NVIDIA's tools compile it. No two cases may make the same kernel."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import DTYPES

import jax_mxquant as mx
from compiled.assembly import assemble
from compiled.offline import SM, compile_for, needs_compiler

pytestmark = needs_compiler

FORMS = {
    "rows": mx.quantize,
    "columns": partial(mx.quantize, axis=-2),
    "tiles": partial(mx.quantize, axis=(-2, -1)),
    "dual": mx.quantize_dual,
    "fake": mx.fake_quantize,
}
MATRIX = (4096, 2880)
SLOTS_PER_BYTE = 10  # the instructions that an H100 can issue while its memory moves a byte


def compiled(function, format, shape=MATRIX, dtype=jnp.bfloat16, **options):
    def call(x, key):
        keys = {"key": key} if options.get("round_mode") == "stochastic" else {}
        return function(x, format, backend="gpu", **options, **keys)

    return compile_for(SM, call, jax.ShapeDtypeStruct(shape, dtype), np.uint32([0, 1]))


def copies(program, size):
    """What XLA writes beside the kernel, of a quarter of a byte or more for each element."""
    found = ["temporary"] * (4 * program.executable.memory_analysis().temp_size_in_bytes >= size)
    for line in program.hlo[program.hlo.index("\nENTRY") :].splitlines():
        writer = re.match(r" +(?:ROOT )?(\S+) = (.*?) (?:fusion|fusion-start|copy)\(", line)
        # An update has the type of the whole. Were it not in place, it would need a temporary.
        if writer and "dynamic_update_slice" not in line:
            for bits, shape in re.findall(r"\b[a-z]+(\d+)\w*\[([\d,]+)\]", writer[2]):
                found += [writer[1]] * (
                    int(bits) * math.prod(map(int, shape.split(","))) >= 2 * size
                )
    return found


@pytest.fixture
def check(request, capsys):
    """Fails on any fault. Prints and gives the costliest kernel's registers and its two counts."""

    def check(function, format, shape=MATRIX, dtype=jnp.bfloat16, **options):
        program = compiled(function, format, shape, dtype, **options)
        assert not copies(program, math.prod(shape))
        assert not any(".ftz" in ptx for ptx in program.mosaic_ptx + program.xla_ptx)
        for ptx in program.mosaic_ptx:  # `codec` leaves saturation to the cast.
            assert all(".satfinite" in cast for cast in re.findall(r"cvt\S*\.e[45]m\S*", ptx))
        kernels = [assemble(SM, ptx) for ptx in program.mosaic_ptx]
        for kernel in kernels:
            assert not kernel.spilled_bytes
            assert not any(".FTZ" in name for name in kernel.instructions)
        kernel = max(kernels, key=lambda each: each.wide_loads)
        elements = kernel.wide_loads * 16 / np.dtype(dtype).itemsize
        total, integer = (
            len(each) / elements for each in (kernel.instructions, kernel.on_integer_pipe)
        )
        with capsys.disabled():
            counts = f"{kernel.registers:3} registers, {total:4.1f} ({integer:4.1f}) for an element"
            print(f"\nsm_{SM}a {counts}: {request.node.name}", end=" ")
        return kernel.registers, total, integer

    return check


@pytest.mark.parametrize("format", ["e4m3fn", "e2m1"])
@pytest.mark.parametrize("form", FORMS)
def test_nearest_keeps_pace_with_memory(check, form, format):
    registers, total, integer = check(FORMS[form], format)
    code_bytes = 0.5 if format == "e2m1" else 1
    slots = SLOTS_PER_BYTE * (2 + {"dual": 2 * code_bytes, "fake": 2}.get(form, code_bytes))
    if SM == 90:
        assert total <= slots
        assert integer <= slots / 2
        assert registers <= 96


@pytest.mark.parametrize("format", ["e4m3fn", "e2m1"])
@pytest.mark.parametrize("form", FORMS)
def test_stochastic(check, form, format):
    check(FORMS[form], format, round_mode="stochastic")


@pytest.mark.parametrize(
    ("form", "format", "dtype", "round_mode", "scale_rule"),
    [
        ("rows", "e2m1", "bfloat16", "floor", "floor"),
        ("rows", "e2m1", "bfloat16", "round", "floor"),
        ("rows", "e5m2", "float32", "round", "ceil"),
        ("columns", "e1m2", "float16", "floor", "even"),
        ("columns", "e2m1", "float32", "rint", "floor"),
        ("tiles", "e5m2", "float16", "floor", "rceil"),
        ("dual", "e2m1", "bfloat16", "floor", "floor"),
        ("dual", "e2m1", "float32", "stochastic", "even"),
        ("fake", "e5m2", "float16", "rint", "rceil"),
        ("fake", "e1m2", "float32", "stochastic", "ceil"),
    ],
)
def test_other_options(check, form, format, dtype, round_mode, scale_rule):
    check(FORMS[form], format, dtype=dtype, round_mode=round_mode, scale_rule=scale_rule)


@pytest.mark.parametrize("operator", [mx.dynamic_mx_quant, mx.dynamic_block_mx_quant])
def test_operators(check, operator):
    check(operator, "e2m1", scale_alg=2)


@pytest.mark.parametrize(
    ("form", "format", "shape"),
    [
        ("rows", "e2m1", (32 * 1000003,)),
        ("rows", "e4m3fn", (3, 2**22)),
        ("rows", "e2m1", (65537, 32768)),
        ("columns", "e2m1", (8, 2**21)),
        ("columns", "e4m3fn", (4099, 2880)),
        ("dual", "e2m1", (3, 1000, 2880)),
        ("tiles", "e2m1", (4100, 1024)),
        ("columns", "e2m1", (65536, 128)),
        ("dual", "e4m3fn", (65001, 128)),
        ("columns", "e4m3fn", (64, 1024, 64)),
    ],
    ids=str,
)
def test_other_shapes(check, form, format, shape):
    check(FORMS[form], format, shape)


@pytest.mark.parametrize(
    ("form", "dtype"), list(zip(["rows", "dual", "fake"], DTYPES, strict=True))
)
def test_x64(check, form, dtype):
    with jax.enable_x64():
        check(FORMS[form], "e1m2", (1001, 2880), dtype, round_mode="stochastic")


def test_a_short_block_in_each_row_costs_a_copy():
    shape = (4096, 1000)
    assert {*copies(compiled(mx.quantize, "e4m3fn", shape), math.prod(shape))} > {"temporary"}
