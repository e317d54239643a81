/* Reading and writing the bytes of an object. */
#ifndef MILEPOST_BYTES_H
#define MILEPOST_BYTES_H

#include "isa.h"

typedef struct {
    const uint8_t *at, *end;
} cursor;

/* The next bytes of the input, or NULL if it has too few. All reading goes through here. */
INLINE const uint8_t *take(cursor *input, size_t size) {
    if (size > (size_t)(input->end - input->at)) return NULL;
    input->at += size;
    return input->at - size;
}

INLINE int read_into(cursor *input, void *value, size_t size) {
    const uint8_t *bytes = take(input, size);
    return bytes && memcpy(value, bytes, size);
}

INLINE uint8_t *put(uint8_t *out, const void *value, size_t size) {
    return (uint8_t *)memcpy(out, value, size) + size;
}

#endif
