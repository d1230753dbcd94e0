// The steps of a prefill pass (prompt.h) that treat each row by itself. prompt.h has their formulas.
//
// Unless a kernel says otherwise, blockIdx.y is the row and the threads share its quads. All are bound by memory.
#include "collectives.cuh"
#include "convolution.cuh"
#include "dot.cuh"
#include "draft_vocabulary.cuh"
#include "halves.cuh"
#include "prompt.h"

// A pass's buffers can exceed 4 GB, so offsets that involve the row are 64 bits wide.
#define ROW ((u64)blockIdx.y)

// This is a macro because the steps that move no rows have no WIDTH.
#define ROW_QUADS (WIDTH / QUAD)

#ifdef BUILD_PROMPT_EMBED
// Writes a token's embedding to every stream, and adds the token to the draft vocabulary.
KERNEL void prompt_embed(const PromptEmbed& a) {
  i32 token = a.history[a.span.slot * PAGES * PAGE_TOKENS + a.span.position + ROW + AHEAD];
  float4* out = (float4*)(a.out ? a.out : a.span.residual) + ROW * STREAMS * ROW_QUADS;
  auto store = [&](int quad, float4 values) {
    UNROLLED (stream, STREAMS) {
      out[stream * ROW_QUADS + quad] = values;
    }
  };
  if (is_picture_row(a.pictures, a.span.slot, a.span.position + ROW)) {
    FOR_THREADS (quad, ROW_QUADS) {
      store(quad, load_quad(a.picture_rows + ROW * WIDTH + QUAD * quad));
    }
    return;
  }
  each_quad<TABLE_TYPE, WIDTH>(a.table, token, [&](int quad, float4 values) { store(quad, times(values, a.scale)); });
  if (threadIdx.x == 0) {
    note_seen(a.seen, COMMON, VOCABULARY, token);
  }
}
#endif

#ifdef BUILD_PROMPT_NORM
// RMSNorm of stream blockIdx.x. The values stay in registers between the sum and the scaling.
KERNEL void prompt_norm(const PromptNorm& a) {
  constexpr int PASSES = CEIL_DIV(ROW_QUADS, THREADS);
  const float* x = (a.x ? a.x : a.span.residual) + (ROW * X_STREAMS + blockIdx.x % X_STREAMS) * WIDTH;
  const float* weight = a.weight + blockIdx.x % WEIGHT_STREAMS * WIDTH;
  float4 values[PASSES] = {};
  UNROLLED (pass, PASSES) {
    int column = QUAD * (pass * THREADS + threadIdx.x);
    if (column < WIDTH) {
      values[pass] = quad_at(x + column);
    }
  }
  float squares = 0;
  UNROLLED (pass, PASSES) {
    squares += pairwise_dot(values[pass], values[pass]);
  }
  float factor = inverse_rms(block_sum(squares), WIDTH, a.eps);
  UNROLLED (pass, PASSES) {
    int column = QUAD * (pass * THREADS + threadIdx.x);
    if (column < WIDTH) {
      u16* out = a.out + (ROW * STREAMS + blockIdx.x) * OUT_PITCH + column;
      store_quad(out, times(times(values[pass], factor), quad_at(weight + column)));
    }
  }
}
#endif

#ifdef BUILD_MIX_LOW
// Adds up the split products of Mix's down and inject, and applies their activations.
KERNEL void mix_low(const PromptMix& a) {
  auto scaled_sum = [&](const float* splits, int pitch, int i) {
    float sum = 0;
    UNROLLED (split, SPLITS) {
      sum += splits[(ROW * SPLITS + split) * pitch + i];
    }
    return sum * (1.f / STREAMS);
  };
  FOR_THREADS (i, RANK) {
    a.low[ROW * RANK + i] = float_to_half(quick_silu(scaled_sum(a.down, RANK, i)));
  }
  if (a.inject) {
    FOR_THREADS (stream, STREAMS) {
      a.gates[ROW * STREAMS + stream] = 2.f * quick_sigmoid(scaled_sum(a.inject, STREAMS, stream));
    }
  }
}
#endif

#ifdef BUILD_MIX_MEAN
// Takes the mean of the normalised streams, each value gated by the sigmoid of its logit.
KERNEL void mix_mean(const PromptMix& a) {
  FOR_THREADS (quad, ROW_QUADS) {
    float4 sum = {};
    UNROLLED (stream, STREAMS) {
      u64 at = (ROW * STREAMS + stream) * WIDTH + QUAD * quad;
      float4 gate = quick_sigmoid(load_quad(a.logits + at));
      sum = plus(sum, times(load_quad(a.normed + at), gate));
    }
    store_quad(a.x + ROW * WIDTH + QUAD * quad, times(sum, 1.f / STREAMS));
  }
}
#endif

#ifdef BUILD_PROMPT_ADD
// Adds a layer's result to each stream of the residual.
KERNEL void prompt_add(const PromptAdd& a) {
  float mixing[STREAMS * STREAMS];
  if (MIXES_STREAMS) {
    UNROLLED (i, STREAMS * STREAMS) {
      mixing[i] = a.mixing[ROW * STREAMS * STREAMS + i];
    }
  }
  FOR_THREADS (quad, ROW_QUADS) {
    // All loads come before the first store, so that their latencies overlap.
    float4* residual = (float4*)a.span.residual + ROW * STREAMS * ROW_QUADS + quad;
    float4 streams[STREAMS];
    UNROLLED (stream, STREAMS) {
      streams[stream] = residual[stream * ROW_QUADS];
    }
    float4 y = {};
    if (a.y) {
      y = times(quad_at(a.y + ROW * WIDTH + QUAD * quad), a.y_gate ? quick_sigmoid(a.y_gate[ROW]) : 1.f);
    }
    UNROLLED (rank, USED) {
      u64 pick = ROW * USED + rank;
      y = plus(y, times(load_quad(a.picked + pick * WIDTH + QUAD * quad), a.weights[pick]));
    }
    if (MIXES_STREAMS) {
      mix_quads<STREAMS>(streams, mixing);
    }
    UNROLLED (stream, STREAMS) {
      float gate = a.gates ? a.gates[ROW * STREAMS + stream] : 1.f;
      streams[stream] = plus(streams[stream], times(y, a.scale * gate));
    }
    UNROLLED (stream, STREAMS) {
      residual[stream * ROW_QUADS] = streams[stream];
    }
  }
}
#endif

#ifdef BUILD_KEEP_RECENT
// Copies one of the last rows into the sequence's ring. blockIdx.x counts back from the last.
KERNEL void keep_recent(const KeepRecent& a) {
  int row = a.span.count - 1 - blockIdx.x;
  if (row < 0) {
    return;
  }
  float* ring_row = of_slot(a.ring, a.span.slot, a.slot_bytes) + (a.span.position + row) % RING_ROWS * WIDTH;
  FOR_THREADS (quad, ROW_QUADS) {
    ((float4*)ring_row)[quad] = load_quad(a.x + (u64)row * WIDTH + QUAD * quad);
  }
}
#endif

#if defined BUILD_TO_HOST || defined BUILD_FROM_HOST
// Returns the row in VRAM that goes with this block's row in RAM. The list is in RAM too, so one thread reads it.
INLINE u16* device_row(const HostRows& a) {
  __shared__ int row;
  if (threadIdx.x == 0) {
    row = a.host_list ? a.host_list[ROW] / USED : ROW;
  }
  __syncthreads();
  return a.x + (u64)row * WIDTH;
}

// Sends a row to the CPU pool, as floats.
KERNEL void to_host(const HostRows& a) {
  const u16* x = device_row(a);
  FOR_THREADS (quad, ROW_QUADS) {
    ((float4*)a.host_x)[ROW * ROW_QUADS + quad] = load_quad(x + QUAD * quad);
  }
}

// Brings a row of the CPU pool's floats back, as halves.
KERNEL void from_host(const HostRows& a) {
  u16* x = device_row(a);
  FOR_THREADS (quad, ROW_QUADS) {
    float4 values = load_fresh((const float4*)a.host_x + ROW * ROW_QUADS + quad);
    store_quad(x + QUAD * quad, saturated(values));
  }
}
#endif

#ifdef BUILD_SET_PLACES
// One block copies the table of a layer's places from RAM. The order of the jobs depends on timing, and cannot change a
// result.
KERNEL void set_places(const SetPlaces& a) {
  __shared__ int jobs;
  if (threadIdx.x == 0) {
    jobs = 0;
  }
  __syncthreads();
  FOR_THREADS (expert, EXPERTS) {
    Tile job = a.by_expert[expert];
    job.place = a.host_places[expert];
    if (a.more_host_places) {
      u32 other_place = a.more_host_places[expert];
      job.place = MAX(job.place, other_place);
    }
    a.places[expert] = job.place;
    if (job.place >= AT_VRAM && job.count > 0 && job.count <= MOST_EXACT_PICKS) {
      a.jobs[1 + atomicAdd(&jobs, 1)] = job;
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    a.jobs[0].count = jobs;
  }
}
#endif

#ifdef BUILD_PACK_ROWS
KERNEL void pack_rows(const PackRows& a) {
  using QuantisedInput = Inputs<Q8_0, WIDTH, 1>;  // the same for every quantised type
  ((QuantisedInput*)a.packed_x)[ROW].fill([&](int, int column) { return load_quad(a.x + ROW * WIDTH + column); });
}
#endif

#ifdef BUILD_QUANTISE_ROWS
// A block takes up to TILE rows. A thread takes an octet, so four neighbouring lanes share a quant group.
KERNEL void quantise_rows(const QuantiseRows& a) {
  constexpr int GROUP_OCTETS = QUANT_GROUP / OCTET;
  constexpr int SLAB_OCTETS = SLAB_COLUMNS / OCTET;
  constexpr int ROW_OCTETS = ROUND_UP(WIDTH, SLAB_COLUMNS) / OCTET;
  int start = blockIdx.y * TILE;
  int count = MIN(TILE, a.span.count - start);
  if (USED) {
    if (blockIdx.y >= a.tiles[0].count || a.places[a.tiles[1 + blockIdx.y].expert] < AT_VRAM) {
      return;
    }
    start = a.tiles[1 + blockIdx.y].first;
    count = a.tiles[1 + blockIdx.y].count;
  }
  int octets = count * ROW_OCTETS;
  for (int first = blockIdx.x * THREADS; first < octets; first += gridDim.x * THREADS) {
    u32 octet = first + threadIdx.x;
    u32 column = octet % ROW_OCTETS * OCTET;
    uint4 halves = {};
    if (octet < octets && column < WIDTH) {
      halves = *(const uint4*)(a.x + (u64)(start + octet / ROW_OCTETS) * WIDTH + column);
    }
    u32 pairs[OCTET / 2] = {halves.x, halves.y, halves.z, halves.w};
    float values[OCTET];
    u32 largest = 0;
    UNROLLED (i, OCTET) {
      values[i] = half_to_float(pairs[i / 2] >> i % 2 * HALF_BITS);
      largest = MAX(largest, magnitude(values[i]));
    }
    for (int mask = 1; mask < GROUP_OCTETS; mask *= 2) {
      u32 other = shuffle_xor(largest, mask);
      largest = MAX(largest, other);
    }

    float gain = quantiser_gain(largest);
    u32 words[2] = {};
    UNROLLED (i, OCTET) {
      words[i / QUAD] |= quantise(values[i], gain) << i % QUAD * 8;
    }
    float code_sum = lane_sum<GROUP_OCTETS>(dot4(words[0], EACH_BYTE, dot4(words[1], EACH_BYTE, 0)));
    if (octet < octets) {
      QuantisedSlab& slab = a.out[(u64)start * (ROW_OCTETS / SLAB_OCTETS) + octet / SLAB_OCTETS];
      ((uint2*)slab.codes)[octet % SLAB_OCTETS] = {words[0], words[1]};
      if (octet % GROUP_OCTETS == 0) {
        slab.scales.step[octet / GROUP_OCTETS % SLAB_GROUPS] = quantiser_step(largest);
        slab.scales.code_sum[octet / GROUP_OCTETS % SLAB_GROUPS] = code_sum;
      }
    }
  }
}
#endif

#ifdef BUILD_FAR_PAGES
// Copies one layer's part of the sequence's far KV pages into VRAM. The blocks take turns with the pages, and are bound
// by PCIe.
KERNEL void far_pages(const FarPages& a) {
  constexpr int PIECES = PART_BYTES / WIDE_BYTES;
  constexpr int LOADS_IN_FLIGHT = 4;
  for (int page = blockIdx.x; page * PAGE_TOKENS < a.span.position + a.span.count; page += gridDim.x) {
    int far_page = a.step.page_table[a.span.slot * PAGES + page] - (int)a.step.first_far;
    if (far_page < 0) {
      continue;
    }
    const uint4* from = (const uint4*)(a.step.far_kv + far_page * a.step.far_bytes);
    uint4* to = (uint4*)(a.to + (u64)far_page * PART_BYTES);
    for (int first = threadIdx.x; first < PIECES; first += LOADS_IN_FLIGHT * THREADS) {
      uint4 loaded[LOADS_IN_FLIGHT];
      UNROLLED (i, LOADS_IN_FLIGHT) {
        int piece = first + i * THREADS;
        if (piece < PIECES) {
          loaded[i] = load_once(from + piece);
        }
      }
      UNROLLED (i, LOADS_IN_FLIGHT) {
        int piece = first + i * THREADS;
        if (piece < PIECES) {
          to[piece] = loaded[i];
        }
      }
    }
  }
}
#endif

#ifdef BUILD_PROMPT_NGRAM_ROWS
KERNEL void prompt_ngram_rows(const PromptNgramRows& a) {
  each_quad<TABLE_TYPE, WIDTH>(a.rows, blockIdx.y, [&](int quad, float4 values) {
    store_quad(a.out + ROW * WIDTH + QUAD * quad, saturated(values));
  });
}
#endif

#ifdef BUILD_NGRAM_GATE_ROWS
// The first half of the n-gram mix, for stream blockIdx.x. The value is gated by how well the key agrees with the
// residual, and added to the residual. Its normalised form is kept for the convolution.
KERNEL void ngram_gate_rows(const PromptNgramMix& a) {
  int stream_start = blockIdx.x * WIDTH;
  u64 start = ROW * STREAMS * WIDTH + stream_start;
  float eps = a.step.eps;
  float key_squares = 0;
  float query_squares = 0;
  float key_dot_query = 0;
  float value_squares = 0;
  for (int column = QUAD * threadIdx.x; column < WIDTH; column += QUAD * THREADS) {
    float4 key = load_quad(a.key + start + column);
    float4 query = quad_at(a.span.residual + start + column);
    float4 value = load_quad(a.value + ROW * WIDTH + column);
    key_squares += pairwise_dot(key, key);
    query_squares += pairwise_dot(query, query);
    value_squares += pairwise_dot(value, value);
    float4 weighted_key = times(key, quad_at(a.step.key_norm + stream_start + column));
    float4 weighted_query = times(query, quad_at(a.step.query_norm + stream_start + column));
    key_dot_query += pairwise_dot(weighted_key, weighted_query);
  }
  key_squares = block_sum(key_squares);
  query_squares = block_sum(query_squares);
  key_dot_query = block_sum(key_dot_query);
  value_squares = block_sum(value_squares);

  float agreement = key_dot_query * inverse_rms(key_squares, WIDTH, eps) * inverse_rms(query_squares, WIDTH, eps);
  float gate = ngram_gate(agreement / sqrtf(WIDTH));
  float factor = inverse_rms(gate * gate * value_squares, WIDTH, eps);
  for (int column = QUAD * threadIdx.x; column < WIDTH; column += QUAD * THREADS) {
    float4 gated = times(load_quad(a.value + ROW * WIDTH + column), gate);
    float4* residual = (float4*)(a.span.residual + start + column);
    store_quad(a.normed + start + column,
               times(times(gated, factor), quad_at(a.step.conv_norm + stream_start + column)));
    *residual = plus(*residual, gated);
  }
}
#endif

#ifdef BUILD_NGRAM_CONVOLVE
// The second half, for stream blockIdx.x: the normalised values are convolved over time, and added to the residual.
KERNEL void ngram_convolve(const PromptNgramMix& a) {
  const float* ring = of_slot(a.step.ring, a.span.slot, a.step.slot_bytes);
  FOR_THREADS (quad, ROW_QUADS) {
    int channel = blockIdx.x * WIDTH + QUAD * quad;
    float4 y = convolved_quad<TAPS, DILATION>(a.normed + channel, ring + channel, a.step.conv + channel * TAPS,
                                              a.span.position, ROW, RING_ROWS, STREAMS * WIDTH);
    float4* residual = (float4*)(a.span.residual + ROW * STREAMS * WIDTH + channel);
    *residual = plus(*residual, y);
  }
}
#endif
