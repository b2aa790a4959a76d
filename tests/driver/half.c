// Half-precision conversions that need nothing of the CPU or the compiler.

#include "driver.h"

#include <math.h>

typedef union {
    uint32_t bits;
    float value;
} Float;

float half_to_float(unsigned bits) {
    const unsigned size = bits & 0x7fff;
    // The product corrects the exponent's bias.
    Float result = {.value = size < 0x400 ? (float)size * 0x1p-24f : (Float){size << 13}.value * 0x1p112f};
    if (size >= 0x7c00) result.bits = size << 13 | 0x7f800000;
    result.bits |= (bits & 0x8000) << 16;
    return result.value;
}

unsigned float_to_half(float value) {
    const uint32_t bits = (Float){.value = value}.bits, size = bits & 0x7fffffff, sign = bits >> 16 & 0x8000;
    if (isnan(value)) return 0x7fff;
    if (fabsf(value) >= 65520.0f) return sign | 0x7c00;
    if (fabsf(value) < 0x1p-14f) return sign | (unsigned)rintf(fabsf(value) * 0x1p24f);
    // Rounds to nearest, ties to even.
    return sign | (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
}
