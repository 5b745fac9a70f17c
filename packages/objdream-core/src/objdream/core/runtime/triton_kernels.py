"""The Triton kernels behind `fused.py`, which says what they compute. Only a GPU imports this module.

With `EARLY_START`, which needs a Hopper GPU or a later one, a kernel starts while the previous kernel is still running.
Until it has called `gdc_wait`, it must read nothing but weights, and write nothing.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def linear_kernel(  # type: ignore[no-untyped-def]
    x,
    weight,
    bias,
    modulation,
    residual,
    out,
    rows,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    NORMALISE: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    PART_WIDTH: tl.constexpr,
    EARLY_START: tl.constexpr,
):
    """Computes one tile of `fused.linear`.

    The input features are cut into chunks that fit in shared memory, and a chunk into `PARTS`, one for each warp.
    """
    output = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    row = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    feature = tl.arange(0, PARTS)[:, None, None] * PART_WIDTH + tl.arange(0, PART_WIDTH)[None, None, :]
    CHUNK: tl.constexpr = PARTS * PART_WIDTH
    weights = ()  # type: tuple
    for start in tl.static_range(0, INPUTS, CHUNK):
        is_weight = (start + feature < INPUTS) & (output < OUTPUTS)[None, :, None]
        weights += (tl.load(weight + output[None, :, None] * INPUTS + start + feature, is_weight, 0.0),)
    if bias is not None:
        biases = tl.load(bias + output, output < OUTPUTS).to(tl.float32)
    if EARLY_START:
        gdc_wait()
        gdc_launch_dependents()

    tile = row[None, :] * OUTPUTS + output[:, None]
    in_tile = (row < rows)[None, :] & (output < OUTPUTS)[:, None]
    if residual is not None:
        residuals = tl.load(residual + tile, in_tile).to(tl.float32)
    parts = tl.zeros([PARTS, BLOCK_OUTPUTS, BLOCK_ROWS], tl.float32)
    for start in tl.static_range(0, INPUTS, CHUNK):
        exists = start + feature < INPUTS
        inputs = tl.load(x + row[None, :, None] * INPUTS + start + feature, exists & (row < rows)[None, :, None], 0.0)
        if modulation is not None:
            scale = tl.load(modulation + start + feature, exists, 0.0).to(tl.float32)
            shift = tl.load(modulation + INPUTS + start + feature, exists, 0.0).to(tl.float32)
        if NORMALISE:
            tl.static_assert(INPUTS <= CHUNK)
            inputs = inputs.to(tl.float32)
            mean = tl.sum(tl.sum(inputs, 2), 0) / INPUTS
            inputs = tl.where(exists, inputs - mean[None, :, None], 0.0)
            variance = tl.sum(tl.sum(inputs * inputs, 2), 0) / INPUTS
            inputs *= tl.rsqrt(variance + 1e-5)[None, :, None]
        if modulation is not None:
            inputs = inputs * (1 + scale) + shift
        parts = tl.dot(weights[start // CHUNK], tl.permute(inputs.to(x.dtype.element_ty), 0, 2, 1), parts)

    result = tl.sum(parts, 0)
    if bias is not None:
        result += biases[:, None]
    if GELU:  # the tanh approximation, since (1 + tanh(z)) / 2 is sigmoid(2 z)
        result *= tl.sigmoid(1.5957691216 * (result + 0.044715 * result * result * result))
    if residual is not None:
        result += residuals
    tl.store(out + tile, result, in_tile)


@triton.jit
def _attend_to(  # type: ignore[no-untyped-def]
    state,
    queries,
    key,
    value,
    key_stride,
    value_stride,
    mask,
    routing,
    row,
    FIRST: tl.constexpr,
    KEYS: tl.constexpr,
    ROUTED_FROM: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
):
    """Adds `KEYS` keys, which begin at the mask's column `FIRST`, to a running softmax. Returns the new `state`."""
    largest, total, attended = state
    feature = tl.arange(0, queries.shape[1])[None, :]
    for start in range(0, KEYS, BLOCK_KEYS):
        index = start + tl.arange(0, BLOCK_KEYS)
        exists = (index < KEYS)[:, None] & (feature < WIDTH)
        keys = tl.load(key + index[:, None] * key_stride + feature, exists, 0.0)
        values = tl.load(value + index[:, None] * value_stride + feature, exists, 0.0)
        logits = tl.dot(queries, tl.trans(keys)) * WIDTH**-0.5
        if mask is not None:
            logits += tl.load(mask + FIRST + index[None, :], (index < KEYS)[None, :], 0.0)
        if routing is not None:
            slot = index[None, :] - ROUTED_FROM
            logits += tl.load(routing + slot, (row >= ROUTED_FROM) & (slot >= 0) & (slot < SLOTS), 0.0)
        logits = tl.where((index < KEYS)[None, :], logits, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(logits, 1))
        weights = tl.exp(logits - new_largest[:, None])
        correction = tl.exp(largest - new_largest)
        total = total * correction + tl.sum(weights, 1)
        attended = tl.dot(weights.to(values.dtype), values, attended * correction[:, None])
        largest = new_largest
    return largest, total, attended


@triton.jit
def _head(tensor, strides, batch, head):  # type: ignore[no-untyped-def]
    return tensor + batch * strides[0] + head * strides[1]


@triton.jit
def attention_kernel(  # type: ignore[no-untyped-def]
    query,
    key,
    value,
    past_key,
    past_value,
    mask,
    routing,
    out,
    query_strides,
    key_strides,
    value_strides,
    past_key_strides,
    past_value_strides,
    mask_strides,
    routing_strides,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    TOKENS: tl.constexpr,
    PAST: tl.constexpr,
    ROUTED_FROM: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_PAST: tl.constexpr,
    EARLY_START: tl.constexpr,
):
    """Computes `fused.attention` for one head and `BLOCK_ROWS` queries. `out` is [B, TOKENS, HEADS, WIDTH]."""
    batch = tl.program_id(0) // HEADS
    head = tl.program_id(0) % HEADS
    # Rows past the end repeat the last one, so that no load needs a mask for them.
    unclamped = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    row = tl.minimum(unclamped, TOKENS - 1)
    feature = tl.arange(0, BLOCK_WIDTH)[None, :]
    if EARLY_START:
        gdc_wait()
        gdc_launch_dependents()

    queries = tl.load(_head(query, query_strides, batch, head) + row * query_strides[2] + feature, feature < WIDTH, 0.0)
    if mask is not None:
        mask = _head(mask, mask_strides, batch, head) + row * mask_strides[2]
    if routing is not None:
        routing = _head(routing, routing_strides, batch, head) + (row - ROUTED_FROM) * routing_strides[2]
    # The largest logit starts finite, so that a block in which every key is masked gives no NaN.
    largest = tl.full([BLOCK_ROWS], -1e30, tl.float32)
    state = largest, tl.zeros([BLOCK_ROWS], tl.float32), tl.zeros([BLOCK_ROWS, BLOCK_WIDTH], tl.float32)
    if past_key is not None:
        state = _attend_to(
            state,
            queries,
            _head(past_key, past_key_strides, batch, head // GROUP),
            _head(past_value, past_value_strides, batch, head // GROUP),
            past_key_strides[2],
            past_value_strides[2],
            mask,
            None,
            row,
            0,
            PAST,
            ROUTED_FROM,
            SLOTS,
            WIDTH,
            BLOCK_PAST,
        )
    _, total, attended = _attend_to(
        state,
        queries,
        _head(key, key_strides, batch, head // GROUP),
        _head(value, value_strides, batch, head // GROUP),
        key_strides[2],
        value_strides[2],
        mask,
        routing,
        row,
        PAST,
        TOKENS,
        ROUTED_FROM,
        SLOTS,
        WIDTH,
        BLOCK_KEYS,
    )
    target = out + ((batch * TOKENS + row) * HEADS + head) * WIDTH + feature
    tl.store(target, attended / total[:, None], (unclamped < TOKENS) & (feature < WIDTH))
