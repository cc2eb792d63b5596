// What the machine can do at best. Prints a line of "name value" for each limit asked for.
// Usage: machine bandwidth|arithmetic THREADS

#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__AVX512BW__)
#include <immintrin.h>
#define VECTOR_BYTES 64
#define X86(op) _mm512_##op
#elif defined(__AVX2__)
#include <immintrin.h>
#define VECTOR_BYTES 32
#define X86(op) _mm256_##op
#else
#define VECTOR_BYTES 16
#endif

typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
typedef long long Integers __attribute__((vector_size(VECTOR_BYTES)));

enum { LINE = 64, HUGE_PAGE = 2 << 20, REPEATS = 2, STEPS = 20000000, CHAINS = 12 };
enum { TRIAL_PASSES = 3, SUSTAINED_PASSES = 40 };

static volatile long long sink;

static double larger(double a, double b) { return a > b ? a : b; }

// Each thread reads its share as several streams at once, which keeps more lines in flight.
static double read_gb_per_s(const char *memory, size_t size, int streams, int prefetch_bytes,
                            int passes) {
  double started = omp_get_wtime();
#pragma omp parallel
  for (int pass = 0; pass < passes; pass++) {
    // The odd stride keeps the streams from competing for one set of the cache.
    size_t stride = ((size / omp_get_num_threads() / streams / LINE - 1) | 1) * LINE;
    const char *share = memory + omp_get_thread_num() * streams * stride;
    Integers sum = {0};
    for (size_t offset = 0; offset < stride; offset += LINE)
      for (int stream = 0; stream < streams; stream++) {
        const char *line = share + stream * stride + offset;
        if (prefetch_bytes) __builtin_prefetch(line + prefetch_bytes);
        for (int part = 0; part < LINE / VECTOR_BYTES; part++) sum ^= ((const Integers *)line)[part];
      }
    for (size_t lane = 0; lane < VECTOR_BYTES / sizeof sum[0]; lane++) sink ^= sum[lane];
  }
  return (double)size * passes / (omp_get_wtime() - started) / 1e9;
}

static int bandwidth(void) {
  size_t size = (size_t)1 << 30;
#ifdef _SC_LEVEL3_CACHE_SIZE
  while ((long)(size / 8) < sysconf(_SC_LEVEL3_CACHE_SIZE)) size *= 2;
#endif
  char *memory = aligned_alloc(HUGE_PAGE, size + HUGE_PAGE);
  if (!memory) return perror("aligned_alloc"), 1;
#ifdef MADV_HUGEPAGE
  madvise(memory, size, MADV_HUGEPAGE);
#endif
  // Pages that are never written are all one page of zeros.
#pragma omp parallel for schedule(static)
  for (size_t page = 0; page < size; page += HUGE_PAGE) memset(memory + page, 1, HUGE_PAGE);

  static const int distances[] = {0, 256, 1024, 4096};
  double best = 0;
  int best_streams = 1, best_distance = 0;
  for (int streams = 1; streams <= 16; streams *= 2)
    for (size_t i = 0; i < sizeof distances / sizeof *distances; i++) {
      double rate = read_gb_per_s(memory, size, streams, distances[i], TRIAL_PASSES);
      if (rate > best) best = rate, best_streams = streams, best_distance = distances[i];
    }
  // The best of many short trials is partly luck, which a decode of seconds does not share.
  double sustained = read_gb_per_s(memory, size, best_streams, best_distance, SUSTAINED_PASSES);
  printf("bandwidth %f\n", sustained);
  return 0;
}

// Hides a register's value from the compiler, which would otherwise fold the loop away.
#if defined(__x86_64__)
#define OPAQUE(vector) __asm__ volatile("" : "+v"(vector))
#elif defined(__aarch64__)
#define OPAQUE(vector) __asm__ volatile("" : "+w"(vector))
#else
#define OPAQUE(vector) __asm__ volatile("" : "+m"(vector))
#endif

// Prints the GOP/s of `sum = update` on independent sums. A multiply and an add are two.
#define MEASURE(name, Vector, operand_bytes, update)                    \
  do {                                                                  \
    double best = 0;                                                    \
    for (int repeat = 0; repeat < REPEATS; repeat++) {                  \
      double started = omp_get_wtime();                                 \
      _Pragma("omp parallel") {                                         \
        Vector sums[CHAINS] = {0}, a = {0}, b = {0}, c = {0};           \
        OPAQUE(b);                                                      \
        OPAQUE(c);                                                      \
        for (int step = 0; step < STEPS; step++) {                      \
          _Pragma("GCC unroll 16") for (int i = 0; i < CHAINS; i++) {   \
            Vector sum = sums[i];                                       \
            OPAQUE(a);                                                  \
            sum = update;                                               \
            OPAQUE(sum);                                                \
            sums[i] = sum;                                              \
          }                                                             \
        }                                                               \
      }                                                                 \
      double ops = 2.0 * VECTOR_BYTES / operand_bytes * CHAINS * STEPS; \
      double seconds = omp_get_wtime() - started;                       \
      best = larger(best, ops * omp_get_max_threads() / seconds / 1e9); \
    }                                                                   \
    printf("%s %f\n", name, best);                                      \
  } while (0)

static int arithmetic(void) {
  MEASURE("fp32 FMA", Floats, 4, a * b + sum);
#ifdef X86
  MEASURE("int16 multiply-add", Integers, 2, X86(add_epi32)(sum, X86(madd_epi16)(a, b)));
  MEASURE("int8 multiply-add", Integers, 1,
          X86(add_epi32)(sum, X86(madd_epi16)(X86(maddubs_epi16)(a, b), c)));
  MEASURE("int8 multiply-add into int16", Integers, 1,
          X86(add_epi16)(sum, X86(maddubs_epi16)(a, b)));
#endif
#if defined(__AVX512VNNI__)
  MEASURE("int16 VNNI", Integers, 2, X86(dpwssd_epi32)(sum, a, b));
  MEASURE("int8 VNNI", Integers, 1, X86(dpbusd_epi32)(sum, a, b));
#elif defined(__AVXVNNI__)
  MEASURE("int16 VNNI", Integers, 2, X86(dpwssd_avx_epi32)(sum, a, b));
  MEASURE("int8 VNNI", Integers, 1, X86(dpbusd_avx_epi32)(sum, a, b));
#endif
#ifdef __AVX512BF16__
  MEASURE("bfloat16 dot product", Floats, 2, _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b));
#endif
  return 0;
}

int main(int count, char **arguments) {
  if (count != 3) return fputs("Usage: machine bandwidth|arithmetic THREADS\n", stderr), 2;
  omp_set_num_threads(atoi(arguments[2]));
  return strcmp(arguments[1], "bandwidth") == 0 ? bandwidth() : arithmetic();
}
