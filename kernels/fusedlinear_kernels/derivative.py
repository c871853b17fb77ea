"""A layer's activation derivative, fused with the sums that its bias gradients need."""

import triton
import triton.language as tl

from fusedlinear_kernels.activations import FULL, HALF
from fusedlinear_kernels.portable import widen
from fusedlinear_kernels.tiles import load, span, store, zeros


@triton.jit(do_not_specialize=["rows"])
def sum_gradients(
    grad,
    saved,
    results,
    partials,
    rows: tl.int64,
    n,
    grad_strides,
    scalars,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    """The gradient of each branch's sum. `saved` is the one tensor that the derivative reads, or a gated
    layer's two sums. Each program also writes one row of `partials`: column totals of the rows it saw.
    `results` and `partials` hold None for what is not wanted."""
    DTYPE: tl.constexpr = grad.dtype.element_ty
    across = span(tl.program_id(0), BLOCK[1], n, False)
    totals = ()
    for _ in tl.static_range(len(saved)):
        totals += (zeros(BLOCK[0], BLOCK[1], 0, DTYPE, "native"),)

    for block in range(tl.program_id(1), tl.cdiv(rows, BLOCK[0]).to(tl.int32), tl.num_programs(1)):
        down = span(block, BLOCK[0], rows, False)
        g = widen(load(grad, down, across, grad_strides[0], grad_strides[1]))
        z = widen(load(saved[0], down, across, n, 1))
        if len(saved) == 2:
            gate = ACTIVATION.forward(z, scalars, FULL if DTYPE.primitive_bitwidth > 16 else HALF)
            up = widen(load(saved[1], down, across, n, 1))
            gradients = (ACTIVATION.backward(g * up, gate if ACTIVATION.saves == "output" else z, scalars),)
            gradients += (g * gate,)
        else:
            gradients = (ACTIVATION.backward(g, z, scalars),)
        updated = ()
        for branch in tl.static_range(len(saved)):
            if results[branch] is not None:
                store(results[branch], gradients[branch], down, across, n, 1)
            updated += (totals[branch] + gradients[branch],)
        totals = updated

    for branch in tl.static_range(len(saved)):
        if partials[branch] is not None:
            row = span(tl.program_id(1), 1, 0, True)
            store(partials[branch], tl.sum(totals[branch], 0, keep_dims=True), row, across, n, 1)
