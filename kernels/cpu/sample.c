// Sample (steps.h), by the same rules as sample.cu. An item is one output.

// Leaves the keys of at least the `count` largest values in `keys`, largest first, and returns how many there are.
// Ties with the last of those are included.
static int largest(u64* keys, const float* values, int vocabulary, int count) {
  float least = -INFINITY;
  if (count < vocabulary) {  // each of `count` runs holds a value that reaches the least of their maxima
    least = INFINITY;
    FOR(run, count) {
      float top = -INFINITY;
      for (int i = (u64)run * vocabulary / count, end = (u64)(run + 1) * vocabulary / count; i < end; i++)
        top = MAX(top, values[i]);
      least = MIN(least, top);
    }
  }
  int found = 0;
  FOR(i, vocabulary) if (values[i] >= least) keys[found++] = ranked(values[i], i);
  qsort(keys, found, sizeof *keys, descending);
  while (found > count && keys[found - 1] >> 32 < keys[count - 1] >> 32) found--;
  return found;
}

static void adjust(float* adjusted, u32* uses, const Sample* a, Row row) {
  const Sampling* s = a->host_sampling + row.slot;
  const i32* history = a->history + row.slot * a->pages * PAGE_TOKENS;
  FOR(i, s->biases) adjusted[s->bias_token[i]] += s->bias[i];
  if (s->repeat_penalty == 1 && s->presence_penalty == 0 && s->frequency_penalty == 0) return;
  memset(uses, 0, a->vocabulary * sizeof *uses);
  for (int p = s->reply_start; p <= row.position; p++) uses[history[p]]++;
  for (int p = MAX(row.position + 1 - s->repeat_last_n, 0); p <= row.position; p++) uses[history[p]] |= USED_LATELY;
  FOR(i, a->vocabulary)
  adjusted[i] = penalised(adjusted[i], uses[i], s->repeat_penalty, s->presence_penalty, s->frequency_penalty);
}

static int draw(u64* keys, const float* adjusted, int vocabulary, const Sampling* s, int position) {
  int count = largest(keys, adjusted, vocabulary, s->temperature == 0 ? 1 : s->top_k ? s->top_k : vocabulary);
  if (s->temperature == 0) return ranked_index(keys[0]);
  float top = ranked_value(keys[0]), least = s->min_p > 0 ? top + logf(s->min_p) : -INFINITY;
  if (s->top_p < 1) {
    double mass = 0, sum = 0;
    FOR(i, count) mass += exact_exp(ranked_value(keys[i]) - top);
    int last = 0;
    while (last + 1 < count && (sum += exact_exp(ranked_value(keys[last]) - top)) < s->top_p * mass) last++;
    least = MAX(least, ranked_value(keys[last]));
  }
  u64 best = 0;
  for (int i = 0; i < count && ranked_value(keys[i]) >= least; i++) {
    int token = ranked_index(keys[i]);
    u64 key = ranked((adjusted[token] - top) / s->temperature + sampling_noise(s->seed, position, token), token);
    best = MAX(best, key);
  }
  return ranked_index(best);
}

typedef struct {
  const Sample* a;
  u64* keys;  // [output][vocabulary]
} Sampler;

static void sample_output(const void* context, int o) {
  const Sampler* c = context;
  const Sample* a = c->a;
  int vocabulary = a->vocabulary;
  Output output = a->window->output[o];
  Row row = a->window->row[output.row];
  row.position += a->ahead;
  const Sampling* s = a->host_sampling + row.slot;
  const float* logits = a->logits + o * vocabulary;
  float *adjusted = a->adjusted + o * vocabulary, top = -INFINITY;
  u64* keys = c->keys + o * vocabulary;

  FOR(i, vocabulary) top = MAX(top, logits[i]);
  FOR(i, vocabulary) adjusted[i] = exact_exp((logits[i] - top) * 0.5f);
  float log_total = top + logf(dot_floats(adjusted, adjusted, vocabulary));  // the sum of exp(logit - top)
  Choice* choice = a->host_choices + output.choice;
  if (!isfinite(log_total)) {
    choice->token = 0;
    choice->logprob = NAN;  // which fails this sequence alone (window.h)
    return;
  }
  memcpy(adjusted, logits, vocabulary * sizeof(float));
  adjust(adjusted, (u32*)keys, a, row);
  const u32* mask = a->host_masks + o * CEIL_DIV(vocabulary, 32);
  if (output.masked) FOR(i, vocabulary) if (!(mask[i / 32] >> i % 32 & 1)) adjusted[i] = MASKED;

  choice->token = output.given ? output.token : draw(keys, adjusted, vocabulary, s, row.position);
  choice->logprob = logits[choice->token] - log_total;
  if (s->logprobs) largest(keys, logits, vocabulary, s->logprobs);
  FOR(i, s->logprobs)
  choice->top_token[i] = ranked_index(keys[i]), choice->top_logprob[i] = ranked_value(keys[i]) - log_total;
}

EXPORT void step_sample(Pool* pool, const Sample* a) {
  FOR(i, a->common ? a->window->outputs * a->vocabulary : 0) {
    if (!may_draw(a->seen, a->common, a->vocabulary, i % a->vocabulary)) a->logits[i] = LEFT_OUT;
  }
  int outputs = a->window->outputs;
  parallel(pool, outputs, sample_output, &(Sampler){a, scratch(pool, (u64)outputs * a->vocabulary * sizeof(u64))});
}
