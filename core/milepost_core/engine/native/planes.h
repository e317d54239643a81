/* One plane of a block: its map of the groups that are not zero, and those groups, raw or coded. */
#ifndef MILEPOST_PLANES_H
#define MILEPOST_PLANES_H

#include "contexts.h"
#include "tables.h"

#ifndef BLOCK /* The fuzzer makes it small, to cross the ends of blocks. */
#define BLOCK (1 << 20)
#endif

enum { RAW, CODED, SORTED, HAS_MAP = 128 };
enum {
    GROUPS = BLOCK / LANES,
    SAMPLE = 1 << 14,
    STATE_BYTES = 4 * LANES,
    /* The most that a plane can take beyond its elements: the first byte and the padding of it and its runs.
     */
    PLANE_OVERHEAD = (1 + CONTEXTS) * (1 + LANES),
};

typedef struct {
    uint8_t runs[BLOCK + 2 * CONTEXTS * LANES];
    uint16_t words[BLOCK + 2 * LANES];
    uint32_t starts[GROUPS], run_starts[GROUPS];
    uint32_t table[SLOTS];
    uint64_t map[(GROUPS + 63) / 64];
} plane_scratch;

INLINE size_t groups_for(size_t count) { return (count + LANES - 1) / LANES; }

INLINE int is_zero(const uint8_t *group) {
    uint64_t parts[8], any = 0;
    memcpy(parts, group, LANES);
    for (size_t i = 0; i < 8; i++) any |= parts[i];
    return !any;
}

/* Lists those of `all` groups that the map has, or without one every group. */
INLINE void list_groups(const uint64_t *map, size_t all, group_list *groups) {
    size_t count = 0;
    for (size_t group = 0; group < all; group++) {
        groups->starts[count] = (uint32_t)(group * LANES);
        count += !map || map[group / 64] >> group % 64 & 1;
    }
    groups->count = count;
}

/* Writes the first byte and, if enough groups are zero to be worth it, the map. */
INLINE uint8_t *write_map(size_t all, group_list *groups, uint64_t *map, uint8_t *out) {
    size_t words = (all + 63) / 64, zeros = 0;
    int has_some = 0; /* A first look spares most planes a whole pass. */
    for (size_t group = 0; group < all && !has_some; group += all / 512 | 1)
        has_some = is_zero(groups->bytes + group * LANES);
    for (size_t word = 0, group = 0; has_some && word < words; word++) {
        uint64_t bits = 0;
        for (size_t bit = 0; bit < 64 && group < all; bit++, group++) {
            uint64_t is_needed = !is_zero(groups->bytes + group * LANES);
            bits |= is_needed << bit;
            zeros += 1 - is_needed;
        }
        map[word] = bits;
    }
    int has_map = zeros > all / 32;
    *out++ = has_map ? HAS_MAP : 0;
    list_groups(has_map ? map : NULL, all, groups);
    if (!has_map) return out;
    uint8_t *present = memset(out, 0, (words + 7) / 8);
    out += (words + 7) / 8;
    for (size_t word = 0; word < words; word++) {
        if (!map[word]) continue;
        present[word / 8] |= (uint8_t)(1 << word % 8);
        out = put(out, map + word, 8);
    }
    return out;
}

/* Reads the first byte and any map, and clears the groups that it leaves out. Returns the byte, or -1. */
INLINE int read_map(cursor *input, size_t all, group_list *groups, uint64_t *map) {
    size_t words = (all + 63) / 64;
    uint8_t mode;
    if (!read_into(input, &mode, 1)) return -1;
    if (mode & HAS_MAP) {
        const uint8_t *present = take(input, (words + 7) / 8);
        if (!present) return -1;
        memset(map, 0, 8 * words);
        for (size_t word = 0; word < words; word++)
            if (present[word / 8] >> word % 8 & 1 && !read_into(input, map + word, 8)) return -1;
        memset(groups->bytes, 0, all * LANES);
    }
    list_groups(mode & HAS_MAP ? map : NULL, all, groups);
    return mode;
}

/* Counts about `size` of the groups' bytes, for each context if there are any. Returns how many each stands
 * for. */
INLINE float sample(group_list groups, guide by, size_t size, uint32_t counts[][SYMBOLS]) {
    size_t step = groups.count / (size / LANES) | 1, seen = 0;
    for (size_t group = 0; group < groups.count; group += step, seen++) {
        uint8_t own[LANES] = {0};
        if (by.bytes) contexts_of_group(by, groups.starts[group], own);
        for (size_t at = groups.starts[group], i = 0; i < LANES; i++) counts[own[i]][groups.bytes[at + i]]++;
    }
    return (float)groups.count / (float)seen;
}

/* Saving less than a quarter of a bit on each byte is not worth the time. */
INLINE int is_worth_coding(group_list groups, float bits) {
    return bits < 7.75f * (float)(groups.count * LANES);
}

/* A sample gives the shares well enough, but every symbol that occurs needs a slot.
 * Only groups with a symbol outside the run of common ones are searched for those that the sample lacks. */
INLINE void count_the_rare(group_list groups, uint32_t *counts) {
    size_t first = (size_t)(largest(counts) - counts), last = first, unseen = 0;
    for (size_t i = 0; i < SYMBOLS; i++) unseen += !counts[i];
    if (unseen <= SYMBOLS / 8) { /* A slot for each costs less than the search. */
        for (size_t i = 0; i < SYMBOLS; i++) counts[i] += !counts[i];
        return;
    }
    while (first && counts[first - 1]) first--;
    while (last < SYMBOLS - 1 && counts[last + 1]) last++;
    uint8_t occurs[SYMBOLS] = {0}, start = (uint8_t)first, span = (uint8_t)(last - first);
    for (size_t group = 0; group < groups.count; group++) {
        const uint8_t *symbols = groups.bytes + groups.starts[group];
        uint8_t beyond[LANES];
        for (size_t i = 0; i < LANES; i++) beyond[i] = (uint8_t)(symbols[i] - start) > span;
        if (!is_zero(beyond))
            for (size_t i = 0; i < LANES; i++) occurs[symbols[i]] = 1;
    }
    for (size_t i = 0; i < SYMBOLS; i++) counts[i] += occurs[i] && !counts[i];
}

/* Writes the groups with one table, or raw if that is no larger. */
INLINE uint8_t *write_groups(int isa, group_list groups, uint8_t *mode, plane_scratch *s, uint8_t *out) {
    uint32_t counts[1][SYMBOLS] = {{0}};
    if (!groups.count) return out;
    float scale = sample(groups, (guide){0}, SAMPLE, counts);
    if (is_worth_coding(groups, cost_of(counts[0], scale) + 8 * STATE_BYTES)) {
        uint8_t table[3 * SYMBOLS];
        count_the_rare(groups, counts[0]);
        size_t table_bytes = (size_t)(write_table(counts[0], s->table, table) - table);
        rans_job job = {groups, s->table, 0, {0}};
        for (size_t lane = 0; lane < LANES; lane++) job.states[lane] = FIRST_STATE;
        uint16_t *last = s->words + BLOCK + LANES, *first = rans_encode(isa, &job, last);
        uint32_t words = (uint32_t)(last - first);
        if (table_bytes + STATE_BYTES + 4 + 2 * words < groups.count * LANES) {
            *mode |= CODED;
            out = put(put(out, table, table_bytes), job.states, STATE_BYTES);
            return put(put(out, &words, 4), first, 2 * words);
        }
    }
    if (!(*mode & HAS_MAP)) return put(out, groups.bytes, groups.count * LANES);
    for (size_t group = 0; group < groups.count; group++)
        out = put(out, groups.bytes + groups.starts[group], LANES);
    return out;
}

INLINE int read_groups(int isa, cursor *input, group_list groups, int mode, plane_scratch *s) {
    if (mode < 0 || mode % HAS_MAP > CODED) return 0;
    if (mode % HAS_MAP == RAW) {
        for (size_t group = 0; group < groups.count; group++)
            if (!read_into(input, groups.bytes + groups.starts[group], LANES)) return 0;
        return 1;
    }
    rans_job job = {groups, s->table, 0, {0}};
    uint32_t words;
    if (!read_table(input, s->table, &job.fine_slots)) return 0;
    if (!read_into(input, job.states, STATE_BYTES) || !read_into(input, &words, 4)) return 0;
    /* The copy has room behind it for the decoder to read ahead. */
    if (words > groups.count * LANES || !read_into(input, s->words, 2 * words)) return 0;
    memset(s->words + words, 0, 2 * LANES);
    for (size_t lane = 0; lane < LANES; lane++)
        if (job.states[lane] < FIRST_STATE || job.states[lane] >> 31) return 0;
    if (rans_decode(isa, &job, s->words, s->words + words) != s->words + words) return 0;
    for (size_t lane = 0; lane < LANES; lane++)
        if (job.states[lane] != FIRST_STATE) return 0;
    return 1;
}

INLINE int sorting_pays(group_list groups, guide by) {
    uint32_t counts[CONTEXTS][SYMBOLS] = {{0}}, merged[SYMBOLS] = {0};
    float scale = sample(groups, by, SAMPLE, counts), apart = 0;
    for (size_t context = 0; context < CONTEXTS; context++) {
        float bits = cost_of(counts[context], scale);
        apart += bits + (bits < 8 * STATE_BYTES ? bits : 8 * STATE_BYTES);
        for (size_t i = 0; i < SYMBOLS; i++) merged[i] += counts[context][i];
    }
    return is_worth_coding(groups, apart) && apart < 0.98f * cost_of(merged, scale);
}

/* Gives each context's run its place, with room behind it for sorting to overshoot. */
INLINE void place_runs(group_list groups, guide by, plane_scratch *s, uint8_t **runs, size_t *lengths) {
    count_contexts(groups, by, lengths);
    for (size_t context = 0, at = 0; context < CONTEXTS; context++) {
        runs[context] = s->runs + at;
        at += (groups_for(lengths[context]) + 1) * LANES;
    }
}

/* The plane has `all` groups, and so has its guide. */
INLINE uint8_t *write_plane(int isa, uint8_t *plane, guide by, size_t all, plane_scratch *s, uint8_t *out) {
    group_list groups = {plane, s->starts, 0};
    uint8_t *mode = out, *runs[CONTEXTS];
    size_t lengths[CONTEXTS];
    out = write_map(all, &groups, s->map, out);
    if (!by.bytes || !groups.count || !sorting_pays(groups, by))
        return write_groups(isa, groups, mode, s, out);
    *mode |= SORTED;
    place_runs(groups, by, s, runs, lengths);
    sort_by_context(isa, groups, by, runs, 0);
    for (size_t context = 0; context < CONTEXTS; context++) {
        group_list run = {runs[context], s->run_starts, 0};
        memset(run.bytes + lengths[context], 0, LANES);
        mode = out;
        out = write_map(groups_for(lengths[context]), &run, s->map, out);
        out = write_groups(isa, run, mode, s, out);
    }
    return out;
}

/* Returns the plane, which is in `plane` or in the input itself, or NULL. */
INLINE const uint8_t *read_plane(
    int isa, cursor *input, uint8_t *plane, guide by, size_t all, plane_scratch *s
) {
    group_list groups = {plane, s->starts, 0};
    uint8_t *runs[CONTEXTS];
    size_t lengths[CONTEXTS];
    int mode = read_map(input, all, &groups, s->map);
    if (mode == RAW) return take(input, all * LANES);
    if (!by.bytes || mode % HAS_MAP != SORTED) return read_groups(isa, input, groups, mode, s) ? plane : NULL;
    place_runs(groups, by, s, runs, lengths);
    for (size_t context = 0; context < CONTEXTS; context++) {
        group_list run = {runs[context], s->run_starts, 0};
        mode = read_map(input, groups_for(lengths[context]), &run, s->map);
        if (!read_groups(isa, input, run, mode, s)) return NULL;
    }
    sort_by_context(isa, groups, by, runs, 1);
    return plane;
}

#endif
