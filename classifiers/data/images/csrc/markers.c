/* The tables and the layout of a baseline JPEG, whose header libjpeg-turbo has accepted. */
#include "baseline.h"

#ifdef AVX2
typedef struct {
    const uint8_t *frame, *quantisation[4], *huffman[2][2];
} Definitions;

static int note_quantisation(Definitions *found, const uint8_t *at, const uint8_t *end) {
    for (; end - at >= 65 && *at < 4; at += 65) found->quantisation[*at] = at + 1;
    return at == end;
}

static int note_huffman(Definitions *found, const uint8_t *at, const uint8_t *end) {
    while (end - at >= 17 && !(*at & 0xEE)) {
        int count = 0;
        for (int length = 1; length <= 16; length++) count += at[length];
        if (count > 256 || end - at < 17 + count) return 0;
        found->huffman[*at >> 4][*at & 1] = at;
        at += 17 + count;
    }
    return at == end;
}

static int start_scan(const Definitions *found, const uint8_t *at, const uint8_t *end, Scan *scan) {
    int channels = scan->channels = found->frame[5], built[2][2] = {{0}};
    if (end - at != 4 + 2 * channels || at[0] != channels || memcmp(end - 3, "\0\x3F\0", 3))
        return 0;
    for (int c = 0; c < channels; c++) {
        const uint8_t *stated = found->frame + 6 + 3 * c, *chosen = at + 1 + 2 * c;
        int factors = stated[1], may_vary = channels == 3 && c == 0;
        if (chosen[0] != stated[0] || chosen[1] & 0xEE || stated[2] > 3 ||
            !found->quantisation[stated[2]] ||
            !(factors == 0x11 || (may_vary && (factors == 0x21 || factors == 0x22))))
            return 0;
        int tables[2] = {chosen[1] >> 4, chosen[1] & 1};
        for (int is_ac = 0; is_ac < 2; is_ac++) {
            const uint8_t *definition = found->huffman[is_ac][tables[is_ac]];
            if (built[is_ac][tables[is_ac]]++) continue;
            if (!definition || !build_huffman(&scan->tables[is_ac][tables[is_ac]], definition, is_ac))
                return 0;
        }
        Component *component = scan->components + c;
        component->across = factors >> 4, component->down = factors & 15;
        component->dc = &scan->tables[0][tables[0]], component->ac = &scan->tables[1][tables[1]];
        for (int k = 0; k < 64; k++) component->steps[SLOTS[k]] = found->quantisation[stated[2]][k];
    }
    scan->data = end;
    return 1;
}

int read_markers(const Picture *picture, Scan *scan) {
    Definitions found = {0};
    scan->end = picture->data + picture->size, scan->restart_interval = 0;
    for (const uint8_t *at = picture->data + 2, *end; scan->end - at >= 4 && *at == 0xFF; at = end) {
        int marker = at[1], size = (at[2] << 8 | at[3]) - 2, ok = 1;
        if (size < 0 || scan->end - at - 4 < size) return 0;
        at += 4, end = at + size;
        if (marker == 0xDA) return found.frame && start_scan(&found, at, end, scan);
        if (marker == 0xDB) ok = note_quantisation(&found, at, end);
        else if (marker == 0xC4) ok = note_huffman(&found, at, end);
        else if (marker == 0xDD && size == 2) scan->restart_interval = at[0] << 8 | at[1];
        else if (marker == 0xC0 && (size == 9 || size == 15) && size == 6 + 3 * at[5]) found.frame = at;
        else ok = (marker & 0xF0) == 0xE0 || marker == 0xFE; /* metadata */
        if (!ok) return 0;
    }
    return 0;
}
#endif
