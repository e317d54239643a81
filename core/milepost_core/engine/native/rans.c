#include "rans.h"

/* A state must lose a word before it is encoded if its bits from this one on reach the frequency. */
enum { FULL_BIT = 31 - SCALE_BITS };

INLINE uint8_t *group_at(const rans_job *job, size_t group) {
    return job->groups.bytes + job->groups.starts[group];
}

static uint16_t *encode_portable(rans_job *job, uint16_t *words) {
    for (size_t group = job->groups.count; group--;) {
        const uint8_t *symbols = group_at(job, group);
        for (size_t lane = LANES; lane--;) {
            uint32_t entry = job->table[symbols[lane]], frequency = entry & 0xFFFF, state = job->states[lane];
            uint32_t is_full = state >> FULL_BIT >= frequency;
            words[-1] = (uint16_t)state;
            words -= is_full;
            state >>= 16 * is_full;
            job->states[lane] = state + (entry >> 16) + state / frequency * (SLOTS - frequency);
        }
    }
    return words;
}

static const uint16_t *decode_portable(rans_job *job, const uint16_t *words, const uint16_t *end) {
    for (size_t group = 0; group < job->groups.count && words <= end; group++) {
        uint32_t entries[LANES], *states = job->states;
        uint8_t *symbols = group_at(job, group);
        for (size_t i = 0; i < LANES; i++) entries[i] = job->table[states[i] % SLOTS];
        for (size_t i = 0; i < LANES; i++) symbols[i] = (uint8_t)entries[i];
        for (size_t i = 0; i < LANES; i++)
            states[i] = ((entries[i] >> 8) % SLOTS + 1) * (states[i] >> SCALE_BITS) + (entries[i] >> 20);
        for (size_t i = 0; i < LANES; i++) {
            uint32_t is_low = states[i] < FIRST_STATE;
            states[i] = states[i] << 16 * is_low | (*words & (0 - is_low));
            words += is_low;
        }
    }
    return words;
}

#ifdef __x86_64__
/* The vector code divides in floats. With this for 1, the quotient is right or one short in any rounding
 * mode. */
#define NEARLY_ONE (1.0f - 0x1p-21f)

AVX512 INLINE __m512i push_16(__m512i state, __m512i entry, uint16_t **words) {
    __m512i frequency = _mm512_and_si512(entry, _mm512_set1_epi32(0xFFFF));
    __mmask16 full = _mm512_cmpge_epi32_mask(_mm512_srli_epi32(state, FULL_BIT), frequency);
    int count = __builtin_popcount(full);
    /* From place `count` on, these move the low halves of the first `count` lanes to the end of 16 words. */
    static const uint16_t to_the_end[32] = {[16] = 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    __m512i order = _mm512_castsi256_si512(_mm256_loadu_si256((const __m256i *)(to_the_end + count)));
    __m512i packed = _mm512_permutexvar_epi16(order, _mm512_mask_compress_epi32(state, full, state));
    _mm256_storeu_si256((__m256i *)(*words - 16), _mm512_castsi512_si256(packed));
    *words -= count;
    state = _mm512_mask_srli_epi32(state, full, state, 16);

    __m512 inverse = _mm512_div_ps(_mm512_set1_ps(NEARLY_ONE), _mm512_cvtepi32_ps(frequency));
    __m512i quotient = _mm512_cvttps_epi32(_mm512_mul_ps(_mm512_cvtepi32_ps(state), inverse));
    __m512i rest = _mm512_sub_epi32(state, _mm512_mullo_epi32(quotient, frequency));
    __mmask16 is_short = _mm512_cmpge_epi32_mask(rest, frequency);
    state = _mm512_add_epi32(_mm512_slli_epi32(quotient, SCALE_BITS), _mm512_srli_epi32(entry, 16));
    state = _mm512_add_epi32(state, rest);
    return _mm512_mask_add_epi32(
        state, is_short, state, _mm512_sub_epi32(_mm512_set1_epi32(SLOTS), frequency)
    );
}

/* The entries for 64 symbols, from a table that is split into its four planes of bytes. */
AVX512 INLINE void look_up_64(const uint8_t *symbols, __m512i table[4][4], __m512i *entries) {
    /* This order undoes that of the unpacking below. */
    const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    __m512i indexes = _mm512_permutexvar_epi32(order, _mm512_loadu_si512(symbols)), bytes[4];
    __mmask64 is_upper = _mm512_movepi8_mask(indexes);
    UNROLLED for (size_t k = 0; k < 4; k++) bytes[k] = _mm512_mask_blend_epi8(
        is_upper, _mm512_permutex2var_epi8(table[k][0], indexes, table[k][1]),
        _mm512_permutex2var_epi8(table[k][2], indexes, table[k][3])
    );
    __m512i low = _mm512_unpacklo_epi8(bytes[0], bytes[1]), high = _mm512_unpacklo_epi8(bytes[2], bytes[3]);
    entries[0] = _mm512_unpacklo_epi16(low, high), entries[1] = _mm512_unpackhi_epi16(low, high);
    low = _mm512_unpackhi_epi8(bytes[0], bytes[1]), high = _mm512_unpackhi_epi8(bytes[2], bytes[3]);
    entries[2] = _mm512_unpacklo_epi16(low, high), entries[3] = _mm512_unpackhi_epi16(low, high);
}

AVX512 static uint16_t *encode_avx512(rans_job *job, uint16_t *words) {
    const rans_job own = *job;
    __m512i states[4], table[4][4], entries[4];
    memcpy(states, own.states, sizeof states);
    for (size_t i = 0; i < 4 * SYMBOLS; i++)
        ((uint8_t *)table)[i] = (uint8_t)(own.table[i % SYMBOLS] >> i / SYMBOLS * 8);
    for (size_t group = own.groups.count; group--;) {
        look_up_64(group_at(&own, group), table, entries);
        UNROLLED for (int part = 3; part >= 0; part--) states[part] =
            push_16(states[part], entries[part], &words);
    }
    memcpy(job->states, states, sizeof states);
    return words;
}

AVX512 INLINE __m512i refill_16(__m512i state, const uint16_t **words) {
    __mmask16 low = _mm512_cmplt_epi32_mask(state, _mm512_set1_epi32(FIRST_STATE));
    __m512i next = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)*words));
    *words += __builtin_popcount(low);
    return _mm512_mask_or_epi32(
        state, low, _mm512_slli_epi32(state, 16), _mm512_maskz_expand_epi32(low, next)
    );
}

/* One of 128 bytes for each of 16 lanes. */
AVX512 INLINE __m512i pick_16(const __m512i *bytes, __m512i indexes) {
    return _mm512_maskz_permutex2var_epi8(0x1111111111111111, bytes[0], indexes, bytes[1]);
}

AVX512 static const uint16_t *decode_in_registers(rans_job *job, const uint16_t *words, const uint16_t *end) {
    const rans_job own = *job;
    /* For each fine slot, and for each grain: the symbol, its frequency and its first slot, in those units.
     */
    __m512i fine[3][2], grains[3][2], states[4];
    for (uint32_t i = 0; i < FINE_SLOTS; i++) {
        uint32_t entry = own.table[i], coarse = own.table[i * GRAIN], share = (entry >> 8) % SLOTS + 1;
        uint32_t of_slot[] = {entry, share, i - (entry >> 20)};
        uint32_t of_grain[] = {coarse, ((coarse >> 8) % SLOTS + 1) / GRAIN, i - (coarse >> 20) / GRAIN};
        for (size_t k = 0; k < 3; k++)
            ((uint8_t *)fine[k])[i] = (uint8_t)of_slot[k], ((uint8_t *)grains[k])[i] = (uint8_t)of_grain[k];
    }
    memcpy(states, own.states, sizeof states);
    for (size_t group = 0; group < own.groups.count && words <= end; group++) {
        UNROLLED for (size_t part = 0; part < 4; part++) {
            __m512i slot = _mm512_and_si512(states[part], _mm512_set1_epi32(SLOTS - 1)), found[3];
            __m512i grain = _mm512_srli_epi32(slot, 5);
            __mmask16 is_coarse = _mm512_cmpge_epi32_mask(slot, _mm512_set1_epi32((int)own.fine_slots));
            found[0] = _mm512_mask_mov_epi32(pick_16(fine[0], slot), is_coarse, pick_16(grains[0], grain));
            UNROLLED for (size_t k = 1; k < 3; k++) found[k] =
                _mm512_mask_slli_epi32(pick_16(fine[k], slot), is_coarse, pick_16(grains[k], grain), 5);
            _mm_storeu_si128((__m128i *)group_at(&own, group) + part, _mm512_cvtepi32_epi8(found[0]));
            __m512i state = _mm512_mullo_epi32(_mm512_srli_epi32(states[part], SCALE_BITS), found[1]);
            states[part] = refill_16(_mm512_add_epi32(state, _mm512_sub_epi32(slot, found[2])), &words);
        }
    }
    memcpy(job->states, states, sizeof states);
    return words;
}

AVX512 static const uint16_t *decode_avx512(rans_job *job, const uint16_t *words, const uint16_t *end) {
    if (job->fine_slots <= FINE_SLOTS) return decode_in_registers(job, words, end);
    const rans_job own = *job;
    const __m512i last_slot = _mm512_set1_epi32(SLOTS - 1);
    __m512i states[4];
    memcpy(states, own.states, sizeof states);
    for (size_t group = 0; group < own.groups.count && words <= end; group++) {
        UNROLLED for (size_t part = 0; part < 4; part++) {
            __m512i entry = _mm512_i32gather_epi32(_mm512_and_si512(states[part], last_slot), own.table, 4);
            _mm_storeu_si128((__m128i *)group_at(&own, group) + part, _mm512_cvtepi32_epi8(entry));
            __m512i high = _mm512_srli_epi32(states[part], SCALE_BITS);
            __m512i state =
                _mm512_mullo_epi32(high, _mm512_and_si512(_mm512_srli_epi32(entry, 8), last_slot));
            state = _mm512_add_epi32(state, _mm512_add_epi32(high, _mm512_srli_epi32(entry, 20)));
            states[part] = refill_16(state, &words);
        }
    }
    memcpy(job->states, states, sizeof states);
    return words;
}

/* On AMD's cores, AVX2's gather takes twice as long as looking entries up one by one. */
#define ONE_BY_ONE(entry) __asm__("" : "+r"(entry))

AVX2 INLINE __m256i load_8(const uint32_t *values) { return _mm256_loadu_si256((const __m256i *)values); }

AVX2 INLINE __m256i reorder_8(__m256i lanes, const uint8_t *order) {
    return _mm256_permutevar8x32_epi32(lanes, _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)order)));
}

AVX2 INLINE unsigned set_of(__m256i lanes) {
    return (unsigned)_mm256_movemask_ps(_mm256_castsi256_ps(lanes));
}

AVX2 INLINE __m256i push_8(__m256i state, __m256i entry, uint8_t orders[][8], uint16_t **words) {
    const __m256i low_half = _mm256_set1_epi32(0xFFFF);
    __m256i frequency = _mm256_and_si256(entry, low_half);
    __m256i has_room = _mm256_cmpgt_epi32(frequency, _mm256_srli_epi32(state, FULL_BIT));
    unsigned full = set_of(has_room) ^ 0xFF;
    __m256i moved = reorder_8(_mm256_and_si256(state, low_half), orders[full]);
    __m128i packed = _mm_packus_epi32(_mm256_castsi256_si128(moved), _mm256_extracti128_si256(moved, 1));
    _mm_storeu_si128((__m128i *)(*words - 8), packed);
    *words -= __builtin_popcount(full);
    state = _mm256_blendv_epi8(_mm256_srli_epi32(state, 16), state, has_room);

    __m256 inverse = _mm256_div_ps(_mm256_set1_ps(NEARLY_ONE), _mm256_cvtepi32_ps(frequency));
    __m256i quotient = _mm256_cvttps_epi32(_mm256_mul_ps(_mm256_cvtepi32_ps(state), inverse));
    __m256i rest = _mm256_sub_epi32(state, _mm256_mullo_epi32(quotient, frequency));
    __m256i others = _mm256_sub_epi32(_mm256_set1_epi32(SLOTS), frequency);
    rest = _mm256_add_epi32(rest, _mm256_andnot_si256(_mm256_cmpgt_epi32(frequency, rest), others));
    state = _mm256_add_epi32(_mm256_slli_epi32(quotient, SCALE_BITS), _mm256_srli_epi32(entry, 16));
    return _mm256_add_epi32(state, rest);
}

AVX2 static uint16_t *encode_avx2(rans_job *job, uint16_t *words) {
    const rans_job own = *job;
    /* For each set of lanes, the order that moves them to the end. */
    uint8_t orders[256][8] = {{0}};
    for (unsigned set = 0; set < 256; set++)
        for (int lane = 7, place = 7; lane >= 0; lane--)
            if (set >> lane & 1) orders[set][place--] = (uint8_t)lane;
    for (size_t group = own.groups.count; group--;) {
        const uint8_t *symbols = group_at(&own, group);
        UNROLLED for (int at = LANES - 8; at >= 0; at -= 8) {
            const uint8_t *s = symbols + at;
            const int *t = (const int *)own.table;
            __m256i entry =
                _mm256_setr_epi32(t[s[0]], t[s[1]], t[s[2]], t[s[3]], t[s[4]], t[s[5]], t[s[6]], t[s[7]]);
            _mm256_storeu_si256(
                (__m256i *)(job->states + at), push_8(load_8(job->states + at), entry, orders, &words)
            );
        }
    }
    return words;
}

AVX2 static const uint16_t *decode_avx2(rans_job *job, const uint16_t *words, const uint16_t *end) {
    const rans_job own = *job;
    /* For each set of lanes, which of the next words each lane takes. */
    uint8_t orders[256][8];
    for (unsigned set = 0; set < 256; set++)
        for (unsigned lane = 0; lane < 8; lane++)
            orders[set][lane] = (uint8_t)__builtin_popcount(set & ((1u << lane) - 1));
    for (size_t group = 0; group < own.groups.count && words <= end; group++) {
        uint32_t entries[LANES];
        uint8_t *symbols = group_at(&own, group);
        UNROLLED for (size_t i = 0; i < LANES; i++) {
            uint32_t entry = own.table[job->states[i] % SLOTS];
            ONE_BY_ONE(entry);
            entries[i] = entry;
        }
        for (size_t i = 0; i < LANES; i++) symbols[i] = (uint8_t)entries[i];
        UNROLLED for (size_t at = 0; at < LANES; at += 8) {
            __m256i entry = load_8(entries + at),
                    high = _mm256_srli_epi32(load_8(job->states + at), SCALE_BITS);
            __m256i share = _mm256_and_si256(_mm256_srli_epi32(entry, 8), _mm256_set1_epi32(SLOTS - 1));
            __m256i rest = _mm256_add_epi32(high, _mm256_srli_epi32(entry, 20));
            __m256i state = _mm256_add_epi32(_mm256_mullo_epi32(high, share), rest);

            __m256i is_low = _mm256_cmpgt_epi32(_mm256_set1_epi32(FIRST_STATE), state);
            unsigned low = set_of(is_low);
            __m256i next =
                reorder_8(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)words)), orders[low]);
            words += __builtin_popcount(low);
            state = _mm256_blendv_epi8(state, _mm256_or_si256(_mm256_slli_epi32(state, 16), next), is_low);
            _mm256_storeu_si256((__m256i *)(job->states + at), state);
        }
    }
    return words;
}
#endif

uint16_t *rans_encode(int isa, rans_job *job, uint16_t *end) {
#ifdef __x86_64__
    if (isa == MP_AVX512) return encode_avx512(job, end);
    if (isa == MP_AVX2) return encode_avx2(job, end);
#endif
    (void)isa;
    return encode_portable(job, end);
}

const uint16_t *rans_decode(int isa, rans_job *job, const uint16_t *words, const uint16_t *end) {
#ifdef __x86_64__
    if (isa == MP_AVX512) return decode_avx512(job, words, end);
    if (isa == MP_AVX2) return decode_avx2(job, words, end);
#endif
    (void)isa;
    return decode_portable(job, words, end);
}
