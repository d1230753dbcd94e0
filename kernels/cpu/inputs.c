// Turns rows of floats into the InputOctets (octet.h) that multiply() takes.
//
//   x    float[row][columns]
//   out  InputOctet[row][octets_of(columns)]
//
// The quantiser is exact.h's, so the GPU gets the same integers. A row is prepared once and then meets hundreds of
// weight rows, so the time spent here is small.

// Quantises one group of `octet->x`, and fills in its step and its sums.
INLINE Bytes quantise_group(InputOctet* octet, int group) {
  const float* x = octet->x + group * GROUP_VALUES;
  u32 largest = 0;
  for (int i = 0; i < GROUP_VALUES; i++) largest = MAX(largest, magnitude(x[i]));
  float gain = quantiser_gain(largest);
  i8 q[GROUP_VALUES];
  for (int i = 0; i < GROUP_VALUES; i++) q[i] = quantise(x[i], gain);

  octet->d[group] = quantiser_step(largest);
  for (int half = 0; half < 2; half++) {
    i32 sum = 0;
    for (int i = 0; i < HALF_VALUES; i++) sum += q[half * HALF_VALUES + i];
    octet->sum[half_index(group, half)] = sum;
  }
  Bytes bytes;
  memcpy(&bytes, q, sizeof q);
  return bytes;
}

// Prepares `count` values, and pads the octet with zeros.
static void prepare_octet(InputOctet* out, const float* x, int count) {
  copy_floats(out->x, x, count);
  clear_floats(out->x + count, OCTET_VALUES - count);
  Bytes groups[OCTET_GROUPS];
  for (int group = 0; group < OCTET_GROUPS; group++) groups[group] = quantise_group(out, group);
  store_inputs(out, groups);
}

typedef struct {
  InputOctet* out;
  const float* x;
  int columns;
  const bool* is_wanted;
} InputWork;

static void prepare_input_row(const void* context, int row) {
  const InputWork* work = context;
  if (work->is_wanted && !work->is_wanted[row]) return;
  InputOctet* out = work->out + row * octets_of(work->columns);
  const float* x = work->x + (u64)row * work->columns;
  for (int first = 0; first < work->columns; first += OCTET_VALUES)
    prepare_octet(&out[first / OCTET_VALUES], x + first, MIN(work->columns - first, OCTET_VALUES));
}

// Returns the prepared rows, in scratch memory. `is_wanted` says which rows will be used, or is null if all will.
static const InputOctet* prepare_inputs(Pool* pool, const float* x, int rows, int columns, const bool* is_wanted) {
  InputWork work = {
      .out = scratch(pool, (u64)rows * octets_of(columns) * sizeof(InputOctet)),
      .x = x,
      .columns = columns,
      .is_wanted = is_wanted,
  };
  parallel(pool, rows, prepare_input_row, &work);
  return work.out;
}
