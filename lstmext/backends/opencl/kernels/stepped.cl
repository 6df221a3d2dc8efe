/* One step in a launch, for cells too large for a work-group. Layer norm and a second product each need all
 * of a row's units, and so a launch more.
 *
 * A work-group takes a tile of TILE_ROWS rows by TILE_COLUMNS real4s. Its work-items split the depth SPLITS
 * ways, and each sums one column of ROWS_EACH rows. */
#define TILE_ROWS (ROW_GROUPS * ROWS_EACH)
#define TILE_SIZE (TILE_ROWS * TILE_COLUMNS)
#define SPLITS (GROUP / (ROW_GROUPS * TILE_COLUMNS))

/* h is (2, direction, row, OUTPUTS): steps read one half and write the other. unprojected is (direction, row,
 * HIDDEN). The rows of both are padded to whole real4s. */
#define STEP_KERNEL(name) KERNEL name(RUN_ARGUMENTS, __global real *h, __global real *unprojected, VIEW(c))

#define VISIT (first_visit + (long)get_global_offset(0)) /* so that a step sets no argument */
#define PADDED(width) (4 * DIVIDE_UP(width, 4))
#define H_ROW(visit, row) (h + (((visit) % 2 * DIRECTIONS + direction) * batch + (row)) * PADDED(OUTPUTS))
#define UNPROJECTED_ROW(row) (unprojected + (direction * batch + (row)) * PADDED(HIDDEN))
#define Z_ROW(row) (z + ((direction * visits + VISIT - first_visit) * batch + (row)) * HIDDEN)
#define TIME time_of(direction, VISIT, steps)
#define IS_INSIDE(row) (TIME < length_of(lengths, row, steps))
#define IS_LIVE(row) (IS_INSIDE(row) && IS_VISIBLE(TIME, row))

/* A row that has ended, has not yet begun or is masked keeps its h. */
#define SET_H(row, column, value)                                                                            \
    do {                                                                                                     \
        const real next_h = IS_LIVE(row) ? (value) : H_ROW(VISIT, row)[column];                              \
        H_ROW(VISIT + 1, row)[column] = next_h;                                                              \
        if (Y && IS_INSIDE(row)) Y[Y_PLACE(TIME, row) + (column)] = next_h;                                  \
    } while (0)

#define SET_UNIT(row, unit, cell_state, value)                                                               \
    do {                                                                                                     \
        if (KIND == LSTM && IS_LIVE(row)) VECTOR(c, direction, row)[unit] = (cell_state);                    \
        if (PROJECTED)                                                                                       \
            UNPROJECTED_ROW(row)[unit] = (value);                                                            \
        else                                                                                                 \
            SET_H(row, unit, value);                                                                         \
    } while (0)

typedef struct {
    int direction, column;
    long first_row, row; /* the tile's, and the one that this work-item finishes */
    bool finishes;
} tile_place;

INLINE tile_place find_place(int columns, long batch) {
    const int id = get_local_id(0), across = DIVIDE_UP(columns, TILE_COLUMNS);
    const long down = DIVIDE_UP(batch, TILE_ROWS), strip = get_group_id(0) / across;
    tile_place place;
    place.direction = strip / down;
    place.column = get_group_id(0) % across * TILE_COLUMNS + id % TILE_COLUMNS;
    place.first_row = strip % down * TILE_ROWS;
    place.row = place.first_row + id / TILE_COLUMNS;
    place.finishes = id < TILE_SIZE && place.row < batch && place.column < columns;
    return place;
}

/* The padding of a row holds anything, even NaN. */
INLINE real4 load_inputs(__global const real *row, int chunk, const int depth) {
    real4 inputs = ((__global const real4 *)row)[chunk];
    if (depth % 4 && chunk == depth / 4)
        inputs = (real4)(inputs.x, depth % 4 > 1 ? inputs.y : 0, depth % 4 > 2 ? inputs.z : 0, 0);
    return inputs;
}

/* Returns inputs (batch, depth) times weights (depth, stride), at the place that this work-item finishes. */
INLINE real4 multiply_tile(tile_place place, __global const real *inputs, long batch, const int depth,
                           __global const real4 *weights, const long stride, __local real4 *partial) {
    const int id = get_local_id(0), split = id / (ROW_GROUPS * TILE_COLUMNS);
    const int first = id / TILE_COLUMNS % ROW_GROUPS * ROWS_EACH;
    real4 sums[ROWS_EACH];
    UNROLLED for (int at = 0; at < ROWS_EACH; at++) sums[at] = 0;
#pragma unroll 2
    for (int chunk = split; chunk < DIVIDE_UP(depth, 4); chunk += SPLITS) {
        real4 four[4];
        UNROLLED for (int k = 0; k < 4; k++) four[k] = weights[(4 * chunk + k) * stride + place.column];
        UNROLLED for (int at = 0; at < ROWS_EACH; at++) {
            const long row = min(place.first_row + first + at, batch - 1);
            sums[at] = add_chunk(sums[at], load_inputs(inputs + row * PADDED(depth), chunk, depth), four);
        }
    }
    UNROLLED for (int at = 0; at < ROWS_EACH; at++) {
        partial[split * TILE_SIZE + (first + at) * TILE_COLUMNS + id % TILE_COLUMNS] = sums[at];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    real4 total = 0;
    if (place.finishes)
        for (int other = 0; other < SPLITS; other++) total += partial[other * TILE_SIZE + id];
    return total;
}

STEP_KERNEL(take_step) {
    __local real4 partial[SPLITS * TILE_SIZE];
    const tile_place place = find_place(HIDDEN, batch);
    const int direction = place.direction, unit = place.column;
    weights += direction * CELL_STRIDE;
    real4 sum = place.finishes ? input_sums(Z_ROW(place.row)[unit]) : (real4)0;
    sum += multiply_tile(place, H_ROW(VISIT, 0), batch, OUTPUTS, weights, RECURRENT_STRIDE, partial);
    if (place.finishes) {
#if LAYER_NORM
        Z_ROW(place.row)[unit] = sum;
#else
        real cell_state = KIND == LSTM ? VECTOR(c, direction, place.row)[unit] : 0;
        real value = KIND == LSTM ? 0 : H_ROW(VISIT, place.row)[unit];
        if (KIND == GRU_RESET_BEFORE) Z_ROW(place.row)[unit] = sum;
        finish_units(&sum, &cell_state, &value, unit, weights, partial);
        SET_UNIT(place.row, unit, cell_state, value);
#endif
    }
}

#if LAYER_NORM
/* A work-group takes one row of one direction, since layer norm needs all of its units. */
STEP_KERNEL(finish_row) {
    __local real4 scratch[NORM_SCRATCH];
    const int direction = get_group_id(0) / batch, first_unit = get_local_id(0);
    const long row = get_group_id(0) % batch;
    real4 sums[UNITS_EACH];
    real cell_states[UNITS_EACH], values[UNITS_EACH];
    EACH_UNIT {
        sums[at] = Z_ROW(row)[unit];
        cell_states[at] = VECTOR(c, direction, row)[unit];
    }
    finish_units(sums, cell_states, values, first_unit, weights + direction * CELL_STRIDE, scratch);
    EACH_UNIT SET_UNIT(row, unit, cell_states[at], values[at]);
}
#endif

#if PROJECTED
STEP_KERNEL(project_step) {
    __local real4 partial[SPLITS * TILE_SIZE];
    const tile_place place = find_place(DIVIDE_UP(OUTPUTS, 4), batch);
    const int direction = place.direction;
    weights += direction * CELL_STRIDE;
    const real4 sum = weights[PROJECTION_BIAS_AT + place.column] +
                      multiply_tile(place, UNPROJECTED_ROW(0), batch, HIDDEN, weights + PROJECTION_AT,
                                    PROJECTION_STRIDE, partial);
    const real four[4] = {sum.x, sum.y, sum.z, sum.w};
    UNROLLED for (int k = 0; k < 4; k++) {
        const int output = 4 * place.column + k;
        if (!place.finishes || output >= OUTPUTS) continue;
        const real4 sums = KIND == GRU_RESET_BEFORE ? Z_ROW(place.row)[output] : (real4)0;
        SET_H(place.row, output, finish_output(four[k], sums, H_ROW(VISIT, place.row)[output]));
    }
}
#endif
