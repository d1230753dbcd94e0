// The steps of the vision tower (tower.h) that treat each row by itself.
//
// blockIdx.y is the row, and the threads share its values. All are bound by memory.
#include "collectives.cuh"
#include "halves.cuh"
#include "tower_formulas.h"

#define ROW ((u64)blockIdx.y)

#ifdef BUILD_TOWER_PATCHES
KERNEL void tower_patches(const TowerPatches& a) {
  PatchPlace place = place_of_patch(ROW, a.across);
  FOR_THREADS (i, PATCH_VALUES) {
    a.out[ROW * PATCH_VALUES + i] = float_to_half(patch_value(&a, place, i));
  }
}
#endif

#ifdef BUILD_TOWER_PLACE
KERNEL void tower_place(const TowerPlace& a) {
  PatchPlace place = place_of_patch(ROW, a.across);
  Between lines = table_entries(place.line, a.span.count / a.across, SIDE);
  Between columns = table_entries(place.column, a.across, SIDE);
  FOR_THREADS (i, WIDTH) {
    a.residual[ROW * WIDTH + i] = a.y[ROW * WIDTH + i] + table_value(&a, lines, columns, i);
  }
}
#endif

#ifdef BUILD_TOWER_ADD_NORM
// The values stay in registers between the sums and the scaling.
KERNEL void tower_add_norm(const TowerAddNorm& a) {
  constexpr int PASSES = CEIL_DIV(WIDTH / QUAD, THREADS);
  auto column_of = [](int pass) -> int { return QUAD * (pass * THREADS + threadIdx.x); };
  float4 values[PASSES] = {};
  float sum = 0;
  UNROLLED (pass, PASSES) {
    int column = column_of(pass);
    if (column < WIDTH) {
      float* residual = a.residual + ROW * WIDTH + column;
      values[pass] = plus(quad_at(residual), plus(quad_at(a.y + ROW * WIDTH + column), quad_at(a.y_bias + column)));
      *(float4*)residual = values[pass];
      sum += pairwise_sum(values[pass]);
    }
  }
  float mean = block_sum(sum) / WIDTH;

  float squares = 0;
  UNROLLED (pass, PASSES) {
    if (column_of(pass) < WIDTH) {
      values[pass] = plus(values[pass], {-mean, -mean, -mean, -mean});
      squares += pairwise_dot(values[pass], values[pass]);
    }
  }
  float factor = inverse_rms(block_sum(squares), WIDTH, a.eps);

  UNROLLED (pass, PASSES) {
    int column = column_of(pass);
    if (column < WIDTH) {
      float4 normed = multiply_add(times(values[pass], factor), quad_at(a.weight + column), quad_at(a.bias + column));
      store_quad(a.out + ROW * WIDTH + column, saturated(normed));
    }
  }
}
#endif

#ifdef BUILD_TOWER_ACTIVATE
KERNEL void tower_activate(const TowerActivate& a) {
  FOR_THREADS (quad, WIDTH / QUAD) {
    u16* halves = a.x + ROW * WIDTH + QUAD * quad;
    float4 x = plus(load_quad(halves), quad_at(a.bias + QUAD * quad));
    float4 results = {activated(x.x, ACTIVATION), activated(x.y, ACTIVATION), activated(x.z, ACTIVATION),
                      activated(x.w, ACTIVATION)};
    store_quad(halves, saturated(results));
  }
}
#endif
