/* A table of frequencies: what it would save, how it is made from counts, and how it is stored. */
#ifndef MILEPOST_TABLES_H
#define MILEPOST_TABLES_H

#include "bytes.h"
#include "rans.h"

INLINE uint32_t *largest(uint32_t *shares) {
    uint32_t *most = shares;
    for (size_t i = 0; i < SYMBOLS; i++) most = shares[i] > *most ? shares + i : most;
    return most;
}

/* Good to 0.001, and needs no maths library. */
INLINE float log_2(float value) {
    int32_t bits;
    memcpy(&bits, &value, 4);
    float part = (float)(bits & 0x7FFFFF) * 0x1p-23f;
    return (float)((bits >> 23) - 127) + part + part * (1 - part) * (0.42286f - 0.15639f * part);
}

/* What the counted symbols cost in all, in bits, when the counts are a sample of `1 / scale` of them. */
INLINE float cost_of(const uint32_t *counts, float scale) {
    float sums[16] = {0}, sum = 0;
    uint32_t total = 0, seen = 0;
    for (size_t first = 0; first < SYMBOLS; first += 16)
        for (size_t i = 0; i < 16; i++)
            sums[i] += (float)(int32_t)counts[first + i] * log_2((float)(int32_t)counts[first + i]);
    for (size_t i = 0; i < SYMBOLS; i++) total += counts[i], seen += counts[i] != 0;
    for (size_t i = 0; i < 16; i++) sum += sums[i];
    /* A sample looks more orderly than the whole, by about 0.72 bits for each symbol that it has. */
    return scale * ((float)total * log_2((float)total) - sum + 0.72f * (float)seen) + 8 * (float)seen;
}

/* Changes the largest shares until all add up to `total`, which is at least the number that are not 0. */
INLINE void add_up_to(uint32_t total, uint32_t *shares) {
    uint32_t used = 0;
    for (size_t i = 0; i < SYMBOLS; i++) used += shares[i];
    while (used != total) {
        uint32_t *most = largest(shares), step = *most / 16 + 1;
        uint32_t wanted = used > total + step ? *most - step : *most + total - used;
        used += wanted - *most;
        *most = wanted;
    }
}

/* Rounds the shares so that the table fits in registers, if that costs next to nothing. */
INLINE void coarsen(uint32_t *shares) {
    uint32_t fine[SYMBOLS] = {0}, grains[SYMBOLS], fine_slots = 0, common = 0;
    for (uint32_t share = 1; share <= FINE_SLOTS - fine_slots; share++)
        for (size_t i = 0; i < SYMBOLS; i++)
            if (shares[i] == share && share <= FINE_SLOTS - fine_slots) fine_slots += fine[i] = share;
    for (size_t i = 0; i < SYMBOLS; i++) {
        grains[i] = fine[i] || !shares[i] ? 0 : shares[i] < GRAIN ? 1 : (shares[i] + GRAIN / 2) / GRAIN;
        common += grains[i] != 0;
    }
    uint32_t fine_grains = (fine_slots + GRAIN - 1) / GRAIN;
    if (common > SLOTS / GRAIN - fine_grains) return;
    add_up_to(fine_grains * GRAIN, fine);
    add_up_to(SLOTS / GRAIN - fine_grains, grains);
    float exact = 0, rounded = 0;
    for (size_t i = 0; i < SYMBOLS; i++) {
        fine[i] += GRAIN * grains[i];
        exact += (float)shares[i] * (SCALE_BITS - log_2((float)shares[i]));
        rounded += (float)shares[i] * (SCALE_BITS - log_2((float)fine[i]));
    }
    if (rounded < 1.01f * exact) memcpy(shares, fine, sizeof fine);
}

/* Finds each symbol's first slot, and returns how many slots the fine shares take. */
INLINE uint32_t place(const uint32_t *shares, uint32_t *firsts) {
    uint32_t fine_slots = 0, slot = 0;
    for (size_t i = 0; i < SYMBOLS; i++) fine_slots += shares[i] % GRAIN ? shares[i] : 0;
    for (uint32_t i = 0, later = fine_slots; i < SYMBOLS; i++) {
        uint32_t *next = shares[i] % GRAIN ? &slot : &later;
        firsts[i] = *next;
        *next += shares[i];
    }
    return fine_slots;
}

/* Shares the slots among the counted symbols, fills the table, and writes its frequencies. */
INLINE uint8_t *write_table(const uint32_t *counts, uint32_t *table, uint8_t *out) {
    uint32_t shares[SYMBOLS], total = 0;
    for (size_t i = 0; i < SYMBOLS; i++) total += counts[i];
    for (size_t i = 0; i < SYMBOLS; i++) {
        shares[i] = counts[i] ? (uint32_t)(((uint64_t)counts[i] * SLOTS + total / 2) / total) : 0;
        shares[i] += counts[i] && !shares[i];
    }
    add_up_to(SLOTS, shares);
    coarsen(shares);
    place(shares, table);
    for (uint32_t i = 0, used = 0; used < SLOTS; used += shares[i++]) {
        uint32_t first = i;
        while (!shares[i]) i++;
        if (i > first) *out++ = 0, *out++ = (uint8_t)(i - first);
        if (shares[i] > 127) *out++ = (uint8_t)(128 | shares[i] >> 8);
        *out++ = (uint8_t)shares[i];
        table[i] = shares[i] | table[i] << 16;
    }
    return out;
}

INLINE int read_table(cursor *input, uint32_t *table, uint32_t *fine_slots) {
    uint32_t shares[SYMBOLS] = {0}, firsts[SYMBOLS];
    for (uint32_t symbol = 0, used = 0; used < SLOTS;) {
        uint8_t first, second = 0;
        if (!read_into(input, &first, 1) || ((!first || first > 127) && !read_into(input, &second, 1)))
            return 0;
        uint32_t share = first > 127 ? (first - 128u) << 8 | second : first;
        if (symbol >= SYMBOLS || share > SLOTS - used || !(share || second)) return 0;
        used += shares[symbol] = share;
        symbol += first ? 1 : second;
    }
    *fine_slots = place(shares, firsts);
    for (uint32_t symbol = 0; symbol < SYMBOLS; symbol++) {
        uint32_t share = shares[symbol], *slots = table + firsts[symbol];
        for (uint32_t i = 0; i < share; i++) slots[i] = symbol | (share - 1) << 8 | i << 20;
    }
    return 1;
}

#endif
