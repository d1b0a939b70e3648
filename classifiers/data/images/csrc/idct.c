/* libjpeg's accurate inverse DCT, at full size and reduced, as two products of integer matrices. */
#include "baseline.h"

#ifdef AVX2
#include <immintrin.h>

/* Frequencies go in the pairs (0, 4), (2, 6), (1, 3) and (5, 7) both ways, to multiply and add. */
const uint8_t SLOTS[64 + END_OF_BLOCK] = {
     0,  8, 32, 16, 40,  4, 10, 36, 24, 33,  1, 41, 20, 42,  2, 12,
    34, 26, 37,  9, 48, 17, 56,  5, 43, 18, 44,  6, 14, 38, 28, 35,
    11, 52, 25, 49, 57, 21, 58,  3, 45, 22, 46, 30, 39, 13, 50, 27,
    53, 59, 19, 60,  7, 47, 15, 54, 29, 51, 61, 23, 62, 31, 55, 63,
    [64 ... 63 + END_OF_BLOCK] = 64};

/* For the first half of the outputs. The second half mirrors it, with the odd frequencies negated. */
static const int16_t WEIGHTS_8[4][8] = {{8192, 8192, 10703, 4433, 11363, 9633, 6437, 2260},
                                        {8192, -8192, 4433, -10704, 9633, -2259, -11362, -6436},
                                        {8192, -8192, -4433, 10704, 6437, -11362, 2261, 9633},
                                        {8192, 8192, -10703, -4433, 2260, -6436, 9633, -11363}};
static const int16_t WEIGHTS_4[2][8] = {{16384, 0, 15137, -6270, 20995, 7373, -4926, -4176},
                                        {16384, 0, -15137, 6270, 8697, -17799, 11893, -1730}};
static const int16_t WEIGHTS_2[8] = {16384, 0, 0, 0, 29692, -10426, 6967, -5906}; /* 32768 first */

AVX2 INLINE void pass(const __m256i in[4], __m256i out[8], int side, int bits) {
    bits += side == 8 ? 0 : side == 4 ? 1 : 2;
#pragma GCC unroll 4
    for (int i = 0; i < side / 2; i++) {
        const int16_t *weights = side == 8 ? WEIGHTS_8[i] : side == 4 ? WEIGHTS_4[i] : WEIGHTS_2;
        __m256i terms[4];
        for (int k = 0; k < 4; k++) {
            uint32_t pair = (uint16_t)weights[2 * k] | (uint32_t)(uint16_t)weights[2 * k + 1] << 16;
            terms[k] = _mm256_madd_epi16(in[k], _mm256_set1_epi32(pair));
        }
        __m256i even = _mm256_add_epi32(terms[0], _mm256_set1_epi32(1 << (bits - 1)));
        __m256i odd = _mm256_add_epi32(terms[2], terms[3]);
        even = _mm256_add_epi32(even, terms[side == 2 ? 0 : 1]);
        out[i] = _mm256_srai_epi32(_mm256_add_epi32(even, odd), bits);
        out[side - 1 - i] = _mm256_srai_epi32(_mm256_sub_epi32(even, odd), bits);
    }
    for (int i = side; i < 8; i++) out[i] = _mm256_setzero_si256();
}

AVX2 INLINE int transform(int16_t *block, const int16_t *steps, int side, uint8_t *out,
                          size_t stride) {
    __m256i pairs[4], lines[8], halves[2][2], *vectors = (__m256i *)block;
    __m256i largest = _mm256_setzero_si256();
    for (int k = 0; k < 4; k++) {
        pairs[k] = _mm256_mullo_epi16(_mm256_loadu_si256(vectors + k),
                                      _mm256_loadu_si256((const __m256i *)steps + k));
        largest = _mm256_or_si256(largest, _mm256_abs_epi16(pairs[k]));
        _mm256_storeu_si256(vectors + k, _mm256_setzero_si256());
    }
    pass(pairs, lines, side, 11);
    for (int h = 0; h < 2; h++) {
        __m256 a = _mm256_castsi256_ps(_mm256_packs_epi32(lines[4 * h], lines[4 * h + 1]));
        __m256 b = _mm256_castsi256_ps(_mm256_packs_epi32(lines[4 * h + 2], lines[4 * h + 3]));
        halves[h][0] = _mm256_castps_si256(_mm256_shuffle_ps(a, b, 0x88));
        halves[h][1] = _mm256_castps_si256(_mm256_shuffle_ps(a, b, 0xDD));
    }
    for (int k = 0; k < 2; k++) {
        pairs[k] = _mm256_permute2x128_si256(halves[0][k], halves[1][k], 0x20);
        pairs[k + 2] = _mm256_permute2x128_si256(halves[0][k], halves[1][k], 0x31);
    }
    for (int k = 0; k < 4; k++) largest = _mm256_or_si256(largest, _mm256_abs_epi16(pairs[k]));
    pass(pairs, lines, side, 18);

    /* Each line is now a column of pixels. */
    const __m256i by_rows = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    __m256i fours[2];
    for (int h = 0; h < 2; h++) {
        __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(lines[4 * h], lines[4 * h + 1]),
                                           _mm256_packs_epi32(lines[4 * h + 2], lines[4 * h + 3]));
        fours[h] = _mm256_xor_si256(_mm256_shuffle_epi8(bytes, by_rows), _mm256_set1_epi8(-128));
    }
    uint64_t rows[8]; /* 0, 1, 4, 5, 2, 3, 6 and 7 */
    _mm256_storeu_si256((__m256i *)rows, _mm256_unpacklo_epi32(fours[0], fours[1]));
    _mm256_storeu_si256((__m256i *)rows + 1, _mm256_unpackhi_epi32(fours[0], fours[1]));
    for (int y = 0; y < side; y++)
        memcpy(out + y * stride, rows + (y & 1) + (y & 2) * 2 + (y & 4) / 2, side);
    return _mm256_testz_si256(largest, _mm256_set1_epi16(-8192));
}

/* Leaves `block` zeroed. Fails for values that no picture has, where libjpeg would overflow. */
AVX2 int inverse_dct(int16_t block[64], const int16_t steps[64], int side, uint8_t *out,
                     size_t stride) {
    if (side == 8) return transform(block, steps, 8, out, stride);
    if (side == 4) return transform(block, steps, 4, out, stride);
    if (side == 2) return transform(block, steps, 2, out, stride);
    int level = (block[0] * steps[0] + 4) >> 3;
    *out = MIN(MAX(level + 128, 0), 255);
    memset(block, 0, 64 * sizeof *block);
    return abs(level) < 384;
}
#endif
