/* Python's random.Random: the Mersenne Twister, and the ways that Python draws from it. */
#include "native.h"

enum { N = 624, M = 397 };

void random_seed(Random *rng, uint64_t seed) {
    uint32_t *state = rng->state, key[2] = {(uint32_t)seed, (uint32_t)(seed >> 32)};
    uint32_t last = state[0] = 19650218, wide = key[1] != 0;
    for (uint32_t i = 1; i < N; i++) last = state[i] = 1812433253u * (last ^ last >> 30) + i;
    uint32_t i = 1;
    last = state[0];
    for (uint32_t k = 0; k < N; k++, i = i + 1 < N ? i + 1 : 1)
        last = state[i] = (state[i] ^ (last ^ last >> 30) * 1664525u) + key[k & wide] + (k & wide);
    for (uint32_t k = 1; k < N; k++, i = i + 1 < N ? i + 1 : 1)
        last = state[i] = (state[i] ^ (last ^ last >> 30) * 1566083941u) - i;
    state[0] = 0x80000000u;
    rng->next = 0;
}

/* Twists one word at a time, since an image needs only a few of the 624. */
static uint32_t next_word(Random *rng) {
    uint32_t *state = rng->state;
    int i = rng->next;
    rng->next = (i + 1) % N;
    uint32_t y = (state[i] & 0x80000000u) | (state[rng->next] & 0x7FFFFFFFu);
    y = state[i] = state[(i + M) % N] ^ y >> 1 ^ (y & 1 ? 0x9908B0DFu : 0);
    y ^= y >> 11;
    y ^= y << 7 & 0x9D2C5680u;
    y ^= y << 15 & 0xEFC60000u;
    return y ^ y >> 18;
}

double random_unit(Random *rng) {
    uint32_t high = next_word(rng) >> 5, low = next_word(rng) >> 6;
    return (high * 67108864.0 + low) / 9007199254740992.0;
}

double random_uniform(Random *rng, double low, double high) {
    return low + (high - low) * random_unit(rng);
}

/* As `choice` and `randint` draw. Needs count > 0. */
uint32_t random_below(Random *rng, uint32_t count) {
    for (;;) {
        uint32_t drawn = next_word(rng) >> __builtin_clz(count);
        if (drawn < count) return drawn;
    }
}
