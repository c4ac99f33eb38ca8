"""Triton kernels for attention over a prefix tree, and the pieces that the engine's kernels share with them.

They follow FlashAttention-2 (Dao, 2023): a softmax that is updated a block of keys at a time, with scores in fp32
that the backward pass computes again. Tensors are [tokens, heads, dim].
"""

import triton
import triton.language as tl


@triton.jit
def load_rows(
    base: tl.tensor, starts: tl.tensor, present: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """[rows, WIDTH], with zeros past DIM and in rows that are not present."""
    columns = tl.arange(0, WIDTH)[None, :]
    return tl.load(base + starts[:, None] + columns, present[:, None] & (columns < DIM), 0.0)


@triton.jit
def store_rows(
    base: tl.tensor, starts: tl.tensor, present: tl.tensor, rows: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    columns = tl.arange(0, WIDTH)[None, :]
    tl.store(base + starts[:, None] + columns, rows.to(base.dtype.element_ty), present[:, None] & (columns < DIM))


@triton.jit
def _add_product(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    # By default, fp32 factors would be rounded to ten bits.
    return tl.dot(left.to(right.dtype), right, total, input_precision="ieee")


@triton.jit
def _inner_products(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.dot(left, tl.trans(right), input_precision="ieee")


@triton.jit
def scores_of(left: tl.tensor, right: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    scores = _inner_products(left, right) * scale
    if SOFTCAP > 0:
        scores = SOFTCAP * (2 * tl.sigmoid(2 / SOFTCAP * scores) - 1)  # tanh
    return scores


@triton.jit
def empty_softmax(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Each row's top score, its total weight and its weighted values. A finite top keeps masked rows from NaN."""
    return tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)


@triton.jit
def absorb(scores: tl.tensor, values: tl.tensor, top: tl.tensor, total: tl.tensor, mixed: tl.tensor) -> tl.tensor:
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
    return new_top, total * decay + tl.sum(weights, 1), _add_product(weights, values, mixed * decay[:, None])


@triton.jit
def absorb_sink(scores: tl.tensor, top: tl.tensor, total: tl.tensor, mixed: tl.tensor) -> tl.tensor:
    """One more score for each row, whose value is zero."""
    new_top = tl.maximum(top, scores)
    decay = tl.exp(top - new_top)
    return new_top, total * decay + tl.exp(scores - new_top), mixed * decay[:, None]


@triton.jit
def window_start(positions: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return positions // -WINDOW * -WINDOW if WINDOW < 0 else positions - WINDOW + 1


@triton.jit
def _sees(
    queries: tl.tensor, keys: tl.tensor, ends: tl.tensor, positions: tl.tensor, WINDOW: tl.constexpr
) -> tl.tensor:
    """Of token numbers that broadcast. `ends` and `positions` are padded to whole blocks."""
    visible = (keys <= queries) & (queries < tl.load(ends + keys))
    if WINDOW:
        visible &= tl.load(positions + keys) >= window_start(tl.load(positions + queries), WINDOW)
    return visible


@triton.jit
def _scores_grad(
    scores: tl.tensor, shares: tl.tensor, shares_grad: tl.tensor, along: tl.tensor, SOFTCAP: tl.constexpr
) -> tl.tensor:
    grad = shares * (shares_grad - along)
    if SOFTCAP > 0:
        grad *= 1 - (scores / SOFTCAP) * (scores / SOFTCAP)
    return grad


# Each kernel has a program for each block of tokens and query head. Row n of `blocks` holds how many other blocks
# block n meets, and then their numbers.


@triton.jit(do_not_specialize=["tokens"])
def forward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    normalisers: tl.tensor,
    sinks: tl.tensor,
    blocks: tl.tensor,
    ends: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block, head = tl.program_id(0), tl.program_id(1)
    blocks += block * (tl.num_programs(0) + 1)
    rows = block * BLOCK + tl.arange(0, BLOCK)
    own = rows.to(tl.int64) * HEADS * GROUP + head
    queries = load_rows(query, own * KEY_DIM, rows < tokens, KEY_DIM, WIDTH)
    top, total, mixed = empty_softmax(BLOCK, WIDTH)
    for index in range(tl.load(blocks)):
        columns = tl.load(blocks + 1 + index) * BLOCK + tl.arange(0, BLOCK)
        other = columns.to(tl.int64) * HEADS + head // GROUP
        keys = load_rows(key, other * KEY_DIM, columns < tokens, KEY_DIM, WIDTH)
        values = load_rows(value, other * VALUE_DIM, columns < tokens, VALUE_DIM, WIDTH)
        visible = _sees(rows[:, None], columns[None, :], ends, positions, WINDOW)
        scores = tl.where(visible, scores_of(queries, keys, scale, SOFTCAP), float("-inf"))
        top, total, mixed = absorb(scores, values, top, total, mixed)
    if sinks is not None:
        top, total, mixed = absorb_sink(tl.load(sinks + head + 0 * rows), top, total, mixed)
    store_rows(output, own * VALUE_DIM, rows < tokens, mixed / total[:, None], VALUE_DIM, WIDTH)
    tl.store(normalisers + head * tl.num_programs(0) * BLOCK + rows, top + tl.log(total))


@triton.jit(do_not_specialize=["tokens"])
def query_backward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    output_grad: tl.tensor,
    query_grad: tl.tensor,
    normalisers: tl.tensor,
    alongs: tl.tensor,
    blocks: tl.tensor,
    ends: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Also fills `alongs`, each output's product with its gradient, for `key_backward`."""
    block, head = tl.program_id(0), tl.program_id(1)
    blocks += block * (tl.num_programs(0) + 1)
    rows = block * BLOCK + tl.arange(0, BLOCK)
    own, by_head = rows.to(tl.int64) * HEADS * GROUP + head, head * tl.num_programs(0) * BLOCK + rows
    queries = load_rows(query, own * KEY_DIM, rows < tokens, KEY_DIM, WIDTH)
    mixed_grad = load_rows(output_grad, own * VALUE_DIM, rows < tokens, VALUE_DIM, WIDTH)
    along = tl.sum(load_rows(output, own * VALUE_DIM, rows < tokens, VALUE_DIM, WIDTH).to(tl.float32) * mixed_grad, 1)
    tl.store(alongs + by_head, along)
    normaliser, total = tl.load(normalisers + by_head), tl.zeros((BLOCK, WIDTH), tl.float32)
    for index in range(tl.load(blocks)):
        columns = tl.load(blocks + 1 + index) * BLOCK + tl.arange(0, BLOCK)
        other = columns.to(tl.int64) * HEADS + head // GROUP
        keys = load_rows(key, other * KEY_DIM, columns < tokens, KEY_DIM, WIDTH)
        values = load_rows(value, other * VALUE_DIM, columns < tokens, VALUE_DIM, WIDTH)
        visible = _sees(rows[:, None], columns[None, :], ends, positions, WINDOW)
        scores = scores_of(queries, keys, scale, SOFTCAP)
        shares = tl.where(visible, tl.exp(scores - normaliser[:, None]), 0.0)
        grad = _scores_grad(scores, shares, _inner_products(mixed_grad, values), along[:, None], SOFTCAP)
        total = _add_product(grad, keys, total)
    store_rows(query_grad, own * KEY_DIM, rows < tokens, total * scale, KEY_DIM, WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def key_backward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output_grad: tl.tensor,
    key_grads: tl.tensor,
    value_grads: tl.tensor,
    normalisers: tl.tensor,
    alongs: tl.tensor,
    blocks: tl.tensor,
    ends: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each query head's part apart, since a prompt that the whole pass reads would otherwise keep one program busy."""
    block, head = tl.program_id(0), tl.program_id(1)
    blocks += block * (tl.num_programs(0) + 1)
    rows = block * BLOCK + tl.arange(0, BLOCK)
    own = rows.to(tl.int64) * HEADS + head // GROUP
    keys = load_rows(key, own * KEY_DIM, rows < tokens, KEY_DIM, WIDTH)
    values = load_rows(value, own * VALUE_DIM, rows < tokens, VALUE_DIM, WIDTH)
    key_total, value_total = tl.zeros((BLOCK, WIDTH), tl.float32), tl.zeros((BLOCK, WIDTH), tl.float32)
    for index in range(tl.load(blocks)):
        columns = tl.load(blocks + 1 + index) * BLOCK + tl.arange(0, BLOCK)
        other, by_head = columns.to(tl.int64) * HEADS * GROUP + head, head * tl.num_programs(0) * BLOCK + columns
        queries = load_rows(query, other * KEY_DIM, columns < tokens, KEY_DIM, WIDTH)
        mixed_grad = load_rows(output_grad, other * VALUE_DIM, columns < tokens, VALUE_DIM, WIDTH)
        visible = _sees(columns[None, :], rows[:, None], ends, positions, WINDOW)
        scores = scores_of(keys, queries, scale, SOFTCAP)
        shares = tl.where(visible, tl.exp(scores - tl.load(normalisers + by_head)[None, :]), 0.0)
        along = tl.load(alongs + by_head)[None, :]
        grad = _scores_grad(scores, shares, _inner_products(values, mixed_grad), along, SOFTCAP)
        key_total, value_total = _add_product(grad, queries, key_total), _add_product(shares, mixed_grad, value_total)
    parts = rows.to(tl.int64) * HEADS * GROUP + head
    store_rows(key_grads, parts * KEY_DIM, rows < tokens, key_total * scale, KEY_DIM, WIDTH)
    store_rows(value_grads, parts * VALUE_DIM, rows < tokens, value_total, VALUE_DIM, WIDTH)
