/* The blocks of a chunk: what is subtracted from their elements, and the contexts of their planes. */

#include "codec.h"

#include "planes.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the library is for little-endian machines"
#endif

enum {
    /* Planes do not start a multiple of 4 KiB apart, or they would share their places in the cache. */
    STRIDE = (BLOCK > SAMPLE ? BLOCK : SAMPLE) + 5 * LANES,
    MAX_COLUMNS = 1 << 16,
    SAMPLED_ROWS = 64,
    WINDOW = 256,
    /* So many elements stay in the nearest cache from one pass over them to the next. */
    TILE = 2048,
};

typedef struct {
    const uint8_t *of[8];
} plane_set;

#define BITS 16
#include "elements.h"
#define BITS 32
#include "elements.h"
#define BITS 64
#include "elements.h"
#define BY_WIDTH(width, name, ...) \
    ((width) == 2 ? name##_16(__VA_ARGS__) : (width) == 4 ? name##_32(__VA_ARGS__) : name##_64(__VA_ARGS__))

typedef struct {
    uint8_t exponents[STRIDE], planes[8 * STRIDE];
    plane_scratch plane;
    uint16_t columns[MAX_COLUMNS], tops[MAX_COLUMNS];
    int32_t sums[MAX_COLUMNS];
} scratch;

INLINE size_t least(size_t a, size_t b) { return a < b ? a : b; }

INLINE scratch *aligned(void *memory) {
    return (scratch *)((uint8_t *)memory + (0 - (uintptr_t)memory) % 64);
}

INLINE mp_chunk block_at(const mp_chunk *chunk, size_t start) {
    mp_chunk block = *chunk;
    block.raw += start;
    block.base = chunk->base ? chunk->base + start : NULL;
    block.size = least(chunk->size - start, BLOCK * chunk->width);
    block.phase = chunk->columns ? (chunk->phase + start / chunk->width) % chunk->columns : 0;
    return block;
}

/* The byte from which contexts count, such that they span the most of these. */
INLINE uint8_t lowest_context(const uint8_t *bytes, size_t count) {
    size_t counts[SYMBOLS] = {0}, seen = 0, top = SYMBOLS - 1;
    for (size_t i = 0; i < count; i += 251) counts[bytes[i]]++, seen++;
    for (size_t above = 0; top >= CONTEXTS && (above += counts[top]) <= seen / 512;) top--;
    return (uint8_t)(top - (CONTEXTS - 1));
}

/* Below a byte of a change that is not zero, the rest is noise whatever the base's exponent. */
INLINE void forget_contexts(const uint8_t *restrict plane, size_t count, uint8_t *restrict exponents) {
    for (size_t i = 0; i < count; i++) exponents[i] = plane[i] ? 0 : exponents[i];
}

/* The top 16 bits of some elements, left in `s->tops`. Returns their mean. */
INLINE uint16_t mean_top(const mp_chunk *block, size_t first, size_t count, scratch *s) {
    uint32_t sum = 0;
    BY_WIDTH(block->width, tops, block->raw + first * block->width, count, s->tops);
    for (size_t i = 0; i < count; i++) sum += s->tops[i];
    return (uint16_t)(sum / count);
}

/* Scales keep their low bits zero, so that subtracting them leaves a short mantissa short. */
INLINE uint16_t coarse(int32_t scale) { return (uint16_t)((uint32_t)(scale + 8) & 0xFFF0); }

/* What is left of a row lies around the middle of the range. A row of zeros is left as it is. */
INLINE uint16_t row_scale(uint16_t mean) { return mean ? coarse(mean + 0x8000) : 0; }

/* Finds each column's scale from some of the rows, and says whether the block is smaller with a grid. */
INLINE int fit_grid(const mp_chunk *block, scratch *s) {
    size_t count = block->size / block->width, columns = block->columns, rows = columns ? count / columns : 0;
    if (rows < 2 || columns > MAX_COLUMNS || columns + rows + 2 > count / 64) return 0;
    size_t step = rows / SAMPLED_ROWS + 1, sampled = 0, seen = 0;
    int32_t fitted = 0;
    memset(s->sums, 0, 4 * columns);
    for (size_t row = 1; row < rows; row += step) {
        uint16_t mean = mean_top(block, row * columns - block->phase, columns, s);
        for (size_t i = 0; i < columns; i++) s->sums[i] += s->tops[i] - mean;
        fitted += mean != 0;
    }
    for (size_t i = 0; i < columns; i++) s->columns[i] = coarse(fitted ? s->sums[i] / fitted : 0);

    uint32_t counts[4][SYMBOLS] = {{0}};
    for (size_t row = 1 + step / 2; row < rows; row += step, sampled++) {
        uint16_t scale = row_scale(mean_top(block, row * columns - block->phase, columns, s));
        size_t stride = columns / WINDOW + 1;
        for (size_t i = sampled % stride; i < columns; i += stride, seen++) {
            uint16_t top = s->tops[i], left = (uint16_t)(top - predicted_16(scale, s->columns, i));
            counts[0][top >> 8]++, counts[1][top & 255]++, counts[2][left >> 8]++, counts[3][left & 255]++;
        }
    }
    float scale = (float)count / (float)seen, saved = 0;
    for (size_t i = 0; i < 2; i++) saved += cost_of(counts[i], scale) - cost_of(counts[i + 2], scale);
    return saved > 0.06f * (float)count + 16 * (float)(columns + rows);
}

/* Fills the planes of a block that stands alone, and writes its grid. */
INLINE uint8_t *split_alone(const mp_chunk *block, scratch *s, uint8_t *out) {
    size_t width = block->width, count = block->size / width;
    uint32_t columns = fit_grid(block, s) ? (uint32_t)block->columns : 0, phase = (uint32_t)block->phase;
    out = put(out, &columns, 4);
    if (!columns) {
        BY_WIDTH(width, split, block->raw, count, 0, NULL, s->planes);
        return out;
    }
    out = put(put(out, &phase, 4), s->columns, 2 * columns);
    for (size_t at = 0, length; at < count; at += length, phase = 0) {
        length = least(columns - phase, count - at);
        uint16_t row = row_scale(mean_top(block, at, length, s));
        out = put(out, &row, 2);
        BY_WIDTH(width, split, block->raw + at * width, length, row, s->columns + phase, s->planes + at);
    }
    return out;
}

INLINE uint8_t *write_block(int isa, const mp_chunk *block, scratch *s, uint8_t *out) {
    size_t width = block->width, count = block->size / width, groups = groups_for(count);
    size_t padded = groups * LANES;
    const uint8_t *source = block->base ? s->exponents : s->planes + (width - 1) * STRIDE;
    if (block->base) {
        uint8_t shift = *out++ = (uint8_t)(block->mantissa_bits % (8 * width));
        for (size_t at = 0; at < count; at += TILE) {
            const uint8_t *base = block->base + at * width;
            BY_WIDTH(
                width, split_difference, block->raw + at * width, base, least(TILE, count - at),
                s->planes + at
            );
            BY_WIDTH(width, exponents, base, least(TILE, count - at), shift, s->exponents + at);
        }
    } else {
        out = split_alone(block, s, out);
    }
    memset(s->exponents + count, 0, padded - count);
    for (size_t k = 0; k < width; k++) memset(s->planes + k * STRIDE + count, 0, padded - count);
    uint8_t lowest = *out++ = lowest_context(source, count);
    for (size_t k = width; k--;) {
        uint8_t *plane = s->planes + k * STRIDE;
        out =
            write_plane(isa, plane, (guide){plane == source ? NULL : source, lowest}, groups, &s->plane, out);
        if (block->base && k) forget_contexts(plane, padded, s->exponents);
    }
    return out;
}

INLINE int read_difference(int isa, const mp_chunk *block, cursor *input, scratch *s) {
    size_t width = block->width, count = block->size / width, groups = groups_for(count);
    uint8_t shift, lowest;
    plane_set planes = {{0}};
    if (!read_into(input, &shift, 1) || !read_into(input, &lowest, 1) || shift >= 8 * width) return 0;
    BY_WIDTH(width, exponents, block->base, count, shift, s->exponents);
    memset(s->exponents + count, 0, groups * LANES - count);
    for (size_t k = width; k--;) {
        planes.of[k] =
            read_plane(isa, input, s->planes + k * STRIDE, (guide){s->exponents, lowest}, groups, &s->plane);
        if (!planes.of[k]) return 0;
        if (k) forget_contexts(planes.of[k], groups * LANES, s->exponents);
    }
    BY_WIDTH(width, join_difference, planes, block->base, count, block->raw);
    return 1;
}

INLINE int read_alone(int isa, const mp_chunk *block, cursor *input, scratch *s) {
    size_t width = block->width, count = block->size / width, groups = groups_for(count);
    uint32_t columns, phase = 0;
    const uint8_t *rows = NULL;
    uint8_t lowest;
    plane_set planes = {{0}};
    if (!read_into(input, &columns, 4) || columns > MAX_COLUMNS) return 0;
    if (columns) {
        if (!read_into(input, &phase, 4) || phase >= columns || !read_into(input, s->columns, 2 * columns))
            return 0;
        if (!(rows = take(input, 2 * ((phase + count + columns - 1) / columns)))) return 0;
    }
    if (!read_into(input, &lowest, 1)) return 0;
    for (size_t k = width; k--;) {
        planes.of[k] = read_plane(
            isa, input, s->planes + k * STRIDE, (guide){planes.of[width - 1], lowest}, groups, &s->plane
        );
        if (!planes.of[k]) return 0;
    }
    if (!columns) BY_WIDTH(width, join, planes, 0, count, 0, NULL, block->raw);
    for (size_t at = 0, length; columns && at < count; at += length, phase = 0, rows += 2) {
        length = least(columns - phase, count - at);
        BY_WIDTH(
            width, join, planes, at, length, load_16(rows, 0), s->columns + phase, block->raw + at * width
        );
    }
    return 1;
}

INLINE size_t encode(int isa, const mp_chunk *chunk, uint8_t *out, size_t capacity, scratch *s) {
    size_t used = 0;
    for (size_t start = 0; start < chunk->size; start += BLOCK * chunk->width) {
        mp_chunk block = block_at(chunk, start);
        /* The planes with their padding, a grid, and the few fields. */
        if (capacity - used < block.size + block.size / 64 + 8 * PLANE_OVERHEAD + 16) return 0;
        uint8_t *body = out + used + 4;
        uint32_t length = (uint32_t)(write_block(isa, &block, s, body) - body);
        put(out + used, &length, 4);
        used += 4 + length;
    }
    return used;
}

INLINE int decode(int isa, const mp_chunk *chunk, cursor input, scratch *s) {
    for (size_t start = 0; start < chunk->size; start += BLOCK * chunk->width) {
        mp_chunk block = block_at(chunk, start);
        uint32_t length;
        if (!read_into(&input, &length, 4)) return 0;
        const uint8_t *body = take(&input, length);
        cursor own = {body, input.at};
        if (!body || !(block.base ? read_difference(isa, &block, &own, s) : read_alone(isa, &block, &own, s)))
            return 0;
        if (own.at != own.end) return 0;
    }
    return input.at == input.end;
}

#define COMPILED_FOR(isa, target)                                                                         \
    target static size_t encode_##isa(const mp_chunk *chunk, uint8_t *out, size_t capacity, scratch *s) { \
        return encode(isa, chunk, out, capacity, s);                                                      \
    }                                                                                                     \
    target static int decode_##isa(const mp_chunk *chunk, cursor input, scratch *s) {                     \
        return decode(isa, chunk, input, s);                                                              \
    }

COMPILED_FOR(MP_PORTABLE, )
#ifdef __x86_64__
COMPILED_FOR(MP_AVX2, AVX2)
COMPILED_FOR(MP_AVX512, AVX512)
#define BY_ISA(isa, name, ...)                          \
    ((isa) == MP_AVX512 ? name##_MP_AVX512(__VA_ARGS__) \
     : (isa) == MP_AVX2 ? name##_MP_AVX2(__VA_ARGS__)   \
                        : name##_MP_PORTABLE(__VA_ARGS__))
#else
#define BY_ISA(isa, name, ...) ((void)(isa), name##_MP_PORTABLE(__VA_ARGS__))
#endif

int mp_best_isa(void) {
#ifdef __x86_64__
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi2")) return MP_PORTABLE;
    int has_all = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                  __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vbmi2");
    return has_all ? MP_AVX512 : MP_AVX2;
#else
    return MP_PORTABLE;
#endif
}

size_t mp_scratch_bytes(void) { return sizeof(scratch) + 64; }

INLINE int is_chunk(const mp_chunk *chunk) {
    return (chunk->width == 2 || chunk->width == 4 || chunk->width == 8) && chunk->size % chunk->width == 0;
}

size_t mp_encode(int isa, const mp_chunk *chunk, uint8_t *out, size_t capacity, void *memory) {
    return is_chunk(chunk) ? BY_ISA(isa, encode, chunk, out, capacity, aligned(memory)) : 0;
}

int mp_decode(int isa, const mp_chunk *chunk, const uint8_t *data, size_t length, void *memory) {
    cursor input = {data, data + length};
    return is_chunk(chunk) && BY_ISA(isa, decode, chunk, input, aligned(memory));
}

/* What windows spread over the chunk cost, in bits, with one table for each plane. */
static float sampled_cost(const mp_chunk *chunk, int as_difference, scratch *s) {
    size_t width = chunk->width, count = chunk->size / width, seen = 0;
    for (size_t at = 0; at < count; at += count / (SAMPLE / WINDOW) + WINDOW) {
        size_t length = least(WINDOW, count - at);
        const uint8_t *raw = chunk->raw + at * width;
        if (as_difference)
            BY_WIDTH(width, split_difference, raw, chunk->base + at * width, length, s->planes + seen);
        else
            BY_WIDTH(width, split, raw, length, 0, NULL, s->planes + seen);
        seen += length;
    }
    float cost = 0;
    for (size_t k = 0; k < width; k++) {
        uint32_t counts[SYMBOLS] = {0};
        for (size_t i = 0; i < seen; i++) counts[s->planes[k * STRIDE + i]]++;
        cost += cost_of(counts, (float)count / (float)seen);
    }
    return cost;
}

float mp_difference_share(const mp_chunk *chunk, void *memory) {
    if (!is_chunk(chunk) || !chunk->base || !chunk->size) return 1;
    return sampled_cost(chunk, 1, aligned(memory)) / sampled_cost(chunk, 0, aligned(memory));
}
