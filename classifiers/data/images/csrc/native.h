/* What the extension's files share. Only module.c touches Python, so all else runs without the GIL.
 *
 * Each part has a twin in Python, which is the reference: the results must be the same to the bit.
 * So floating-point expressions keep their twins' order, and are built without fused multiply-add.
 * Functions that return an int give 0 for failure, unless they say otherwise. */
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC visibility push(hidden)

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* VECTORISED(name, (parameters), (arguments)) compiles the inline function `name` for any CPU and
 * again for AVX2. FASTEST(name, simd) is the one to call. */
#ifdef __x86_64__
#define AVX2 __attribute__((target("avx2,bmi,bmi2")))
#define has_avx2() (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2"))
#define VECTORISED(name, parameters, arguments)                \
    static void name##_portable parameters { name arguments; } \
    AVX2 static void name##_avx2 parameters { name arguments; }
#define FASTEST(name, simd) ((simd) && has_avx2() ? name##_avx2 : name##_portable)
#else
#define VECTORISED(name, parameters, arguments) \
    static void name##_portable parameters { name arguments; }
#define FASTEST(name, simd) ((void)(simd), name##_portable)
#endif

typedef struct { /* interleaved RGB */
    const uint8_t *data;
    int height, width;
    ptrdiff_t stride;
} Pixels;

typedef struct { /* 3 x height x width */
    uint8_t *data;
    int height, width;
} Planes;

INLINE size_t area(Planes image) { return (size_t)image.height * image.width; }

/* scratch.c: memory that is valid until this thread asks for the same use again, or trims. */
enum { FOR_FILE, FOR_COPY_OF_SCAN, FOR_PLANES, FOR_DECODING, FOR_COPY, USES };
void *scratch(int use, size_t size);
void trim_scratch(void);

/* resample.c */
int box_fits(const Pixels *src, const double box[4]);
int resample(const Pixels *src, const double box[4], Planes dst, int flip, int cubic, int simd);

/* operations.c and warp.c. The order is that of OPERATIONS in augment.py. */
enum {
    IDENTITY, SHEAR_X, SHEAR_Y, TRANSLATE_X, TRANSLATE_Y, ROTATE, BRIGHTNESS, COLOR, CONTRAST,
    SHARPNESS, POSTERIZE, SOLARIZE, AUTO_CONTRAST, EQUALIZE, FLIP_VERTICAL, INVERT, SOLARIZE_ADD,
    SHEAR_X_ON_MEAN, SHEAR_Y_ON_MEAN, TRANSLATE_X_ON_MEAN, TRANSLATE_Y_ON_MEAN, ROTATE_ON_MEAN,
    OPERATIONS
};
int operate(Planes image, int operation, double amount, int simd);
int warp(Planes image, int operation, double amount, const uint8_t fill[3], int simd);
void translate(Planes image, double right, double down);
void flip_vertical(Planes image);
int shift(Planes image, int right, int down);

/* random.c */
typedef struct {
    uint32_t state[624];
    int next;
} Random;
void random_seed(Random *rng, uint64_t seed);
double random_unit(Random *rng);
double random_uniform(Random *rng, double low, double high);
uint32_t random_below(Random *rng, uint32_t count);

/* choose.c. The fields of Settings are those of _Settings in native.py. */
enum { POLICY_OPERATIONS = FLIP_VERTICAL, BINS = 31 };
typedef struct {
    int64_t training, cubic, oversampling, pad;
    int64_t squash, resize_height, resize_width;
    int64_t attempts, shift;
    int32_t num_ops, timm; /* `timm` takes no `amounts` */
    int64_t magnitude;     /* below 0, it is drawn */
    double flip, scale[2], ratio[2], log_ratio[2], vertical_flip, rotation, color_jitter;
    double amounts[POLICY_OPERATIONS][BINS];
    int64_t is_signed[POLICY_OPERATIONS];
    int64_t allowance, bytes_per_pixel, max_pixels;
    void *turbo[8], *deflate[3];
} Settings;

typedef struct {
    double box[4];
    int flip, cut;
} Crop;
Crop training_crop(const Settings *settings, int width, int height, Random *rng);
Crop evaluation_crop(const Settings *settings, int width, int height, Planes out);
Planes window(const Settings *settings, int width, int height, Planes out);
int augment(const Settings *settings, Planes image, Random *rng);

/* read.c. A Place is a row of Places.table in sources/source.py. */
typedef struct {
    int64_t descriptor, name_start, name_end, offset, size, checksum, inflated;
} Place;
typedef struct {
    const char *base, *names;
    size_t base_size, names_size;
} Names;
void prepare_checksums(void);
const uint8_t *read_place(const Settings *settings, const Place *place, const Names *names,
                          size_t *size);

/* picture.c */
typedef struct {
    const uint8_t *data, *raw; /* `raw` is the pixels of a PPM, and NULL for a JPEG */
    size_t size;
    int width, height, orientation, uneven;
    int64_t buffered;
} Picture;
int open_picture(const Settings *settings, const uint8_t *data, size_t size, Picture *picture);
int picture_reduction(const Picture *picture, double spare);
int picture_region(const Settings *settings, const Picture *picture, const int region[4],
                   int reduction, Pixels *pixels);

/* baseline.c and huffman.c */
void prepare_huffman(void);
int decode_baseline(const Picture *picture, const int region[4], int reduction, uint8_t *out);

/* draw.c */
int draw(const Settings *settings, const Place *place, const Names *names, uint64_t seed,
         Planes out);

#pragma GCC visibility pop
