// Sample (steps.h): mask, bias, penalties, top-k, top-p, min-p, temperature, in that order. blockIdx.y is the output.
//
// sample_adjust reads all the logits with many blocks and summarises them by chunk. sample_choose is one block, and
// looks only into the chunks that can hold a candidate. With top-k off that is all of them, and it takes longer.
#include "collectives.cuh"

constexpr int CHUNKS = CEIL_DIV(VOCABULARY, CHUNK_TOKENS);
constexpr float NEVER = -3e38f;

#ifdef BUILD_SAMPLE_ADJUST
// A warp to a chunk.
KERNEL void sample_adjust(const Sample& a) {
  constexpr int SPAN = WARPS * CHUNK_TOKENS;
  __shared__ u32 uses[SPAN];
  __shared__ float biases[SPAN];
  if (blockIdx.y >= a.window->outputs) return await_inputs();
  Row row = a.window->row[a.window->output[blockIdx.y].row];
  row.position += AHEAD;
  const Sampling &s = a.sampling[row.slot], &whole = a.host_sampling[row.slot];
  float repeat = s.repeat_penalty, presence = s.presence_penalty, frequency = s.frequency_penalty;
  int first = blockIdx.x * SPAN, end = row.position + 1, bias_count = s.biases;
  int counted_from = presence != 0 || frequency != 0 ? s.reply_start : end;
  int lately_from = repeat != 1 ? MAX(end - s.repeat_last_n, 0) : end;
  FOR_THREADS(i, SPAN) uses[i] = 0, biases[i] = 0;
  __syncthreads();
  FOR_THREADS(i, bias_count) if (u32 at = whole.bias_token[i] - first; at < SPAN) biases[at] = whole.bias[i];
  if (a.window->output[blockIdx.y].masked) {
    constexpr int WORDS = CEIL_DIV(VOCABULARY, 32);
    __syncthreads();
    FOR_THREADS(i, MIN(SPAN / 32, WORDS - first / 32)) {
      u32 allowed = load_fresh(a.host_masks + blockIdx.y * WORDS + first / 32 + i);
      UNROLLED(bit, 32) if (!(allowed >> bit & 1)) biases[32 * i + bit] = MASKED;
    }
  }
  for (int p = MIN(counted_from, lately_from) + threadIdx.x; p < end; p += THREADS) {
    u32 at = a.history[row.slot * PAGES * PAGE_TOKENS + p] - first;
    if (at < SPAN && p >= counted_from) atomicAdd(&uses[at], 1u);
    if (at < SPAN && p >= lately_from) atomicOr(&uses[at], USED_LATELY);
  }
  __syncthreads();
  await_inputs();

  int chunk = blockIdx.x * WARPS + WARP;
  if (chunk >= CHUNKS) return;
  float logits[CHUNK_TOKENS / 32], top = NEVER, adjusted_top = NEVER, total = 0;
  UNROLLED(i, CHUNK_TOKENS / 32) {
    int token = chunk * CHUNK_TOKENS + 32 * i + LANE;
    logits[i] = token < VOCABULARY ? a.logits[blockIdx.y * VOCABULARY + token] : NEVER;
    if (token < VOCABULARY && !may_draw(a.seen, COMMON, VOCABULARY, token)) logits[i] = LEFT_OUT;
  }
  UNROLLED(i, CHUNK_TOKENS / 32) if (int token = chunk * CHUNK_TOKENS + 32 * i + LANE; token < VOCABULARY) {
    float adjusted = penalised(logits[i] + biases[token - first], uses[token - first], repeat, presence, frequency);
    a.adjusted[blockIdx.y * VOCABULARY + token] = adjusted;
    top = MAX(top, logits[i]), adjusted_top = MAX(adjusted_top, adjusted);
  }
  top = warp_max(top);
  UNROLLED(i, CHUNK_TOKENS / 32) total += expf(logits[i] - top);
  Chunk summary = {top, lane_sum(total), warp_max(adjusted_top)};
  if (LANE == 0) a.chunks[blockIdx.y * CHUNKS + chunk] = summary;
}
#endif

#ifdef BUILD_SAMPLE_CHOOSE
// The chunks that can hold one of the `count` largest values (all of them, for a count of 0), in order.
struct Shortlist {
  int size, chunks[CHUNKS];

  // Returns a key that those values reach. top(chunk) is a chunk's largest value.
  template <class Top>
  __device__ __forceinline__ u32 make(int count, Top top) {
    u32 least = 0;
    if (count > 0 && count < CHUNKS)
      least = threshold(count, [&](auto visit) { FOR_THREADS(c, CHUNKS) visit(ordered(top(c)), 1); });
    constexpr int SPAN = CEIL_DIV(CHUNKS, THREADS);
    auto listed = [&](int c) { return c < CHUNKS && ordered(top(c)) >= least; };
    u32 own = 0;
    UNROLLED(i, SPAN) own += listed(threadIdx.x * SPAN + i);
    u32 at = block_offset(own);
    UNROLLED(i, SPAN) if (listed(threadIdx.x * SPAN + i)) chunks[at++] = threadIdx.x * SPAN + i;
    if (threadIdx.x == THREADS - 1) size = at;
    __syncthreads();
    return least;
  }

  // visit(value, token) on this thread's share of the listed values whose key reaches `least`.
  template <class Visit>
  __device__ __forceinline__ void each(const float* values, u32 least, Visit visit) const {
#pragma unroll 5
    FOR_THREADS(i, size * CHUNK_TOKENS) {
      int token = chunks[i / CHUNK_TOKENS] * CHUNK_TOKENS + i % CHUNK_TOKENS;
      float x = values[MIN(token, VOCABULARY - 1)];
      if (token < VOCABULARY && ordered(x) >= least) visit(x, token);
    }
  }
};

KERNEL void sample_choose(const Sample& a) {
  __shared__ Shortlist list;
  if (blockIdx.y >= a.window->outputs) return await_inputs();
  Output output = a.window->output[blockIdx.y];
  Row row = a.window->row[output.row];
  row.position += AHEAD;
  const Sampling& s = a.sampling[row.slot];
  u64 seed = s.seed;
  float temperature = s.temperature, top_p = s.top_p, min_p = s.min_p;
  int top_k = temperature > 0 ? s.top_k : 1, logprobs = AHEAD ? 0 : s.logprobs;
  await_inputs();
  const float *logits = a.logits + blockIdx.y * VOCABULARY, *adjusted = a.adjusted + blockIdx.y * VOCABULARY;
  const Chunk* chunks = a.chunks + blockIdx.y * CHUNKS;
  Choice& choice = a.host_choices[output.choice];

  float top = NEVER, adjusted_top = NEVER, total = 0;
  FOR_THREADS(c, CHUNKS) top = MAX(top, chunks[c].top), adjusted_top = MAX(adjusted_top, chunks[c].adjusted_top);
  top = block_max(top), adjusted_top = block_max(adjusted_top);
  FOR_THREADS(c, CHUNKS) total += chunks[c].total * expf(chunks[c].top - top);
  float log_total = top + logf(block_sum(total));
  if (!(fabsf(log_total) < -NEVER)) {
    if (threadIdx.x == 0) {
      choice.token = 0;
      choice.logprob = bits_float(0x7fc00000);  // a NaN, which fails this sequence alone (window.h)
      __threadfence_system();
    }
    return;
  }

  u32 least = list.make(top_k, [&](int c) { return chunks[c].adjusted_top; });
  if (top_k > 1)
    least =
        threshold(top_k, [&](auto visit) { list.each(adjusted, least, [&](float x, int) { visit(ordered(x), 1); }); });
  if (top_k == 1) least = ordered(adjusted_top);
  if (top_p < 1 && top_k != 1) {  // probabilities in fixed point, whose sums do not depend on the order
    float mass = 0;
    list.each(adjusted, least, [&](float x, int) { mass += expf(x - adjusted_top); });
    float unit = 0x1p31f / block_sum(mass);
    u32 nucleus = threshold(MAX((u32)(top_p * 0x1p31f), 1u), [&](auto visit) {
      list.each(adjusted, least,
                [&](float x, int) { visit(ordered(x), (u32)fmaf(expf(x - adjusted_top), unit, 0.5f)); });
    });
    least = MAX(least, nucleus);
  }
  if (min_p > 0) least = MAX(least, ordered(adjusted_top + logf(min_p)));
  u64 best = 0;
  list.each(adjusted, least, [&](float x, int token) {
    u64 key = ranked(temperature > 0 ? (x - adjusted_top) / temperature + sampling_noise(seed, row.position, token) : x,
                     token);
    best = MAX(best, key);
  });
  best = block_max(best);
  int token = output.given ? output.token : MIN(ranked_index(best), VOCABULARY - 1u);
  if (threadIdx.x == 0) choice.token = token, choice.logprob = logits[token] - log_total;

  if (logprobs) least = list.make(logprobs, [&](int c) { return chunks[c].top; });
  u64 last = ~0ull;
  for (int i = 0; i < logprobs; i++) {
    u64 next = 0;
    list.each(logits, least,
              [&](float x, int token) { next = ranked(x, token) < last ? MAX(next, ranked(x, token)) : next; });
    last = block_max(next);
    if (threadIdx.x == 0)
      choice.top_token[i] = ranked_index(last), choice.top_logprob[i] = ranked_value(last) - log_total;
  }
  if (threadIdx.x == 0) __threadfence_system();
}
#endif
