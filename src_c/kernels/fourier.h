/* The Fourier transform of real frames, one in each lane, so that no frame's bits depend on another.
 *
 * A frame's even and odd samples are the two parts of half as many complex points. Those go through
 * Stockham's FFT, whose rounds move between two buffers, and the two halves' spectra are then parted. */

typedef struct {
    vec re, im;
} complex_vec;

enum { LARGEST_RADIX = 7 }; /* as in lstmext/ir/fourier.py */

INLINE complex_vec plus(complex_vec a, complex_vec b) { return (complex_vec){a.re + b.re, a.im + b.im}; }

INLINE complex_vec minus(complex_vec a, complex_vec b) { return (complex_vec){a.re - b.re, a.im - b.im}; }

/* Returns a times e^(-2 pi i n / size). */
INLINE complex_vec turned(complex_vec a, const real *roots, size_t n) {
    const vec cosine = vec_splat(roots[2 * n]), sine = vec_splat(roots[2 * n + 1]);
    return (complex_vec){vec_fma(a.im, sine, a.re * cosine), vec_fma(-a.re, sine, a.im * cosine)};
}

/* Sets `out` to the transform of `radix` points, which lie `apart`. */
INLINE void butterfly(complex_vec *out, const complex_vec *in, size_t apart, const real *roots, size_t size,
                      const size_t radix) {
    if (radix == 2) {
        out[0] = plus(in[0], in[apart]);
        out[1] = minus(in[0], in[apart]);
    } else if (radix == 4) {
        const complex_vec a = plus(in[0], in[2 * apart]), b = minus(in[0], in[2 * apart]);
        const complex_vec c = plus(in[apart], in[3 * apart]), d = minus(in[apart], in[3 * apart]);
        out[0] = plus(a, c);
        out[1] = (complex_vec){b.re + d.im, b.im - d.re};
        out[2] = minus(a, c);
        out[3] = (complex_vec){b.re - d.im, b.im + d.re};
    } else {
        for (size_t k = 0; k < radix; k++) {
            out[k] = in[0];
            for (size_t n = 1; n < radix; n++)
                out[k] = plus(out[k], turned(in[n * apart], roots, k * n % radix * (size / radix)));
        }
    }
}

/* `done` is the product of the earlier rounds' radices. */
INLINE void take_round(complex_vec *to, const complex_vec *from, const real *roots, size_t size, size_t done,
                       const size_t radix) {
    const size_t apart = size / 2 / radix;
    for (size_t first = 0; first < apart; first += done)
        for (size_t at = 0; at < done; at++) {
            complex_vec points[LARGEST_RADIX];
            butterfly(points, from + first + at, apart, roots, size, radix);
            UNROLL (k, LARGEST_RADIX)
                if (k < radix)
                    to[radix * first + k * done + at] =
                        k && first ? turned(points[k], roots, 2 * first * k) : points[k];
        }
}

/* Sets `out` to the cosines' sums and then the sines', from the points' transform z. */
static void part_spectra(vec *out, const complex_vec *z, const lstmext_transform *job) {
    const size_t half = job->fourier.size / 2;
    vec *sines = out + (job->fourier.cosines ? half + 1 : 0);
    const real sign = (real)job->fourier.sines;
    for (size_t k = 0; 2 * k <= half; k++) {
        const complex_vec a = z[k], b = z[k ? half - k : 0], even = {a.re + b.re, a.im - b.im};
        const complex_vec odd = turned((complex_vec){a.im + b.im, b.re - a.re}, job->roots, k);
        if (job->fourier.cosines) {
            out[k] = even.re + odd.re;
            out[half - k] = even.re - odd.re;
        }
        if (job->fourier.sines) {
            sines[k] = (even.im + odd.im) * -sign;
            sines[half - k] = (even.im - odd.im) * sign;
        }
    }
}

static void KERNEL(transform)(const lstmext_transform *job, lstmext_rows in, lstmext_rows out, size_t rows,
                              void *scratch) {
    const size_t size = job->fourier.size, half = size / 2;
    const size_t outputs = (job->fourier.cosines && job->fourier.sines ? 2 : 1) * (half + 1);
    const real *roots = job->roots, *window = roots + 2 * size, *bias = job->bias;
    for (size_t row = 0; row < rows; row += LANES) {
        const size_t count = rows - row < LANES ? rows - row : LANES;
        vec *from = scratch, *to = from + size + 2 * LANES;
        spread_rows(from, 1, row_of(in, row), (ptrdiff_t)in.stride, count, job->taps);
        for (size_t n = 0; n < size; n++) from[n] = n < job->taps ? from[n] * window[n] : vec_splat(0);
        for (size_t done = 1, radix; done < half; done *= radix) {
            for (radix = half / done % 4 ? 2 : 4; half / done % radix;) radix++;
            if (radix == 4)
                take_round((complex_vec *)to, (complex_vec *)from, roots, size, done, 4);
            else if (radix == 2)
                take_round((complex_vec *)to, (complex_vec *)from, roots, size, done, 2);
            else
                take_round((complex_vec *)to, (complex_vec *)from, roots, size, done, radix);
            vec *const spare = from;
            from = to;
            to = spare;
        }
        part_spectra(to, (complex_vec *)from, job);
        for (size_t at = 0; at < outputs; at++) to[at] += bias[at];
        collect_rows(row_of(out, row), (ptrdiff_t)out.stride, to, 1, count, outputs);
    }
}
