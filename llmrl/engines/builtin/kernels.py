"""Triton kernels that store keys and values in pages, and attend over them. Scores and sums are fp32."""

import triton
import triton.language as tl

from llmrl.models.attention.kernels import (
    absorb,
    absorb_sink,
    empty_softmax,
    load_rows,
    scores_of,
    store_rows,
    window_start,
)


@triton.jit
def _pointer(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    # Knowing the alignment lets the compiler use wide loads.
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit
def store(
    key: tl.tensor,
    value: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    addresses: tl.tensor,
    sources: tl.tensor,
    slots: tl.tensor,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program for each slot. A negative slot is padding."""
    token, slot = tl.load(sources + tl.program_id(0)), tl.load(slots + tl.program_id(0))
    heads = tl.arange(0, ROWS)
    present = heads < tl.where(slot < 0, 0, HEADS)
    places = (slot // PAGE * HEADS + heads) * PAGE + slot % PAGE
    keys = load_rows(key, token * key_stride + heads * KEY_DIM, present, KEY_DIM, WIDTH)
    store_rows(_pointer(addresses, key), places * KEY_DIM, present, keys, KEY_DIM, WIDTH)
    values = load_rows(value, token * value_stride + heads * VALUE_DIM, present, VALUE_DIM, WIDTH)
    store_rows(_pointer(addresses + 1, key), places * VALUE_DIM, present, values, VALUE_DIM, WIDTH)


@triton.jit
def attend(
    query: tl.tensor,
    query_stride: tl.tensor,
    output: tl.tensor,
    normalisers: tl.tensor,
    addresses: tl.tensor,
    firsts: tl.tensor,
    counts: tl.tensor,
    stops: tl.tensor,
    tables: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_SPLIT: tl.constexpr,
) -> None:
    """A program for each tile, key head and part of the keys.

    A tile is `count` tokens of one episode from `first` on, the last of which is at position `stop` - 1. Its table
    is the address of its list of pages. A tile whose stop is 0 is padding, and gives zeros.
    """
    tile, head, part, parts = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first, count, stop = tl.load(firsts + tile), tl.load(counts + tile).to(tl.int32), tl.load(stops + tile).to(tl.int32)
    table = tl.load(tables + tile).to(tl.pointer_type(tl.int32))
    key_pages, value_pages = _pointer(addresses, query), _pointer(addresses + 1, query)

    rows = tl.arange(0, ROWS)
    present, tokens, heads = rows < count * GROUP, first + rows // GROUP, head * GROUP + rows % GROUP
    queries = load_rows(query, tokens * query_stride + heads * KEY_DIM, present, KEY_DIM, WIDTH)
    positions = stop - count + rows // GROUP

    begin = tl.maximum(window_start(stop - count, WINDOW), 0) // BLOCK * BLOCK if WINDOW else 0
    share = tl.cdiv(stop - begin, BLOCK * parts) * BLOCK
    top, total, mixed = empty_softmax(ROWS, WIDTH)
    for start in range(begin + part * share, tl.minimum(begin + (part + 1) * share, stop), BLOCK):
        columns = start + tl.arange(0, BLOCK)
        stored = columns < stop
        pages = tl.load(table + columns // PAGE, stored, 0).to(tl.int64)
        places = (pages * HEADS + head) * PAGE + columns % PAGE
        keys = load_rows(key_pages, places * KEY_DIM, stored, KEY_DIM, WIDTH)
        values = load_rows(value_pages, places * VALUE_DIM, stored, VALUE_DIM, WIDTH)
        visible = columns[None, :] <= positions[:, None]
        if WINDOW:
            visible &= columns[None, :] >= window_start(positions, WINDOW)[:, None]
        scores = tl.where(visible, scores_of(queries, keys, scale, SOFTCAP), float("-inf"))
        top, total, mixed = absorb(scores, values, top, total, mixed)

    if sinks is not None:
        # Only the first part has it.
        sink = tl.load(sinks + heads, rows < tl.where(part == 0, count * GROUP, 0), float("-inf"))
        top, total, mixed = absorb_sink(sink, top, total, mixed)
    total = tl.maximum(total, 1e-30)
    results = (tokens * HEADS * GROUP + heads) * parts + part
    store_rows(output, results * VALUE_DIM, present, mixed / total[:, None], VALUE_DIM, WIDTH)
    if IS_SPLIT:
        tl.store(normalisers + results, top + tl.log(total), present)


@triton.jit(do_not_specialize=["parts"])
def join(
    partial: tl.tensor,
    normalisers: tl.tensor,
    output: tl.tensor,
    parts: tl.tensor,
    ROWS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program for each token and query head, which weighs the parts that `attend` gave."""
    result, rows, columns = tl.program_id(0), tl.arange(0, ROWS), tl.arange(0, WIDTH)
    logs = tl.load(normalisers + result * parts + rows, rows < parts, float("-inf"))
    weights = tl.exp(logs - tl.max(logs, 0))
    mixed = load_rows(partial, (result * parts + rows) * VALUE_DIM, rows < parts, VALUE_DIM, WIDTH)
    mixed = tl.sum(mixed * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + result * VALUE_DIM + columns, mixed.to(output.dtype.element_ty), columns < VALUE_DIM)
