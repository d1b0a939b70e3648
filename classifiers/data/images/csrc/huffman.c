/* From a baseline JPEG's coded data to the blocks of the MCUs that are wanted. */
#include "baseline.h"

#ifdef AVX2
/* The end of the data is tested once an MCU, which has at most 6 x 64 symbols of 27 bits. */
enum { OVERRUN = 2048 };

static int16_t values[4096]; /* by a value's mask plus its bits. The lower half is negative */

void prepare_huffman(void) {
    for (int mask = 0; mask < 2048; mask = 2 * mask + 1)
        for (int bits = 0; bits <= mask; bits++)
            values[mask + bits] = 2 * bits > mask ? bits : bits - mask;
}

/* `definition` is a byte, the count of codes of each length, and their symbols. */
int build_huffman(Huffman *table, const uint8_t *definition, int is_ac) {
    int code = 0, count = 0, filled = 0;
    for (int length = 1; length <= 16; length++, code *= 2) {
        table->offsets[length] = count - code;
        for (int n = 0; n < definition[length]; n++) {
            int value = definition[17 + count], size = is_ac ? value & 15 : value;
            if (size > 11 || ++code >= 1 << length) return 0;
            int advance = size || value == 0xF0 ? (value >> 4) + 1 : END_OF_BLOCK;
            Symbol symbol = table->symbols[count++] = (Symbol){length + size, advance, (1 << size) - 1};
            for (; length <= LOOKAHEAD && filled < code << (LOOKAHEAD - length); filled++)
                table->quick[filled] = symbol;
        }
        table->limits[length] = code << (16 - length);
    }
    memset(table->quick + filled, 0, ((1 << LOOKAHEAD) - filled) * sizeof(Symbol));
    return 1;
}

typedef struct {
    uint64_t bits; /* from the top */
    unsigned count;
    const uint8_t *next;
} Reader;

INLINE void refill(Reader *reader) {
    uint64_t word;
    memcpy(&word, reader->next, 8);
    reader->bits |= __builtin_bswap64(word) >> reader->count;
    reader->next += (63 - reader->count) >> 3;
    reader->count |= 56;
}

static const Symbol *long_symbol(const Huffman *table, unsigned next) {
    for (int length = LOOKAHEAD + 1; length <= 16; length++)
        if (next < table->limits[length])
            return table->symbols + table->offsets[length] + (next >> (16 - length));
    return NULL;
}

/* NULL for no code. Two symbols can be read for each refill. */
INLINE const Symbol *read_symbol(Reader *reader, const Huffman *table, int *value) {
    uint64_t bits = reader->bits;
    const Symbol *symbol = table->quick + (bits >> (64 - LOOKAHEAD));
    if (__builtin_expect(!symbol->bits, 0) && !(symbol = long_symbol(table, bits >> 48))) return NULL;
    reader->bits = bits << symbol->bits, reader->count -= symbol->bits;
    *value = values[symbol->mask + (bits >> (-symbol->bits & 63) & symbol->mask)];
    return symbol;
}

/* With no `block`, it only moves on. */
INLINE int read_block(Reader *reader, const Component *component, unsigned *dc, int16_t *block) {
    const Huffman *table = component->ac;
    int value;
    size_t k = 0;
    refill(reader);
    if (!read_symbol(reader, component->dc, &value)) return 0;
    *dc += value;
    if (block) block[0] = *dc;
    for (;;)
        for (int turn = 0; turn < 2; turn++) {
            if (turn) refill(reader);
            const Symbol *symbol = read_symbol(reader, table, &value);
            if (!symbol) return 0;
            k += symbol->advance;
            if (block) block[SLOTS[k]] = value;
            if (k >= 63) return k == 63 || k >= END_OF_BLOCK;
        }
}

/* Copies the data up to the next marker, without the zero after each 0xFF. Returns the copy's end. */
static uint8_t *unstuff(const uint8_t **from, const uint8_t *end, uint8_t *out) {
    for (const uint8_t *found; (found = memchr(*from, 0xFF, end - *from)) && found + 1 < end;) {
        memcpy(out, *from, found + 1 - *from);
        out += found + 1 - *from, *from = found + 2;
        if (found[1]) {
            memset(out - 1, 0, 16);
            return out - 1;
        }
    }
    return NULL;
}

INLINE int read_mcu(Reader *reader, const Scan *scan, unsigned dc[3], int16_t *block, int x, int y) {
    for (int c = 0; c < scan->channels; c++) {
        const Component *own = scan->components + c;
        for (int row = y * own->down; row < (y + 1) * own->down; row++)
            for (int column = x * own->across; column < (x + 1) * own->across; column++) {
                if (!read_block(reader, own, dc + c, block)) return 0;
                if (block && !inverse_dct(block, own->steps, own->side,
                                          own->plane + (row * own->stride + column) * own->side,
                                          own->stride))
                    return 0;
            }
    }
    return 1;
}

AVX2 int decode_scan(const Scan *scan, int columns, int rows, const int wanted[4]) {
    const uint8_t *from = scan->data, *end = NULL;
    uint8_t *copy = scratch(FOR_COPY_OF_SCAN, scan->end - from + OVERRUN);
    if (!copy) return 0;
    _Alignas(32) int16_t block[65] = {0};
    unsigned dc[3];
    Reader reader = {0};
    int left = 0, restarts = 0; /* MCUs before the next marker, and markers so far */
    ptrdiff_t unread = 0;       /* bits before that marker */
    for (int y = 0; y < wanted[3]; y++)
        for (int x = 0; x < columns; x++, left--) {
            if (!left) {
                if (end && (unread >= 8 || from[-1] != 0xD0 + restarts++ % 8)) return 0;
                if (!(end = unstuff(&from, scan->end, copy))) return 0;
                left = scan->restart_interval ? scan->restart_interval : columns * rows;
                reader = (Reader){0, 0, copy}, dc[0] = dc[1] = dc[2] = 0;
            }
            int ok = y >= wanted[1] && x >= wanted[0] && x < wanted[2]
                         ? read_mcu(&reader, scan, dc, block, x - wanted[0], y - wanted[1])
                         : read_mcu(&reader, scan, dc, NULL, 0, 0);
            unread = 8 * (end - reader.next) + reader.count;
            if (!ok || unread < 0) return 0;
        }
    return wanted[3] < rows || (unread < 8 && from[-1] == 0xD9);
}
#else
void prepare_huffman(void) {}
#endif
