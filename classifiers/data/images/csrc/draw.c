/* One image, from its place on disk to its slot in the batch: the twin of Transform.draw and of
 * render.py. */
#include "native.h"

typedef struct {
    int transpose, mirror, upend;
} Turn;

/* What makes stored pixels upright, by EXIF orientation. */
static const Turn TURNS[9] = {{0},       {0, 0, 0}, {0, 1, 0}, {0, 1, 1}, {0, 0, 1},
                              {1, 0, 0}, {1, 1, 0}, {1, 1, 1}, {1, 0, 1}};

static int render_stored(const Settings *settings, const Picture *picture, Crop crop, Planes out) {
    double left = crop.box[0], top = crop.box[1], right = crop.box[2], bottom = crop.box[3];
    double step_x = (right - left) / out.width, step_y = (bottom - top) / out.height;
    int reduction = picture_reduction(picture, fmin(step_x, step_y) / settings->oversampling);
    double margin = crop.cut ? 0 : (settings->cubic ? 2 : 1) * fmax(fmax(step_x, step_y), 1);
    int region[4] = {fmax(left - margin, 0) / reduction, fmax(top - margin, 0) / reduction,
                     ceil(fmin(right + margin, picture->width) / reduction),
                     ceil(fmin(bottom + margin, picture->height) / reduction)};
    double box[4];
    for (int i = 0; i < 4; i++) box[i] = crop.box[i] / reduction - region[i % 2];
    Pixels pixels;
    return picture_region(settings, picture, region, reduction, &pixels) &&
           box_fits(&pixels, box) && resample(&pixels, box, out, crop.flip, settings->cubic, 1);
}

static int render_turned(const Settings *settings, const Picture *picture, Crop crop, Planes out,
                         int width, int height) {
    Turn turn = TURNS[picture->orientation];
    const double *box = crop.box;
    double left = turn.mirror ? width - box[2] : box[0], right = turn.mirror ? width - box[0] : box[2];
    double top = turn.upend ? height - box[3] : box[1], bottom = turn.upend ? height - box[1] : box[3];
    Crop unturned = {{left, top, right, bottom}, 0, crop.cut};
    Planes stored = {scratch(FOR_COPY, 3 * area(out)), out.height, out.width};
    if (turn.transpose) {
        unturned = (Crop){{top, left, bottom, right}, 0, crop.cut};
        stored.height = out.width, stored.width = out.height;
    }
    if (!stored.data || !render_stored(settings, picture, unturned, stored)) return 0;
    size_t across = turn.transpose ? stored.width : 1, down = turn.transpose ? 1 : stored.width;
    int mirror = turn.mirror != crop.flip;
    uint8_t *next = out.data;
    for (int c = 0; c < 3; c++)
        for (int y = 0; y < out.height; y++) {
            const uint8_t *line =
                stored.data + c * area(out) + (turn.upend ? out.height - 1 - y : y) * down;
            for (int x = 0; x < out.width; x++)
                *next++ = line[(mirror ? out.width - 1 - x : x) * across];
        }
    return 1;
}

/* Moves `part`, which lies at the start of `out`, to its middle, on black. */
static int pad(Planes part, Planes out) {
    uint8_t *copy = scratch(FOR_COPY, 3 * area(part));
    if (!copy) return 0;
    memcpy(copy, part.data, 3 * area(part));
    memset(out.data, 0, 3 * area(out));
    size_t top = (out.height - part.height) / 2, left = (out.width - part.width) / 2;
    for (int c = 0; c < 3; c++)
        for (int y = 0; y < part.height; y++, copy += part.width)
            memcpy(out.data + c * area(out) + (top + y) * out.width + left, copy, part.width);
    return 1;
}

int draw(const Settings *settings, const Place *place, const Names *names, uint64_t seed,
         Planes out) {
    size_t size;
    Picture picture;
    Random rng;
    const uint8_t *data = read_place(settings, place, names, &size);
    if (!data || !open_picture(settings, data, size, &picture)) return 0;
    int width = picture.orientation > 4 ? picture.height : picture.width;
    int height = picture.orientation > 4 ? picture.width : picture.height;
    if (settings->training) random_seed(&rng, seed);
    Crop crop = settings->training ? training_crop(settings, width, height, &rng)
                                   : evaluation_crop(settings, width, height, out);
    Planes part = window(settings, width, height, out);
    int ok = picture.orientation == 1 ? render_stored(settings, &picture, crop, part)
                                      : render_turned(settings, &picture, crop, part, width, height);
    if (ok && area(part) < area(out)) ok = pad(part, out);
    return ok && (!settings->training || augment(settings, out, &rng));
}
