/* The packed matrix product. A tile is some rows by some panels, summed in registers. */

enum {
    TILE_ROWS = 6,
    TILE_PANELS = 6,
    MOST_SUMS = 24,               /* that EACH_SUM covers */
    PREFETCHING_ROWS = 4,         /* shorter tiles have no load slot to spare */
    AHEAD = 16384 / sizeof(real), /* for a lone tile: far enough for weights from main memory */
};

INLINE vec weights_at(const real *weights, size_t panel_stride, size_t vector) {
    return vec_load(weights + vector / PANEL_VECTORS * panel_stride + vector % PANEL_VECTORS * LANES);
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
                          const size_t panels, prefetch_share share) {
    vec sums[MOST_SUMS];
    const size_t vectors = panels * PANEL_VECTORS, column = first_panel * PANEL;

    const real *start = row_of(job->start, first_row) + column;
    EACH_SUM(sums[at] = vec_load(start + ROW * job->start.stride + VECTOR * LANES));

    for (size_t index = 0; index < job->term_count; index++) {
        const lstmext_term *term = &job->terms[index];
        const size_t stride = term->input.stride, panel_stride = term->matrix->panel_stride;
        const real *input = row_of(term->input, first_row), *end = input + term->matrix->depth;
        const real *weights = term->matrix->panels;
        weights += (job->first_column / PANEL + first_panel) * panel_stride;
        const size_t next_strip = panels * panel_stride + share.turn * share.pace * term->matrix->depth;
        const real *ahead = weights + (share.pace == PANEL ? (size_t)AHEAD : next_strip);
#pragma GCC unroll 4
        for (; input < end; input++, weights += PANEL, ahead += share.pace) {
            if (rows >= PREFETCHING_ROWS)
                UNROLL (panel, panels) __builtin_prefetch(ahead + panel * panel_stride, 0, 2);
            EACH_SUM(sums[at] = vec_fma(vec_splat(input[ROW * stride]),
                                        weights_at(weights, panel_stride, VECTOR), sums[at]));
        }
    }

    real *out = row_of(job->out, first_row) + column;
    const size_t out_stride = job->out.stride;
    EACH_SUM(vec_store(out + ROW * out_stride + VECTOR * LANES, sums[at]));
}

#define WIDEST_TILE(rows)                                                                                    \
    (ACCUMULATORS / PANEL_VECTORS / (rows) < TILE_PANELS ? ACCUMULATORS / PANEL_VECTORS / (rows)             \
                                                         : TILE_PANELS)
static const size_t widest_tiles[TILE_ROWS + 1] = {
    0, WIDEST_TILE(1), WIDEST_TILE(2), WIDEST_TILE(3), WIDEST_TILE(4), WIDEST_TILE(5), WIDEST_TILE(6)};

/* A copy of the tile for each shape that fits the registers. */
#define TILE(r, p)                                                                                           \
    case TILE_PANELS *(r) + (p):                                                                             \
        if (p <= WIDEST_TILE(r)) multiply_tile(job, row, panel, r, p, (prefetch_share){tile, pace});         \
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

static void KERNEL(multiply)(const lstmext_product *job) {
    /* The tiles are of nearly equal height, for the same reason. */
    size_t row_tiles = 1, height = job->rows, taller_tiles = 0, pace = PANEL;
    if (height > TILE_ROWS) {
        row_tiles = (job->rows + TILE_ROWS - 1) / TILE_ROWS;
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
