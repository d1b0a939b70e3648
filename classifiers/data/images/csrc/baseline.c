/* A region of a baseline JPEG as RGB: which MCUs it needs, and their colours. See baseline.h. */
#include "baseline.h"

#ifdef AVX2
#include <immintrin.h>

/* libjpeg's "fancy" upsampling: 3 to 1 between the nearest samples, each way. Gives two pixels for
 * each of `count` samples. For 4:2:2, `far` is NULL. */
AVX2 static void upsample(uint8_t *restrict out, uint16_t *restrict sums, const uint8_t *near,
                          const uint8_t *far, int count) {
    uint16_t left = far ? 8 : 4, right = far ? 7 : 8;
    if (!far) far = near;
    for (int x = 0; x < count; x++) sums[x + 1] = 3 * near[x] + far[x];
    sums[0] = sums[1], sums[count + 1] = sums[count];
    for (size_t x = 0; x < (size_t)count; x++) {
        out[2 * x] = (uint16_t)(3 * sums[x + 1] + sums[x] + left) >> 4;
        out[2 * x + 1] = (uint16_t)(3 * sums[x + 1] + sums[x + 2] + right) >> 4;
    }
}

AVX2 INLINE __m256i widened(const uint8_t *bytes, int centre) {
    __m256i words = _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)bytes));
    return _mm256_sub_epi16(words, _mm256_set1_epi16(centre));
}

/* (value * weight + 32768) >> 16 */
AVX2 INLINE __m256i times(__m256i value, int weight) {
    __m256i twice = _mm256_mulhi_epi16(_mm256_add_epi16(value, value), _mm256_set1_epi16(weight));
    return _mm256_srai_epi16(_mm256_add_epi16(twice, _mm256_set1_epi16(1)), 1);
}

AVX2 INLINE __m256i green_term(__m256i pairs) {
    __m256i sum = _mm256_madd_epi16(pairs, _mm256_set1_epi32(18734 << 16 | (uint16_t)-22554));
    return _mm256_srai_epi32(_mm256_add_epi32(sum, _mm256_set1_epi32(32768)), 16);
}

/* Sixteen pixels at a time. Needs count >= 16: the last block overlaps the one before it. */
AVX2 static void to_rgb(uint8_t *out, const uint8_t *const lines[3], int count) {
#define PICK(bytes, ...) \
    _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(_mm_setr_epi8(__VA_ARGS__)))
    for (int next = 0; next < count; next += 16) {
        int x = MIN(next, count - 16);
        __m256i y = widened(lines[0] + x, 0);
        __m256i cb = widened(lines[1] + x, 128), cr = widened(lines[2] + x, 128);
        __m256i red = _mm256_add_epi16(_mm256_add_epi16(y, cr), times(cr, 26345));
        __m256i blue = _mm256_add_epi16(_mm256_add_epi16(y, cb), times(cb, -14942));
        __m256i green = _mm256_packs_epi32(green_term(_mm256_unpacklo_epi16(cb, cr)),
                                           green_term(_mm256_unpackhi_epi16(cb, cr)));
        blue = _mm256_add_epi16(blue, cb), green = _mm256_add_epi16(green, _mm256_sub_epi16(y, cr));
        __m256i rg = _mm256_packus_epi16(red, green), b = _mm256_packus_epi16(blue, blue);
        __m256i head = PICK(rg, 0, 8, -1, 1, 9, -1, 2, 10, -1, 3, 11, -1, 4, 12, -1, 5) |
                       PICK(b, -1, -1, 0, -1, -1, 1, -1, -1, 2, -1, -1, 3, -1, -1, 4, -1);
        __m256i tail = PICK(rg, 13, -1, 6, 14, -1, 7, 15, -1, 0, 0, 0, 0, 0, 0, 0, 0) |
                       PICK(b, -1, 5, -1, -1, 6, -1, -1, 7, 0, 0, 0, 0, 0, 0, 0, 0);
        _mm256_storeu2_m128i((__m128i *)(out + 3 * x + 24), (__m128i *)(out + 3 * x), head);
        _mm_storeu_si64(out + 3 * x + 16, _mm256_castsi256_si128(tail));
        _mm_storeu_si64(out + 3 * x + 40, _mm256_extracti128_si256(tail, 1));
    }
}

static int parts(int length, int part) { return (length + part - 1) / part; }

int decode_baseline(const Picture *picture, const int region[4], int reduction, uint8_t *out) {
    int count = region[2] - region[0];
    Scan scan;
    if (!has_avx2() || count < 16 || !read_markers(picture, &scan)) return 0;
    Component *luma = scan.components;
    /* Reduced, 4:2:0 colour is decoded at twice the scale instead of being upsampled. */
    int side = 8 / reduction, colour_side = luma->down == 2 && side < 8 ? 2 * side : side;
    int mcu_width = luma->across * side, mcu_height = luma->down * side;
    int widen = mcu_width > colour_side, heighten = mcu_height > colour_side;
    if (widen && side == 1) return 0; /* libjpeg does not smooth this one */
    int width = parts(picture->width, reduction), height = parts(picture->height, reduction);
    int wanted[4] = {MAX(region[0] - widen, 0) / mcu_width, MAX(region[1] - heighten, 0) / mcu_height,
                     parts(MIN(region[2] + widen, width), mcu_width),
                     parts(MIN(region[3] + 2 * heighten, height), mcu_height)};
    size_t columns = wanted[2] - wanted[0], rows = wanted[3] - wanted[1];
    size_t line = columns * mcu_width, plane = line * rows * mcu_height;

    /* Sums and two lines for upsampling, and then the planes. */
    uint8_t *memory = scratch(FOR_PLANES, 3 * line + 4 + scan.channels * plane);
    if (!memory) return 0;
    uint8_t *colours = memory + line + 4;
    for (int c = 0; c < scan.channels; c++) {
        Component *own = scan.components + c;
        own->side = c ? colour_side : side, own->stride = columns * own->across * own->side;
        own->plane = colours + 2 * line + c * plane;
    }
    if (!decode_scan(&scan, parts(width, mcu_width), parts(height, mcu_height), wanted)) return 0;

    int left = wanted[0] * mcu_width, top = wanted[1] * mcu_height;
    int samples = MIN(parts(width - left, 2), (int)line / 2), last = parts(height - top, 2) - 1;
    if (scan.channels == 1) memset(colours, 128, 2 * line);
    for (int y = region[1] - top; y < region[3] - top; y++, out += (size_t)3 * count) {
        const uint8_t *lines[3] = {luma->plane + y * line, colours, colours + line};
        for (int c = 1; c < scan.channels; c++) {
            const Component *own = scan.components + c;
            const uint8_t *near = own->plane + (y >> heighten) * own->stride, *far = NULL;
            if (heighten) far = own->plane + MIN(MAX(y / 2 + (y % 2 ? 1 : -1), 0), last) * own->stride;
            if (widen) upsample(colours + (c - 1) * line, (uint16_t *)memory, near, far, samples);
            else lines[c] = near;
        }
        for (int c = 0; c < 3; c++) lines[c] += region[0] - left;
        to_rgb(out, lines, count);
    }
    return 1;
}
#else
int decode_baseline(const Picture *picture, const int region[4], int reduction, uint8_t *out) {
    return 0;
}
#endif
