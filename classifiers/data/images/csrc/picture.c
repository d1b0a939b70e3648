/* Plain JPEGs and binary PPMs: the twin of jpeg.py and picture.py. It fails for all that is unusual,
 * and Python then either reads the image or says what is wrong with it. */
#include "native.h"

/* From turbojpeg.h. Python finds the library, and gives its functions in this order. */
enum { INIT, DESTROY, SET, GET, HEADER, SET_SCALE, SET_REGION, DECOMPRESS };
enum { INIT_DECOMPRESS = 1, STOP_ON_WARNING = 0, SUBSAMPLING = 4, WIDTH = 5, HEIGHT = 6, RGB = 0 };
enum { COLOUR_SPACE = 8, YCBCR = 1, GREY = 2 };
typedef struct {
    int numerator, denominator;
} Scale;
typedef struct {
    int x, y, w, h;
} Region;
static const int MCU_WIDTHS[] = {8, 16, 16, 8, 8, 32, 8, 32, 16};
#define TURBO(function, result, ...) ((result(*)(__VA_ARGS__))settings->turbo[function])

static uint32_t number(const uint8_t *data, int bytes, int little_endian) {
    uint32_t value = 0;
    for (int i = 0; i < bytes; i++) value = value << 8 | data[little_endian ? bytes - 1 - i : i];
    return value;
}

static int exif_orientation(const uint8_t *tiff, int64_t size) {
    if (size < 8) return 1;
    int little = !memcmp(tiff, "II", 2);
    int64_t entry = number(tiff + 4, 4, little) + (int64_t)2;
    if (entry > size) return 1;
    for (int left = number(tiff + entry - 2, 2, little); left && entry + 4 <= size; left--) {
        if (number(tiff + entry, 2, little) == 0x0112) {
            int bytes = number(tiff + entry + 2, 2, little) == 4 ? 4 : 2;
            uint32_t value = entry + 8 + bytes <= size ? number(tiff + entry + 8, bytes, little) : 1;
            return 1 <= value && value <= 8 ? value : 1;
        }
        entry += 12;
    }
    return 1;
}

static int has_end_marker(const uint8_t *data, int64_t from, int64_t size) {
    for (int64_t at = size - 2; at >= from; at--)
        if (data[at] == 0xFF && data[at + 1] == 0xD9) return 1;
    return 0;
}

static int open_jpeg(const uint8_t *data, int64_t size, Picture *picture) {
    const uint8_t *frame = NULL;
    int orientation = 0;
    for (int64_t at = 2; at < size - 12 && data[at] == 0xFF;) {
        int marker = data[at + 1];
        if (marker == 0xFF) { /* padding */
            at++;
            continue;
        }
        int64_t end = at + 2 + number(data + at + 2, 2, 0);
        if (0xC0 <= marker && marker <= 0xC2)
            frame = data + at;
        else if (marker == 0xE1 && !orientation && !memcmp(data + at + 4, "Exif", 5))
            orientation = exif_orientation(data + at + 10, MIN(end, size) - at - 10);
        else if (marker == 0xDA && frame) {
            int channels = frame[9], across = frame[11] >> 4, down = frame[11] & 15;
            int several_scans = frame[1] == 0xC2 || data[at + 4] < channels;
            picture->height = number(frame + 5, 2, 0), picture->width = number(frame + 7, 2, 0);
            picture->orientation = MAX(orientation, 1);
            picture->uneven = MAX(MAX(across, down) / MAX(MIN(across, down), 1), 1);
            picture->buffered = (int64_t)several_scans * 2 * channels * picture->width * picture->height;
            return frame[4] == 8 && (channels == 1 || channels == 3) && picture->width &&
                   picture->height && has_end_marker(data, at, size);
        }
        at = end;
    }
    return 0;
}

/* A positive number of up to nine digits, and then `after`. */
static int ppm_number(const uint8_t **at, const uint8_t *end, char after) {
    int value = 0;
    if (*at == end || **at == '0') return 0;
    for (int digits = 0; digits < 9 && *at < end && '0' <= **at && **at <= '9'; digits++)
        value = 10 * value + (*(*at)++ - '0');
    return *at < end && *(*at)++ == after ? value : 0;
}

static int open_ppm(const uint8_t *data, size_t size, Picture *picture) {
    const uint8_t *at = data + 3, *end = data + size;
    if (!(picture->width = ppm_number(&at, end, ' ')) ||
        !(picture->height = ppm_number(&at, end, '\n')) || ppm_number(&at, end, '\n') != 255)
        return 0;
    picture->raw = at;
    return end - at == (int64_t)3 * picture->width * picture->height;
}

int open_picture(const Settings *settings, const uint8_t *data, size_t size, Picture *picture) {
    *picture = (Picture){.data = data, .size = size, .orientation = 1};
    if (size < 3) return 0;
    if (!memcmp(data, "P6\n", 3))
        return open_ppm(data, size, picture) &&
               settings->bytes_per_pixel * picture->width * picture->height <= settings->allowance;
    return settings->turbo[INIT] && !memcmp(data, "\xFF\xD8", 2) && open_jpeg(data, size, picture) &&
           (int64_t)picture->width * picture->height <= settings->max_pixels;
}

int picture_reduction(const Picture *picture, double spare) {
    if (picture->raw) return 1;
    spare /= picture->uneven;
    return spare < 2 ? 1 : spare < 4 ? 2 : spare < 8 ? 4 : 8;
}

static int decode(const Settings *settings, void *handle, const Picture *picture,
                  const int region[4], int reduction, Pixels *pixels) {
    int (*get)(void *, int) = TURBO(GET, int, void *, int);
    TURBO(SET, int, void *, int, int)(handle, STOP_ON_WARNING, 1);
    if (TURBO(HEADER, int, void *, const uint8_t *, size_t)(handle, picture->data, picture->size) ||
        get(handle, WIDTH) != picture->width || get(handle, HEIGHT) != picture->height)
        return 0;
    unsigned subsampling = get(handle, SUBSAMPLING);
    if (subsampling >= sizeof MCU_WIDTHS / sizeof *MCU_WIDTHS) return 0;
    /* From the start of an MCU, and a little wider, as decode_region explains. */
    int step = MCU_WIDTHS[subsampling] / reduction, start = MAX(region[0] - 4, 0) / step * step;
    int width = MIN(region[2] + 4, (picture->width + reduction - 1) / reduction) - start;
    uint8_t *memory = scratch(FOR_DECODING, (size_t)3 * width * pixels->height);
    if (!memory) return 0;
#ifndef ONLY_LIBJPEG_TURBO /* for benchmarks/jpeg_decoder.py */
    int space = get(handle, COLOUR_SPACE);
    if ((space == YCBCR || space == GREY) && decode_baseline(picture, region, reduction, memory)) {
        pixels->data = memory, pixels->stride = 3 * pixels->width;
        return 1;
    }
#endif
    pixels->data = memory + 3 * (region[0] - start), pixels->stride = 3 * width;
    Region wanted = {start, region[1], width, pixels->height};
    return !TURBO(SET_SCALE, int, void *, Scale)(handle, (Scale){1, reduction}) &&
           !TURBO(SET_REGION, int, void *, Region)(handle, wanted) &&
           !TURBO(DECOMPRESS, int, void *, const uint8_t *, size_t, uint8_t *, int, int)(
               handle, picture->data, picture->size, memory, 3 * width, RGB);
}

/* `region` is left, top, right and bottom, inside the picture as shrunk by `reduction`. */
int picture_region(const Settings *settings, const Picture *picture, const int region[4],
                   int reduction, Pixels *pixels) {
    pixels->width = region[2] - region[0], pixels->height = region[3] - region[1];
    if (pixels->width <= 0 || pixels->height <= 0) return 0;
    if (picture->raw) {
        pixels->stride = (ptrdiff_t)3 * picture->width;
        pixels->data = picture->raw + region[1] * pixels->stride + 3 * region[0];
        return 1;
    }
    int64_t decoded = settings->bytes_per_pixel * pixels->width * pixels->height;
    if ((int64_t)picture->size + picture->buffered + decoded > settings->allowance) return 0;
    void *handle = TURBO(INIT, void *, int)(INIT_DECOMPRESS);
    if (!handle) return 0;
    int ok = decode(settings, handle, picture, region, reduction, pixels);
    TURBO(DESTROY, void, void *)(handle);
    return ok;
}
