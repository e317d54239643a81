/* Interleaved rANS, with one state for each byte of a group. */
#ifndef MILEPOST_RANS_H
#define MILEPOST_RANS_H

#include "isa.h"

enum {
    SCALE_BITS = 12,
    SLOTS = 1 << SCALE_BITS,
    /* Symbols whose frequencies are multiples of GRAIN take the last slots. If the others fit in FINE_SLOTS,
     * the table fits in registers, where AVX-512 looks symbols up several times faster than in memory. */
    GRAIN = 32,
    FINE_SLOTS = 128,
    /* A state lies from here to 2^31, and moves 16 bits at a time. */
    FIRST_STATE = 1 << 15,
};

typedef struct {
    group_list groups;
    /* To encode: for each symbol, frequency | first slot << 16.
     * To decode: for each slot, symbol | (frequency - 1) << 8 | (slot - first slot) << 20. */
    const uint32_t *table;
    uint32_t fine_slots;
    uint32_t states[LANES];
} rans_job;

/* Writes words backward from `end`, and returns the first. It may overwrite LANES words before that. */
uint16_t *rans_encode(int isa, rans_job *job, uint16_t *end);
/* Returns where it stopped, which is past `end` if the words ran out. It may read LANES words from `end`. */
const uint16_t *rans_decode(int isa, rans_job *job, const uint16_t *words, const uint16_t *end);

#endif
