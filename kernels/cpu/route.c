// What comes before and after a layer's experts (Moe in steps.h): routing and combining. They run only when there is no
// GPU.
//
//   logits    float[row][expert], from the router
//   picks     Pick[row][layer][rank], of which the step has one layer's part
//   host_out  float[row][rank][width], each pick's result from experts.c
//
// A pick's number is row * used + rank. Apart from the shared expert's product, all of this runs on the leader, and
// takes little time beside the experts.

static Pick* picks_of_row(const Moe* step, int row) { return step->picks + row * step->layers * step->used; }

static bool is_in_vram(const Moe* step, int expert) { return step->table[expert] >= AT_VRAM; }

INLINE float swiglu(const Moe* step, float gate, float up, float limit) {
  return step->is_clamped ? clamped_swiglu(gate, up, limit) : silu(gate) * up;
}

static bool is_picked(const Pick* picks, int count, int expert) {
  for (int rank = 0; rank < count; rank++) {
    if (picks[rank].expert == expert) return true;
  }
  return false;
}

// Returns the ranked() key of the best expert that is not among the first `count` picks, and whose place is at least
// as near as `farthest_place`. If there is none, the key is 0, whose value is a NaN.
static u64 best_unpicked(const Moe* step, const float* logits, const Pick* picks, int count, u32 farthest_place) {
  u64 best = 0;
  for (int expert = 0; expert < step->experts; expert++) {
    u64 key = ranked(logits[expert], expert);
    if (key > best && step->table[expert] >= farthest_place && !is_picked(picks, count, expert)) best = key;
  }
  return best;
}

// The lossy option of steps.h: an uncached pick gives way to a cached expert whose logit is nearly as high.
static void substitute_cached(const Moe* step, const float* logits, Pick* picks) {
  for (int rank = step->substitute_from; rank < step->used; rank++) {
    int expert = picks[rank].expert;
    if (is_in_vram(step, expert)) continue;
    u64 cached = best_unpicked(step, logits, picks, step->used, AT_VRAM);
    if (logits[expert] - ranked_value(cached) <= step->margin) picks[rank].expert = ranked_index(cached);
  }
}

// Picks the experts of one row that have the highest merits.
static void pick_best(const Moe* step, const float* merits, Pick* picks) {
  for (int rank = 0; rank < step->used; rank++) {
    int expert = ranked_index(best_unpicked(step, merits, picks, rank, AT_DRIVE));
    picks[rank] = (Pick){.expert = expert, .route = BY_CPU, .landed = AT_DRIVE};
  }
  if (step->substitute_from > 0) substitute_cached(step, merits, picks);
}

static void route_with_bias(const Moe* step, const float* logits, Pick* picks) {
  float merits[step->experts];
  for (int expert = 0; expert < step->experts; expert++)
    merits[expert] = router_score(logits[expert]) + step->bias[expert];
  pick_best(step, merits, picks);
  float total = 0;
  for (int rank = 0; rank < step->used; rank++) {
    picks[rank].weight = router_score(logits[picks[rank].expert]);
    total += picks[rank].weight;
  }
  for (int rank = 0; rank < step->used; rank++)
    picks[rank].weight = biased_weight(picks[rank].weight, total, step->picks_scale);
}

static void route_by_softmax(const Moe* step, const float* logits, Pick* picks) {
  pick_best(step, logits, picks);
  float top = logits[picks[0].expert];
  float total = 0;
  for (int rank = 0; rank < step->used; rank++) {
    picks[rank].weight = exact_exp(logits[picks[rank].expert] - top);
    total += picks[rank].weight;
  }
  for (int rank = 0; rank < step->used; rank++) picks[rank].weight /= total;
}

// Makes a job for each expert that is to run, with all the picks of that expert. Other picks are marked as skipped.
static void plan_jobs(const Moe* step) {
  int rows = step->window->rows;
  Job* job_of[step->experts];
  memset(job_of, 0, sizeof job_of);
  Job* next_job = step->host_jobs;
  for (int row = 0; row < rows; row++) {
    for (int rank = 0; rank < step->used; rank++) {
      int expert = picks_of_row(step, row)[rank].expert;
      bool may_skip = step->skip_from > 0 && rank >= step->skip_from && !is_in_vram(step, expert);
      if (may_skip || job_of[expert]) continue;
      *next_job = (Job){.expert = expert, .place = AT_RAM};
      job_of[expert] = next_job;
      next_job++;
    }
  }
  next_job->count = 0;  // ends the list

  for (int row = 0; row < rows; row++) {
    for (int rank = 0; rank < step->used; rank++) {
      Pick* pick = &picks_of_row(step, row)[rank];
      Job* job = job_of[pick->expert];
      if (job)
        job->pick[job->count++] = row * step->used + rank;
      else
        pick->route = BY_SKIP;
    }
  }
}

static void finish_shared_expert(Pool* pool, const Moe* step) {
  int rows = step->window->rows;
  int count = rows * step->shared_ff;
  float* hidden = float_scratch(pool, count);
  for (int i = 0; i < count; i++) hidden[i] = swiglu(step, step->shared_x[i], step->shared_up[i], step->shared_limit);
  multiply_dense(pool, &step->shared, &step->shared_down, 1, hidden, rows);
}

EXPORT void step_route(Pool* pool, const Moe* step) {
  int rows = step->window->rows;
  for (int row = 0; row < rows; row++) {
    const float* logits = step->logits + row * step->experts;
    if (step->is_biased)
      route_with_bias(step, logits, picks_of_row(step, row));
    else
      route_by_softmax(step, logits, picks_of_row(step, row));
  }
  plan_jobs(step);
  copy_floats(step->host_x, step->x, rows * step->width);
  if (step->shared_ff > 0) finish_shared_expert(pool, step);
}

// Adds the shared expert and each row's picks to the residual.
static void combine(const Moe* step) {
  int width = step->width;
  float y[width];
  for (int row = 0; row < step->window->rows; row++) {
    if (step->shared_ff > 0) {
      float gate = step->shared_is_ungated ? 1.f : sigmoid(step->shared_gate[row]);
      for (int i = 0; i < width; i++) y[i] = gate * step->shared[row * width + i];
    } else {
      clear_floats(y, width);
    }
    for (int rank = 0; rank < step->used; rank++) {
      Pick pick = picks_of_row(step, row)[rank];
      if (pick.route == BY_SKIP) continue;
      const float* result = step->host_out + (row * step->used + rank) * width;
      for (int i = 0; i < width; i++) y[i] += pick.weight * result[i];
    }
    scale_floats(y, width, step->scale);
    add_to_streams(step->residual, y, step->gates, row, step->streams, width);
  }
}
