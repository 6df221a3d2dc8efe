/* Without VNNI, x86 adds the products of two int8 inputs in an int16. With weights of up to 255, that holds
 * them only if the inputs add up to at most 128 in magnitude, as nearly all do. Half of any other pair is
 * spilled: it goes on a list, whose products are added afterwards. */

typedef int8_t bytes_vec __attribute__((vector_size(VEC_BYTES)));
typedef int16_t pairs_vec __attribute__((vector_size(VEC_BYTES)));

/* Spills a row that has been rounded to `count` words of int8. Returns the number of spills. */
INLINE size_t spill_large_pairs(real *row, size_t count) {
    real *integers = row + LSTMEXT_ROW_INTEGERS;
    spill *const first = (spill *)(integers + spills_start(count)), *next = first;
    vec_bits total = {0};
    for (size_t at = 0; at < count; at += LANES) {
        const ints x = ints_load(integers + at) & ((ints)vec_lane_numbers() < (int32_t)(count - at));
        const pairs_vec pairs = (pairs_vec)ints_bytewise(ints_each(0x01010101), x);
        const bytes_vec halves = ((bytes_vec)x >> 1) & (bytes_vec)((pairs > 128) | (pairs < -128));
        vec_store(integers + at, (vec)((bytes_vec)x - halves));
        total += (vec_bits)ints_pairwise((ints)pairs, ints_each(0x00010001));
        UNROLL (lane, LANES) {
            *next = (spill){((ints)halves)[lane], (uint32_t)((at + lane) * PANEL)};
            next += ((ints)halves)[lane] != 0;
        }
    }
    ((any_word *)row)[LSTMEXT_ROW_FIRST_SUM] = (int32_t)(0 - 128 * total_of_lanes(total));
    ((any_word *)row)[LSTMEXT_ROW_SPILLS] = (int32_t)(next - first);
    return (size_t)(next - first);
}
