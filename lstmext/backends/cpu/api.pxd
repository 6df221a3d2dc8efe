# src_c/include/lstmext.h, which documents each of these.

from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t


cdef extern from "include/lstmext.h" nogil:
    ctypedef bint c_bool "bool"

    ctypedef enum lstmext_status:
        LSTMEXT_OK, LSTMEXT_NO_MEMORY, LSTMEXT_INTERRUPTED

    ctypedef struct lstmext_kernels:
        pass

    ctypedef struct lstmext_integer_kernels:
        pass

    ctypedef struct lstmext_model:
        pass

    ctypedef void (*gemm_function "lstmext_routine")() noexcept nogil
    ctypedef int (*count_function "lstmext_counter")() noexcept nogil

    ctypedef struct lstmext_blas:
        gemm_function gemm, gemv
        c_bool wide_integers
        count_function thread_count

    # describing.py numbers the members of enumerations, so here they are ints.
    ctypedef struct lstmext_activation:
        int function
        double alpha, beta

    ctypedef struct lstmext_clock:
        ptrdiff_t input
        int64_t offset, stride, least, most
        c_bool padded

    ctypedef struct lstmext_part:
        int role
        size_t number, column, width

    ctypedef struct lstmext_taps:
        size_t size
        ptrdiff_t stride, dilation, offset
        int anchor, mode
        double fill

    ctypedef struct lstmext_cell_options:
        int kind, coupling
        lstmext_activation gate, candidate, output
        double gate_clip, cell_clip, projection_clip

    ctypedef struct lstmext_fourier:
        size_t size
        c_bool cosines
        int sines

    ctypedef struct lstmext_op_spec:
        int primitive, operation
        size_t stage, groups, hop, size, inner, index_count, clock, key_clock, pitch, memory
        c_bool for_state, logarithm, argmax, one_step, causal, projected
        lstmext_part source, target, other, keys, values
        lstmext_part initial[2]
        lstmext_part final[2]
        lstmext_activation activation
        double epsilon
        lstmext_taps taps
        ptrdiff_t step
        lstmext_cell_options cell
        lstmext_fourier fourier

    ctypedef struct lstmext_weights:
        const void *values
        size_t integer_bytes
        const float *scales
        const float *input_scales

    ctypedef struct lstmext_arrays:
        lstmext_weights weights, recurrent_weights, projection
        const void *bias
        const void *reset_bias
        const void *peepholes
        const void *norm_weights
        const void *projection_bias
        const int64_t *indices

    ctypedef struct lstmext_outline:
        size_t clocks, constants, outputs, passes, ops, stages, run_slots, between_slots, memory

    ctypedef struct lstmext_sharing:
        int split
        size_t threads
        c_bool assisted

    ctypedef struct lstmext_workspace:
        size_t bytes
        lstmext_sharing latest

    ctypedef struct lstmext_sequence:
        void *data
        ptrdiff_t step_stride, row_stride

    ctypedef struct lstmext_input:
        lstmext_sequence values
        size_t steps
        const int64_t *lengths

    ctypedef struct lstmext_call:
        size_t batch
        const lstmext_input *x
        const lstmext_sequence *y
        const void *h0
        const void *c0
        void *h
        void *c
        const void *memory0
        void *memory
        const int64_t *state_rows
        size_t state_batch
        size_t threads
        int64_t *profile
        c_bool (*interrupted)(void *context) noexcept nogil
        void *context

    const char *lstmext_family_name(size_t index)
    const lstmext_kernels *lstmext_family_kernels(size_t index, c_bool float64)
    const char *lstmext_integers_name(size_t family, size_t index)
    const lstmext_integer_kernels *lstmext_integers(size_t family, size_t index)

    lstmext_model *lstmext_model_new(
        const lstmext_kernels *, const lstmext_integer_kernels *, const lstmext_blas *, lstmext_outline,
        const void *memory
    )
    void lstmext_model_free(lstmext_model *)
    void lstmext_add_clock(lstmext_model *, lstmext_clock)
    lstmext_status lstmext_add_constant(lstmext_model *, const void *values, size_t rows, size_t width)
    void lstmext_add_output(lstmext_model *, size_t width, size_t clock, size_t filled_clock)
    void lstmext_add_pass(lstmext_model *, size_t phase, size_t clock, c_bool backward, ptrdiff_t steps_for_y)
    lstmext_status lstmext_add_op(lstmext_model *, const lstmext_op_spec *, const lstmext_arrays *)

    void lstmext_workspace_release(lstmext_workspace *)
    lstmext_status lstmext_run(const lstmext_model *, const lstmext_call *, lstmext_workspace *)

    c_bool lstmext_has_openmp()
    size_t lstmext_core_count()
    void lstmext_set_thread_budget(size_t threads, c_bool polite)
