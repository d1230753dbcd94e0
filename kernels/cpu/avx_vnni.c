// The library for CPUs that have AVX-VNNI beside AVX2, as Intel's desktop CPUs do from the 12th generation on.
// It differs from the AVX2 library only in add_to_totals() of avx2_products.c.
#include "avx2.c"
