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

static void KERNEL(multiply)(const lstmext_product *job) {
    /* Tiles of nearly equal size: a small last one would have too few sums to hide their latency. */
    size_t row_tiles = 1, height = job->rows, taller_tiles = 0;
    if (height > TILE_ROWS) {
        row_tiles = (job->rows + TILE_ROWS - 1) / TILE_ROWS;
        height = job->rows / row_tiles;
        taller_tiles = job->rows % row_tiles;
    }
    const size_t widest = widest_tiles[height + (taller_tiles > 0)], all_panels = job->columns / PANEL;

    for (size_t panel = 0, panels; panel < all_panels; panel += panels) {
        size_t left = all_panels - panel;
        panels = left <= widest ? left : left < 2 * widest ? (left + 1) / 2 : widest;
        for (size_t tile = 0, row = 0, rows; tile < row_tiles; tile++, row += rows) {
            rows = height + (tile < taller_tiles);
            switch (rows) {
            case 1: multiply_tile_of_height(job, row, panel, 1, panels); break;
            case 2: multiply_tile_of_height(job, row, panel, 2, panels); break;
            case 3: multiply_tile_of_height(job, row, panel, 3, panels); break;
            case 4: multiply_tile_of_height(job, row, panel, 4, panels); break;
            case 5: multiply_tile_of_height(job, row, panel, 5, panels); break;
            default: multiply_tile_of_height(job, row, panel, TILE_ROWS, panels); break;
            }
        }
    }
}
