// Weight rows times input rows, in the order that exact.h fixes. A weight row is decoded once, into the L1 cache,
// and then serves every input row. One input row is bound by RAM or by decoding, several by the dot products.

enum { PREFETCH_BYTES = 2048 };

INLINE int octets_of(int columns) { return CEIL_DIV(columns, 256); }

// For the steps that the GPU need not match bit for bit.
INLINE float dot_floats(const float* a, const float* b, int count) {
  float sums[8] = {0};
  int i = 0;
  for (; i + 8 <= count; i += 8) FOR(k, 8) sums[k] += a[i + k] * b[i + k];
  for (; i < count; i++) sums[0] += a[i] * b[i];
  return pairwise(sums);
}

// out = weight * rms(x)
static void normalise(float* out, const float* x, const float* weight, int count, float eps) {
  float factor = inverse_rms(dot_floats(x, x, count), count, eps);
  FOR(i, count) out[i] = x[i] * factor * weight[i];
}

static void prepare_input(InputOctet* out, const float* x, int columns) {
  for (; columns > 0; columns -= 256, x += 256, out++) {
    int count = MIN(columns, 256);
    memcpy(out->x, x, count * sizeof(float)), memset(out->x + count, 0, (256 - count) * sizeof(float));
    FOR(g, 8) {
      const float* group = out->x + 32 * g;
      u32 largest = 0;
      FOR(i, 32) largest = MAX(largest, magnitude(group[i]));
      float gain = quantiser_gain(largest);
      i8 q[32];
      FOR(i, 32) q[i] = quantise(group[i], gain);
      memcpy(out->q[g], q, sizeof q);
      out->d[g] = quantiser_step(largest);
      FOR(h, 2) {
        i32 sum = 0;
        FOR(i, 16) sum += q[16 * h + i];
        out->sum[h][g] = sum;
      }
    }
  }
}

typedef struct {
  InputOctet* out;
  const float* x;
  int columns;
} Preparing;

static void prepare_row(const void* context, int row) {
  const Preparing* c = context;
  prepare_input(c->out + row * octets_of(c->columns), c->x + (u64)row * c->columns, c->columns);
}

static const InputOctet* prepare_inputs(Pool* pool, const float* x, int rows, int columns) {
  Preparing c = {scratch(pool, rows * octets_of(columns) * sizeof(InputOctet)), x, columns};
  parallel(pool, rows, prepare_row, &c);
  return c.out;
}

INLINE void decode_group(int type, WeightOctet* out, int g, const u8* octet, const u8* book) {
  int per_block = block_weights(type) / 32;
  Group w = decode(type, octet + g / per_block * block_bytes(type), g % per_block, book);
  store_unbiased(out->q[g], w.q, w.bias);
  out->d[g] = w.d, out->scale[0][g] = w.scale[0], out->scale[1][g] = w.scale[1];
  if (has_minima(type)) out->dmin[g] = w.dmin, out->min[0][g] = w.min[0], out->min[1][g] = w.min[1];
}

INLINE void decode_typed(int type, WeightOctet* restrict out, const u8* restrict row, int groups, const u8* book) {
  int octet_bytes = 256 / block_weights(type) * block_bytes(type);
  for (; groups >= 8; groups -= 8, out++, row += octet_bytes) {
    for (int line = 0; line < octet_bytes; line += 64) __builtin_prefetch(row + PREFETCH_BYTES + line);
#ifdef HAS_OCTET_DECODERS
    if (decode_octet(type, out, row, book)) continue;
#endif
#pragma GCC unroll 8
    FOR(g, 8) decode_group(type, out, g, row, book);
  }
  if (block_weights(type) < 256) FOR(g, groups) decode_group(type, out, g, row, book);
}

// Leaves the padding of the last octet alone.
static void decode_quantised(WeightOctet* out, const Matrix* m, const u8* row) {
#define FORMAT_CASE(name, id, weights, bytes, book) \
  case name:                                        \
    return decode_typed(name, out, row, m->columns / 32, m->codebook);
  switch (m->type) { QUANTISED_FORMATS(FORMAT_CASE) }
}

// One row of any type, as floats.
static void decode_floats(float* restrict out, const Matrix* m, const u8* restrict row) {
  int columns = m->columns;
  if (m->type == F32) {
    memcpy(out, row, columns * sizeof(float));
  } else if (m->type == F16) {
    halves_to_floats(out, row, columns);
  } else if (m->type == BF16) {
    FOR(i, columns) out[i] = bits_float(u16_at(row + 2 * i) << 16);
  } else {
    WeightOctet weights[octets_of(columns)];
    decode_quantised(weights, m, row);
    FOR(half, columns / 16) {
      const WeightOctet* w = weights + half / 16;
      int g = half / 2 % 8, h = half % 2;
      float step = w->d[g] * w->scale[h][g], base = has_minima(m->type) ? w->dmin[g] * w->min[h][g] : 0.f;
      FOR(i, 16) out[16 * half + i] = step * w->q[g][16 * h + i] + base;
    }
  }
}

// out[t * pitch + r] = weight row r from `data` on, times x[t]
static void multiply(float* out, int pitch, const Matrix* m, const u8* data, int rows, const InputOctet* const* x,
                     int count) {
  int octets = octets_of(m->columns), groups = CEIL_DIV(m->columns, 32);
  if (is_float(m->type)) {
    _Alignas(32) float w[32 * groups];
    memset(w + 32 * (groups - 1), 0, 32 * sizeof(float));
    FOR(r, rows) {
      decode_floats(w, m, data + (u64)r * m->row_bytes);
      FOR(t, count) {
        float sums[32] = {0};
        FOR(g, groups) FOR(i, 32) sums[i] = fmaf(w[32 * g + i], x[t][g / 8].x[g % 8 * 32 + i], sums[i]);
        out[(u64)t * pitch + r] = (pairwise(sums) + pairwise(sums + 8)) + (pairwise(sums + 16) + pairwise(sums + 24));
      }
    }
  } else {
    WeightOctet w[octets];
    memset(w + octets - 1, 0, sizeof *w);
    FOR(r, rows) {
      decode_quantised(w, m, data + (u64)r * m->row_bytes);
      FOR(t, count) {
        float sums[8];
        dot_octets(sums, w, x[t], octets, has_minima(m->type));
        out[(u64)t * pitch + r] = pairwise(sums);
      }
    }
  }
}
