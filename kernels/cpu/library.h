// The whole CPU library as one translation unit. portable.c, avx2.c and avx512.c each define the vector operations of
// their instruction set and then include this file, so the same steps are compiled three times. All three libraries
// give the same bits for a product of weights and inputs.
//
// Python sees the pool_* functions of pool.c, read_ngram_rows, and a function step_NAME(pool, arguments) for each step
// of steps.h, latent.h and tower.h. A file uses only the files above it in this list.
#include "decode.h"
#include "formulas.h"
#include "latent_formulas.h"
#include "prompt.h"
#include "tower_formulas.h"

#include "pool.c"

#include "floats.c"
#include "inputs.c"
#include "weights.c"
#ifdef HAS_FUSED_PRODUCTS
#include "avx2_decoders.c"
#include "avx2_products.c"
#else
#include "row_products.c"
#endif
#include "multiply.c"

#include "dense.c"
#include "sinkhorn.c"
#include "delta_net.c"
#include "ngram.c"

#include "kv_records.c"
#include "indexer.c"
#include "attention.c"
#include "latent_keys.c"
#include "latent_indexer.c"
#include "latent_attention.c"

#include "route.c"
#include "experts.c"

#include "sample.c"
#include "draft.c"

#include "tower.c"
