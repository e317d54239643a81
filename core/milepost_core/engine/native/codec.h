/* Chunk format 2, less its header. docs/format.md has the layout.
 *
 * The library allocates nothing and keeps no state, so threads may call it at once, each with its own
 * scratch memory.
 */
#ifndef MILEPOST_CODEC_H
#define MILEPOST_CODEC_H

#include <stddef.h>
#include <stdint.h>

#define MP_EXPORT __attribute__((visibility("default")))

/* The instruction sets. All of them write the same format, and each reads what the others wrote. */
enum { MP_PORTABLE, MP_AVX2, MP_AVX512 };

typedef struct {
    uint8_t *raw;
    const uint8_t *base; /* NULL, or as long as `raw` */
    size_t size;         /* a multiple of `width` */
    size_t width;        /* 2, 4 or 8 */
    /* The rest only guides the encoder. Any values give a sound object. */
    size_t mantissa_bits;
    size_t columns; /* the length of the tensor's rows, or 0 */
    size_t phase;   /* the column of the first element */
} mp_chunk;

/* The fastest instruction set that this processor has. The other calls may be given no faster one. */
MP_EXPORT int mp_best_isa(void);
MP_EXPORT size_t mp_scratch_bytes(void);
/* Returns the bytes written, or 0 if they might not fit. */
MP_EXPORT size_t mp_encode(int isa, const mp_chunk *chunk, uint8_t *out, size_t capacity, void *scratch);
/* Fills `chunk->raw`. Returns 0 if the data, which may be anything, is not well formed. */
MP_EXPORT int mp_decode(int isa, const mp_chunk *chunk, const uint8_t *data, size_t length, void *scratch);
/* From a sample, the chunk's size as a difference over its size alone. */
MP_EXPORT float mp_difference_share(const mp_chunk *chunk, void *scratch);

#endif
