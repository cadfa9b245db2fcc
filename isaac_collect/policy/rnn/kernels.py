"""The Triton kernels of the scan. Only `fused.py` imports this file, and only when a kernel is about to run.

A program works on a tile of envs and hidden units of one network. For each step it does the matmul, the
gates and the reset mask. A step needs all units of the step before, so a launch covers several steps only where one
tile holds all units.

Buffers are contiguous, [G networks, T steps, B envs, width]. `carry` is the state that reaches the next step without
passing the matmul: c in an LSTM, and h in a GRU. It has T + 1 steps, and starts with the initial state.
"""

import triton
import triton.language as tl


@triton.jit
def _tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit(do_not_specialize=["start", "stop", "T", "B"])
def forward_steps(
    keep,  # [T, B]: 0 where memory is cleared before a step, else 1
    weight,  # [G, 4 * H, WIDTH]
    joined,  # Each step's old output, cleared, and its input. The old outputs after step 0 are written here.
    carry,
    out,
    gates,  # written for the backward pass: (i, f, g, o), or (r, z, the recurrent share of n, n)
    start,
    stop,
    T,
    B,
    H: tl.constexpr,
    WIDTH: tl.constexpr,  # of the matmul's summed dimension
    LSTM: tl.constexpr,
    PRECISION: tl.constexpr,
    ENVS: tl.constexpr,
    UNITS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    network = tl.program_id(2).to(tl.int64)
    env = tl.program_id(0) * ENVS + tl.arange(0, ENVS)[:, None]
    unit = tl.program_id(1) * UNITS + tl.arange(0, UNITS)[None, :]
    inside = (env < B) & (unit < H)
    depth = tl.arange(0, DEPTH)
    t = start
    while t < stop:  # Triton would prefetch across the steps of a `for`, before they are written.
        first_row = (network * T + t) * B
        a0 = tl.zeros((ENVS, UNITS), tl.float32)
        a1, a2, a3 = a0, a0, a0
        for k in range(0, WIDTH, DEPTH):
            row_mask = (env < B) & (k + depth[None, :] < WIDTH)
            row = tl.load(joined + first_row * WIDTH + (env * WIDTH + k + depth[None, :]), row_mask, 0.0)
            w = weight + network * 4 * H * WIDTH + (unit * WIDTH + k + depth[:, None])
            w_mask = (unit < H) & (k + depth[:, None] < WIDTH)
            a0 = tl.dot(row, tl.load(w, w_mask, 0.0), a0, PRECISION)
            a1 = tl.dot(row, tl.load(w + H * WIDTH, w_mask, 0.0), a1, PRECISION)
            a2 = tl.dot(row, tl.load(w + 2 * H * WIDTH, w_mask, 0.0), a2, PRECISION)
            a3 = tl.dot(row, tl.load(w + 3 * H * WIDTH, w_mask, 0.0), a3, PRECISION)

        tile = env * H + unit
        carried = carry + (first_row + network * B) * H + tile
        old = tl.load(carried, inside, 0.0) * tl.load(keep + t * B + env, env < B, 0.0)
        a0, a1 = tl.sigmoid(a0), tl.sigmoid(a1)
        if LSTM:
            a2, a3 = _tanh(a2), tl.sigmoid(a3)
            new = a1 * old + a0 * a2
            output = a3 * _tanh(new)
        else:
            a3 = _tanh(a0 * a2 + a3)
            new = a3 + a1 * (old - a3)
            output = new

        saved = gates + first_row * 4 * H + (env * 4 * H + unit)
        tl.store(saved, a0, inside)
        tl.store(saved + H, a1, inside)
        tl.store(saved + 2 * H, a2, inside)
        tl.store(saved + 3 * H, a3, inside)
        tl.store(carried + B * H, new, inside)
        tl.store(out + first_row * H + tile, output, inside)
        t += 1
        has_next = env < tl.where(t < T, B, 0)
        keep_next = tl.load(keep + t * B + env, has_next, 0.0)
        tl.store(joined + (first_row + B) * WIDTH + (env * WIDTH + unit), output * keep_next, inside & has_next)
        tl.debug_barrier()


@triton.jit(do_not_specialize=["start", "stop", "T", "B"])
def backward_steps(
    d_out,
    d_last,  # [G, B, H]: the gradient of an LSTM's last h
    keep,
    w_rec_t,  # [G, H, WIDTH]: tensor cores want the summed dimension last
    carry,
    gates,
    d_carry,  # [G, B, H]: comes as the gradient of the last carry, and leaves as that of the first
    d_gates,
    start,
    stop,
    T,
    B,
    H: tl.constexpr,
    WIDTH: tl.constexpr,  # of the matmul's summed dimension
    LSTM: tl.constexpr,
    PRECISION: tl.constexpr,
    ENVS: tl.constexpr,
    UNITS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    network = tl.program_id(2).to(tl.int64)
    env = tl.program_id(0) * ENVS + tl.arange(0, ENVS)[:, None]
    unit = tl.program_id(1) * UNITS + tl.arange(0, UNITS)[None, :]
    inside = (env < B) & (unit < H)
    depth = tl.arange(0, DEPTH)
    t = stop - 1
    while t >= start:
        first_row = (network * T + t) * B
        has_next = env < tl.where(t + 1 < T, B, 0)
        dh = tl.zeros((ENVS, UNITS), tl.float32)
        for k in range(0, WIDTH, DEPTH):
            later = d_gates + (first_row + B) * 4 * H + (env * 4 * H + k + depth[None, :])
            w = w_rec_t + network * WIDTH * H + (unit * WIDTH + k + depth[:, None])
            d_later = tl.load(later, has_next & (k + depth[None, :] < WIDTH), 0.0)
            dh = tl.dot(d_later, tl.load(w, (unit < H) & (k + depth[:, None] < WIDTH), 0.0), dh, PRECISION)

        tile = env * H + unit
        dh = dh * tl.load(keep + (t + 1) * B + env, has_next, 0.0) + tl.load(d_out + first_row * H + tile, inside, 0.0)
        kept = tl.load(keep + t * B + env, env < B, 0.0)
        carried = carry + (first_row + network * B) * H + tile
        old = tl.load(carried, inside, 0.0) * kept
        d_new = tl.load(d_carry + network * B * H + tile, inside, 0.0)
        saved = gates + first_row * 4 * H + (env * 4 * H + unit)
        d_gate = d_gates + first_row * 4 * H + (env * 4 * H + unit)
        if LSTM:
            dh += tl.load(d_last + network * B * H + tile, inside & (env < tl.where(t + 1 == T, B, 0)), 0.0)
            i, f = tl.load(saved, inside, 0.0), tl.load(saved + H, inside, 0.0)
            g, o = tl.load(saved + 2 * H, inside, 0.0), tl.load(saved + 3 * H, inside, 0.0)
            squashed = _tanh(f * old + i * g)
            d_new += dh * o * (1 - squashed * squashed)
            tl.store(d_gate, d_new * g * i * (1 - i), inside)
            tl.store(d_gate + H, d_new * old * f * (1 - f), inside)
            tl.store(d_gate + 2 * H, d_new * i * (1 - g * g), inside)
            tl.store(d_gate + 3 * H, dh * squashed * o * (1 - o), inside)
            d_old = d_new * f
        else:
            r, z = tl.load(saved, inside, 0.0), tl.load(saved + H, inside, 0.0)
            recurrent_n, n = tl.load(saved + 2 * H, inside, 0.0), tl.load(saved + 3 * H, inside, 0.0)
            d_new += dh
            dn = d_new * (1 - z) * (1 - n * n)
            tl.store(d_gate, dn * recurrent_n * r * (1 - r), inside)
            tl.store(d_gate + H, d_new * (old - n) * z * (1 - z), inside)
            tl.store(d_gate + 2 * H, dn * r, inside)
            tl.store(d_gate + 3 * H, dn, inside)
            d_old = d_new * z
        tl.store(d_carry + network * B * H + tile, d_old * kept, inside)
        t -= 1
        tl.debug_barrier()
