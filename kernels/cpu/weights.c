// Finds the quant groups in a row of weights, and decodes whole rows into floats.

// Decodes the group of this number, counted from the quant block at `blocks`.
INLINE Group decode_group(int type, const u8* blocks, int group, const u8* codebook) {
  int groups_per_block = block_weights(type) / GROUP_VALUES;
  return decode(type, blocks + group / groups_per_block * block_bytes(type), group % groups_per_block, codebook);
}

INLINE void group_to_floats(float* out, Group group) {
  i8 q[2][HALF_VALUES];
  memcpy(q, &group.q, sizeof q);
  for (int half = 0; half < 2; half++) {
    float step = group.d * group.scale[half];
    float minimum = group.dmin * group.min[half];
    for (int i = 0; i < HALF_VALUES; i++) out[half * HALF_VALUES + i] = step * (q[half][i] - group.bias) + minimum;
  }
}

// Decodes one row of a matrix of any type into floats.
static void decode_floats(float* restrict out, const Matrix* matrix, const u8* restrict row) {
  int columns = matrix->columns;
  if (matrix->type == F32) {
    memcpy(out, row, columns * sizeof(float));
  } else if (matrix->type == F16) {
    halves_to_floats(out, row, columns);
  } else if (matrix->type == BF16) {
    for (int i = 0; i < columns; i++) out[i] = bits_float(u16_at(row + i * sizeof(u16)) << 16);
  } else {
    for (int group = 0; group < columns / GROUP_VALUES; group++)
      group_to_floats(out + group * GROUP_VALUES, decode_group(matrix->type, row, group, matrix->codebook));
  }
}
