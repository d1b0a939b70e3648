/* Antialiased resize of a fractional box, from interleaved RGB to planar RGB, with Pillow's
 * filters. No library does this in one vectorised call: torch has no fractional box and allocates
 * for every image, Pillow is scalar, and OpenCV does not antialias.
 *
 * Each output row is first blended from the source rows into a padded line, then blended
 * sideways. The AVX2 and portable code do the same integer arithmetic, so they agree exactly. */
#include "native.h"

#ifdef AVX2
#include <immintrin.h>
#endif

enum { BITS = 14, HALF = 1 << (BITS - 1) };

/* Output i is the sum over k < 2 * pairs of weights[i][k] * input[first[i] + k]. */
typedef struct {
    int pairs;
    int *first;
    int16_t *weights;
} Filter;

static double kernel(double x, int cubic) {
    x = fabs(x);
    if (!cubic) return x < 1 ? 1 - x : 0;
    if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
}

static int make_filter(Filter *f, int in, double from, double to, int out, int cubic, int flip) {
    double step = (to - from) / out, stretch = fmax(step, 1), reach = stretch * (cubic ? 2 : 1);
    double shrink = 1 / stretch;
    f->pairs = ((int)fmin(ceil(2 * reach), in) + 1) / 2;
    f->first = malloc(out * sizeof(int));
    f->weights = calloc((size_t)out * f->pairs, 2 * sizeof(int16_t));
    if (!f->first || !f->weights) return 0;
    for (int i = 0; i < out; i++) {
        double centre = from + (i + 0.5) * step, total = 0, running = 0;
        int slot = flip ? out - 1 - i : i, given = 0;
        int first = (int)(centre - reach + 0.5), end = (int)(centre + reach + 0.5);
        if (first < 0) first = 0;
        if (first > in - 1) first = in - 1;
        if (end > in) end = in;
        if (end > first + 2 * f->pairs) end = first + 2 * f->pairs;
        for (int k = first; k < end; k++) total += kernel((k + 0.5 - centre) * shrink, cubic);
        /* Rounding the running sum makes the weights add up to exactly one. */
        for (int k = first; k < end; k++) {
            running += kernel((k + 0.5 - centre) * shrink, cubic);
            int due = (int)(running / total * (1 << BITS) + 0.5);
            f->weights[(size_t)slot * 2 * f->pairs + k - first] = (int16_t)(due - given);
            given = due;
        }
        f->first[slot] = first;
    }
    return 1;
}

static inline uint8_t to_byte(int sum) {
    sum >>= BITS;
    return sum < 0 ? 0 : sum > 255 ? 255 : sum;
}

static void blend_rows(uint8_t *line, int count, const uint8_t **rows, const int16_t *weights,
                       int pairs) {
    for (int from = 0; from < count; from += 256) { /* in a form that compilers vectorise */
        int sums[256], n = count - from < 256 ? count - from : 256;
        for (int i = 0; i < n; i++) sums[i] = HALF;
        for (int k = 0; k < 2 * pairs; k++)
            for (int i = 0; i < n; i++) sums[i] += weights[k] * rows[k][from + i];
        for (int i = 0; i < n; i++) line[from + i] = to_byte(sums[i]);
    }
}

static void blend_columns(uint8_t *out, size_t plane, int from, int width, const uint8_t *line,
                          const Filter *f) {
    for (int x = from; x < width; x++) {
        const int16_t *weights = f->weights + (size_t)x * 2 * f->pairs;
        const uint8_t *pixel = line + 3 * f->first[x];
        int sums[3] = {HALF, HALF, HALF};
        for (int k = 0; k < 2 * f->pairs; k++)
            for (int c = 0; c < 3; c++) sums[c] += weights[k] * pixel[3 * k + c];
        for (int c = 0; c < 3; c++) out[c * plane + x] = to_byte(sums[c]);
    }
}

#ifdef AVX2
AVX2 static inline __m256i to_bytes(const __m256i s[4]) {
    return _mm256_packus_epi16(
        _mm256_packs_epi32(_mm256_srai_epi32(s[0], BITS), _mm256_srai_epi32(s[1], BITS)),
        _mm256_packs_epi32(_mm256_srai_epi32(s[2], BITS), _mm256_srai_epi32(s[3], BITS)));
}

/* Needs count >= 32: the last block overlaps the one before it. */
AVX2 INLINE void blend_blocks(uint8_t *restrict line, int count, const uint8_t **restrict rows,
                              const int16_t *restrict weights, int pairs) {
    const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(HALF);
    for (int next = 0; next < count; next += 32) {
        int i = next + 32 <= count ? next : count - 32;
        __m256i sums[4] = {half, half, half, half};
        for (int k = 0; k < 2 * pairs; k += 2) {
            __m256i a = _mm256_loadu_si256((const __m256i *)(rows[k] + i));
            __m256i b = _mm256_loadu_si256((const __m256i *)(rows[k + 1] + i));
            __m256i pair = _mm256_broadcastd_epi32(_mm_loadu_si32(weights + k));
            __m256i low = _mm256_unpacklo_epi8(a, b), high = _mm256_unpackhi_epi8(a, b);
            __m256i parts[4] = {_mm256_unpacklo_epi8(low, zero), _mm256_unpackhi_epi8(low, zero),
                                _mm256_unpacklo_epi8(high, zero), _mm256_unpackhi_epi8(high, zero)};
            for (int j = 0; j < 4; j++)
                sums[j] = _mm256_add_epi32(sums[j], _mm256_madd_epi16(parts[j], pair));
        }
        _mm256_storeu_si256((__m256i *)(line + i), to_bytes(sums));
    }
}

/* The weights in the order that blend_eights reads them, each pair four times. */
AVX2 static __m256i *spread_weights(const Filter *f, int width) {
    void *memory;
    if (posix_memalign(&memory, 32, (size_t)width * f->pairs * 16)) return NULL;
    __m128i *next = memory;
    for (int x = 0; x + 8 <= width; x += 8)
        for (int k = 0; k < f->pairs; k++)
            for (int j = 0; j < 8; j++) {
                size_t pixel = x + j / 2 + 4 * (j % 2);
                *next++ = _mm_broadcastd_epi32(_mm_loadu_si32(f->weights + 2 * (pixel * f->pairs + k)));
            }
    return memory;
}

/* Eight pixels at a time, x + j in the low lane and x + j + 4 in the high. A load holds two pairs.
 * Returns the count. */
AVX2 INLINE int blend_eights(uint8_t *out, size_t plane, int width, const uint8_t *const *starts,
                             const __m256i *spread, int pairs) {
    const __m256i half = _mm256_set1_epi32(HALF), lanes = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    const __m256i pair_up[2] = {
        _mm256_broadcastsi128_si256(
            _mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1)),
        _mm256_broadcastsi128_si256(
            _mm_setr_epi8(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1))};
    const __m256i planar = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    int x = 0;
    for (; x + 8 <= width; x += 8, spread += 4 * pairs) {
        __m256i sums[4] = {half, half, half, half};
        for (int k = 0; k < pairs; k += 2)
            for (int j = 0; j < 4; j++) {
                __m256i pixels = _mm256_loadu2_m128i((const __m128i *)(starts[x + j + 4] + 6 * k),
                                                     (const __m128i *)(starts[x + j] + 6 * k));
                for (int n = 0; n < 2 && k + n < pairs; n++) {
                    __m256i terms = _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, pair_up[n]),
                                                      spread[4 * (k + n) + j]);
                    sums[j] = _mm256_add_epi32(sums[j], terms);
                }
            }
        __m256i rgb = _mm256_permutevar8x32_epi32(_mm256_shuffle_epi8(to_bytes(sums), planar), lanes);
        __m128i red_green = _mm256_castsi256_si128(rgb);
        _mm_storeu_si64(out + x, red_green);
        _mm_storeu_si64(out + plane + x, _mm_srli_si128(red_green, 8));
        _mm_storeu_si64(out + 2 * plane + x, _mm256_extracti128_si256(rgb, 1));
    }
    return x;
}

/* The usual numbers of pairs get loops of their own, which the compiler unrolls. */
AVX2 static int blend_columns_avx2(uint8_t *out, size_t plane, int width,
                                   const uint8_t *const *starts, const __m256i *spread, int pairs) {
    switch (pairs) {
    case 1: return blend_eights(out, plane, width, starts, spread, 1);
    case 2: return blend_eights(out, plane, width, starts, spread, 2);
    case 3: return blend_eights(out, plane, width, starts, spread, 3);
    case 4: return blend_eights(out, plane, width, starts, spread, 4);
    default: return blend_eights(out, plane, width, starts, spread, pairs);
    }
}

AVX2 static void blend_rows_avx2(uint8_t *line, int count, const uint8_t **rows,
                                 const int16_t *weights, int pairs) {
    while (pairs > 1 && !weights[2 * pairs - 1] && !weights[2 * pairs - 2]) pairs--;
    switch (pairs) {
    case 1: blend_blocks(line, count, rows, weights, 1); break;
    case 2: blend_blocks(line, count, rows, weights, 2); break;
    default: blend_blocks(line, count, rows, weights, pairs);
    }
}
#endif

int box_fits(const Pixels *src, const double box[4]) {
    return 0 <= box[0] && box[0] < box[2] && box[2] <= src->width && 0 <= box[1] &&
           box[1] < box[3] && box[3] <= src->height;
}

int resample(const Pixels *src, const double box[4], Planes dst, int flip, int cubic, int simd) {
    int in_height = src->height, in_width = src->width;
    int height = dst.height, width = dst.width, ok = 0;
    size_t plane = (size_t)height * width;
    Filter across = {0}, down = {0};
    uint8_t *line = NULL;
    const uint8_t **rows = NULL, **starts = NULL;
    void *spread = NULL;
    if (!make_filter(&across, in_width, box[0], box[2], width, cubic, flip)) goto done;
    if (!make_filter(&down, in_height, box[1], box[3], height, cubic, 0)) goto done;
    /* Taps of zero weight, and 16-byte loads, reach past the last pixel. */
    line = calloc(3 * ((size_t)in_width + 2 * across.pairs) + 16, 1);
    rows = malloc(2 * down.pairs * sizeof *rows);
    starts = malloc(width * sizeof *starts);
    if (!line || !rows || !starts) goto done;
    for (int x = 0; x < width; x++) starts[x] = line + 3 * across.first[x];
#ifdef AVX2
    simd = simd && in_width >= 11 && has_avx2();
    if (simd && !(spread = spread_weights(&across, width))) goto done;
#endif
    for (int y = 0; y < height; y++) {
        const int16_t *weights = down.weights + (size_t)y * 2 * down.pairs;
        uint8_t *out = dst.data + (size_t)y * width;
        int written = 0;
        for (int k = 0; k < 2 * down.pairs; k++) {
            int row = down.first[y] + k < in_height ? down.first[y] + k : in_height - 1;
            rows[k] = src->data + row * src->stride;
        }
#ifdef AVX2
        if (simd) {
            blend_rows_avx2(line, 3 * in_width, rows, weights, down.pairs);
            written = blend_columns_avx2(out, plane, width, starts, spread, across.pairs);
        } else
#endif
            blend_rows(line, 3 * in_width, rows, weights, down.pairs);
        blend_columns(out, plane, written, width, line, &across);
    }
    ok = 1;
done:
    free(across.first), free(across.weights), free(down.first), free(down.weights);
    free(line), free(rows), free(starts), free(spread);
    return ok;
}
