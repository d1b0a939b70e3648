/* The operations on tones and colours, in place, with Pillow's arithmetic.
 *
 * Most are computed and not looked up, since a vectorised pass takes less time than a table's. */
#include "native.h"

/* Image.blend */
INLINE uint8_t blend(int from, int to, float factor) {
    int value = (int)(from + factor * (to - from));
    return MIN(MAX(value, 0), 255);
}

INLINE int grey(int red, int green, int blue) {
    return (red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16;
}

INLINE void blend_with_level(uint8_t *data, size_t count, int level, float factor) {
    for (size_t i = 0; i < count; i++) data[i] = blend(level, data[i], factor);
}

INLINE int mean_grey(const uint8_t *data, size_t plane) {
    uint64_t total = 0;
    for (size_t from = 0; from < plane; from += 1 << 16) {
        uint32_t sum = 0;
        for (size_t i = from, end = MIN(plane, from + (1 << 16)); i < end; i++)
            sum += grey(data[i], data[plane + i], data[2 * plane + i]);
        total += sum;
    }
    return (int)((double)total / plane + 0.5);
}

INLINE void saturate(uint8_t *restrict red, uint8_t *restrict green, uint8_t *restrict blue,
                     size_t count, float factor) {
    for (size_t i = 0; i < count; i++) {
        int level = grey(red[i], green[i], blue[i]);
        red[i] = blend(level, red[i], factor);
        green[i] = blend(level, green[i], factor);
        blue[i] = blend(level, blue[i], factor);
    }
}

/* Against ImageFilter.SMOOTH, which leaves the border as it is. */
INLINE void sharpen(uint8_t *restrict out, const uint8_t *restrict in, int height, int width,
                    float factor) {
    for (size_t i = width + 1, end = (size_t)(height - 1) * width - 1; i < end; i++) {
        const uint8_t *above = in + i - width, *at = in + i, *below = in + i + width;
        uint16_t sum = above[-1] + above[0] + above[1] + at[-1] + 5 * at[0] + at[1] + below[-1] +
                       below[0] + below[1] + 6;
        out[i] = blend((uint16_t)(sum / 13), in[i], factor);
    }
    for (size_t row = width; row < (size_t)height * width; row += width)
        out[row - 1] = in[row - 1], out[row] = in[row];
}

static void look_up(uint8_t *restrict data, size_t count, const uint8_t *restrict table) {
#pragma GCC unroll 8
    for (size_t i = 0; i < count; i++) data[i] = table[data[i]];
}

INLINE void stretch(uint8_t *data, size_t count) {
    uint8_t low = 255, high = 0, table[256];
    for (size_t i = 0; i < count; i++) low = MIN(low, data[i]), high = MAX(high, data[i]);
    if (high <= low || high - low == 255) return;
    double scale = 255.0 / (high - low), offset = -low * scale;
    for (int level = 0; level < 256; level++) {
        int value = (int)(level * scale + offset);
        table[level] = MIN(MAX(value, 0), 255);
    }
    look_up(data, count, table);
}

static void equalize(uint8_t *data, size_t count) {
    size_t parts[4][256] = {{0}}, *counts = parts[0], i = 0; /* equal neighbours need not wait */
    for (; i + 4 <= count; i += 4)
        for (int k = 0; k < 4; k++) parts[k][data[i + k]]++;
    for (; i < count; i++) counts[data[i]]++;
    int highest = 0;
    for (int level = 0; level < 256; level++)
        if ((counts[level] += parts[1][level] + parts[2][level] + parts[3][level])) highest = level;
    size_t step = (count - counts[highest]) / 255, below = step / 2;
    if (!step) return;
    uint8_t table[256];
    for (int level = 0; level < 256; below += counts[level++]) table[level] = MIN(below / step, 255);
    look_up(data, count, table);
}

INLINE void adjust(Planes image, int operation, double amount, uint8_t *spare) {
    uint8_t *data = image.data;
    size_t plane = area(image), count = 3 * plane;
    float factor = fmax(fmin(1.0 + amount, 1e6), -1e6); /* so that `blend` stays within an int */
    switch (operation) {
    case BRIGHTNESS: blend_with_level(data, count, 0, factor); break;
    case CONTRAST: blend_with_level(data, count, mean_grey(data, plane), factor); break;
    case COLOR: saturate(data, data + plane, data + 2 * plane, plane, factor); break;
    case SHARPNESS:
        for (int c = 0; c < 3; c++)
            sharpen(data + c * plane, memcpy(spare, data + c * plane, plane), image.height,
                    image.width, factor);
        break;
    case POSTERIZE: {
        uint8_t mask = 0xFF00 >> (int)fmax(fmin(amount, 8), 0);
        for (size_t i = 0; i < count; i++) data[i] &= mask;
        break;
    }
    case SOLARIZE: {
        if (255.0 * amount > 255) break;
        uint8_t threshold = ceil(fmax(255.0 * amount, 0));
        for (size_t i = 0; i < count; i++) data[i] = data[i] < threshold ? data[i] : 255 - data[i];
        break;
    }
    case INVERT:
        for (size_t i = 0; i < count; i++) data[i] = 255 - data[i];
        break;
    case SOLARIZE_ADD: {
        uint8_t add = fmax(fmin(amount, 128), 0);
        for (size_t i = 0; i < count; i++) data[i] += data[i] < 128 ? add : 0;
        break;
    }
    case AUTO_CONTRAST:
        for (int c = 0; c < 3; c++) stretch(data + c * plane, plane);
        break;
    case EQUALIZE:
        for (int c = 0; c < 3; c++) equalize(data + c * plane, plane);
        break;
    }
}
VECTORISED(adjust, (Planes image, int operation, double amount, uint8_t *spare),
           (image, operation, amount, spare))

int operate(Planes image, int operation, double amount, int simd) {
    static const uint8_t black[3] = {0}, mean[3] = {124, 116, 104};
    uint8_t *spare = NULL;
    if (!isfinite(amount)) return 0;
    if (operation >= SHEAR_X_ON_MEAN)
        return warp(image, operation - SHEAR_X_ON_MEAN + SHEAR_X, amount, mean, simd);
    switch (operation) {
    case SHEAR_X:
    case SHEAR_Y:
    case ROTATE: return warp(image, operation, amount, black, simd);
    case TRANSLATE_X: translate(image, amount, 0); return 1;
    case TRANSLATE_Y: translate(image, 0, amount); return 1;
    case FLIP_VERTICAL: flip_vertical(image); return 1;
    case SHARPNESS:
        if (image.height < 3 || image.width < 3) return 1;
        if (!(spare = scratch(FOR_COPY, area(image)))) return 0;
    }
    FASTEST(adjust, simd)(image, operation, amount, spare);
    return 1;
}
