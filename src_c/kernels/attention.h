/* Attention for a panel of queries, one in each lane. Keys and values are then read a number at a time, where
 * they lie, and the softmax needs no sum across lanes.
 *
 * The keys come in blocks. Each query keeps its largest score so far, and its sums are scaled down whenever
 * that rises. So only one block's scores are ever held, however long the sequence is. */

enum { KEYS_IN_A_TILE = 6, KEYS_IN_A_BLOCK = 8 * KEYS_IN_A_TILE };

typedef vec by_query[PANEL_VECTORS];

typedef struct {
    size_t count, times[KEYS_IN_A_BLOCK];
    const real *keys[KEYS_IN_A_BLOCK], *values[KEYS_IN_A_BLOCK];
    by_query scores[KEYS_IN_A_BLOCK]; /* These become the values' weights. */
} key_block;

INLINE real *step_of(lstmext_steps steps, size_t time) {
    return (real *)steps.data + (ptrdiff_t)time * steps.stride;
}

/* Fills a block with the visible keys from `time` on, and returns the time after them. */
INLINE size_t collect_keys(const lstmext_attention *job, size_t time, size_t end, key_block *block) {
    size_t count = 0;
    for (; time < end && count < KEYS_IN_A_BLOCK; time++) {
        if (job->mask.data && *step_of(job->mask, time) == 0) continue;
        block->times[count] = time;
        block->keys[count] = step_of(job->keys, time);
        block->values[count++] = step_of(job->values, time);
    }
    for (block->count = count; count % KEYS_IN_A_TILE; count++) block->keys[count] = block->keys[0];
    return time;
}

static void dot_scores(key_block *block, by_query *queries, size_t size) {
    const size_t rows = KEYS_IN_A_TILE, vectors = PANEL_VECTORS;
    for (size_t first = 0; first < block->count; first += rows) {
        const real *const *keys = block->keys + first;
        vec sums[MOST_SUMS];
        EACH_SUM(sums[at] = vec_splat(0));
        for (size_t feature = 0; feature < size; feature++) {
            EACH_SUM(sums[at] = vec_fma(vec_splat(keys[ROW][feature]), queries[feature][VECTOR], sums[at]));
        }
        EACH_SUM(block->scores[first + ROW][VECTOR] = sums[at]);
    }
}

static void additive_scores(key_block *block, by_query *queries, size_t size, const real *weights) {
    for (size_t key = 0; key < block->count; key++) {
        by_query sums = {{0}};
        for (size_t feature = 0; feature < size; feature++)
            UNROLL (at, PANEL_VECTORS)
                sums[at] = vec_fma(vec_tanh(queries[feature][at] + block->keys[key][feature]),
                                   vec_splat(weights[feature]), sums[at]);
        UNROLL (at, PANEL_VECTORS) block->scores[key][at] = sums[at];
    }
}

/* Sets the scores of keys that come after their query, from key `first` on. */
INLINE void set_future(key_block *block, size_t first, size_t first_query, real value) {
    for (size_t key = first; key < block->count; key++)
        UNROLL (at, PANEL_VECTORS) {
            const vec_bits queries = vec_lane_numbers() + (real_bits)(at * LANES);
            block->scores[key][at] = VEC_WHERE(queries < (real_bits)(block->times[key] - first_query),
                                               vec_splat(value), block->scores[key][at]);
        }
}

/* Turns a block's scores into weights, updates `top` and `total`, and says how much earlier sums `fade`. */
static void weigh(key_block *block, vec *top, vec *total, vec *fade) {
    enum { KEYS = 2, AT_ONCE = KEYS * PANEL_VECTORS };
    by_query highest;
    UNROLL (at, PANEL_VECTORS) highest[at] = top[at];
    for (size_t key = 0; key < block->count; key++)
        UNROLL (at, PANEL_VECTORS) highest[at] = vec_at_least(highest[at], block->scores[key][at]);
    UNROLL (at, PANEL_VECTORS) {
        fade[at] = vec_decay_plus(top[at] - highest[at], 0);
        top[at] = highest[at];
        total[at] *= fade[at];
        if (block->count % KEYS) block->scores[block->count][at] = highest[at];
    }
    for (size_t key = 0; key < block->count; key += KEYS) {
        vec powers[AT_ONCE];
        UNROLL (at, AT_ONCE) {
            const vec score = block->scores[key + at / PANEL_VECTORS][at % PANEL_VECTORS];
            powers[at] = vec_at_least(score - highest[at % PANEL_VECTORS], vec_splat(-EXP_LIMIT));
        }
        exp_plus(powers, AT_ONCE, 1, 0, ALL_TERMS);
        UNROLL (at, AT_ONCE) block->scores[key + at / PANEL_VECTORS][at % PANEL_VECTORS] = powers[at];
    }
}

/* Adds the block's weighted values to `rows` features of the results. */
INLINE void add_values(const key_block *block, by_query *results, const vec *fade, size_t first,
                       const size_t rows) {
    const size_t vectors = PANEL_VECTORS;
    vec sums[MOST_SUMS];
    EACH_SUM(sums[at] = vec_splat(0));
    for (size_t key = 0; key < block->count; key++) {
        const real *value = block->values[key] + first;
        EACH_SUM(sums[at] = vec_fma(vec_splat(value[ROW]), block->scores[key][VECTOR], sums[at]));
    }
    EACH_SUM(results[first + ROW][VECTOR] = vec_fma(results[first + ROW][VECTOR], fade[VECTOR], sums[at]));
}

static void add_block(const key_block *block, by_query *results, size_t width, vec *total, const vec *fade) {
    by_query sums = {{0}};
    for (size_t key = 0; key < block->count; key++)
        UNROLL (at, PANEL_VECTORS) sums[at] += block->scores[key][at];
    UNROLL (at, PANEL_VECTORS) total[at] += sums[at];
    size_t first = 0;
    for (; width - first >= 6 && width - first != 8; first += 6) add_values(block, results, fade, first, 6);
    for (; width - first >= 4; first += 4) add_values(block, results, fade, first, 4);
    for (; first < width; first++) add_values(block, results, fade, first, 1);
}

static void KERNEL(attend)(const lstmext_attention *job) {
    const size_t size = job->spec->size, width = job->spec->inner, first = job->first_query;
    by_query *queries = job->scratch, *results = queries + size, top, total, fade;
    __builtin_memset(queries, 0, (size + width) * sizeof *queries);
    /* Whole vectors of features are transposed, and the rest go one by one. */
    const size_t whole_size = size / LANES * LANES, whole_width = width / LANES * LANES;
    for (size_t lane = 0; lane < job->query_count; lane += LANES)
        spread_rows(*queries + lane / LANES, PANEL_VECTORS, step_of(job->queries, first + lane),
                    job->queries.stride, job->query_count - lane, whole_size);
    for (size_t lane = 0; lane < job->query_count; lane++) {
        const real *query = step_of(job->queries, first + lane);
        for (size_t at = whole_size; at < size; at++) ((real *)job->scratch)[at * PANEL + lane] = query[at];
    }
    UNROLL (at, PANEL_VECTORS) {
        top[at] = vec_splat((real)(REAL_BITS == 32 ? -__FLT_MAX__ : -__DBL_MAX__));
        total[at] = vec_splat(0);
    }

    const size_t past_queries = first + job->query_count;
    const size_t end = job->spec->causal && past_queries < job->key_count ? past_queries : job->key_count;
    key_block block;
    for (size_t time = 0; time < end;) {
        time = collect_keys(job, time, end, &block);
        if (job->additive)
            additive_scores(&block, queries, size, job->additive);
        else
            dot_scores(&block, queries, size);
        size_t seen_by_all = block.count;
        while (job->spec->causal && seen_by_all && block.times[seen_by_all - 1] > first) seen_by_all--;
        set_future(&block, seen_by_all, first, -(real)__builtin_inf());
        weigh(&block, top, total, fade);
        set_future(&block, seen_by_all, first, 0);
        add_block(&block, results, width, total, fade);
    }

    for (size_t feature = 0; feature < width; feature++)
        UNROLL (at, PANEL_VECTORS)
            results[feature][at] = VEC_WHERE(total[at] != 0, results[feature][at] / total[at], vec_splat(0));
    for (size_t lane = 0; lane < job->query_count; lane += LANES)
        collect_rows(step_of(job->out, first + lane), job->out.stride, *results + lane / LANES, PANEL_VECTORS,
                     job->query_count - lane, whole_width);
    for (size_t lane = 0; lane < job->query_count; lane++) {
        real *out = step_of(job->out, first + lane);
        for (size_t at = whole_width; at < width; at++) out[at] = ((const real *)results)[at * PANEL + lane];
    }
}
