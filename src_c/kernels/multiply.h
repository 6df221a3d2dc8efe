/* The packed matrix product. A tile is some rows by some panels, summed in registers. */

enum {
    TILE_ROWS = 6,
    TILE_PANELS = 6,
    PREFETCHING_ROWS = 4,         /* shorter tiles have no load slot to spare */
    AHEAD = 16384 / sizeof(real), /* far enough for weights that come from main memory */
};

/* `rows` and `panels` are constants wherever this is inlined, so `sums` never touches memory. */
INLINE void multiply_tile(const lstmext_product *job, size_t first_row, size_t first_panel, const size_t rows,
                          const size_t panels) {
    vec sums[TILE_ROWS][TILE_PANELS * PANEL_VECTORS];
    const size_t vectors = panels * PANEL_VECTORS, column = first_panel * PANEL;

    const real *start = row_of(job->start, first_row) + column;
    UNROLL (r, rows)
        UNROLL (v, vectors) sums[r][v] = vec_load(start + r * job->start.stride + v * LANES);

    for (size_t index = 0; index < job->term_count; index++) {
        const lstmext_term *term = &job->terms[index];
        const size_t stride = term->input.stride, panel_stride = term->matrix->panel_stride;
        const real *input = row_of(term->input, first_row), *end = input + term->matrix->depth;
        const real *weights = term->matrix->panels;
        weights += (job->first_column / PANEL + first_panel) * panel_stride;
#pragma GCC unroll 4
        for (; input < end; input++, weights += PANEL) {
            if (rows >= PREFETCHING_ROWS)
                UNROLL (panel, panels) __builtin_prefetch(weights + panel * panel_stride + AHEAD, 0, 2);
            /* Whichever are fewer, the inputs or the weights, stay in registers while the others go by. */
            const bool by_row = rows > vectors;
            UNROLL (at, rows * vectors) {
                const size_t r = by_row ? at / vectors : at % rows, v = by_row ? at % vectors : at / rows;
                const real *from = weights + v / PANEL_VECTORS * panel_stride + v % PANEL_VECTORS * LANES;
                sums[r][v] = vec_fma(vec_splat(input[r * stride]), vec_load(from), sums[r][v]);
            }
        }
    }

    real *out = row_of(job->out, first_row) + column;
    const size_t out_stride = job->out.stride;
    UNROLL (r, rows)
        UNROLL (v, vectors) vec_store(out + r * out_stride + v * LANES, sums[r][v]);
}

#define WIDEST_TILE(rows)                                                                                    \
    (ACCUMULATORS / PANEL_VECTORS / (rows) < TILE_PANELS ? ACCUMULATORS / PANEL_VECTORS / (rows)             \
                                                         : TILE_PANELS)
static const size_t widest_tiles[TILE_ROWS + 1] = {
    0, WIDEST_TILE(1), WIDEST_TILE(2), WIDEST_TILE(3), WIDEST_TILE(4), WIDEST_TILE(5), WIDEST_TILE(6)};

INLINE void multiply_tile_of_height(const lstmext_product *job, size_t row, size_t panel, const size_t rows,
                                    size_t panels) {
    UNROLL (extra, TILE_PANELS)
        if (extra < widest_tiles[rows] && panels == extra + 1)
            multiply_tile(job, row, panel, rows, extra + 1);
}

/* How many of the panels that are left to take. A narrow last tile would have too few sums to hide their
 * latency. */
INLINE size_t next_width(size_t left, size_t widest) {
    return left <= widest ? left : left < 2 * widest ? (left + 1) / 2 : widest;
}

static void KERNEL(multiply)(const lstmext_product *job) {
    size_t row_tiles = 1, height = job->rows,
           taller_tiles = 0; /* of nearly equal height, for the same reason */
    if (height > TILE_ROWS) {
        row_tiles = (job->rows + TILE_ROWS - 1) / TILE_ROWS;
        height = job->rows / row_tiles;
        taller_tiles = job->rows % row_tiles;
    }
    /* Every row takes a strip of panels while it is in L1. */
    for (size_t strip = 0, all = job->columns / PANEL, end; strip < all; strip = end) {
        end = strip + next_width(all - strip, widest_tiles[height]);
        for (size_t tile = 0, row = 0, rows; tile < row_tiles; tile++, row += rows) {
            rows = height + (tile < taller_tiles);
            for (size_t panel = strip, panels; panel < end; panel += panels) {
                panels = next_width(end - panel, widest_tiles[rows]);
                UNROLL (shorter, TILE_ROWS)
                    if (rows == TILE_ROWS - shorter)
                        multiply_tile_of_height(job, row, panel, TILE_ROWS - shorter, panels);
            }
        }
    }
}
