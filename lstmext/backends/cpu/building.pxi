# Part of engine.pyx: hands a described program to the C engine. Cython turns each dict into its struct.

cdef const void *data_of(cnp.ndarray array):
    return NULL if array is None else cnp.PyArray_DATA(array)


cdef check_packed(lstmext_status status):
    if status != LSTMEXT_OK:
        raise MemoryError("there is not enough memory for the packed weights")


cdef lstmext_weights weights_of(matrix) except *:
    if not isinstance(matrix, Quantised):
        return lstmext_weights(data_of(matrix), 0, NULL, NULL)
    return lstmext_weights(
        data_of(matrix.values), matrix.values.itemsize,
        <const float *> data_of(matrix.scales), <const float *> data_of(matrix.input_scales),
    )


cdef add_op(lstmext_model *model, lstmext_op_spec spec, dict given):
    cdef lstmext_arrays arrays = lstmext_arrays(
        weights=weights_of(given["weights"]),
        bias=data_of(given["bias"]),
        recurrent_weights=weights_of(given["recurrent_weights"]),
        reset_bias=data_of(given["reset_bias"]),
        peepholes=data_of(given["peepholes"]),
        norm_weights=data_of(given["norm_weights"]),
        projection=weights_of(given["projection"]),
        projection_bias=data_of(given["projection_bias"]),
        indices=<const int64_t *> data_of(given["indices"]),
    )
    check_packed(lstmext_add_op(model, &spec, &arrays))


cdef fill_model(lstmext_model *model, description):
    for clock in description.clocks:
        lstmext_add_clock(model, clock)
    for values in description.constants:
        check_packed(lstmext_add_constant(model, data_of(values), values.shape[0], values.shape[1]))
    for width, clock, filled in description.outputs:
        lstmext_add_output(model, width, clock, filled)
    for sweep in description.passes:
        lstmext_add_pass(model, sweep.phase, sweep.clock, sweep.backward, sweep.steps_for_y)
        for spec, arrays in sweep.ops:
            add_op(model, spec, arrays)


cdef lstmext_blas describe_blas(routines):
    cdef const char *signature = PyCapsule_GetName(routines.gemm)
    cdef lstmext_blas blas
    blas.gemm = <gemm_function> PyCapsule_GetPointer(routines.gemm, signature)
    blas.gemv = <gemm_function> PyCapsule_GetPointer(routines.gemv, PyCapsule_GetName(routines.gemv))
    blas.wide_integers = not signature.startswith(b"void (char *, char *, int *")
    blas.thread_count = <count_function> <size_t> routines.thread_count
    return blas
