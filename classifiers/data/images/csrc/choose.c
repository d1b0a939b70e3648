/* The choices of transforms.py and augment.py, drawn in the same order. `rint` is Python's round. */
#include "native.h"

Crop training_crop(const Settings *s, int width, int height, Random *rng) {
    int flip = random_unit(rng) < s->flip;
    if (!s->scale[1]) return (Crop){{0, 0, width, height}, flip, 1};
    for (int64_t attempt = 0; attempt < s->attempts; attempt++) {
        double size = (double)width * height * random_uniform(rng, s->scale[0], s->scale[1]);
        double aspect = exp(random_uniform(rng, s->log_ratio[0], s->log_ratio[1]));
        double w = rint(sqrt(size * aspect)), h = rint(sqrt(size / aspect));
        if (0 < w && w <= width && 0 < h && h <= height) {
            double left = floor(random_unit(rng) * (width - w + 1));
            double top = floor(random_unit(rng) * (height - h + 1));
            return (Crop){{left, top, left + w, top + h}, flip, 1};
        }
    }
    double w = fmax(1, fmin(width, rint(height * s->ratio[1])));
    double h = fmax(1, fmin(height, rint(width / s->ratio[0])));
    double left = floor((width - w) / 2), top = floor((height - h) / 2);
    return (Crop){{left, top, left + w, top + h}, flip, 1};
}

static void centre(double length, double resized, int size, double *from, double *to) {
    double start = rint((resized - size) / 2);
    *from = start * length / resized;
    *to = (start + size) * length / resized;
}

/* Without `pad`, the resized picture must cover the output. */
Crop evaluation_crop(const Settings *s, int width, int height, Planes out) {
    Crop crop = {{0, 0, width, height}, 0, 1};
    double w = s->resize_width, h = s->resize_height;
    if (s->pad || (s->squash && w <= out.width && h <= out.height)) return crop;
    if (!s->squash) {
        if (w * height >= h * width) h = floor(w * height / width);
        else w = floor(h * width / height);
    }
    centre(width, w, out.width, crop.box, crop.box + 2);
    centre(height, h, out.height, crop.box + 1, crop.box + 3);
    crop.cut = 0;
    return crop;
}

/* The size that the crop gets, at the start of the output's memory. */
Planes window(const Settings *s, int width, int height, Planes out) {
    if (!s->pad) return out;
    double factor = fmin((double)out.height / height, (double)out.width / width);
    return (Planes){out.data, fmax(rint(height * factor), 1), fmax(rint(width * factor), 1)};
}

/* One of the `num_ops` of TimmPolicy. */
static int timm_operation(const Settings *s, Planes image, Random *rng) {
    if (random_unit(rng) >= 0.5) return 1;
    double radius = sqrt(-2 * log(1 - random_unit(rng)));
    double magnitude = s->magnitude + 0.5 * radius * cos(6.283185307179586 * random_unit(rng));
    double level = fmin(fmax(magnitude / 10, 0), 1), by = random_below(rng, 2) ? -level : level;
    int inverted = level * 256;
    const struct {
        int operation;
        double amount;
    } choices[] = {
        {SHEAR_X_ON_MEAN, by * 0.3}, {SHEAR_Y_ON_MEAN, by * 0.3},
        {TRANSLATE_X_ON_MEAN, by * (0.45 * image.width)},
        {TRANSLATE_Y_ON_MEAN, by * (0.45 * image.height)}, {ROTATE_ON_MEAN, by * 30},
        {BRIGHTNESS, by * 0.9}, {COLOR, by * 0.9}, {CONTRAST, by * 0.9}, {SHARPNESS, by * 0.9},
        {POSTERIZE, 4 - (int)(level * 4)},
        {inverted ? SOLARIZE : IDENTITY, (255.5 - inverted) / 255},
        {SOLARIZE_ADD, (int)(level * 110)}, {AUTO_CONTRAST, 0}, {EQUALIZE, 0}, {INVERT, 0},
    };
    int chosen = random_below(rng, sizeof choices / sizeof *choices);
    return operate(image, choices[chosen].operation, choices[chosen].amount, 1);
}

int augment(const Settings *s, Planes image, Random *rng) {
    int ok = 1;
    if (s->shift) {
        int limit = MIN(s->shift, MIN(image.height, image.width) - 1);
        int left = random_below(rng, 2 * limit + 1), top = random_below(rng, 2 * limit + 1);
        ok &= shift(image, limit - left, limit - top);
    }
    for (int64_t n = 0; s->timm && n < s->num_ops; n++) ok &= timm_operation(s, image, rng);
    for (int64_t n = 0; !s->timm && n < s->num_ops; n++) {
        int operation = random_below(rng, POLICY_OPERATIONS);
        int bin = s->magnitude < 0 ? random_below(rng, BINS) : s->magnitude;
        double amount = s->amounts[operation][bin];
        if (s->is_signed[operation] && random_unit(rng) < 0.5) amount = -amount;
        ok &= operate(image, operation, amount, 1);
    }
    if (s->vertical_flip && random_unit(rng) < s->vertical_flip) flip_vertical(image);
    if (s->rotation) ok &= operate(image, ROTATE, random_uniform(rng, -s->rotation, s->rotation), 1);
    static const int jitters[] = {BRIGHTNESS, CONTRAST, COLOR};
    for (int n = 0; s->color_jitter && n < 3; n++) {
        double amount = fmax(-1, random_uniform(rng, -s->color_jitter, s->color_jitter));
        ok &= operate(image, jitters[n], amount, 1);
    }
    return ok;
}
