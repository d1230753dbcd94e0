// Sample (steps.h) applies, in this order: the mask, the biases, the penalties, top-k, top-p, min-p and the
// temperature.
//
// blockIdx.y is the output. sample_adjust reads all the logits with many blocks, and summarises each chunk of
// CHUNK_TOKENS. sample_choose is one block, and looks only into the chunks that can hold a candidate. With top-k off
// that is all of them, and it takes longer.
#include "radix_select.cuh"

constexpr int CHUNKS = CEIL_DIV(VOCABULARY, CHUNK_TOKENS);

#ifdef BUILD_SAMPLE_ADJUST
// A block takes this many tokens, from `first_token` on. The functions below fill arrays of this length.
constexpr int BLOCK_TOKENS = WARPS * CHUNK_TOKENS;

INLINE void load_biases(float* biases, const Sampling& host_sampling, int count, int first_token) {
  FOR_THREADS (i, count) {
    u32 at = host_sampling.bias_token[i] - first_token;
    if (at < BLOCK_TOKENS) {
      biases[at] = host_sampling.bias[i];
    }
  }
}

INLINE void apply_mask(float* biases, const Sample& a, int first_token) {
  constexpr int MASK_WORDS = CEIL_DIV(VOCABULARY, WORD_BITS);
  int first_word = first_token / WORD_BITS;
  FOR_THREADS (word, MIN(BLOCK_TOKENS / WORD_BITS, MASK_WORDS - first_word)) {
    u32 allowed = load_fresh(a.host_masks + blockIdx.y * MASK_WORDS + first_word + word);
    UNROLLED (bit, WORD_BITS) {
      if (!(allowed >> bit & 1)) {
        biases[WORD_BITS * word + bit] = MASKED;
      }
    }
  }
}

// Writes the adjusted logits and each chunk's summary. A warp takes a chunk.
KERNEL void sample_adjust(const Sample& a) {
  __shared__ u32 uses[BLOCK_TOKENS];
  __shared__ float biases[BLOCK_TOKENS];
  if (blockIdx.y >= a.window->outputs) {
    await_inputs();
    return;
  }

  // The biases and the tokens' uses need no logits, so this part overlaps the kernel before.
  Row row = a.window->row[a.window->output[blockIdx.y].row];
  row.position += AHEAD;
  const Sampling& sampling = a.sampling[row.slot];
  const Sampling& host_sampling = a.host_sampling[row.slot];
  float repeat = sampling.repeat_penalty;
  float presence = sampling.presence_penalty;
  float frequency = sampling.frequency_penalty;
  int first_token = blockIdx.x * BLOCK_TOKENS;
  int end = row.position + 1;
  int bias_count = sampling.biases;
  int counted_from = presence != 0 || frequency != 0 ? sampling.reply_start : end;
  int lately_from = repeat != 1 ? MAX(end - sampling.repeat_last_n, 0) : end;
  FOR_THREADS (i, BLOCK_TOKENS) {
    uses[i] = 0;
    biases[i] = 0;
  }
  __syncthreads();
  load_biases(biases, host_sampling, bias_count, first_token);
  if (a.window->output[blockIdx.y].masked) {
    __syncthreads();  // the mask overrides the biases
    apply_mask(biases, a, first_token);
  }
  for (int position = MIN(counted_from, lately_from) + threadIdx.x; position < end; position += THREADS) {
    u32 at = a.history[row.slot * PAGES * PAGE_TOKENS + position] - first_token;
    if (at < BLOCK_TOKENS && position >= counted_from) {
      atomicAdd(&uses[at], 1u);
    }
    if (at < BLOCK_TOKENS && position >= lately_from) {
      atomicOr(&uses[at], USED_LATELY);
    }
  }
  __syncthreads();
  await_inputs();

  constexpr int LANE_TOKENS = CHUNK_TOKENS / WARP_SIZE;
  int chunk = blockIdx.x * WARPS + WARP;
  if (chunk >= CHUNKS) {
    return;
  }
  float logits[LANE_TOKENS];
  UNROLLED (i, LANE_TOKENS) {
    int token = chunk * CHUNK_TOKENS + WARP_SIZE * i + LANE;
    logits[i] = token < VOCABULARY ? a.logits[blockIdx.y * VOCABULARY + token] : LOWEST_FLOAT;
    if (token < VOCABULARY && !may_draw(a.seen, COMMON, VOCABULARY, token)) {
      logits[i] = LEFT_OUT;
    }
  }
  float top = LOWEST_FLOAT;
  float adjusted_top = LOWEST_FLOAT;
  UNROLLED (i, LANE_TOKENS) {
    int token = chunk * CHUNK_TOKENS + WARP_SIZE * i + LANE;
    if (token < VOCABULARY) {
      int at = token - first_token;
      float adjusted = penalised(logits[i] + biases[at], uses[at], repeat, presence, frequency);
      a.adjusted[blockIdx.y * VOCABULARY + token] = adjusted;
      top = MAX(top, logits[i]);
      adjusted_top = MAX(adjusted_top, adjusted);
    }
  }
  top = warp_max(top);
  float total = 0;
  UNROLLED (i, LANE_TOKENS) {
    total += expf(logits[i] - top);
  }
  Chunk summary = {.top = top, .total = lane_sum(total), .adjusted_top = warp_max(adjusted_top)};
  if (LANE == 0) {
    a.chunks[blockIdx.y * CHUNKS + chunk] = summary;
  }
}
#endif

#ifdef BUILD_SAMPLE_CHOOSE
// The chunks that are worth looking into, in order. It lies in shared memory, and the whole block calls its methods.
struct Shortlist {
  int size;
  int chunks[CHUNKS];

  // Lists the chunks that can hold one of the `count` largest values, or all chunks for a count of 0. Returns a key
  // that all those values reach. top_of(chunk) returns a chunk's largest value.
  template <class TopOf>
  METHOD u32 make(int count, TopOf top_of) {
    u32 least_key = 0;
    if (count > 0 && count < CHUNKS) {
      least_key = radix_select(count, [&](auto visit) {
        FOR_THREADS (chunk, CHUNKS) {
          visit(ordered(top_of(chunk)), 1);
        }
      });
    }
    constexpr int THREAD_CHUNKS = CEIL_DIV(CHUNKS, THREADS);
    auto is_listed = [&](int chunk) { return chunk < CHUNKS && ordered(top_of(chunk)) >= least_key; };
    u32 thread_listed = 0;
    UNROLLED (i, THREAD_CHUNKS) {
      if (is_listed(threadIdx.x * THREAD_CHUNKS + i)) {
        thread_listed++;
      }
    }
    u32 at = block_offset(thread_listed);
    UNROLLED (i, THREAD_CHUNKS) {
      int chunk = threadIdx.x * THREAD_CHUNKS + i;
      if (is_listed(chunk)) {
        chunks[at++] = chunk;
      }
    }
    if (threadIdx.x == THREADS - 1) {
      size = at;
    }
    __syncthreads();
    return least_key;
  }

  // Calls visit(value, token) on this thread's share of the listed values whose key reaches `least_key`.
  template <class Visit>
  METHOD void each(const float* values, u32 least_key, Visit visit) const {
#pragma unroll 5
    FOR_THREADS (i, size * CHUNK_TOKENS) {
      int token = chunks[i / CHUNK_TOKENS] * CHUNK_TOKENS + i % CHUNK_TOKENS;
      float x = values[MIN(token, VOCABULARY - 1)];
      if (token < VOCABULARY && ordered(x) >= least_key) {
        visit(x, token);
      }
    }
  }
};

// Returns the least key in the smallest set of best candidates whose probabilities add up to top_p.
// The probabilities are added in fixed point, where a sum does not depend on its order.
INLINE u32 nucleus_key(const Shortlist& list, const float* adjusted, u32 least_key, float adjusted_top, float top_p) {
  constexpr float FIXED_ONE = 0x1p31f;
  float mass = 0;
  list.each(adjusted, least_key, [&](float x, int) { mass += expf(x - adjusted_top); });
  float to_fixed = FIXED_ONE / block_sum(mass);
  return radix_select(MAX((u32)(top_p * FIXED_ONE), 1u), [&](auto visit) {
    list.each(adjusted, least_key,
              [&](float x, int) { visit(ordered(x), (u32)fmaf(expf(x - adjusted_top), to_fixed, 0.5f)); });
  });
}

// Writes the `count` likeliest tokens into the choice, best first. Each round takes the best below the one before.
INLINE void write_top_logprobs(Choice& choice, const Shortlist& list, const float* logits, u32 least_key, int count,
                               float log_total) {
  u64 previous = ~0ull;
  for (int i = 0; i < count; i++) {
    u64 best = 0;
    list.each(logits, least_key, [&](float x, int token) {
      u64 key = ranked(x, token);
      best = key < previous ? MAX(best, key) : best;
    });
    previous = block_max(best);
    if (threadIdx.x == 0) {
      choice.top_token[i] = ranked_index(previous);
      choice.top_logprob[i] = ranked_value(previous) - log_total;
    }
  }
}

// One block draws an output's token, and writes its Choice to RAM.
KERNEL void sample_choose(const Sample& a) {
  __shared__ Shortlist list;
  if (blockIdx.y >= a.window->outputs) {
    await_inputs();
    return;
  }
  Output output = a.window->output[blockIdx.y];
  Row row = a.window->row[output.row];
  row.position += AHEAD;
  const Sampling& sampling = a.sampling[row.slot];
  u64 seed = sampling.seed;
  float temperature = sampling.temperature;
  float top_p = sampling.top_p;
  float min_p = sampling.min_p;
  int top_k = temperature > 0 ? sampling.top_k : 1;
  int logprobs = AHEAD ? 0 : sampling.logprobs;
  await_inputs();
  const float* logits = a.logits + blockIdx.y * VOCABULARY;
  const float* adjusted = a.adjusted + blockIdx.y * VOCABULARY;
  const Chunk* chunks = a.chunks + blockIdx.y * CHUNKS;
  Choice& choice = a.host_choices[output.choice];

  // 1. The chunks' summaries give the softmax's denominator.
  float top = LOWEST_FLOAT;
  float adjusted_top = LOWEST_FLOAT;
  FOR_THREADS (chunk, CHUNKS) {
    top = MAX(top, chunks[chunk].top);
    adjusted_top = MAX(adjusted_top, chunks[chunk].adjusted_top);
  }
  top = block_max(top);
  adjusted_top = block_max(adjusted_top);
  float total = 0;
  FOR_THREADS (chunk, CHUNKS) {
    total += chunks[chunk].total * expf(chunks[chunk].top - top);
  }
  float log_total = top + logf(block_sum(total));
  bool is_finite = fabsf(log_total) < -LOWEST_FLOAT;
  if (!is_finite) {
    constexpr u32 NAN_BITS = 0x7fc00000;
    if (threadIdx.x == 0) {
      choice.token = 0;
      choice.logprob = bits_float(NAN_BITS);  // this fails the one sequence alone (window.h)
      __threadfence_system();
    }
    return;
  }

  // 2. Each filter raises the least key that a candidate must have.
  u32 least_key = list.make(top_k, [&](int chunk) { return chunks[chunk].adjusted_top; });
  if (top_k > 1) {
    least_key = radix_select(
        top_k, [&](auto visit) { list.each(adjusted, least_key, [&](float x, int) { visit(ordered(x), 1); }); });
  }
  if (top_k == 1) {
    least_key = ordered(adjusted_top);
  }
  if (top_p < 1 && top_k != 1) {
    u32 nucleus = nucleus_key(list, adjusted, least_key, adjusted_top, top_p);
    least_key = MAX(least_key, nucleus);
  }
  if (min_p > 0) {
    least_key = MAX(least_key, ordered(adjusted_top + logf(min_p)));
  }

  // 3. The draw is the best candidate after noise (formulas.h).
  u64 best = 0;
  list.each(adjusted, least_key, [&](float x, int token) {
    float score = temperature > 0 ? (x - adjusted_top) / temperature + sampling_noise(seed, row.position, token) : x;
    u64 key = ranked(score, token);
    best = MAX(best, key);
  });
  best = block_max(best);
  int token = output.given ? output.token : MIN(ranked_index(best), VOCABULARY - 1u);
  if (threadIdx.x == 0) {
    choice.token = token;
    choice.logprob = logits[token] - log_total;
  }

  if (logprobs != 0) {
    least_key = list.make(logprobs, [&](int chunk) { return chunks[chunk].top; });
  }
  write_top_logprobs(choice, list, logits, least_key, logprobs, log_total);
  if (threadIdx.x == 0) {
    __threadfence_system();
  }
}
#endif
