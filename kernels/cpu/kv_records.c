// Writes and reads the records of the KV cache. A record is one head's key or value for one token, as fp16, or as
// 8-bit or 4-bit codes with an fp16 step for each group of 32 (formulas.h has the layout).
//
// Reading is what takes time. Attention reads a tile of records at once, into floats that stay in the L1 or L2 cache.

enum { TILE_RECORDS = 64 };

enum {
  Q4_PER_WORD = 8,  // byte i of a word holds value i in its low nibble, and value i + 4 in its high nibble
  KV_WORD_BYTES = 4,
};

static u8* key_record(const Attention* step, int page, int position, int kv_head) {
  return kv_record(step, page, position, kv_head, kv_pair_bytes(step->key_type, step->value_type, step->head_size));
}

// A value's record lies this far after its key's.
INLINE int value_offset_bytes(const Attention* step) { return kv_record_bytes(step->key_type, step->head_size); }

// Applies RMSNorm, unless `norm` is null, and then RoPE to a head of a query or a key.
static void norm_and_rotate(float* head, const Attention* step, const float* norm, int size, Axes axes) {
  if (norm) normalise(head, head, norm, size, step->eps);
  for (int pair = 0; pair < step->rotated / 2; pair++)
    rotate_pair(head, pair, pair_angle(step, axes, pair), step->rope_gain, step->rotated, step->adjacent_pairs);
}

// Applies the Hadamard transform that goes with this type of record, if it has one (kv_hadamard_length in formulas.h).
static void hadamard(float* x, int type, int size) {
  const float inverse_sqrt_2 = 0.70710678f;
  for (int distance = 1; distance < kv_hadamard_length(type, size); distance *= 2) {
    for (int i = 0; i < size; i++) {
      if (i & distance) continue;  // the second of a pair
      float first = x[i];
      float second = x[i + distance];
      x[i] = inverse_sqrt_2 * (first + second);
      x[i + distance] = inverse_sqrt_2 * (first - second);
    }
  }
}

// ---- Writing

// Returns the first of the values that have the largest magnitude.
static float extreme_of(const float* x, int count) {
  float extreme = 0;
  for (int i = 0; i < count; i++) {
    if (magnitude(x[i]) > magnitude(extreme)) extreme = x[i];
  }
  return extreme;
}

// Writes the codes of a group, and returns its step.
static float store_int8_group(u8* codes, const float* x, int count) {
  u32 largest = magnitude(extreme_of(x, count));
  float gain = quantiser_gain(largest);
  for (int i = 0; i < count; i++) codes[i] = quantise(x[i], gain);
  return quantiser_step(largest);
}

static float store_q4_group(u8* codes, const float* x, int count) {
  float extreme = extreme_of(x, count);
  for (int byte = 0; byte < count / 2; byte++) {
    int low = byte / KV_WORD_BYTES * Q4_PER_WORD + byte % KV_WORD_BYTES;
    int high = low + Q4_PER_WORD / 2;
    codes[byte] = four_bit_code(x[low], extreme) | four_bit_code(x[high], extreme) << 4;
  }
  return extreme / -KV_Q4_BIAS;
}

// Writes x as a record, and may overwrite x.
static void store_record(u8* record, float* x, int type, int size) {
  if (type == KV_FP16) {
    for (int i = 0; i < size; i++) ((u16*)record)[i] = float_to_half(x[i]);
    return;
  }
  hadamard(x, type, size);
  u16* steps = (u16*)(record + kv_code_bytes(type, size));
  for (int first = 0; first < size; first += GROUP_VALUES) {
    int count = MIN(GROUP_VALUES, size - first);
    u8* codes = record + kv_code_bytes(type, first);
    float step = type == KV_INT8 ? store_int8_group(codes, x + first, count) : store_q4_group(codes, x + first, count);
    steps[first / GROUP_VALUES] = float_to_half(step);
  }
}

// ---- Reading

// Returns value i of the four or eight in a word of codes. Shifts of whole words are what vectorises well.
INLINE float code_in_word(u32 word, int i, int type) {
  if (type == KV_INT8) return (i32)(word << (24 - 8 * i)) >> 24;
  int shift = i % KV_WORD_BYTES * 8 + i / KV_WORD_BYTES * 4;
  return (i32)(word >> shift & 0xf) - KV_Q4_BIAS;
}

// Returns the step of the group that holds value i of a record.
INLINE float step_of_value(const u8* record, int i, int type, int size) {
  return half_at(record + kv_code_bytes(type, size) + i / GROUP_VALUES * sizeof(u16));
}

INLINE void load_keys_of_type(float (*restrict keys)[TILE_RECORDS], const u8* const* records, int type, int size) {
  int values_per_word = Q4_PER_WORD * KV_WORD_BYTES / kv_code_bytes(type, Q4_PER_WORD);
  int word_count = size / values_per_word;
  // The records are transposed as words, while they are a half to an eighth of their size as floats.
  u32 words[word_count][TILE_RECORDS];
  for (int t = 0; t < TILE_RECORDS; t++) {
    for (int w = 0; w < word_count; w++) words[w][t] = u32_at(records[t] + w * KV_WORD_BYTES);
  }
  float steps[TILE_RECORDS];
  for (int w = 0; w < word_count; w++) {
    int first = w * values_per_word;
    if (type == KV_FP16) {
      float pairs[TILE_RECORDS][2];
      halves_to_floats(pairs[0], (const u8*)words[w], 2 * TILE_RECORDS);
      for (int i = 0; i < values_per_word; i++) {
        for (int t = 0; t < TILE_RECORDS; t++) keys[first + i][t] = pairs[t][i];
      }
      continue;
    }
    if (first % GROUP_VALUES == 0) {
      for (int t = 0; t < TILE_RECORDS; t++) steps[t] = step_of_value(records[t], first, type, size);
    }
    for (int i = 0; i < values_per_word; i++) {
      for (int t = 0; t < TILE_RECORDS; t++) keys[first + i][t] = steps[t] * code_in_word(words[w][t], i, type);
    }
  }
}

// Decodes a tile of keys, transposed: keys[i][t] is value i of record t.
static void load_keys(float (*keys)[TILE_RECORDS], const u8* const* records, int type, int size) {
  // Each branch inlines a copy for its type.
  if (type == KV_FP16)
    load_keys_of_type(keys, records, KV_FP16, size);
  else if (type == KV_INT8)
    load_keys_of_type(keys, records, KV_INT8, size);
  else
    load_keys_of_type(keys, records, KV_Q4, size);
}

// Decodes `count` values from `first` on, which lie in one group.
INLINE void load_value_group(float* restrict out, const u8* restrict record, int first, int count, int type, int size) {
  const u8* codes = record + kv_code_bytes(type, first);
  float step = step_of_value(record, first, type, size);
  if (type == KV_INT8) {
    for (int i = 0; i < count; i++) out[first + i] = step * (i8)codes[i];
    return;
  }
  for (int w = 0; w < count / Q4_PER_WORD; w++) {
    u32 word = u32_at(codes + w * KV_WORD_BYTES);
    for (int i = 0; i < Q4_PER_WORD; i++) out[first + w * Q4_PER_WORD + i] = step * code_in_word(word, i, KV_Q4);
  }
}

INLINE void load_value(float* restrict out, const u8* restrict record, int type, int size) {
  if (type == KV_FP16) {
    halves_to_floats(out, record, size);
    return;
  }
  int first = 0;
  for (; first + GROUP_VALUES <= size; first += GROUP_VALUES)
    load_value_group(out, record, first, GROUP_VALUES, type, size);
  if (first < size) load_value_group(out, record, first, size - first, type, size);
}
