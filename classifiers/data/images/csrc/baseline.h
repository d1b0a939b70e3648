/* A decoder for a region of the commonest JPEGs: one Huffman scan, in grey, 4:4:4, 4:2:2 or 4:2:0.
 *
 * Most of an image's time goes to its Huffman codes, which must be read from the top down to the
 * crop's last row. This reads them without the unpredictable branches of libjpeg-turbo's loop, and
 * keeps nothing outside the crop. All else is libjpeg-turbo's arithmetic, to the bit. It needs AVX2,
 * and fails at anything irregular; libjpeg-turbo then decodes the image. */
#include "native.h"

#ifdef AVX2
#pragma GCC visibility push(hidden)

enum { LOOKAHEAD = 11, END_OF_BLOCK = 128 };

typedef struct {
    uint8_t bits;    /* of the code and its value together; 0 for no code */
    uint8_t advance; /* along the zigzag */
    uint16_t mask;   /* of the value's bits */
} Symbol;

typedef struct {
    Symbol quick[1 << LOOKAHEAD]; /* by the next bits */
    uint32_t limits[17];          /* for each length, the first 16 bits that start no such code */
    int offsets[17];              /* from a code to its place in `symbols` */
    Symbol symbols[256];
} Huffman;

typedef struct {
    int across, down; /* blocks in an MCU */
    int side;         /* of a decoded block */
    const Huffman *dc, *ac;
    int16_t steps[64]; /* of quantisation, in the order of SLOTS */
    uint8_t *plane;    /* the decoded MCUs */
    size_t stride;
} Component;

typedef struct {
    int channels, restart_interval;
    Component components[3];
    const uint8_t *data, *end; /* the coded data, and the file's end */
    Huffman tables[2][2];      /* DC and AC */
} Scan;

/* idct.c. SLOTS says where in a block the transform wants each coefficient of the zigzag. Beyond
 * the 64th, it is a 65th slot. */
extern const uint8_t SLOTS[64 + END_OF_BLOCK];
int inverse_dct(int16_t block[64], const int16_t steps[64], int side, uint8_t *out, size_t stride);

/* markers.c */
int read_markers(const Picture *picture, Scan *scan);

/* huffman.c. `wanted` is left, top, right and bottom, in MCUs of which there are `columns` x `rows`. */
int build_huffman(Huffman *table, const uint8_t *definition, int is_ac);
int decode_scan(const Scan *scan, int columns, int rows, const int wanted[4]);

#pragma GCC visibility pop
#endif
