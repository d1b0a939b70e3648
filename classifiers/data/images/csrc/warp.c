/* The operations that move pixels, in place. Shears and rotations are Pillow's bilinear affine
 * transform, with `fill` outside. Two in a row are not merged into one, which would change pixels. */
#include <stdio.h>

#include "native.h"

enum { RUN = 256 }; /* pixels of a row that go through each stage together */
static const double PI = 3.14159265358979323846;

/* Four bytes a pixel, with the edges repeated once all round: two loads give four neighbours. */
INLINE void interleave(uint32_t *restrict padded, const uint8_t *restrict data, int height,
                       int width) {
    size_t plane = (size_t)height * width;
    for (int y = -1; y <= height; y++, padded += width + 2) {
        const uint8_t *row = data + (size_t)MIN(MAX(y, 0), height - 1) * width;
        for (int x = 0; x < width; x++)
            padded[x + 1] = row[x] | row[plane + x] << 8 | row[2 * plane + x] << 16;
        padded[0] = padded[1], padded[width + 1] = padded[width];
    }
}

INLINE double between(uint32_t left, uint32_t right, int channel, double share) {
    int from = left >> 8 * channel & 255, to = right >> 8 * channel & 255;
    return from + (to - from) * share;
}

INLINE int is_inside(const double m[6], int x, int y, Planes image) {
    double u = m[0] * (x + 0.5) + m[1] * (y + 0.5) + m[2];
    double v = m[3] * (x + 0.5) + m[4] * (y + 0.5) + m[5];
    return 0 <= u && u < image.width && 0 <= v && v < image.height;
}

/* `count` pixels from (x, y) on, which all come from inside the picture. */
INLINE void sample(Planes image, const uint32_t *padded, const double m[6], int x, int y,
                   int count) {
    double dx[RUN], dy[RUN];
    int columns[RUN], rows[RUN];
    uint32_t upper[2 * RUN], lower[2 * RUN];
    size_t stride = image.width + 2;
    for (int i = 0; i < count; i++) {
        double u = m[0] * (x + i + 0.5) + m[1] * (y + 0.5) + m[2] - 0.5;
        double v = m[3] * (x + i + 0.5) + m[4] * (y + 0.5) + m[5] - 0.5;
        double column = floor(u), row = floor(v);
        dx[i] = u - column, dy[i] = v - row;
        columns[i] = (int)column + 1, rows[i] = (int)row + 1;
    }
    for (int i = 0; i < count; i++) {
        const uint32_t *corner = padded + rows[i] * stride + columns[i];
        memcpy(upper + 2 * i, corner, 8);
        memcpy(lower + 2 * i, corner + stride, 8);
    }
    uint32_t mixed[RUN];
    for (int i = 0; i < count; i++) {
        uint32_t pixel = 0;
        for (int c = 0; c < 3; c++) {
            double above = between(upper[2 * i], upper[2 * i + 1], c, dx[i]);
            double below = between(lower[2 * i], lower[2 * i + 1], c, dx[i]);
            pixel |= (int)(above + (below - above) * dy[i]) << 8 * c;
        }
        mixed[i] = pixel;
    }
    for (int c = 0; c < 3; c++) {
        uint8_t *out = image.data + c * area(image) + (size_t)y * image.width + x;
        for (int i = 0; i < count; i++) out[i] = mixed[i] >> 8 * c;
    }
}

INLINE void transform(Planes image, uint32_t *padded, const double m[6], const uint8_t *fill) {
    interleave(padded, image.data, image.height, image.width);
    for (int c = 0; c < 3; c++) memset(image.data + c * area(image), fill[c], area(image));
    for (int y = 0; y < image.height; y++) {
        /* Each coordinate only rises or only falls along a row, so the inside is one stretch. */
        int from = 0, to = image.width;
        while (from < to && !is_inside(m, from, y, image)) from++;
        while (from < to && !is_inside(m, to - 1, y, image)) to--;
        for (; from < to; from += RUN) sample(image, padded, m, from, y, MIN(to - from, RUN));
    }
}
VECTORISED(transform, (Planes image, uint32_t *padded, const double m[6], const uint8_t *fill),
           (image, padded, m, fill))

/* Python's round(value, 15), for a value from -1 to 1. */
static double rounded(double value) {
    char text[32];
    snprintf(text, sizeof text, "%.15f", value);
    return strtod(text, NULL);
}

int warp(Planes image, int operation, double amount, const uint8_t fill[3], int simd) {
    double m[6] = {1, 0, 0, 0, 1, 0}; /* from a place in the result to its place in the image */
    if (!amount) return 1;
    if (operation == ROTATE) { /* as Image.rotate makes it */
        double degrees = fmod(amount, 360), x = image.width / 2.0, y = image.height / 2.0;
        double angle = -((degrees < 0 ? degrees + 360 : degrees) * (PI / 180));
        m[0] = m[4] = rounded(cos(angle)), m[1] = rounded(sin(angle)), m[3] = -m[1];
        m[2] = m[0] * -x + m[1] * -y + x, m[5] = m[3] * -x + m[4] * -y + y;
    } else if (operation == TRANSLATE_X || operation == TRANSLATE_Y) {
        m[operation == TRANSLATE_X ? 2 : 5] = -amount;
    } else { /* as torchvision does, by way of degrees */
        double angle = atan(amount) * (180 / PI) * (PI / 180);
        if (operation == SHEAR_X) m[1] = tan(angle);
        else m[3] = sin(angle) / cos(angle);
    }
    uint32_t *padded = scratch(FOR_COPY, (size_t)4 * (image.height + 2) * (image.width + 2));
    if (padded) FASTEST(transform, simd)(image, padded, m, fill);
    return padded != NULL;
}

/* Moves `count` bytes on by `by`, or back, and fills the gap with zeros. */
static void slide(uint8_t *data, size_t count, ptrdiff_t by) {
    size_t gap = by < 0 ? -by : by;
    memmove(data + (by > 0 ? gap : 0), data + (by < 0 ? gap : 0), count - gap);
    memset(data + (by > 0 ? 0 : count - gap), 0, gap);
}

/* By whole pixels, rounded towards zero. */
void translate(Planes image, double right, double down) {
    ptrdiff_t columns = fmax(fmin(right, image.width), -image.width);
    ptrdiff_t rows = fmax(fmin(down, image.height), -image.height);
    for (size_t y = 0; columns && y < (size_t)3 * image.height; y++)
        slide(image.data + y * image.width, image.width, columns);
    for (int c = 0; rows && c < 3; c++)
        slide(image.data + c * area(image), area(image), rows * image.width);
}

void flip_vertical(Planes image) {
    size_t width = image.width;
    for (int c = 0; c < 3; c++)
        for (int y = 0; y < image.height / 2; y++) {
            uint8_t *upper = image.data + c * area(image) + y * width;
            uint8_t *lower = upper + (image.height - 1 - 2 * y) * width;
            for (size_t x = 0; x < width; x++) {
                uint8_t kept = upper[x];
                upper[x] = lower[x], lower[x] = kept;
            }
        }
}

static int reflect(int at, int length) { return at < length ? abs(at) : 2 * (length - 1) - at; }

/* Mirrors the edges into the gap. The distances must be less than the sides. */
int shift(Planes image, int right, int down) {
    int width = image.width, from = MAX(right, 0), to = width + MIN(right, 0);
    uint8_t *copy = scratch(FOR_COPY, area(image)), *out = image.data;
    if (!copy) return 0;
    for (int c = 0; c < 3; c++) {
        memcpy(copy, out, area(image));
        for (int y = 0; y < image.height; y++, out += width) {
            const uint8_t *row = copy + (size_t)reflect(y - down, image.height) * width;
            memcpy(out + from, row + from - right, to - from);
            for (int x = 0; x < from; x++) out[x] = row[reflect(x - right, width)];
            for (int x = to; x < width; x++) out[x] = row[reflect(x - right, width)];
        }
    }
    return 1;
}
