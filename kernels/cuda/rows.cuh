// Lets one kernel serve a decode window and a span of a prefill pass. common/rows.h describes such steps.
//
// The launcher says which it is by IS_PREFILL. A kernel is a template over its arguments, and begins like this:
//
//   const Latent& a = step_of(arguments);
//   auto rows = rows_of(arguments);
#pragma once
#include "halves.cuh"
#include "prompt.h"
#include "rows.h"

INLINE float4 load_quad(const float* p) { return quad_at(p); }
INLINE void store_quad(float* p, float4 v) { *(float4*)p = v; }

// A kernel numbers the rows of its launch from 0. Each kind of rows has:
//   await()              waits for the inputs
//   count()
//   at(i)                the row's position, its slot, and how many rows of its sequence precede it in the activations
//   index(i)             the row's index in the activations
//   carried(first, i)    the row's own part of some carried values
//   residual()           that of the row with index 0
template <class Step>
struct WindowRows {
  const Step& a;

  METHOD void await() const { await_inputs(); }
  METHOD int count() const { return a.window->rows; }
  METHOD Row at(int i) const { return a.window->row[i]; }
  METHOD u64 index(int i) const { return i; }
  METHOD float* residual() const { return a.residual; }

  template <class T>
  METHOD T* carried(T* first, int i) const {
    return (T*)carried_by(first, i, a.carried_bytes);
  }
};

template <class Step>
struct SpanRows {
  const Step& a;
  const Span& span;

  METHOD void await() const {}
  METHOD int count() const { return span.count; }
  METHOD u64 index(int i) const { return span.done + i; }
  METHOD float* residual() const { return a.residual ? a.residual : span.residual; }

  METHOD Row at(int i) const {
    return {.position = span.position + span.done + i, .slot = span.slot, .earlier = span.done + i};
  }

  template <class T>
  METHOD T* carried(T* first, int i) const {
    return (T*)carried_by(first, span.row + span.done + i, a.carried_bytes);
  }
};

#if IS_PREFILL
using Activation = u16;

template <class Arguments>
INLINE const auto& step_of(const Arguments& arguments) {
  return arguments.step;
}

template <class Arguments>
INLINE auto rows_of(const Arguments& arguments) {
  return SpanRows<decltype(arguments.step)>{arguments.step, arguments.span};
}
#else
using Activation = float;

template <class Step>
INLINE const Step& step_of(const Step& arguments) {
  return arguments;
}

template <class Step>
INLINE auto rows_of(const Step& arguments) {
  return WindowRows<Step>{arguments};
}
#endif
