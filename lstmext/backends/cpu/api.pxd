# src_c/lstmext.h, which documents each of these.

from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t


cdef extern from "lstmext.h" nogil:
    ctypedef bint c_bool "bool"

    ctypedef enum lstmext_status:
        LSTMEXT_OK, LSTMEXT_NO_MEMORY, LSTMEXT_INTERRUPTED

    ctypedef enum lstmext_function:
        pass

    ctypedef enum lstmext_coupling:
        LSTMEXT_UNCOUPLED, LSTMEXT_DERIVE_INPUT, LSTMEXT_DERIVE_FORGET

    ctypedef enum lstmext_merge:
        LSTMEXT_CONCAT, LSTMEXT_SUM, LSTMEXT_MULTIPLY, LSTMEXT_AVERAGE

    ctypedef enum lstmext_keep:
        LSTMEXT_KEEP_LAST, LSTMEXT_KEEP_FINAL

    ctypedef struct lstmext_kernels:
        pass

    ctypedef struct lstmext_model:
        pass

    ctypedef void (*gemm_function "lstmext_routine")() noexcept nogil
    ctypedef int (*count_function "lstmext_counter")() noexcept nogil

    ctypedef struct lstmext_blas:
        gemm_function gemm, gemv
        c_bool wide_integers
        count_function thread_count

    ctypedef struct lstmext_activation:
        lstmext_function function
        double alpha, beta

    ctypedef struct lstmext_cell_options:
        lstmext_coupling coupling
        lstmext_activation gate, candidate, output
        double gate_clip, cell_clip, projection_clip

    ctypedef struct lstmext_cell_spec:
        size_t hidden, output
        const void *input_weights
        const void *recurrent_weights
        const void *bias
        const void *peepholes
        const void *norm_weights
        const void *projection
        const void *projection_bias
        c_bool backward
        lstmext_cell_options options

    ctypedef struct lstmext_workspace:
        size_t bytes

    ctypedef struct lstmext_sequence:
        void *data
        ptrdiff_t step_stride, row_stride

    ctypedef struct lstmext_call:
        size_t steps, batch
        lstmext_sequence x, y
        const int64_t *lengths
        const void *h0
        const void *c0
        void *h
        void *c
        size_t threads
        int64_t *profile
        c_bool (*interrupted)(void *context) noexcept nogil
        void *context

    const char *lstmext_family_name(size_t index)
    const lstmext_kernels *lstmext_family_kernels(size_t index, c_bool float64)

    lstmext_model *lstmext_model_new(const lstmext_kernels *, const lstmext_blas *, size_t input_size, size_t stages)
    void lstmext_model_free(lstmext_model *)
    lstmext_status lstmext_add_embedding(lstmext_model *, const void *table, size_t tokens)
    lstmext_status lstmext_add_dense(lstmext_model *, const void *weights, const void *bias, size_t outputs)
    lstmext_status lstmext_add_recurrent(lstmext_model *, const lstmext_cell_spec *, size_t, lstmext_merge, c_bool)
    void lstmext_add_activation(lstmext_model *, lstmext_activation)
    void lstmext_add_pooling(lstmext_model *, lstmext_keep)

    void lstmext_workspace_release(lstmext_workspace *)
    lstmext_status lstmext_run(const lstmext_model *, const lstmext_call *, lstmext_workspace *)

    c_bool lstmext_has_openmp()
    size_t lstmext_core_count()
    void lstmext_set_thread_budget(size_t threads, c_bool polite)
