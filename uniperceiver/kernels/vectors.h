// All that depends on the instruction set: vectors, and the product of a tile in integers. For GCC and Clang.

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

// A tile is ROWS rows by VECTORS vectors of LANES outputs, which is what the registers hold.
#if defined(__AVX512VNNI__)
enum { LANES = 16, ROWS = 6, VECTORS = 4 };
#elif defined(__AVXVNNI__)
enum { LANES = 8, ROWS = 6, VECTORS = 2 };
#elif defined(__AVX2__)
enum { LANES = 8, ROWS = 4, VECTORS = 2 };
#else
enum { LANES = 4, ROWS = 4, VECTORS = 4 };
#endif
enum { PANEL = LANES * VECTORS, AHEAD = 512 };

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int16_t shorts __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef uint8_t bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

// `add_bytes` adds four products to each lane, and `add_shorts` two. An input has BITS, and its zero at ZERO.
#if defined(__AVX2__)
#include <immintrin.h>
#if defined(__AVX512VNNI__)
#define X86(name) _mm512_##name
typedef __m512i raw;
INLINE floats permute(floats x, ints order) { return _mm512_permutexvar_ps((raw)order, x); }
INLINE floats from_halves(shorts x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE ints from_bytes(bytes x) { return (ints)_mm512_cvtepu8_epi32((__m128i)x); }
INLINE shorts to_shorts(ints x) { return (shorts)_mm512_cvtepi32_epi16((raw)x); }
INLINE bytes to_bytes(ints x) { return (bytes)_mm512_cvtepi32_epi8((raw)x); }
#else
#define X86(name) _mm256_##name
typedef __m256i raw;
INLINE floats permute(floats x, ints order) { return _mm256_permutevar8x32_ps(x, (raw)order); }
INLINE floats from_halves(shorts x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE ints from_bytes(bytes x) { return (ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)x)); }
INLINE shorts to_shorts(ints x) {
    return (shorts)_mm_packs_epi32(_mm256_castsi256_si128((raw)x), _mm256_extracti128_si256((raw)x, 1));
}
INLINE bytes to_bytes(ints x) {
    __m128i low = (__m128i)to_shorts(x & 255);
    return (bytes)_mm_cvtsi128_si64(_mm_packus_epi16(low, low));
}
#endif
INLINE floats larger(floats a, floats b) { return X86(max_ps)(a, b); }
INLINE floats smaller(floats a, floats b) { return X86(min_ps)(a, b); }
INLINE ints nearest(floats x) { return (ints)X86(cvtps_epi32)(x); }
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
enum { BITS = 8, ZERO = 128 };
INLINE ints add_bytes(ints sum, ints x, ints w) { return (ints)X86(dpbusd_epi32)((raw)sum, (raw)x, (raw)w); }
INLINE ints add_shorts(ints sum, ints x, ints w) { return (ints)X86(dpwssd_epi32)((raw)sum, (raw)x, (raw)w); }
#else
// Two products are added in 16 bits here, so a bit has to go. Taking it from the inputs costs less.
enum { BITS = 7, ZERO = 64 };
INLINE ints add_shorts(ints sum, ints x, ints w) { return sum + (ints)_mm256_madd_epi16((raw)x, (raw)w); }
INLINE ints add_bytes(ints sum, ints x, ints w) {
    return add_shorts(sum, (ints)_mm256_maddubs_epi16((raw)x, (raw)w), (ints)_mm256_set1_epi16(1));
}
#endif
#else
#include <arm_neon.h>
enum { BITS = 8, ZERO = 0 };
INLINE floats permute(floats x, ints order) {
    return (floats)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)(order * 0x04040404 + 0x03020100));
}
INLINE floats from_halves(shorts x) { return (floats)vcvt_f32_f16((float16x4_t)x); }
INLINE ints from_bytes(bytes x) { return __builtin_convertvector(x, ints); }
INLINE shorts to_shorts(ints x) { return __builtin_convertvector(x, shorts); }
INLINE bytes to_bytes(ints x) { return __builtin_convertvector(x, bytes); }
INLINE floats larger(floats a, floats b) { return (floats)vmaxnmq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE floats smaller(floats a, floats b) { return (floats)vminnmq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE ints nearest(floats x) { return (ints)vcvtnq_s32_f32((float32x4_t)x); }
INLINE ints add_bytes(ints sum, ints x, ints w) { return (ints)vdotq_s32((int32x4_t)sum, (int8x16_t)x, (int8x16_t)w); }
INLINE ints add_shorts(ints sum, ints x, ints w) {
    int16x8_t a = (int16x8_t)x, b = (int16x8_t)w;
    return sum + (ints)vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}
#endif

#define FLOATS(place) (*(floats *)(place))
#define INTS(place) (*(ints *)(place))

static const int32_t COUNTING[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t parts(int64_t count, int64_t size) { return (count + size - 1) / size; }
INLINE int64_t padded(int64_t count, int64_t size) { return parts(count, size) * size; }

INLINE void *aligned(char *room) { return room + (-(uintptr_t)room & 63); }

INLINE floats all(float x) { return x - (floats){0}; }
INLINE floats to_floats(ints x) { return __builtin_convertvector(x, floats); }
INLINE floats absolute(floats x) { return (floats)((ints)x & 0x7fffffff); }
INLINE floats where(ints test, floats x, floats other) { return (floats)((test & (ints)x) | (~test & (ints)other)); }
INLINE floats swapped(floats x, int distance) { return permute(x, INTS(COUNTING) ^ distance); }

INLINE void prefetch(const void *from, int64_t size) {
    for (int64_t at = 0; at < size; at += 64) __builtin_prefetch((const char *)from + at);
}

INLINE float total(floats x) {
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2) x += swapped(x, distance);
    return x[0];
}

INLINE float largest(floats x) {
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2) x = larger(x, swapped(x, distance));
    return x[0];
}

// Out of line, since a call to `memcpy` in a hot loop would push its vectors out of the registers.
static __attribute__((noinline, cold)) floats first_bytes(const void *from, int64_t size) {
    floats x = {0};
    return *(floats *)memcpy(&x, from, size);
}

// These touch only the `left` values that a row still has. The other lanes read as zero.
INLINE floats load(const float *from, int64_t left) {
    return left >= LANES ? FLOATS(from) : first_bytes(from, 4 * left);
}

INLINE shorts load_shorts(const int16_t *from, int64_t left) {
    if (left >= LANES) return *(shorts *)from;
    floats x = first_bytes(from, 2 * left);
    return *(shorts *)&x;
}

INLINE void store(float *to, floats x, int64_t left) {
    if (left >= LANES) FLOATS(to) = x;
    else for (int lane = 0; lane < left; lane++) to[lane] = x[lane];
}

// Two to the power of x, for x up to 126. Its relative error is under 1e-4. It gives no less than 2^-60, so that
// products with it do not become denormal, which is slow.
INLINE floats power_of_two(floats x) {
    x = larger(x, all(-60));
    floats shifted = x + 0x1.8p23f, f = x - (shifted - 0x1.8p23f);  // Its low bits are now the whole part.
    floats y = ((0.05517167f * f + 0.24261114f) * f + 0.69326099f) * f + 0.99992807f;
    return (floats)((ints)y + ((ints)shifted << 23));
}

// What one unit is worth if the largest of x [padded count] is to be `limit`. NaN if any is not finite.
INLINE float step_for(const float *x, int64_t count, float limit) {
    floats most = all(1e-14f), poison = {0};
    for (const float *end = x + count; x < end; x += LANES)
        most = larger(most, absolute(FLOATS(x))), poison += FLOATS(x) - FLOATS(x);
    return largest(most) / limit + total(poison);
}

// Sums [rows, PANEL] over `depth` words, each of four bytes or two shorts. Strides are in words.
INLINE void tile_of(int rows, int in_shorts, const int32_t *x, int64_t stride, const int32_t *panel, int64_t depth,
                    int32_t *out, int64_t out_stride) {
    ints sums[ROWS][VECTORS], w[VECTORS];
    UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int v = 0; v < VECTORS; v++) sums[row][v] = (ints){0};
    for (const int32_t *end = x + depth; x < end; x++, panel += PANEL) {
        UNROLLED for (int v = 0; v < VECTORS; v++) w[v] = INTS(panel + v * LANES);
        if (!in_shorts) UNROLLED for (int at = 0; at < PANEL; at += 16) __builtin_prefetch(panel + AHEAD + at);
        UNROLLED for (int row = 0; row < rows; row++) {
            ints own = x[row * stride] + (ints){0};
            UNROLLED for (int v = 0; v < VECTORS; v++)
                sums[row][v] = in_shorts ? add_shorts(sums[row][v], own, w[v]) : add_bytes(sums[row][v], own, w[v]);
        }
    }
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < VECTORS; v++) INTS(out + row * out_stride + v * LANES) = sums[row][v];
}

// The first fields of every job: PyTorch's `torch_parallel_for`, so that one pool of threads serves both.
typedef struct {
    int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, void (*)(int64_t, int64_t, void *), void *);
    int64_t threads;
} Pool;

typedef void Task(const void *job, int64_t index, void *scratch);

typedef struct {
    Task *task;
    const void *job;
    int64_t count, scratch, next;
} Queue;

static void work(int64_t begin, int64_t end, void *given) {
    Queue *queue = given;
    char *room = malloc(queue->scratch + 64);
    for (int64_t index; room && (index = __atomic_fetch_add(&queue->next, 1, __ATOMIC_RELAXED)) < queue->count;)
        queue->task(queue->job, index, aligned(room));
    free(room);
}

// Runs `count` tasks, with `scratch` bytes each. A fast core takes more of them. False if memory ran out.
static int run(const Pool *job, Task *task, int64_t count, int64_t scratch) {
    Queue queue = {task, job, count, scratch, 0};
    job->parallel_for(0, least(job->threads, count), 1, work, &queue);
    return queue.next >= count;
}
