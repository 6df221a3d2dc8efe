/* The packed matrix product. A tile is some rows by some panels, summed in registers.
 *
 * real_sums.h or integer_sums.h comes first, and says how a sum starts, grows and ends. `per_word` is always
 * a constant: the number of weights in the room of one `real`. */

enum {
    TILE_ROWS = 6,
    TILE_PANELS = 6,
    MOST_SUMS = 24,               /* that EACH_SUM covers */
    PREFETCHING_ROWS = 4,         /* shorter tiles have no load slot to spare */
    AHEAD = 16384 / sizeof(real), /* for a lone tile: far enough for weights from main memory */
};

INLINE const real *weights_at(const real *weights, size_t panel_stride, size_t vector) {
    return weights + vector / PANEL_VECTORS * panel_stride + vector % PANEL_VECTORS * LANES;
}

/* Runs `statement` for each sum `at` of a tile. Clang leaves an array in memory if a loop indexes it. */
#define SUM(number, statement)                                                                               \
    if ((number) < rows * vectors) {                                                                         \
        const size_t at = (number);                                                                          \
        statement;                                                                                           \
    }
#define FOUR_SUMS(first, s)                                                                                  \
    SUM(first, s)                                                                                            \
    SUM(first + 1, s)                                                                                        \
    SUM(first + 2, s)                                                                                        \
    SUM(first + 3, s)
#define EACH_SUM(s)                                                                                          \
    FOUR_SUMS(0, s)                                                                                          \
    FOUR_SUMS(4, s)                                                                                          \
    FOUR_SUMS(8, s)                                                                                          \
    FOUR_SUMS(12, s)                                                                                         \
    FOUR_SUMS(16, s)                                                                                         \
    FOUR_SUMS(20, s)

/* Sums are in the order of their multiply-adds. Whichever are fewer, a tile's inputs or its weights, then
 * stay in registers while the others go by. */
#define ROW (rows > vectors ? at / vectors : at % rows)
#define VECTOR (rows > vectors ? at % vectors : at / rows)

/* The tiles of a strip take turns at fetching the next strip, `pace` weights for each row of a panel that
 * they use. If the first fetched it all, it would wait for memory and the others would leave memory idle. */
typedef struct {
    size_t turn, pace;
} prefetch_share;

/* `rows` and `panels` are constants wherever this is inlined, so `sums` never touches memory. */
INLINE void multiply_tile(const lstmext_product *job, size_t first_row, size_t first_panel, const size_t rows,
                          const size_t panels, prefetch_share share, const size_t per_word) {
    sum_vec sums[MOST_SUMS];
    const size_t vectors = panels * PANEL_VECTORS, column = first_panel * PANEL;

    const tile_start start = start_of_tile(job, first_row, column);
    EACH_SUM(sums[at] = first_sum(start, ROW, VECTOR * LANES, per_word));

    for (size_t index = 0; index < (per_word > 1 ? 1 : job->term_count); index++) {
        const lstmext_term *term = &job->terms[index];
        const size_t stride = term->input.stride, panel_stride = term->matrix->panel_stride;
        const real *input = row_of(term->input, first_row) + (per_word > 1),
                   *end = input + term->matrix->words;
        const real *weights = term->matrix->panels;
        weights += (job->first_column / PANEL + first_panel) * panel_stride;
        const size_t next_strip = panels * panel_stride + share.turn * share.pace * term->matrix->words;
        const real *ahead = weights + (share.pace == PANEL ? (size_t)AHEAD : next_strip);
#pragma GCC unroll 2
        for (; input < end; input++, weights += PANEL, ahead += share.pace) {
            if (rows >= PREFETCHING_ROWS)
                UNROLL (panel, panels) __builtin_prefetch(ahead + panel * panel_stride, 0, 2);
            EACH_SUM(sums[at] = add_products(sums[at], input + ROW * stride,
                                             weights_at(weights, panel_stride, VECTOR), per_word));
        }
    }

    const tile_end end = end_of_tile(job, first_row, column);
    EACH_SUM(store_sum(end, ROW, VECTOR * LANES, sums[at]));
}

INLINE size_t widest_tile(const size_t rows, const size_t per_word) {
    const size_t fitting = most_sums(per_word) / PANEL_VECTORS / rows;
    return fitting < TILE_PANELS ? fitting : TILE_PANELS;
}

/* A copy of the tile for each shape that fits the registers. */
#define TILE(r, p)                                                                                           \
    case TILE_PANELS *(r) + (p):                                                                             \
        if (p <= widest_tile(r, per_word))                                                                   \
            multiply_tile(job, row, panel, r, p, (prefetch_share){tile, pace}, per_word);                    \
        break;
#define TILES(r)                                                                                             \
    TILE(r, 1)                                                                                               \
    TILE(r, 2)                                                                                               \
    TILE(r, 3)                                                                                               \
    TILE(r, 4)                                                                                               \
    TILE(r, 5)                                                                                               \
    TILE(r, 6)

/* How many of the panels that are left to take. A narrow last tile would have too few sums to hide their
 * latency. */
INLINE size_t next_width(size_t left, size_t widest) {
    return left <= widest ? left : left < 2 * widest ? (left + 1) / 2 : widest;
}

INLINE void multiply_in_tiles(const lstmext_product *job, const size_t per_word) {
    size_t widest_tiles[TILE_ROWS + 1], tallest = 0;
    UNROLL (below, TILE_ROWS) tallest += (widest_tiles[below + 1] = widest_tile(below + 1, per_word)) > 0;
    /* The tiles are of nearly equal height, for the same reason. */
    size_t row_tiles = 1, height = job->rows, taller_tiles = 0, pace = PANEL;
    if (height > tallest) {
        row_tiles = (job->rows + tallest - 1) / tallest;
        height = job->rows / row_tiles;
        taller_tiles = job->rows % row_tiles;
        pace = (PANEL + row_tiles - 1) / row_tiles;
    }
    /* Every row takes a strip of panels while it is in L1. */
    for (size_t strip = 0, all = job->columns / PANEL, end; strip < all; strip = end) {
        end = strip + next_width(all - strip, widest_tiles[height]);
        for (size_t tile = 0, row = 0, rows; tile < row_tiles; tile++, row += rows) {
            rows = height + (tile < taller_tiles);
            for (size_t panel = strip, panels; panel < end; panel += panels) {
                panels = next_width(end - panel, widest_tiles[rows]);
                switch (rows * TILE_PANELS + panels) {
                    TILES(1)
                    TILES(2)
                    TILES(3)
                    TILES(4)
                    TILES(5)
                    TILES(6)
                }
            }
        }
    }
}
