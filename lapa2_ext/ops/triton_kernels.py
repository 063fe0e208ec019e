"""Biased attention in Triton, for decoding and for a prefill, over a plain or a paged cache.

A "vector" is one query of one head. A program owns a tile of the vectors that read one KV head, and
one split of their keys. It writes their output, or else a record of floats for each: the highest
logit, the sum of the weights, that on each span, and the weighted values. csrc/kernels/plan.h and
records.h explain the parts, passes and records, which are the same there. An optional pointer may
be None, and is then compiled away.
"""

import triton
import triton.language as tl

from lapa2_ext.ops import inputs

INTERPRETED = bool(triton.knobs.runtime.interpret)

_NOTHING = tl.constexpr(float("-inf"))
_GATE_EPSILON = tl.constexpr(inputs.GATE_EPSILON)
_MAX_FLOOR_BIAS = tl.constexpr(inputs.MAX_FLOOR_BIAS)
_RECORDS_AT_ONCE = tl.constexpr(16)
_LONG_SPLIT_KEYS = tl.constexpr(inputs.LONG_SPLIT_KEYS)
# Triton would compile again whenever one of these, or its address, became 1 or a multiple of 16.
_VARYING_IN_BOTH = ("queries", "record_count", "floors", "sinks", "share")
_VARYING = (
    *("rows", "keys", "pool", "window", "mask_stride", "splits", "least_splits"),
    *("shared_keys", "shared_rows", "shared_programs", "k_scale_stride", "v_scale_stride"),
    *("bias_row", "bias_head", "bias_query", "gain_row", "gain_head", "gain_query"),
    *("spans", "bias", "gain", "key_mask", "kv_start", "kv_len", "block_table", "query_start"),
    *("gate_weights", "gate_inputs", "gate_gains", "span_q_mask", "k_scale", "v_scale"),
)


@triton.constexpr_function
def _padded(size: int) -> int:
    return max(1 << (size - 1).bit_length(), 16)


@triton.jit
def _clamped(x: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0), most)


@triton.jit
def _weight(logit: tl.tensor, highest: tl.tensor) -> tl.tensor:
    return tl.exp(logit - tl.where(highest == _NOTHING, 0.0, highest))


@triton.jit
def _row_of_tile(
    query_start: tl.tensor, tile: tl.tensor, rows: tl.tensor, tokens: tl.tensor,
    GROUP: tl.constexpr, VECTORS: tl.constexpr, ROW_BITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For packed queries. Row r's tiles start at r, plus the whole tiles that precede its first
    vector. That leaves room for each row with no sum over the others."""
    low, high = tile * 0, tile * 0 + rows
    for _ in tl.static_range(ROW_BITS):  # a `while` would stop the main loop's pipelining
        middle = (low + high) // 2
        has_begun = (
            _clamped(tl.load(query_start + middle), tokens) * GROUP // VECTORS + middle <= tile
        )
        low, high = tl.where(has_begun, middle, low), tl.where(has_begun, high, middle)
    return low


@triton.jit
def _find(
    row: tl.tensor, key: tl.tensor, wanted: tl.tensor, cache: tl.tuple, BLOCK_SIZE: tl.constexpr
) -> tl.tuple:
    """Each key's block, its place in that, and whether it may be read."""
    key_mask, mask_stride, block_table, keys, pool = cache
    row = row.to(tl.int64)
    if key_mask is not None:
        wanted &= tl.load(key_mask + row * mask_stride + key, mask=wanted, other=0) != 0
    if block_table is None:
        block, offset = row + key * 0, key
    else:
        entry = block_table + row * (keys // BLOCK_SIZE) + key // BLOCK_SIZE
        block, offset = tl.load(entry, mask=wanted, other=-1).to(tl.int64), key % BLOCK_SIZE
        wanted &= (block >= 0) & (block < pool)
    return block, offset.to(tl.int64), wanted


@triton.jit
def _load_rows(
    data: tl.tensor, strides: tl.tuple, block: tl.tensor, head: tl.tensor, offset: tl.tensor,
    wanted: tl.tensor, SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    column = tl.arange(0, _padded(SIZE))[None, :]
    first = data + block * strides[0] + head.to(tl.int64) * strides[1] + offset * strides[2]
    return tl.load(first[:, None] + column, mask=wanted[:, None] & (column < SIZE), other=0.0)


@triton.jit
def _start_of(
    data: tl.tensor, strides: tl.tuple, row: tl.tensor, head: tl.tensor, query: tl.tensor
) -> tl.tensor:
    """Where each vector's biases, gains or output begin."""
    return data + row * strides[0] + head.to(tl.int64) * strides[1] + query * strides[2]


@triton.jit
def _gate(
    value: tl.tensor, weights: tl.tensor, own_inputs: tl.tensor, real: tl.tensor,
    SIZE: tl.constexpr, INPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    column = tl.arange(0, _padded(SIZE))[None, :]
    product = value * tl.load(weights[:, None] + column, mask=column < SIZE, other=0.0)
    gate = tl.sum(product, 1) / tl.sqrt(tl.sum(value * value, 1) / SIZE + _GATE_EPSILON)
    for i in tl.static_range(INPUTS):
        gate += tl.load(weights + SIZE + i) * tl.load(own_inputs + i, mask=real, other=0.0)
    return gate


@triton.jit
def _store_fields(
    spans_at: tl.tensor, values_at: tl.tensor, on_spans: tl.tensor, values: tl.tensor,
    real: tl.tensor, SPANS: tl.constexpr, VALUE_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    span, column = tl.arange(0, _padded(SPANS))[None, :], tl.arange(0, _padded(VALUE_SIZE))[None, :]
    tl.store(values_at[:, None] + column, values, mask=real[:, None] & (column < VALUE_SIZE))
    if spans_at is not None:
        tl.store(spans_at[:, None] + span, on_spans, mask=real[:, None] & (span < SPANS))


@triton.jit
def _store_results(
    outs: tl.tensor, share: tl.tensor, vector: tl.tensor, real: tl.tensor, total: tl.tensor,
    sink: tl.tensor, on_spans: tl.tensor, values: tl.tensor, SPANS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """A vector that sees no key gets zeros."""
    norm = tl.where(total == 0, 0.0, 1 / tl.where(total == 0, 1.0, total + sink))[:, None]
    shares = None if share is None else share + vector * SPANS
    _store_fields(shares, outs, on_spans * norm, values * norm, real, SPANS, VALUE_SIZE)


@triton.jit(do_not_specialize=(*_VARYING, *_VARYING_IN_BOTH))
def attend(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, bias: tl.tensor, gain: tl.tensor, span_q: tl.tensor,
    sinks: tl.tensor, gate_weights: tl.tensor, k_scale: tl.tensor, v_scale: tl.tensor,
    spans: tl.tensor, key_mask: tl.tensor, kv_start: tl.tensor, kv_len: tl.tensor,
    block_table: tl.tensor, query_start: tl.tensor, floors: tl.tensor, gate_inputs: tl.tensor,
    gate_gains: tl.tensor, span_q_mask: tl.tensor, out: tl.tensor, share: tl.tensor,
    records: tl.tensor, q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    span_q_strides: tl.tuple, out_strides: tl.tuple, bias_row: tl.tensor, bias_head: tl.tensor,
    bias_query: tl.tensor, gain_row: tl.tensor, gain_head: tl.tensor, gain_query: tl.tensor,
    k_scale_stride: tl.tensor, v_scale_stride: tl.tensor,
    mask_stride: tl.tensor, rows: tl.tensor, queries: tl.tensor, keys: tl.tensor, pool: tl.tensor,
    scale: tl.tensor, softcap: tl.tensor, window: tl.tensor, splits: tl.tensor,
    least_splits: tl.tensor, record_count: tl.tensor, shared_keys: tl.tensor,
    shared_rows: tl.tensor, shared_programs: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr, SPANS: tl.constexpr, BLOCK_SIZE: tl.constexpr, FLOORS: tl.constexpr,
    GATES: tl.constexpr, GATE_INPUTS: tl.constexpr, VECTORS: tl.constexpr, KEYS: tl.constexpr,
    ROW_BITS: tl.constexpr, WIDEN: tl.constexpr,
) -> None:  # fmt: skip
    program, kv_head, own_pass = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    is_shared = program < shared_programs
    program -= tl.where(is_shared, 0, shared_programs)
    part_splits = tl.where(is_shared, record_count - splits, splits)
    split, tile = program % part_splits, program // part_splits

    # The vectors: `slab` and `query` index q, and `later` counts the row's queries after each.
    if query_start is None:
        part_rows = tl.where(is_shared, shared_rows, 1)
        tiles = tl.cdiv(part_rows * queries * GROUP, VECTORS)
        first_row, i = tile // tiles * part_rows, tile % tiles * VECTORS + tl.arange(0, VECTORS)
        real = i < part_rows * queries * GROUP
        row, query = first_row + tl.where(real, i // GROUP // queries, 0), i // GROUP % queries
        slab, later = row.to(tl.int64), queries - 1 - query
    else:
        first_row = _row_of_tile(query_start, tile, rows, queries, GROUP, VECTORS, ROW_BITS)
        first_token = _clamped(tl.load(query_start + first_row), queries)
        stop = _clamped(tl.load(query_start + first_row + 1), queries)
        i = (tile - first_token * GROUP // VECTORS - first_row) * VECTORS + tl.arange(0, VECTORS)
        row, query = first_row + i * 0, first_token + i // GROUP
        real = (i >= 0) & (query < stop)
        slab, later = (i * 0).to(tl.int64), stop - 1 - query
    head = kv_head * GROUP + tl.where(real, i % GROUP, 0)
    query, row = query.to(tl.int64), row.to(tl.int64)

    # The keys that each attends to, from `begin` to `end`.
    begin = i * 0 if kv_start is None else _clamped(tl.load(kv_start + row), keys)
    end = (keys if kv_len is None else _clamped(tl.load(kv_len + row), keys)) - later
    begin = tl.maximum(begin, end - window)
    scale = scale if k_scale is None else scale * tl.load(k_scale + kv_head * k_scale_stride)
    value_scale = 1.0 if v_scale is None else tl.load(v_scale + kv_head * v_scale_stride)
    cache = (key_mask, mask_stride, block_table, keys, pool)
    gates = ()
    if GATES > 0:
        block, offset, seen = _find(row, end - 1, real & (begin < end), cache, BLOCK_SIZE)
        value = _load_rows(v, v_strides, block, kv_head, offset, seen, VALUE_SIZE).to(tl.float32)
        value *= value_scale
        for g in tl.static_range(GATES):
            weights = gate_weights + (head * GATES + g) * (VALUE_SIZE + GATE_INPUTS)
            own_inputs = gate_inputs + (slab * queries + query) * GATE_INPUTS
            gates += (_gate(value, weights, own_inputs, real, VALUE_SIZE, GATE_INPUTS),)
    begin = tl.maximum(begin, tl.where(is_shared, 0, shared_keys))
    end = tl.where(real, tl.minimum(end, tl.where(is_shared, shared_keys, keys)), 0)

    span_begins, span_ends, biases, gains, take_span_q = (), (), (), (), ()
    first_biased, last_biased = kv_head * 0 + keys, kv_head * 0
    has_pass = real
    own_biases = _start_of(bias, (bias_row, bias_head, bias_query), row, head, query)
    for s in tl.static_range(SPANS):
        span_begin = _clamped(tl.load(spans + (row * SPANS + s) * 2), keys)
        span_end = _clamped(tl.load(spans + (row * SPANS + s) * 2 + 1), keys)
        span_bias = tl.load(own_biases + s, mask=real, other=0.0)
        for g in tl.static_range(GATES):
            gate_gain = gate_gains + ((slab * queries + query) * GATES + g) * SPANS + s
            span_bias += gates[g] * tl.load(gate_gain, mask=real, other=0.0)
        acts = (span_bias != 0) | (share is not None)
        if gain is not None:
            own_gains = _start_of(gain, (gain_row, gain_head, gain_query), row, head, query)
            span_gain = tl.load(own_gains + s, mask=real, other=1.0)
            gains += (span_gain[:, None],)
            acts |= span_gain != 1
        if span_q is not None:
            takes = real if span_q_mask is None else tl.load(span_q_mask + row * SPANS + s) != 0
            take_span_q += (takes[:, None],)
            acts |= takes
        span_begins += (span_begin[:, None],)
        span_ends += (span_end[:, None],)
        biases += (span_bias[:, None],)
        first_biased = tl.minimum(first_biased, tl.min(tl.where(acts, span_begin, keys)))
        last_biased = tl.maximum(last_biased, tl.max(tl.where(acts, span_end, 0)))
        if s < FLOORS:
            floor = floors + ((slab * queries + query) * FLOORS + s) * 3
            has_floor = tl.load(floor + 2, mask=real, other=0.0) != 0
            has_pass = tl.where(own_pass == 1 + s, has_floor, has_pass)
            span_end = tl.where(has_floor, span_end, 0)
            begin = tl.where(own_pass == 1 + s, tl.maximum(begin, span_begin), begin)
            end = tl.where(own_pass == 1 + s, tl.minimum(end, span_end), end)

    # This split of the hull of those ranges.
    hull_begin = tl.min(tl.where(begin < end, begin, keys))
    hull_end = tl.maximum(tl.max(tl.where(begin < end, end, 0)), hull_begin)
    wanted = tl.maximum(tl.cdiv(hull_end - hull_begin, _LONG_SPLIT_KEYS), least_splits)
    used = tl.where(is_shared, part_splits, tl.minimum(wanted, splits))
    width = tl.cdiv(tl.cdiv(hull_end - hull_begin, used), KEYS) * KEYS
    split_begin = hull_begin + split * width
    split_end = tl.minimum(split_begin + width, hull_end)

    q_tile = _load_rows(q, q_strides, slab, head, query, real, SIZE)
    q_tile = q_tile.to(tl.float32) if WIDEN else q_tile
    if span_q is not None:
        span_q_tile = _load_rows(span_q, span_q_strides, slab, head, query, real, SIZE)
        span_q_tile = span_q_tile.to(q_tile.dtype)
    highest = tl.full([VECTORS], _NOTHING, tl.float32)
    total = tl.zeros([VECTORS], tl.float32)
    on_spans = tl.zeros([VECTORS, _padded(SPANS)], tl.float32)
    values = tl.zeros([VECTORS, _padded(VALUE_SIZE)], tl.float32)
    for first in range(split_begin, split_end, KEYS):
        position = first + tl.arange(0, KEYS)
        blocks, offsets, live = _find(first_row, position, position < split_end, cache, BLOCK_SIZE)
        k_tile = _load_rows(k, k_strides, blocks, kv_head, offsets, live, SIZE).to(q_tile.dtype)
        v_tile = _load_rows(v, v_strides, blocks, kv_head, offsets, live, VALUE_SIZE)
        logits = tl.dot(q_tile, tl.trans(k_tile), input_precision="ieee")
        key = position[None, :]
        is_biased = (first < last_biased) & (first_biased < first + KEYS)
        if span_q is not None:  # noqa: SIM102 (the outer test is the compiler's)
            if is_biased:
                others = tl.dot(span_q_tile, tl.trans(k_tile), input_precision="ieee")
                for s in tl.static_range(SPANS):
                    is_served = take_span_q[s] & (span_begins[s] <= key) & (key < span_ends[s])
                    logits = tl.where(is_served, others, logits)
        logits *= scale
        if softcap is not None:
            logits = softcap * (2 * tl.sigmoid(2 * logits / softcap) - 1)
        if is_biased:
            for s in tl.static_range(SPANS):
                logits += tl.where((span_begins[s] <= key) & (key < span_ends[s]), biases[s], 0.0)
        visible = live[None, :] & (begin[:, None] <= key) & (key < end[:, None])
        logits = tl.where(visible, logits, _NOTHING)

        raised = tl.maximum(highest, tl.max(logits, 1))
        keep, p = _weight(highest, raised), _weight(logits, raised[:, None])
        highest, total = raised, total * keep + tl.sum(p, 1)
        gained = p
        if gain is not None:  # noqa: SIM102
            if is_biased:
                for s in tl.static_range(SPANS):
                    gained *= tl.where(
                        (span_begins[s] <= key) & (key < span_ends[s]), gains[s], 1.0
                    )
        values = tl.dot(
            gained.to(q_tile.dtype),
            v_tile.to(q_tile.dtype),
            values * keep[:, None],
            input_precision="ieee",
        )
        if share is not None:
            on_spans *= keep[:, None]
            if is_biased:
                for s in tl.static_range(SPANS):
                    inside = tl.where((span_begins[s] <= key) & (key < span_ends[s]), p, 0.0)
                    is_own = tl.arange(0, _padded(SPANS))[None, :] == s
                    on_spans += tl.where(is_own, tl.sum(inside, 1)[:, None], 0.0)

    vector = (slab * HEADS + head) * queries + query
    values *= value_scale
    if record_count * (1 + FLOORS) == 1:
        sink = 0.0 if sinks is None else _weight(tl.load(sinks + head), highest)
        outs = _start_of(out, out_strides, slab, head, query)
        _store_results(outs, share, vector, real, total, sink, on_spans, values, SPANS, VALUE_SIZE)
    else:
        index = (vector * tl.num_programs(2) + own_pass) * record_count + split
        record = records + (index + tl.where(is_shared, splits, 0)) * (2 + SPANS + VALUE_SIZE)
        tl.store(record, highest, mask=has_pass)
        tl.store(record + 1, total, mask=has_pass)
        has_keys = has_pass & (total != 0)
        _store_fields(record + 2, record + 2 + SPANS, on_spans, values, has_keys, SPANS, VALUE_SIZE)


@triton.jit
def _merged(
    first_record: tl.tensor, count: tl.tensor, SPANS: tl.constexpr, VALUE_SIZE: tl.constexpr
) -> tl.tuple:
    """The fields of one pass's records, each with a first axis of 1."""
    span, column = tl.arange(0, _padded(SPANS))[None, :], tl.arange(0, _padded(VALUE_SIZE))[None, :]
    highest, total = tl.full([1], _NOTHING, tl.float32), tl.zeros([1], tl.float32)
    on_spans = tl.zeros([1, _padded(SPANS)], tl.float32)
    values = tl.zeros([1, _padded(VALUE_SIZE)], tl.float32)
    for first in range(0, count, _RECORDS_AT_ONCE):
        i = first + tl.arange(0, _RECORDS_AT_ONCE)
        record, real = first_record + i * (2 + SPANS + VALUE_SIZE), i < count
        maxima = tl.load(record, mask=real, other=_NOTHING)
        raised = tl.maximum(highest, tl.max(maxima))
        keep, factor = _weight(highest, raised), _weight(maxima, raised)
        highest = raised
        totals = tl.load(record + 1, mask=real, other=0.0)
        total = total * keep + tl.sum(factor * totals)
        fields, wanted = record[:, None] + 2, totals[:, None] != 0
        part = tl.load(fields + span, mask=wanted & (span < SPANS), other=0.0)
        on_spans = on_spans * keep[:, None] + tl.sum(factor[:, None] * part, 0)[None, :]
        rest = tl.load(fields + SPANS + column, mask=wanted & (column < VALUE_SIZE), other=0.0)
        values = values * keep[:, None] + tl.sum(factor[:, None] * rest, 0)[None, :]
    return highest, total, on_spans, values


@triton.jit(do_not_specialize=_VARYING_IN_BOTH)
def merge(
    sinks: tl.tensor, floors: tl.tensor, out: tl.tensor, share: tl.tensor, records: tl.tensor,
    out_strides: tl.tuple, record_count: tl.tensor, queries: tl.tensor, HEADS: tl.constexpr,
    SPANS: tl.constexpr, VALUE_SIZE: tl.constexpr, FLOORS: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns one vector."""
    vector, one_pass = tl.program_id(0).to(tl.int64), record_count * (2 + SPANS + VALUE_SIZE)
    own = records + vector * (1 + FLOORS) * one_pass
    highest, total, on_spans, values = _merged(own, record_count, SPANS, VALUE_SIZE)
    slab, head, query = vector // queries // HEADS, vector // queries % HEADS, vector % queries
    sink = 0.0 if sinks is None else _weight(tl.load(sinks + head), highest)
    before_floors = tl.maximum(total + sink, 1e-37)
    for s in tl.static_range(FLOORS):
        floor = floors + ((slab * queries + query) * FLOORS + s) * 3
        count = tl.where(tl.load(floor + 2) != 0, record_count, 0)
        span = _merged(own + (1 + s) * one_pass, count, SPANS, VALUE_SIZE)
        factor = _weight(span[0], highest)
        lack = tl.log(tl.load(floor) / tl.maximum(span[1] * factor / before_floors, 1e-37))
        extra = _clamped(lack, tl.maximum(tl.load(floor + 1), 0.0)) * tl.load(floor + 2)
        gain = (tl.exp(tl.clamp(extra, -_MAX_FLOOR_BIAS, _MAX_FLOOR_BIAS)) - 1) * factor
        total += gain * span[1]
        on_spans += gain[:, None] * span[2]
        values += gain[:, None] * span[3]
    one = tl.arange(0, 1)
    outs = _start_of(out, out_strides, slab, head, query) + one
    _store_results(
        outs, share, vector + one, one == 0, total, sink, on_spans, values, SPANS, VALUE_SIZE
    )
