// The Sample step (steps.h): chooses each output's token from its logits, by the same rules as sample.cu.
//
//   logits    float[output][vocabulary], the model's own, from which the log-probabilities come
//   adjusted  the same after biases, penalties and the mask, from which the token is drawn
//
// top_k, top_p and min_p narrow the candidates in that order, and the temperature applies only to the draw.
// An item is one output. A few passes over the vocabulary bound the speed, or without top_k a sort of all of it.

enum { TOKENS_PER_MASK_WORD = 32 };

// Returns a value that at least `count` of the values reach, and few more do. The values are cut into `count` parts,
// and each part's maximum reaches the least of the maxima.
static float threshold_for_largest(const float* values, int vocabulary, int count) {
  if (count >= vocabulary) return -INFINITY;
  float threshold = INFINITY;
  for (int part = 0; part < count; part++) {
    int first = (u64)part * vocabulary / count;
    int end = (u64)(part + 1) * vocabulary / count;
    float maximum = largest_of(values + first, end - first);
    threshold = MIN(threshold, maximum);
  }
  return threshold;
}

// Leaves the ranked() keys of the `count` largest values in `keys`, largest first, followed by any that tie with the
// last of them. Returns how many that makes.
static int find_largest(u64* keys, const float* values, int vocabulary, int count) {
  float threshold = threshold_for_largest(values, vocabulary, count);
  int found = 0;
  for (int token = 0; token < vocabulary; token++) {
    if (values[token] >= threshold) keys[found++] = ranked(values[token], token);
  }
  sort_ranked(keys, found);
  // The comparison is of the values' keys, as on the GPU, so -0 does not tie with 0.
  while (found > count && ordered(ranked_value(keys[found - 1])) < ordered(ranked_value(keys[count - 1]))) found--;
  return found;
}

// Returns log(sum(exp(logits))), which is not finite if a logit is a NaN or +inf. It overwrites `roots`.
static float log_sum_exp(float* roots, const float* logits, int vocabulary) {
  float top = largest_of(logits, vocabulary);
  // The sum is taken as the dot product of the terms' square roots with themselves.
  for (int token = 0; token < vocabulary; token++) roots[token] = exact_exp((logits[token] - top) * 0.5f);
  return top + logf(dot_floats(roots, roots, vocabulary));
}

// Penalises the tokens that the sequence has had up to the row's position. It overwrites `uses`, u32[vocabulary].
static void apply_penalties(float* adjusted, u32* uses, const Sample* step, Row row) {
  const Sampling* sampling = &step->host_sampling[row.slot];
  float repeat = sampling->repeat_penalty;
  float presence = sampling->presence_penalty;
  float frequency = sampling->frequency_penalty;
  if (repeat == 1 && presence == 0 && frequency == 0) return;
  int vocabulary = step->vocabulary;
  const i32* history = step->history + row.slot * step->pages * PAGE_TOKENS;
  memset(uses, 0, vocabulary * sizeof *uses);
  for (int position = sampling->reply_start; position <= row.position; position++) uses[history[position]]++;
  int lately_start = MAX(row.position + 1 - sampling->repeat_last_n, 0);
  for (int position = lately_start; position <= row.position; position++) uses[history[position]] |= USED_LATELY;
  for (int token = 0; token < vocabulary; token++)
    adjusted[token] = penalised(adjusted[token], uses[token], repeat, presence, frequency);
}

static void apply_mask(float* adjusted, const u32* mask, int vocabulary) {
  for (int token = 0; token < vocabulary; token++) {
    bool is_allowed = mask[token / TOKENS_PER_MASK_WORD] >> (token % TOKENS_PER_MASK_WORD) & 1;
    if (!is_allowed) adjusted[token] = MASKED;
  }
}

// Returns the logit of the candidate at which the probabilities, summed from the likeliest on, reach top_p.
static float top_p_threshold(const u64* candidates, int count, float top_p) {
  float top = ranked_value(candidates[0]);
  double total = 0;
  for (int i = 0; i < count; i++) total += exact_exp(ranked_value(candidates[i]) - top);
  double so_far = 0;
  int last = 0;
  for (; last + 1 < count; last++) {
    so_far += exact_exp(ranked_value(candidates[last]) - top);
    if (so_far >= top_p * total) break;
  }
  return ranked_value(candidates[last]);
}

// Returns the token drawn for this position. It overwrites `candidates`, u64[vocabulary].
static int draw_token(u64* candidates, const float* adjusted, int vocabulary, const Sampling* sampling, int position) {
  if (sampling->temperature == 0) {
    find_largest(candidates, adjusted, vocabulary, 1);
    return ranked_index(candidates[0]);
  }
  int count = find_largest(candidates, adjusted, vocabulary, sampling->top_k ? sampling->top_k : vocabulary);
  float top = ranked_value(candidates[0]);
  float threshold = sampling->min_p > 0 ? top + logf(sampling->min_p) : -INFINITY;
  if (sampling->top_p < 1) {
    float by_top_p = top_p_threshold(candidates, count, sampling->top_p);
    threshold = MAX(threshold, by_top_p);
  }
  u64 best = 0;  // below the key of any value
  for (int i = 0; i < count && ranked_value(candidates[i]) >= threshold; i++) {
    int token = ranked_index(candidates[i]);
    float score = (adjusted[token] - top) / sampling->temperature + sampling_noise(sampling->seed, position, token);
    best = MAX(best, ranked(score, token));
  }
  return ranked_index(best);
}

typedef struct {
  const Sample* step;
  u64* keys;  // [output][vocabulary]
} SampleWork;

static void sample_output(const void* context, int output_index) {
  const SampleWork* work = context;
  const Sample* step = work->step;
  int vocabulary = step->vocabulary;
  Output output = step->window->output[output_index];
  Row row = step->window->row[output.row];
  row.position += step->ahead;
  const Sampling* sampling = &step->host_sampling[row.slot];
  const float* logits = step->logits + output_index * vocabulary;
  float* adjusted = step->adjusted + output_index * vocabulary;
  u64* keys = work->keys + output_index * vocabulary;
  Choice* choice = &step->host_choices[output.choice];

  float log_total = log_sum_exp(adjusted, logits, vocabulary);
  if (!isfinite(log_total)) {
    choice->token = 0;
    choice->logprob = NAN;  // which fails this sequence alone (window.h)
    return;
  }

  copy_floats(adjusted, logits, vocabulary);
  for (int i = 0; i < sampling->biases; i++) adjusted[sampling->bias_token[i]] += sampling->bias[i];
  apply_penalties(adjusted, (u32*)keys, step, row);
  if (output.masked)
    apply_mask(adjusted, step->host_masks + output_index * CEIL_DIV(vocabulary, TOKENS_PER_MASK_WORD), vocabulary);
  choice->token = output.given ? output.token : draw_token(keys, adjusted, vocabulary, sampling, row.position);
  choice->logprob = logits[choice->token] - log_total;

  if (sampling->logprobs > 0) find_largest(keys, logits, vocabulary, sampling->logprobs);
  for (int i = 0; i < sampling->logprobs; i++) {
    choice->top_token[i] = ranked_index(keys[i]);
    choice->top_logprob[i] = ranked_value(keys[i]) - log_total;
  }
}

static void keep_draft_vocabulary(const Sample* step) {
  for (int output = 0; output < step->window->outputs; output++) {
    float* logits = step->logits + output * step->vocabulary;
    for (int token = 0; token < step->vocabulary; token++) {
      if (!may_draw(step->seen, step->common, step->vocabulary, token)) logits[token] = LEFT_OUT;
    }
  }
}

EXPORT void step_sample(Pool* pool, const Sample* step) {
  if (step->common) keep_draft_vocabulary(step);
  int outputs = step->window->outputs;
  SampleWork work = {.step = step, .keys = scratch(pool, (u64)outputs * step->vocabulary * sizeof(u64))};
  parallel(pool, outputs, sample_output, &work);
}
