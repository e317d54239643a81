/* Turns floats into planes of bytes and back. It is included once for each width, with BITS set. */

#define JOIN_(name, bits, end) name##bits##end
#define JOIN(name, bits, end) JOIN_(name, bits, end)
#define NAMED(name) JOIN(name##_, BITS, )
#define WORD JOIN(uint, BITS, _t)
#define WIDTH (BITS / 8)
#define EACH_PLANE _Pragma("GCC unroll 8") for (size_t k = 0; k < WIDTH; k++)

INLINE WORD NAMED(load)(const uint8_t *raw, size_t i) {
    WORD value;
    memcpy(&value, raw + i * WIDTH, WIDTH);
    return value;
}

/* With the sign moved to the bottom, the top byte is all exponent. */
INLINE WORD NAMED(rotated)(const uint8_t *raw, size_t i) {
    WORD value = NAMED(load)(raw, i);
    return (WORD)(value << 1 | value >> (BITS - 1));
}

/* Floats as integers of the same order, so that a change of sign can be small. It is its own inverse. */
INLINE WORD NAMED(ordered)(WORD value) { return value ^ (WORD)((WORD)(0 - (value >> (BITS - 1))) >> 1); }

/* What a grid predicts for an element, in the element's top 16 bits. */
INLINE WORD NAMED(predicted)(uint16_t row, const uint16_t *columns, size_t i) {
    return row ? (WORD)((WORD)(uint16_t)(row + columns[i]) << (BITS - 16)) : 0;
}

INLINE void NAMED(tops)(const uint8_t *restrict raw, size_t count, uint16_t *restrict tops) {
    for (size_t i = 0; i < count; i++) tops[i] = (uint16_t)(NAMED(rotated)(raw, i) >> (BITS - 16));
}

INLINE void NAMED(exponents)(const uint8_t *restrict raw, size_t count, unsigned shift, uint8_t *restrict out) {
    for (size_t i = 0; i < count; i++) {
        WORD magnitude = NAMED(load)(raw, i) & (WORD)((WORD)-1 >> 1);
        out[i] = (uint8_t)(magnitude >> shift % BITS);
    }
}

INLINE void NAMED(split)(
    const uint8_t *restrict raw, size_t count, uint16_t row, const uint16_t *restrict columns,
    uint8_t *restrict planes
) {
    for (size_t i = 0; i < count; i++) {
        WORD value = (WORD)(NAMED(rotated)(raw, i) - NAMED(predicted)(row, columns, i));
        EACH_PLANE planes[k * STRIDE + i] = (uint8_t)(value >> 8 * k);
    }
}

INLINE void NAMED(split_difference)(
    const uint8_t *restrict raw, const uint8_t *restrict base, size_t count, uint8_t *restrict planes
) {
    for (size_t i = 0; i < count; i++) {
        WORD change = (WORD)(NAMED(ordered)(NAMED(load)(raw, i)) - NAMED(ordered)(NAMED(load)(base, i)));
        WORD zigzag = (WORD)(change << 1) ^ (WORD)(0 - (change >> (BITS - 1)));
        EACH_PLANE planes[k * STRIDE + i] = (uint8_t)(zigzag >> 8 * k);
    }
}

INLINE WORD NAMED(gathered)(const plane_set *planes, size_t i) {
    WORD value = 0;
    EACH_PLANE value |= (WORD)((WORD)planes->of[k][i] << 8 * k);
    return value;
}

INLINE void NAMED(join)(
    plane_set planes, size_t first, size_t count, uint16_t row, const uint16_t *restrict columns,
    uint8_t *restrict raw
) {
    for (size_t i = 0; i < count; i++) {
        WORD value = (WORD)(NAMED(gathered)(&planes, first + i) + NAMED(predicted)(row, columns, i));
        value = (WORD)(value >> 1 | value << (BITS - 1));
        memcpy(raw + i * WIDTH, &value, WIDTH);
    }
}

INLINE void NAMED(join_difference)(
    plane_set planes, const uint8_t *restrict base, size_t count, uint8_t *restrict raw
) {
    for (size_t i = 0; i < count; i++) {
        WORD zigzag = NAMED(gathered)(&planes, i), change = (WORD)(zigzag >> 1) ^ (WORD)(0 - (zigzag & 1));
        WORD value = NAMED(ordered)((WORD)(NAMED(ordered)(NAMED(load)(base, i)) + change));
        memcpy(raw + i * WIDTH, &value, WIDTH);
    }
}

#undef BITS
