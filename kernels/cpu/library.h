// The whole CPU library, compiled once for each instruction set, after that set's vector operations.
#include "decode.h"
#include "formulas.h"
#include "prompt.h"

#include "pool.c"
#include "multiply.c"

#include "attention.c"
#include "delta_net.c"
#include "dense.c"
#include "draft.c"
#include "moe.c"
#include "ngram.c"
#include "sample.c"
