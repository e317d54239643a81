/* Sorts a plane's bytes into one run for each context. Each run is then coded with a table of its own,
 * which is several times faster than choosing a table for each byte. */
#ifndef MILEPOST_CONTEXTS_H
#define MILEPOST_CONTEXTS_H

#include "isa.h"

enum { CONTEXTS = 12 };

/* The bytes from which a plane's contexts follow, or NULL if it has none. */
typedef struct {
    const uint8_t *bytes;
    uint8_t lowest;
} guide;

INLINE uint8_t context_at(guide by, size_t i) {
    uint8_t above = (uint8_t)((by.bytes[i] > by.lowest ? by.bytes[i] : by.lowest) - by.lowest);
    return above < CONTEXTS - 1 ? above : CONTEXTS - 1;
}

INLINE void contexts_of_group(guide by, size_t start, uint8_t *contexts) {
    for (size_t i = 0; i < LANES; i++) contexts[i] = context_at(by, start + i);
}

INLINE void count_contexts(group_list groups, guide by, size_t *lengths) {
    memset(lengths, 0, CONTEXTS * sizeof *lengths);
    for (size_t group = 0; group < groups.count;) {
        uint8_t counts[CONTEXTS][LANES] = {{0}};
        for (size_t left = UINT8_MAX; left && group < groups.count; left--, group++) {
            uint8_t own[LANES];
            contexts_of_group(by, groups.starts[group], own);
            UNROLLED for (uint8_t context = 0; context < CONTEXTS; context++) for (size_t i = 0; i < LANES;
                                                                                   i++) counts[context][i] =
                (uint8_t)(counts[context][i] + (own[i] == context));
        }
        for (size_t context = 0; context < CONTEXTS; context++)
            for (size_t i = 0; i < LANES; i++) lengths[context] += counts[context][i];
    }
}

#ifdef __x86_64__
AVX512 static void sort_avx512(group_list groups, guide by, uint8_t *const *runs, int back) {
    /* Half of the contexts at a time, so that their places stay in registers. */
    for (char first = 0; first < CONTEXTS; first += CONTEXTS / 2) {
        uint8_t *next[CONTEXTS / 2];
        UNROLLED for (int i = 0; i < CONTEXTS / 2; i++) next[i] = runs[first + i];
        for (size_t group = 0; group < groups.count; group++) {
            uint8_t *bytes = groups.bytes + groups.starts[group];
            __m512i own = _mm512_loadu_si512(by.bytes + groups.starts[group]),
                    values = _mm512_loadu_si512(bytes);
            own = _mm512_subs_epu8(own, _mm512_set1_epi8((char)by.lowest));
            own = _mm512_min_epu8(own, _mm512_set1_epi8(CONTEXTS - 1));
            UNROLLED for (int i = 0; i < CONTEXTS / 2; i++) {
                __mmask64 members = _mm512_cmpeq_epi8_mask(own, _mm512_set1_epi8((char)(first + i)));
                if (back)
                    values = _mm512_mask_expand_epi8(values, members, _mm512_loadu_si512(next[i]));
                else
                    _mm512_storeu_si512(next[i], _mm512_mask_compress_epi8(values, members, values));
                next[i] += __builtin_popcountll(members);
            }
            if (back) _mm512_storeu_si512(bytes, values);
        }
    }
}
#endif

/* Moves the groups' bytes to the runs, or `back`. It may touch LANES bytes behind each run. */
INLINE void sort_by_context(int isa, group_list groups, guide by, uint8_t *const *runs, int back) {
#ifdef __x86_64__
    if (isa == MP_AVX512) {
        sort_avx512(groups, by, runs, back);
        return;
    }
#endif
    (void)isa;
    uint8_t *next[CONTEXTS];
    memcpy(next, runs, sizeof next);
    for (size_t group = 0; group < groups.count; group++) {
        uint8_t *bytes = groups.bytes + groups.starts[group];
        uint8_t own[LANES];
        contexts_of_group(by, groups.starts[group], own);
        /* Eight at a time in registers: a load may have to wait for the address of each store before it. */
        for (size_t first = 0; first < LANES; first += 8) {
            uint64_t contexts, values;
            uint8_t *places[8];
            memcpy(&contexts, own + first, 8), memcpy(&values, bytes + first, 8);
            UNROLLED for (size_t i = 0; i < 8; i++) places[i] = next[(uint8_t)(contexts >> 8 * i)]++;
            UNROLLED for (size_t i = 0; i < 8; i++) {
                if (back)
                    bytes[first + i] = *places[i];
                else
                    *places[i] = (uint8_t)(values >> 8 * i);
            }
        }
    }
}

#endif
