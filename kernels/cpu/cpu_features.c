// Finds the builds of the library that this CPU can run. Only the portable build has this, as every CPU runs that.
//
// It asks the CPU itself. __builtin_cpu_supports reads a table that the compiler's runtime is to fill at start-up, and
// in a shared library that zig has linked, the table stays empty: every CPU would get the portable build.

// A bit for each entry of _INSTRUCTION_SETS in kernels/devices/pool.py.
enum { BUILD_PORTABLE = 1, BUILD_AVX2 = 2, BUILD_AVX_VNNI = 4, BUILD_AVX512 = 8 };

#ifdef __x86_64__
#include <cpuid.h>

enum {
  LEAF_FEATURES = 1,
  LEAF_EXTENDED_FEATURES = 7,
  // The bits of XCR0 that say that the operating system saves these registers when it switches threads.
  SAVES_YMM = 0x06,
  SAVES_ZMM = 0xe6,
};

typedef struct {
  u32 eax, ebx, ecx, edx;
} Leaf;

// A leaf that the CPU lacks reads as zeros.
static Leaf read_leaf(u32 number, u32 subleaf) {
  Leaf leaf = {0};
  __get_cpuid_count(number, subleaf, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
  return leaf;
}

static u32 read_xcr0(void) {
  u32 low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

static bool has_all(u32 bits, u32 wanted) { return (bits & wanted) == wanted; }

// The features are those that setup.py turns on for each build.
EXPORT int runnable_builds(void) {
  Leaf basic = read_leaf(LEAF_FEATURES, 0);
  Leaf extended = read_leaf(LEAF_EXTENDED_FEATURES, 0);
  if (!has_all(basic.ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return BUILD_PORTABLE;
  u32 saved = read_xcr0();
  if (!has_all(saved, SAVES_YMM) || !has_all(extended.ebx, bit_AVX2 | bit_BMI | bit_BMI2)) return BUILD_PORTABLE;
  bool has_avx512 = has_all(saved, SAVES_ZMM) &&
                    has_all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) &&
                    has_all(extended.ecx, bit_AVX512VNNI | bit_AVX512VBMI | bit_GFNI);
  u32 last_subleaf = extended.eax;
  bool has_avx_vnni = last_subleaf >= 1 && has_all(read_leaf(LEAF_EXTENDED_FEATURES, 1).eax, bit_AVXVNNI);
  return BUILD_PORTABLE | BUILD_AVX2 | (has_avx_vnni ? BUILD_AVX_VNNI : 0) | (has_avx512 ? BUILD_AVX512 : 0);
}
#else
EXPORT int runnable_builds(void) { return BUILD_PORTABLE; }
#endif
