/* Sets out = in * weights + bias for every window of every step of every row, in tiles that pass through
 * local memory.
 *
 * weights is (depth padded to TILE_DEPTH, columns padded to 4 * ACROSS), and then one row of bias.
 * `out` is the first window's. `starts` says where each window's taps lie in `in`; without it there is one.
 * A work-item sums four columns of ROWS_EACH rows. */
#define ACROSS 16
#define DOWN (GROUP / ACROSS)
#define TILE_DEPTH ACROSS
#define WEIGHTS_EACH (TILE_DEPTH / DOWN)

/* Returns the next (step, row, window) by counting, because division is slow on a GPU. */
INLINE long3 next_vector(long3 at, long batch, long windows) {
    if (at.z + 1 < windows) return (long3)(at.x, at.y, at.z + 1);
    return at.y + 1 < batch ? (long3)(at.x, at.y + 1, 0) : (long3)(at.x + 1, 0, 0);
}

INLINE real input_at(__global const real *step, __global const long *starts, long window, int taps,
                     int channels, int at) {
    if (at >= taps * channels) return 0;
    if (!starts) return step[at];
    const long start = starts[window * taps + at / channels];
    return start < 0 ? 0 : step[start + at % channels];
}

KERNEL dense(const long4 sizes, const long channels, VIEW(in), VIEW(out), __global const real4 *weights,
             __global const long *starts) {
    const long steps = sizes.x, batch = sizes.y, windows = sizes.z, taps = sizes.w;
    __local real4 input_tile[DOWN * ROWS_EACH][TILE_DEPTH / 4], weight_tile[TILE_DEPTH][ACROSS];
    const int across = get_local_id(0) % ACROSS, down = get_local_id(0) / ACROSS;
    const int depth = taps * channels, column_tiles = DIVIDE_UP(WIDTH(out), 4 * ACROSS);
    const long stride = column_tiles * ACROSS;
    const long column = get_group_id(0) % column_tiles * ACROSS + across;
    const long first_row = (get_group_id(0) / column_tiles * DOWN + down) * ROWS_EACH;
    const long3 first =
        (long3)(first_row / windows / batch, first_row / windows % batch, first_row % windows);

    long3 where = first;
    long sources[ROWS_EACH];
    int own_windows[ROWS_EACH];
    real4 sums[ROWS_EACH], next_weights[WEIGHTS_EACH];
    real next_inputs[ROWS_EACH];
    UNROLLED for (int at = 0; at < ROWS_EACH; at++, where = next_vector(where, batch, windows)) {
        sources[at] = PLACE(in, min(where.x, steps - 1), where.y);
        own_windows[at] = where.z;
        sums[at] = weights[DIVIDE_UP(depth, TILE_DEPTH) * TILE_DEPTH * stride + column];
        next_inputs[at] = input_at(in + sources[at], starts, own_windows[at], taps, channels, across);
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
                next_inputs[at] =
                    input_at(in + sources[at], starts, own_windows[at], taps, channels, next + across);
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
    where = first;
    UNROLLED for (int at = 0; at < ROWS_EACH; at++, where = next_vector(where, batch, windows)) {
        const long place = PLACE(out, where.x, where.y) + where.z * WIDTH(out) + 4 * column;
        if (where.x >= steps || room <= 0) continue;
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
