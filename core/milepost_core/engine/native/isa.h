/* What the files share: how code is compiled for an instruction set, and the groups that planes consist of.
 */
#ifndef MILEPOST_ISA_H
#define MILEPOST_ISA_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "codec.h"

/* Inlined code is vectorised anew for each instruction set that its callers are compiled for. */
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#ifdef __x86_64__
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2,bmi2,popcnt")))
#define AVX512 __attribute__((target("avx512f,avx512bw,avx512vl,avx512vbmi,avx512vbmi2,bmi2,popcnt")))
#endif

enum { LANES = 64, SYMBOLS = 256 };

/* Some groups of LANES bytes in a plane. */
typedef struct {
    uint8_t *bytes;
    uint32_t *starts;
    size_t count;
} group_list;

#endif
