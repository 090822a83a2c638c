// Comes before each file of kernels, whose macros in capitals are given when it is compiled.
//
// Every row of weights or activations is padded with zeros to a multiple of PAD values, and starts on a
// 128-byte line. Widths count the padding unless they say otherwise.

constexpr int PAD = 64;
constexpr int PAGE = 64;  // positions
constexpr unsigned WARP = 0xFFFFFFFF;
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NEGATIVE_INFINITY __uint_as_float(0xFF800000)

// The number formats, under the names of kp/ops.py.
using fp32 = float;
struct fp16 { unsigned short bits; };
struct bf16 { unsigned short bits; };
struct w8a16 { signed char code; };  // PAD of them share a bf16 scale

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;
template <class T> constexpr int LANE_VALUES = 16 / sizeof(T);  // in one load

struct Row {  // see kp/cuda/batch.py
    int token, position;
    int pages;   // where its request's list of them starts, in words from the start of the step
    int source;  // its index among the step's tokens
};

INLINE size_t place_of(const int* step, const Row& row, int position) {
    return size_t(step[row.pages + position / PAGE]) * PAGE + position % PAGE;
}

// From Hopper on, a kernel starts while those before it still run, and may read weights and the step's rows.
// A thread calls this before it touches anything else. One of every kernel must, since that orders the chain.
INLINE void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

INLINE float widen(fp32 x) { return x; }
INLINE float widen(bf16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
INLINE float widen(w8a16 x) { return x.code; }
INLINE float widen(fp16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

template <class T> INLINE T narrow(float x) {
    T out;
    if constexpr (SAME<T, fp16>) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out.bits) : "f"(x));
    else if constexpr (SAME<T, bf16>) asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(out.bits) : "f"(x));
    else if constexpr (SAME<T, w8a16>) out.code = max(min(__float2int_rn(x), 127), -127);
    else out = x;
    return out;
}

// N neighbours, which move in one instruction.
template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack { T values[N]; };

template <int N, class T> INLINE void load(float (&x)[N], const T* from) {
    Pack<T, N> pack = *reinterpret_cast<const Pack<T, N>*>(from);
    UNROLL for (int i = 0; i < N; i++) x[i] = widen(pack.values[i]);
}

template <int N, class T> INLINE void store(T* to, const float (&x)[N]) {
    Pack<T, N> pack;
    UNROLL for (int i = 0; i < N; i++) pack.values[i] = narrow<T>(x[i]);
    *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

// A lane's 16 bytes, from LANE_VALUES<T> floats.
template <class T> INLINE uint4 fragment_of(const float* x) {
    unsigned words[4];
    UNROLL for (int i = 0; i < 4; i++) {
        if constexpr (SAME<T, fp16>)
            asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(words[i]) : "f"(x[2 * i]), "f"(x[2 * i + 1]));
        else if constexpr (SAME<T, bf16>)
            asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(words[i]) : "f"(x[2 * i]), "f"(x[2 * i + 1]));
        else
            words[i] = __float_as_uint(x[i]);
    }
    return {words[0], words[1], words[2], words[3]};
}

struct Sum { template <class T> INLINE T operator()(T a, T b) const { return a + b; } };
struct Max { template <class T> INLINE T operator()(T a, T b) const { return max(a, b); } };

// Over each run of LANES lanes. All of them get the result.
template <int LANES, class T, class Join> INLINE T across(T x, Join join) {
    UNROLL for (int step = 1; step < LANES; step *= 2) x = join(x, __shfl_xor_sync(WARP, x, step));
    return x;
}

template <int THREADS, class T, class Join> INLINE T across_block(T x, Join join) {
    constexpr int WARPS = THREADS / 32;
    __shared__ T parts[WARPS];
    x = across<32>(x, join);
    __syncthreads();  // the last call's parts have been read
    parts[threadIdx.x / 32] = x;
    __syncthreads();
    return across<WARPS>(parts[threadIdx.x % WARPS], join);
}

INLINE float swiglu(float gate, float up) { return gate / (1 + __expf(-gate)) * up; }

template <class T> INLINE void mma(float (&c)[4], uint4 a, uint2 b) {
#define MMA(shape_and_types)                                                                       \
    asm("mma.sync.aligned." shape_and_types ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                           \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
    if constexpr (SAME<T, fp16>) MMA("m16n8k16.row.col.f32.f16.f16");
    else if constexpr (SAME<T, bf16>) MMA("m16n8k16.row.col.f32.bf16.bf16");
    else MMA("m16n8k8.row.col.f32.tf32.tf32");
}

// c[16][8] += a[16][64 bytes] . b[8][64 bytes], by a warp, in fp32.
//
// Lane 4 r + q gives quarter q of rows r and r + 8 of a, and of row r of b. That is not the instruction's
// order of columns, but it is the same in both. It gets c[r][2 q], c[r][2 q + 1], and those of row r + 8.
template <class T> INLINE void multiply_once(float (&c)[4], uint4 top, uint4 bottom, uint4 b) {
    mma<T>(c, {top.x, bottom.x, top.y, bottom.y}, {b.x, b.y});
    mma<T>(c, {top.z, bottom.z, top.w, bottom.w}, {b.z, b.w});
}

// What the matrix units leave out of an fp32 value, of which they read 10 bits after the point.
INLINE unsigned remainder(unsigned x) { return __float_as_uint(__uint_as_float(x) - __uint_as_float(x & ~0x1FFF)); }
INLINE uint4 remainder(uint4 x) { return {remainder(x.x), remainder(x.y), remainder(x.z), remainder(x.w)}; }

// The same, with fp32 in three passes, which keep 20 bits.
template <class T> INLINE void multiply(float (&c)[4], uint4 top, uint4 bottom, uint4 b) {
    if constexpr (SAME<T, fp32>) {
        multiply_once<T>(c, remainder(top), remainder(bottom), b);
        multiply_once<T>(c, top, bottom, remainder(b));
    }
    multiply_once<T>(c, top, bottom, b);
}
