// Writing and reading rows of the key-value cache: one row per cell, in a GGUF format.

DEVICE void store_f16(u8 *block, const float *values) {
    UNROLL for (u32 piece = 0; piece < 4; piece++) {
        Words pairs;
        UNROLL for (u32 i = 0; i < 4; i++)
            pairs.at[i] = float_to_half(values[piece * 8 + 2 * i]) | float_to_half(values[piece * 8 + 2 * i + 1]) << 16;
        ((Words *)block)[piece] = pairs;
    }
}

// The value of the largest magnitude, with its sign.
DEVICE float extreme(const float *values) {
    float found = 0.0f;
    UNROLL for (u32 i = 0; i < 32; i++) found = magnitude(values[i]) > magnitude(found) ? values[i] : found;
    return found;
}

DEVICE float reciprocal_or_zero(float x) { return magnitude(x) > 1e-30f ? 1.0f / x : 0.0f; }

DEVICE void store_q8_0(u16 *block, const float *values) {
    const float scale = magnitude(extreme(values)) / 127.0f, inverse = reciprocal_or_zero(scale);
    block[0] = (u16)float_to_half(scale);
    UNROLL for (u32 i = 0; i < 16; i++)
        block[1 + i] = (u16)((nearest(values[2 * i] * inverse) & 255) | (nearest(values[2 * i + 1] * inverse) & 255) << 8);
}

DEVICE u32 nibble(float scaled) { return smaller(15, (u32)(int)(scaled + 8.5f)); }

DEVICE void store_q4_0(u16 *block, const float *values) {
    const float scale = extreme(values) / -8.0f, inverse = reciprocal_or_zero(scale);
    block[0] = (u16)float_to_half(scale);
    UNROLL for (u32 i = 0; i < 8; i++) {
        u32 packed = 0;
        UNROLL for (u32 k = 0; k < 4; k++) packed |= nibble(values[2 * i + k / 2 + k % 2 * 16] * inverse) << 4 * k;
        block[1 + i] = (u16)packed;
    }
}

// Stores each token's keys and values in its cell, a thread to 32 values.
KERNEL(store_rows, StoreRowsArgs, THREADS) {
    const u32 chunk = item_index(), token = block_y();
    NewRows rows = a.keys;
    if (block_z()) rows = a.values;
    if (chunk >= rows.width / 32) return;
    float values[32];
    UNROLL for (u32 i = 0; i < 32; i += 8) load_piece(rows.input + (u64)token * rows.width + chunk * 32 + i, values + i);
    u8 *row = rows.cache.data + (u64)a.cells[token] * rows.cache.row_bytes;
    switch (rows.cache.format) {
    case F16: store_f16(row + chunk * 64, values); break;
    case Q8_0: store_q8_0((u16 *)(row + chunk * 34), values); break;
    case Q4_0: store_q4_0((u16 *)(row + chunk * 18), values); break;
    default: UNROLL for (u32 i = 0; i < 32; i += 8) store_piece((float *)row + chunk * 32 + i, values + i);
    }
}

// Reads the listed cells as floats, so that their keys can be turned.
KERNEL(gather_rows, GatherRowsArgs, THREADS) {
    const u32 piece = item_index(), row = block_y();
    if (piece >= a.width / 8) return;
    float values[8];
    cache_piece(a.source.format, row_start(a.source, a.rows[row]), piece, values);
    store_piece(a.out + (u64)row * a.width + piece * 8, values);
}

// The Walsh-Hadamard transform of one run. It spreads a head's outliers before the head is rounded
// for a quantized cache.
KERNEL(hadamard, HadamardArgs, THREADS) {
    SHARED float run[MAX_HEAD_SIZE];
    float *values = a.values + (u64)block_x() * a.run;
    NO_UNROLL for (u32 i = thread_index(); i < a.run; i += THREADS) run[i] = values[i];
    barrier();
    for (u32 distance = 1; distance < a.run; distance *= 2) {
        NO_UNROLL for (u32 pair = thread_index(); pair < a.run / 2; pair += THREADS) {
            const u32 left = 2 * pair - (pair & (distance - 1));
            const float x = run[left], y = run[left + distance];
            run[left] = x + y;
            run[left + distance] = x - y;
        }
        barrier();
    }
    NO_UNROLL for (u32 i = thread_index(); i < a.run; i += THREADS) values[i] = run[i] * a.scale;
}
