/* A libFuzzer target for the codec's C library. `make fuzz` builds and runs it.
 *
 * An input is a chunk to encode, and the damage to do to the result. Buffers have their exact sizes, so that
 * the sanitizer sees any access beyond them.
 */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "codec.h"

typedef struct {
    uint8_t width, has_base, mantissa_bits, columns, phase, isa, zeroed, halvings;
    uint16_t count, cut;
    struct {
        uint16_t place;
        uint8_t bits;
    } flips[4];
} recipe;

/* Every instruction set must come to the same verdict on the data, and to the same bytes. */
static int decode_with_all(
    mp_chunk chunk, const uint8_t *data, size_t length, void *scratch, uint8_t *first
) {
    uint8_t *exact = memcpy(malloc(length), data, length), *other = malloc(chunk.size);
    chunk.raw = first;
    int is_sound = mp_decode(MP_PORTABLE, &chunk, exact, length, scratch);
    chunk.raw = other;
    for (int isa = MP_AVX2; isa <= mp_best_isa(); isa++) {
        assert(mp_decode(isa, &chunk, exact, length, scratch) == is_sound);
        assert(!is_sound || !memcmp(first, other, chunk.size));
    }
    free(exact), free(other);
    return is_sound;
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t length) {
    static void *scratch;
    recipe r;
    if (length <= sizeof r) return -1;
    if (!scratch) scratch = malloc(mp_scratch_bytes());
    memcpy(&r, input, sizeof r), input += sizeof r, length -= sizeof r;

    size_t width = (size_t)2 << r.width % 3, size = ((r.count >> r.halvings % 12) + 1u) * width,
           capacity = size + size / 50 + 8192;
    uint8_t *raw = malloc(size), *base = malloc(size), *out = malloc(capacity), *back = malloc(size);
    for (size_t i = 0; i < size; i++) {
        base[i] = input[(i + i / length) % length];
        raw[i] = r.has_base & 1 ? base[i] : 0;
        if ((i * 8 / size & r.zeroed) == 0) raw[i] ^= input[i % length];
    }
    size_t phase = r.columns ? r.phase % r.columns : 0;
    mp_chunk chunk = {raw, r.has_base & 1 ? base : NULL, size, width, r.mantissa_bits, r.columns, phase};
    mp_difference_share(&chunk, scratch);
    size_t used = mp_encode(r.isa % (mp_best_isa() + 1), &chunk, out, capacity, scratch);
    assert(used && decode_with_all(chunk, out, used, scratch, back) && !memcmp(raw, back, size));

    for (size_t i = 0; i < 4; i++) out[r.flips[i].place % used] ^= r.flips[i].bits;
    decode_with_all(chunk, out, used - r.cut % used, scratch, back);
    /* The input itself, as the body of one block. */
    uint32_t body = (uint32_t)(length < capacity - 4 ? length : capacity - 4);
    memcpy(out, &body, 4), memcpy(out + 4, input, body);
    decode_with_all(chunk, out, body + 4, scratch, back);
    free(raw), free(base), free(out), free(back);
    return 0;
}
