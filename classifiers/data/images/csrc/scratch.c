/* Each thread's working memory. Fresh memory for every image would cost a page fault every 4 KB. */
#include <pthread.h>

#include "native.h"

#ifdef __SANITIZE_ADDRESS__ /* exact sizes, so that the sanitizer sees every overrun */
enum { KEPT_BYTES = 0, SPARE_SHARE = 0 };
#else
enum { KEPT_BYTES = 32 << 20, SPARE_SHARE = 1 };
#endif

typedef struct {
    void *memory[USES];
    size_t size[USES];
} Scratch;

static pthread_key_t key;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static int has_key;

static void release(void *own) {
    for (int use = 0; use < USES; use++) free(((Scratch *)own)->memory[use]);
    free(own);
}

static void make_key(void) { has_key = !pthread_key_create(&key, release); }

static Scratch *own_scratch(void) {
    pthread_once(&once, make_key);
    if (!has_key) return NULL;
    Scratch *own = pthread_getspecific(key);
    if (!own && (own = calloc(1, sizeof *own)) && pthread_setspecific(key, own)) {
        free(own);
        return NULL;
    }
    return own;
}

void *scratch(int use, size_t size) {
    Scratch *own = own_scratch();
    if (!own) return NULL;
    if (size > own->size[use]) {
        size += SPARE_SHARE * size / 2;
        free(own->memory[use]);
        own->memory[use] = malloc(size);
        own->size[use] = own->memory[use] ? size : 0;
    }
    return own->memory[use];
}

void trim_scratch(void) {
    Scratch *own = own_scratch();
    for (int use = 0; own && use < USES; use++)
        if (own->size[use] > KEPT_BYTES) {
            free(own->memory[use]);
            own->memory[use] = NULL, own->size[use] = 0;
        }
}
