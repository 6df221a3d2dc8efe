/* out = in * weights + bias for every step of every row, in tiles that pass through local memory.
 *
 * weights is (depth padded to TILE_DEPTH, columns padded to 4 * ACROSS), and then one row of bias.
 * A work-item sums four columns of ROWS_EACH rows. */
#define ACROSS 16
#define DOWN (GROUP / ACROSS)
#define TILE_DEPTH ACROSS
#define WEIGHTS_EACH (TILE_DEPTH / DOWN)

/* The (step, row) after this one. Division is slow on a GPU. */
INLINE long2 next_pair(long2 pair, long batch) {
    return pair.y + 1 < batch ? (long2)(pair.x, pair.y + 1) : (long2)(pair.x + 1, 0);
}

KERNEL dense(const long steps, const long batch, VIEW(in), VIEW(out), __global const real4 *weights) {
    __local real4 input_tile[DOWN * ROWS_EACH][TILE_DEPTH / 4], weight_tile[TILE_DEPTH][ACROSS];
    const int across = get_local_id(0) % ACROSS, down = get_local_id(0) / ACROSS;
    const int depth = WIDTH(in), column_tiles = DIVIDE_UP(WIDTH(out), 4 * ACROSS);
    const long stride = column_tiles * ACROSS;
    const long column = get_group_id(0) % column_tiles * ACROSS + across;
    const long first_row = (get_group_id(0) / column_tiles * DOWN + down) * ROWS_EACH;
    const long2 first_pair = (long2)(first_row / batch, first_row % batch);

    long2 pair = first_pair;
    long sources[ROWS_EACH];
    real4 sums[ROWS_EACH], next_weights[WEIGHTS_EACH];
    real next_inputs[ROWS_EACH];
    UNROLLED for (int at = 0; at < ROWS_EACH; at++, pair = next_pair(pair, batch)) {
        sources[at] = PLACE(in, min(pair.x, steps - 1), pair.y);
        sums[at] = weights[DIVIDE_UP(depth, TILE_DEPTH) * TILE_DEPTH * stride + column];
        next_inputs[at] = across < depth ? in[sources[at] + across] : 0;
    }
    UNROLLED for (int at = 0; at < WEIGHTS_EACH; at++) {
        next_weights[at] = weights[(down + at * DOWN) * stride + column];
    }

    for (int next = TILE_DEPTH; next < depth + TILE_DEPTH; next += TILE_DEPTH) {
        UNROLLED for (int at = 0; at < ROWS_EACH; at++) {
            ((__local real *)input_tile[down * ROWS_EACH + at])[across] = next_inputs[at];
        }
        UNROLLED for (int at = 0; at < WEIGHTS_EACH; at++) {
            weight_tile[down + at * DOWN][across] = next_weights[at];
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        /* The next tile travels while this one is used. */
        if (next < depth) {
            UNROLLED for (int at = 0; at < ROWS_EACH; at++) {
                next_inputs[at] = next + across < depth ? in[sources[at] + next + across] : 0;
            }
            UNROLLED for (int at = 0; at < WEIGHTS_EACH; at++) {
                next_weights[at] = weights[(next + down + at * DOWN) * stride + column];
            }
        }
        UNROLLED for (int chunk = 0; chunk < TILE_DEPTH / 4; chunk++) {
            real4 four[4];
            UNROLLED for (int k = 0; k < 4; k++) four[k] = weight_tile[4 * chunk + k][across];
            UNROLLED for (int at = 0; at < ROWS_EACH; at++) {
                sums[at] = add_chunk(sums[at], input_tile[down * ROWS_EACH + at][chunk], four);
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    const long room = WIDTH(out) - 4 * column;
    pair = first_pair;
    UNROLLED for (int at = 0; at < ROWS_EACH; at++, pair = next_pair(pair, batch)) {
        const long place = PLACE(out, pair.x, pair.y) + 4 * column;
        if (pair.x >= steps || room <= 0) continue;
        if (room >= 4 && place % 4 == 0) {
            *(__global real4 *)(out + place) = sums[at];
        } else {
            out[place] = sums[at].x;
            if (room > 1) out[place + 1] = sums[at].y;
            if (room > 2) out[place + 2] = sums[at].z;
            if (room > 3) out[place + 3] = sums[at].w;
        }
    }
}
