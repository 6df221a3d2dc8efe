# Part of engine.pyx: hands a checked spec to the C engine, stage by stage.

cdef dict COUPLINGS = {None: LSTMEXT_UNCOUPLED, "input": LSTMEXT_DERIVE_INPUT, "forget": LSTMEXT_DERIVE_FORGET}
cdef dict MERGES = {
    "concat": LSTMEXT_CONCAT, "sum": LSTMEXT_SUM, "multiply": LSTMEXT_MULTIPLY, "average": LSTMEXT_AVERAGE
}


cdef const void *data_of(cnp.ndarray array):
    return NULL if array is None else cnp.PyArray_DATA(array)


cdef lstmext_activation describe_activation(activation):
    cdef int function = specs.FUNCTIONS.index(activation.function)
    return lstmext_activation(<lstmext_function> function, activation.alpha, activation.beta)


cdef lstmext_cell_spec describe_cell(cell):
    cdef lstmext_cell_spec described
    described.hidden = cell.hidden_size
    described.output = cell.output_size
    described.input_weights = data_of(cell.input_weights)
    described.recurrent_weights = data_of(cell.recurrent_weights)
    described.bias = data_of(cell.bias)
    described.peepholes = data_of(cell.peepholes)
    described.norm_weights = data_of(cell.norm_weights)
    described.projection = data_of(cell.projection)
    described.projection_bias = data_of(cell.projection_bias)
    described.backward = cell.backward
    described.options.coupling = COUPLINGS[cell.derived_gate]
    described.options.gate = describe_activation(cell.gate_activation)
    described.options.candidate = describe_activation(cell.candidate_activation)
    described.options.output = describe_activation(cell.output_activation)
    described.options.gate_clip = cell.gate_clip or INFINITY
    described.options.cell_clip = cell.cell_clip or INFINITY
    described.options.projection_clip = cell.projection_clip or INFINITY
    return described


cdef add_stage(lstmext_model *model, stage):
    cdef lstmext_cell_spec cells[2]
    cdef lstmext_status status = LSTMEXT_OK
    if isinstance(stage, specs.Recurrent):
        for index, cell in enumerate(stage.cells):
            cells[index] = describe_cell(cell)
        status = lstmext_add_recurrent(model, cells, len(stage.cells), MERGES[stage.merge], stage.reverse_output)
    elif isinstance(stage, specs.Embedding):
        status = lstmext_add_embedding(model, data_of(stage.table), len(stage.table))
    elif isinstance(stage, specs.Dense):
        status = lstmext_add_dense(model, data_of(stage.weights), data_of(stage.bias), len(stage.weights))
    elif isinstance(stage, specs.Activation):
        lstmext_add_activation(model, describe_activation(stage))
    else:
        lstmext_add_pooling(model, LSTMEXT_KEEP_LAST if stage.keep == "last" else LSTMEXT_KEEP_FINAL)
    if status != LSTMEXT_OK:
        raise MemoryError("there is not enough memory for the packed weights")


cdef lstmext_blas describe_blas(routines):
    cdef const char *signature = PyCapsule_GetName(routines.gemm)
    cdef lstmext_blas blas
    blas.gemm = <gemm_function> PyCapsule_GetPointer(routines.gemm, signature)
    blas.gemv = <gemm_function> PyCapsule_GetPointer(routines.gemv, PyCapsule_GetName(routines.gemv))
    blas.wide_integers = not signature.startswith(b"void (char *, char *, int *")
    blas.thread_count = <count_function> <size_t> routines.thread_count
    return blas
