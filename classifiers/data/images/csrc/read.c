/* An image's bytes, from a file of its own, a shard or a zip archive. */
#define _FILE_OFFSET_BITS 64
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "native.h"

static uint32_t tables[16][256];

void prepare_checksums(void) {
    for (int byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int table = 0; table < 16; table++) {
            for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320u : 0);
            tables[table][byte] = crc;
        }
    }
}

/* zlib's CRC-32, 16 bytes at a time. Linking to zlib would need its headers at install time. */
static uint32_t checksum(const uint8_t *data, size_t size) {
    uint32_t crc = ~0u;
    for (; size >= 16; size -= 16, data += 16) {
        uint32_t next = 0;
        for (int i = 4; i < 16; i++) next ^= tables[15 - i][data[i]];
        for (int i = 0; i < 4; i++) next ^= tables[15 - i][(data[i] ^ crc >> 8 * i) & 255];
        crc = next;
    }
    while (size--) crc = crc >> 8 ^ tables[0][(crc ^ *data++) & 255];
    return ~crc;
}

static int open_named(const Place *place, const Names *names) {
    char path[4096];
    int64_t start = place->name_start, end = place->name_end;
    if (start < 0 || start >= end || (size_t)end > names->names_size) return -1;
    size_t length = end - start, base = names->names[start] == '/' ? 0 : names->base_size;
    if (base + length >= sizeof path) return -1;
    memcpy(path, names->base, base);
    memcpy(path + base, names->names + start, length);
    path[base + length] = 0;
    if (strlen(path) != base + length) return -1;
    return open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC); /* a named pipe must not hang us */
}

static uint8_t *read_bytes(int descriptor, int64_t offset, int64_t size, int64_t limit, int use) {
    uint8_t *data = 0 < size && size <= limit ? scratch(use, size) : NULL;
    return data && pread(descriptor, data, size, offset) == size ? data : NULL;
}

/* The twin of EntryReader.read in sources/archive.py. `deflate` is as in inflate.py. */
static uint8_t *read_entry(int descriptor, const Place *place, int64_t limit, void *const *deflate) {
    uint8_t header[30];
    if (place->offset < 0 || place->offset > INT64_MAX / 2 ||
        pread(descriptor, header, sizeof header, place->offset) != sizeof header ||
        memcmp(header, "PK\3\4", 4))
        return NULL;
    int64_t offset = place->offset + sizeof header + header[26] + header[28] +
                     256 * (header[27] + header[29]);
    if (!header[8] && !header[9])
        return place->size == place->inflated
                   ? read_bytes(descriptor, offset, place->size, limit, FOR_FILE)
                   : NULL;
    if (!deflate[0] || !place->inflated || place->inflated > limit) return NULL;
    const uint8_t *stored = read_bytes(descriptor, offset, place->size, limit, FOR_COPY_OF_SCAN);
    uint8_t *data = stored ? scratch(FOR_FILE, place->inflated) : NULL;
    void *decompressor = data ? ((void *(*)(void))deflate[0])() : NULL;
    if (!decompressor) return NULL;
    int failed = ((int (*)(void *, const void *, size_t, void *, size_t, size_t *))deflate[1])(
        decompressor, stored, place->size, data, place->inflated, NULL);
    ((void (*)(void *))deflate[2])(decompressor);
    return failed ? NULL : data;
}

/* NULL if they are not to be had, are more than the allowance, or have the wrong checksum. */
const uint8_t *read_place(const Settings *settings, const Place *place, const Names *names,
                          size_t *size) {
    int descriptor = place->descriptor < 0 ? open_named(place, names) : place->descriptor;
    if (descriptor < 0) return NULL;
    struct stat facts;
    int64_t wanted = place->inflated < 0 ? place->size : place->inflated;
    if (wanted < 0 && !fstat(descriptor, &facts)) wanted = facts.st_size;
    const uint8_t *data =
        place->inflated < 0
            ? read_bytes(descriptor, place->offset, wanted, settings->allowance, FOR_FILE)
            : read_entry(descriptor, place, settings->allowance, settings->deflate);
    if (place->descriptor < 0) close(descriptor);
    if (data && place->checksum >= 0 && checksum(data, wanted) != place->checksum) return NULL;
    *size = wanted;
    return data;
}
