/* What Cython cannot say: atomics, futexes, prefetching and sanitizer hints. */
#pragma once
#include <limits.h>
#include <linux/futex.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define atomic_get(p) __atomic_load_n(p, __ATOMIC_ACQUIRE)
#define atomic_set(p, value) __atomic_store_n(p, value, __ATOMIC_RELEASE)
#define atomic_add(p, amount) __atomic_fetch_add(p, amount, __ATOMIC_SEQ_CST)
#define atomic_count(p) __atomic_fetch_add(p, 1, __ATOMIC_RELAXED)
#define atomic_fence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define prefetch(p) __builtin_prefetch(p, 0, 2)
#define prefetch_to_write(p) __builtin_prefetch(p, 1, 3)
#define prefetch_near(p) __builtin_prefetch(p, 0, 3)

/* Unrolled in every tile, this would be a third of the core's code. */
static inline __attribute__((always_inline)) void prefetch_each(const char *p, const ssize_t *offsets, ssize_t count) {
#pragma GCC unroll 1
    for (ssize_t i = 0; i < count; i++) prefetch(p + offsets[i]);
}

static inline __attribute__((always_inline)) const char *forget(const char *p) {
    __asm__("" : "+r"(p));
    return p;
}

static inline void futex_sleep(uint32_t *word, uint32_t seen, int64_t nanoseconds) {
    struct timespec timeout = {nanoseconds / 1000000000, nanoseconds % 1000000000};
    syscall(SYS_futex, word, FUTEX_WAIT, seen, &timeout, NULL, 0);
}

static inline void futex_wake(uint32_t *word) { syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0); }

#if defined(__x86_64__)
#define cpu_relax() __builtin_ia32_pause()
#elif defined(__aarch64__)
#define cpu_relax() __asm__ volatile("isb") /* `yield` takes no time on a core with one thread */
#else
#define cpu_relax() ((void)0)
#endif

/* kp carves its buffers out of a few large mappings, so it tells the sanitizer where they end. */
#ifdef KP_CHECKED
#include <sanitizer/asan_interface.h>
#define CHECKED 1
#define forbid(p, bytes) ASAN_POISON_MEMORY_REGION(p, bytes)
#define permit(p, bytes) ASAN_UNPOISON_MEMORY_REGION(p, bytes)
#else
#define CHECKED 0
#define forbid(p, bytes) ((void)0)
#define permit(p, bytes) ((void)0)
#endif
