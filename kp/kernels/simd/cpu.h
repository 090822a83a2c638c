/* What this CPU can run, from its capability bits. Any compiler builds this, whatever else it must leave out. */
#pragma once
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef struct {
    int intel, avx2, avx_vnni, avx512, avx512_bf16, amx;
    int dot, i8mm_bf16, sve_bits, sve_i8mm_bf16, sme;
} Features;

static inline int has_all(uint64_t bits, uint64_t wanted) { return (bits & wanted) == wanted; }

#if defined(__x86_64__)
#include <cpuid.h>

static inline Features cpu_features(void) {
    unsigned a, b = 0, c, d, basic = 0, seven[4] = {0}, more = 0, saved = 0;
    Features has = {0};
    __get_cpuid(0, &a, &b, &c, &d);
    has.intel = b == signature_INTEL_ebx;
    __get_cpuid(1, &a, &b, &basic, &d);
    __get_cpuid_count(7, 0, seven, seven + 1, seven + 2, seven + 3);
    if (seven[0] >= 1) __get_cpuid_count(7, 1, &more, &b, &c, &d);
    if (basic & bit_OSXSAVE) __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0)); /* the registers that Linux keeps */
    has.avx2 = has_all(saved, 0x6) && has_all(basic, bit_AVX | bit_FMA | bit_F16C) && seven[1] & bit_AVX2;
    has.avx_vnni = has.avx2 && more >> 4 & 1;
    has.avx512 = has.avx2 && has_all(saved, 0xe0) && seven[2] >> 11 & 1 /* VNNI */
              && has_all(seven[1], bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | (unsigned)bit_AVX512VL);
    has.avx512_bf16 = has.avx512 && more >> 5 & 1;
    has.amx = has.avx512_bf16 && has_all(seven[3], 1 << 22 | 1 << 24 | 1 << 25); /* bf16, tiles, int8 */
    return has;
}

/* arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA): holds for all this process's threads, until exec. */
static inline int request_tiles(void) { return syscall(SYS_arch_prctl, 0x1023, 18) == 0; }
#else
static inline int request_tiles(void) { return 0; }

#if defined(__aarch64__)
#include <sys/auxv.h>
#include <sys/prctl.h>

/* Bits of Linux's hwcap.h, which older systems lack. */
static inline Features cpu_features(void) {
    uint64_t first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
    int sve = first >> 22 & 1 ? prctl(51 /* PR_SVE_GET_VL */, 0, 0, 0, 0) : -1;
    Features has = {0};
    has.dot = has_all(first, 1 << 20 | 1 << 8); /* with the atomics of Armv8.1, which its builds use */
    has.i8mm_bf16 = has.dot && has_all(second, 1 << 13 | 1 << 14);
    has.sve_bits = has_all(first, 1 << 8) && sve > 0 ? 8 * (sve & 0xffff) : 0;
    has.sve_i8mm_bf16 = has.i8mm_bf16 && has_all(second, 1 << 9 | 1 << 12);
    has.sme = has.i8mm_bf16 && has_all(second, 1 << 23 | 1 << 26 | 1 << 28); /* with I8I32 and B16F32 */
    return has;
}
#else
static inline Features cpu_features(void) { return (Features){0}; }
#endif
#endif
