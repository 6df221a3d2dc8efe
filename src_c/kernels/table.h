/* What the driver asks of a kernel family. The driver owns time and threads; kernels own arithmetic. */
#ifndef LSTMEXT_KERNEL_TABLE_H
#define LSTMEXT_KERNEL_TABLE_H

#include "include/lstmext.h"

/* AVX-VNNI came with GCC 11 and Clang 12, which Apple calls 13. */
#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 13)
#define LSTMEXT_BUILDS_AVXVNNI 1
#else
#define LSTMEXT_BUILDS_AVXVNNI 0
#endif

enum { LSTMEXT_PANEL_VECTORS = 2, LSTMEXT_BLOCK_UNITS = 32, LSTMEXT_MOST_TERMS = 3 };

/* Rows of a matrix. Those in scratch memory may be read and written up to their stride. */
typedef struct {
    void *data;
    size_t stride;
} lstmext_rows;

typedef struct lstmext_integer_type lstmext_integer_type;

/* Weights in the layout drawn in model/matrix.c. */
typedef struct {
    void *panels;
    size_t depth, columns, panel_stride;
    size_t words; /* a panel's rows: each holds one weight of a column, or as many integers as fit */
    /* A plain LSTM's recurrent weights may be in two triangles; see triangles.h. Depths past a column's own
     * block of LSTMEXT_BLOCK_UNITS are then summed from zero, and added last. */
    bool in_triangles;
    bool ends_early; /* the last panel's second vector is all padding */

    const lstmext_integer_type *type; /* NULL unless they are quantised */
    const float *input_scales;        /* (depth) */
    const float *scales;              /* (columns), none above one */
    const int32_t *first_sums;        /* (columns), which take out what the type's offset or crossing adds */
    float gain;                       /* a factor that all of the scales share */
} lstmext_matrix;

typedef struct {
    lstmext_rows input; /* (rows, depth), or as a quantised matrix's type has rounded them */
    const lstmext_matrix *matrix;
} lstmext_term;

/* A product sets out = start + the terms' products, over whole panels. Every element is summed in one order:
 * start, then each term by rising depth. That is why batch, chunking and threads never change a bit. */
typedef struct {
    size_t rows, first_column, columns;
    lstmext_rows start, out; /* both begin at first_column; a bias is a start of stride 0 */
    size_t term_count;
    lstmext_term terms[LSTMEXT_MOST_TERMS];
} lstmext_product;

/* Each vector is (gates, padded): one zero-padded row per gate. */
typedef struct {
    size_t hidden, padded, gates;
    const void *peepholes;                /* or NULL */
    const void *norm_weights, *norm_bias; /* or NULL */
    lstmext_cell_options options;
} lstmext_gate_settings;

/* Turns the sums z into the new c and h, for a range of units that starts at a whole vector. */
typedef struct {
    const lstmext_gate_settings *settings;
    size_t rows, first_unit, units;
    lstmext_rows z, c, h; /* all begin at first_unit */
    void *scratch;        /* (4, padded), used only at these units */
    /* For a GRU or a plain RNN: z is the inputs' sums, and `recurrent` those of the previous h. A plain
     * LSTM adds `recurrent` to z, if it is given. */
    lstmext_rows recurrent, previous_h;
} lstmext_gates;

/* The words of a row of rounded inputs. Its integers are aligned, and fill whole vectors. */
enum { LSTMEXT_ROW_SCALE, LSTMEXT_ROW_FIRST_SUM, LSTMEXT_ROW_SPILLS, LSTMEXT_ROW_INTEGERS = 8 };

struct lstmext_integer_type {
    size_t per_word;
    int32_t input_offset; /* for an instruction that takes its inputs unsigned */
    /* This is set for x86 without VNNI; see ints_x86.h. Its int8 weights are stored plus 128. Its int16
     * product, which int8 may take too, adds w0 w2 + w1 w3 of every four weights to a sum. */
    bool pairwise;
    /* Rounds the inputs of one product. `out` needs a word for each input, up to whole vectors of int8, and
     * int8 needs that twice. */
    void (*round_rows)(lstmext_rows in, lstmext_rows out, size_t rows, const lstmext_matrix *matrix);
    /* Takes one term, and sets out = start + its exact sums, times their scales. */
    void (*multiply)(const lstmext_product *product);
    /* Does what the family's plain_gates does, but no more exactly than quantised sums call for. */
    void (*plain_gates)(const lstmext_gates *gates);
};

struct lstmext_integer_kernels {
    lstmext_integer_type int8, int16;
};

/* The units of a plain cell's last group are padded to a quarter, a half or all of a vector. Its gates then
 * fill one, two or four vectors, and fixed shuffles part them. */
static inline size_t lstmext_plain_width(size_t units, size_t lanes) {
    return 4 * units <= lanes ? lanes / 4 : 2 * units <= lanes ? lanes / 2 : lanes;
}

enum { LSTMEXT_MOST_TINY_INPUTS = 64, LSTMEXT_UNITS_ACROSS = 4 };

/* A small plain LSTM, packed again for the kernels that own its time loop. Each array has the bias, the
 * inputs' weights and then h's as its `depth` = 1 + inputs + hidden rows. */
typedef struct {
    size_t inputs, hidden;
    const void *by_depth; /* (depth, whole vectors of columns in the plain order) */
    const void *by_unit;  /* (tiles of LSTMEXT_UNITS_ACROSS units, depth, the tile's units, 4 gates) */
} lstmext_tiny_cell;

/* Steps of the same rows. In x, h and y, each step starts `step_rows` after the one before. */
typedef struct {
    const lstmext_tiny_cell *cell;
    size_t steps, rows, step_rows;
    lstmext_rows x, h;
    lstmext_rows previous_h, c; /* (rows, hidden) */
    const lstmext_matrix *head; /* or NULL: a product of h with at most a vector of outputs, for y */
    const void *head_bias;
    lstmext_rows y;
} lstmext_stretch;

/* A run of one row through a cell in triangles. */
typedef struct {
    const lstmext_matrix *matrix;
    size_t steps;
    lstmext_rows z, h;  /* a row for each step; z starts as the inputs' sums */
    lstmext_rows upper; /* (2, columns) of scratch */
    void *c;
} lstmext_lone_row;

/* Rows of `width` values. An operand of Combine may have a stride of 0, or a width of 1. */
typedef struct {
    lstmext_rows rows;
    size_t width;
} lstmext_operand;

/* A head's features in one row of a stored sequence. Step t is at data + t * stride. */
typedef struct {
    void *data;
    ptrdiff_t stride;
} lstmext_steps;

/* One head of one row, for up to a panel of its queries. */
typedef struct {
    const lstmext_op_spec *spec;
    size_t first_query, query_count, key_count;
    lstmext_steps queries, keys, values, mask, out; /* there may be no mask */
    const void *additive;                           /* or NULL */
    void *scratch;                                  /* (a head's keys and values, a panel) */
} lstmext_attention;

typedef struct {
    lstmext_fourier fourier;
    size_t taps;
    const void *roots, *bias; /* the window follows the roots */
} lstmext_transform;

/* Every kernel may read and write a vector past a row's width, and writes no row but its output's. */
struct lstmext_kernels {
    size_t element_size, lanes;
    size_t tile_rows;  /* of the tallest tile */
    size_t tiny_units; /* the most that a tiny cell may have; zero if the family has no kernels for one */
    void (*multiply)(const lstmext_product *product);
    /* `scratch` has a panel for each of the transform's points, and for two vectors more. */
    void (*transform)(const lstmext_transform *transform, lstmext_rows in, lstmext_rows out, size_t rows,
                      void *scratch);
    /* Puts a cell's input sums, whose gates are blocks, in the order of its packed columns. It reads nothing
     * past them. */
    void (*order_sums)(const lstmext_gate_settings *cell, bool plain, const void *sums, void *z);
    void (*plain_gates)(const lstmext_gates *gates);
    void (*general_gates)(const lstmext_gates *gates);
    /* Finishes a GRU's update and reset gates in `recurrent`, and leaves reset * previous_h in h. */
    void (*reset_gates)(const lstmext_gates *gates);
    /* Takes the rest of a GRU's or a plain RNN's step. */
    void (*simple_gates)(const lstmext_gates *gates);
    /* These take whole steps of a tiny cell: a row at a time, or with a row in each lane and no head. */
    void (*tiny_steps)(const lstmext_stretch *stretch);
    void (*steps_across)(const lstmext_stretch *stretch);
    /* Takes a step in triangles. Call it for each step in turn but the first. It leaves part of the next one
     * done. */
    void (*lone_row_step)(const lstmext_lone_row *run, size_t step);

    void (*activate)(lstmext_rows in, lstmext_rows out, size_t rows, size_t width,
                     const lstmext_activation *how);
    void (*combine)(lstmext_operand a, lstmext_operand b, lstmext_rows out, size_t rows,
                    lstmext_operation how);
    void (*reduce)(lstmext_rows in, lstmext_rows out, size_t rows, const lstmext_op_spec *op);
    void (*channelwise)(lstmext_rows in, lstmext_rows out, size_t rows, const lstmext_op_spec *op,
                        const int64_t *starts, const void *weights);
    void (*attend)(const lstmext_attention *job); /* this one reads and writes nothing past a head */
    void (*normalize)(lstmext_rows in, lstmext_rows out, size_t rows, const lstmext_op_spec *op,
                      const void *weights, const void *bias);
    void (*softmax)(lstmext_rows in, lstmext_rows out, size_t rows, const lstmext_op_spec *op);
    /* Adds one step to each row of `totals`, whose compensation follows at the next whole vector. */
    void (*accumulate)(lstmext_rows in, lstmext_rows totals, size_t rows, size_t width,
                       lstmext_operation how);
};

#endif
