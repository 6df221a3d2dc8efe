/* The packed matrix product. A tile is some rows by some panels, summed in registers.
 *
 * real_sums.h or integer_sums.h comes first, and says how a sum starts, grows and ends. `per_word` is always
 * a constant: the number of weights in the room of one `real`. */

enum {
    TILE_ROWS = 6,
    TILE_PANELS = 6,
    BLOCK_PANELS = 4 * LSTMEXT_BLOCK_UNITS / PANEL,
    MOST_SUMS = 24,               /* as many as EACH_SUM covers */
    PREFETCHING_ROWS = 4,         /* shorter tiles, and crossed sums, have no load slot to spare */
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

/* Tiles of one height, one below the other.
 *
 * The tiles of a strip take turns at fetching the next strip, `pace` weights for each row of a panel that
 * they use. If the first fetched it all, it would wait for memory and the others would leave memory idle. */
typedef struct {
    size_t first_row, first_panel, count;
    size_t first_turn, pace;
} tile_stack;

/* What a tile needs of a term. */
typedef struct {
    const real *input, *weights, *ahead;
    size_t stride, panel_stride, words;
    size_t turn; /* how far `ahead` moves for each tile */
} term_cursor;

INLINE term_cursor cursor_of(const lstmext_product *job, const lstmext_term *term, tile_stack stack,
                             size_t panels, const size_t per_word) {
    const size_t panel_stride = term->matrix->panel_stride, words = term->matrix->words;
    const real *weights = term->matrix->panels;
    weights += (job->first_column / PANEL + stack.first_panel) * panel_stride;
    const size_t next_strip = panels * panel_stride + stack.first_turn * stack.pace * words;
    return (term_cursor){row_of(term->input, stack.first_row) + (per_word > 1 ? LSTMEXT_ROW_INTEGERS : 0),
                         weights,
                         weights + (stack.pace == PANEL ? (size_t)AHEAD : next_strip),
                         term->input.stride,
                         panel_stride,
                         words,
                         stack.pace * words};
}

/* Ends a term after `words`, and returns the rest of it. */
INLINE term_cursor cut_off(term_cursor *term, size_t words, size_t pace) {
    term_cursor rest = *term;
    rest.input += words;
    rest.weights += words * PANEL;
    rest.ahead += words * pace;
    rest.words -= words;
    term->words = words;
    return rest;
}

INLINE bool is_in_triangles(const lstmext_product *job, const size_t per_word) {
    return per_word == 1 && job->terms[job->term_count - 1].matrix->in_triangles;
}

/* `rows` and `panels` are constants wherever this is inlined, so `sums` never touches memory. */
INLINE void multiply_tiles(const lstmext_product *job, tile_stack stack, const size_t rows,
                           const size_t panels, const size_t per_word) {
    const size_t vectors = panels * PANEL_VECTORS, step = words_at_once(per_word);
    const size_t term_count = per_word > 1 ? 1 : job->term_count;
    term_cursor terms[LSTMEXT_MOST_TERMS + 1];
    terms[0] = cursor_of(job, &job->terms[0], stack, panels, per_word);
    for (size_t at = 1; at < term_count; at++)
        terms[at] = cursor_of(job, &job->terms[at], stack, panels, per_word);
    const term_cursor *past = terms + term_count, *upper = NULL;
    const size_t lower_words =
        ((job->first_column / PANEL + stack.first_panel) / BLOCK_PANELS + 1) * LSTMEXT_BLOCK_UNITS;
    if (is_in_triangles(job, per_word) && lower_words < past[-1].words) {
        terms[term_count] = cut_off(&terms[term_count - 1], lower_words, stack.pace);
        upper = past++;
    }
    const lstmext_rows out = corner_of(job->out, stack.first_row, stack.first_panel * PANEL);
    const tile_start start = start_of_tile(job, stack.first_row, stack.first_panel * PANEL);
    const tile_end finish = end_of_tile(job, stack.first_row, stack.first_panel * PANEL);

    for (size_t top = 0; top < stack.count * rows; top += rows) {
        sum_vec sums[MOST_SUMS];
        EACH_SUM(sums[at] = first_sum(start, top + ROW, VECTOR * LANES, per_word));
        for (term_cursor *term = terms; term < past; term++) {
            if (term == upper) {
                EACH_SUM(store_sum(finish, top + ROW, VECTOR * LANES, sums[at]));
                EACH_SUM(sums[at] = (sum_vec){0});
            }
            const size_t stride = term->stride, panel_stride = term->panel_stride;
            const real *input = term->input, *end = input + term->words;
            const real *weights = term->weights, *ahead = term->ahead;
#pragma GCC unroll 2
            for (; input < end; input += step, weights += step * PANEL, ahead += step * stack.pace) {
                if (rows >= PREFETCHING_ROWS && step == 1)
                    UNROLL (panel, panels) __builtin_prefetch(ahead + panel * panel_stride, 0, 2);
                EACH_SUM(sums[at] = add_products(sums[at], input + ROW * stride,
                                                 weights_at(weights, panel_stride, VECTOR), per_word));
            }
#ifdef EACH_SPILL
            if (per_word == 4)
                UNROLL (row, rows)
                    EACH_SPILL(term->input + row * stride, term->words,
                               EACH_SUM(if (ROW == row) sums[at] = ints_dot4(
                                            sums[at], &one->inputs,
                                            weights_at(term->weights + one->place, panel_stride, VECTOR))));
#endif
            term->input += rows * stride;
            term->ahead += term->turn;
        }
        if (upper) {
            EACH_SUM(sums[at] += (sum_vec)vec_load(row_of(out, top + ROW) + VECTOR * LANES));
        }
        EACH_SUM(store_sum(finish, top + ROW, VECTOR * LANES, sums[at]));
    }
}

INLINE size_t widest_tile(const size_t rows, const size_t per_word) {
    const size_t fitting = most_sums(per_word) / PANEL_VECTORS / rows;
    return fitting < TILE_PANELS ? fitting : TILE_PANELS;
}

/* A copy of the tile for each shape that fits the registers. */
#define TILE(r, p)                                                                                           \
    case TILE_PANELS *(r) + (p):                                                                             \
        if (p <= widest_tile(r, per_word)) multiply_tiles(job, stack, r, p, per_word);                       \
        break;
#define TILES(r)                                                                                             \
    TILE(r, 1)                                                                                               \
    TILE(r, 2)                                                                                               \
    TILE(r, 3)                                                                                               \
    TILE(r, 4)                                                                                               \
    TILE(r, 5)                                                                                               \
    TILE(r, 6)

/* Returns the next tile's width, given the panels that are left. A narrow last tile would have too few
 * sums to hide their latency. */
INLINE size_t next_width(size_t left, size_t widest) {
    return left <= widest ? left : left < 2 * widest ? (left + 1) / 2 : widest;
}

INLINE void multiply_in_tiles(const lstmext_product *job, const size_t per_word) {
    if (!job->rows) return;
    size_t widest_tiles[TILE_ROWS + 1], tallest = 0;
    UNROLL (below, TILE_ROWS) tallest += (widest_tiles[below + 1] = widest_tile(below + 1, per_word)) > 0;
    /* The tiles are of nearly equal height, because a short one would have too few sums too. */
    size_t row_tiles = 1, height = job->rows, taller_tiles = 0, pace = PANEL;
    if (height > tallest) {
        row_tiles = (job->rows + tallest - 1) / tallest;
        height = job->rows / row_tiles;
        taller_tiles = job->rows % row_tiles;
        pace = (PANEL + row_tiles - 1) / row_tiles;
    }
    /* Every row takes a strip of panels while it is in L1. */
    for (size_t strip = 0, all = job->columns / PANEL, end; strip < all; strip = end) {
        const size_t in_block = BLOCK_PANELS - (job->first_column / PANEL + strip) % BLOCK_PANELS;
        const size_t left = is_in_triangles(job, per_word) && in_block < all - strip ? in_block : all - strip;
        end = strip + next_width(left, widest_tiles[height]);
        for (size_t rows = height + (taller_tiles > 0); rows >= height; rows--) {
            tile_stack stack = {0, strip, taller_tiles, 0, pace};
            if (rows == height)
                stack = (tile_stack){taller_tiles * (height + 1), strip, row_tiles - taller_tiles,
                                     taller_tiles, pace};
            for (size_t panels; stack.first_panel < end; stack.first_panel += panels) {
                panels = next_width(end - stack.first_panel, widest_tiles[rows]);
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
