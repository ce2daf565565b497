// The dot products of all pairs of a sample's vectors, read where they lie, and their gradient.
#pragma once

#include "shard.h"

namespace densedemo {

using tensorflow::OpKernel;

// The op's first `count` inputs, each [samples, width].
struct Vectors {
  Vectors(OpKernelContext* ctx, int count) : count(count), pairs(count * (count - 1) / 2) {
    valid = ctx->input(0).dims() == 2;
    for (int i = 0; i < count; ++i) {
      valid = valid && ctx->input(i).shape() == ctx->input(0).shape();
      data.push_back(ctx->input(i).flat<float>().data());
    }
    if (valid) samples = ctx->input(0).dim_size(0), width = ctx->input(0).dim_size(1);
  }

  // Calls body(sample, its vectors side by side, width).
  template <typename Body>
  void ForSamples(OpKernelContext* ctx, Body body) const {
    Threads(ctx).Ranges(samples, pairs * width / 4 + 1, [&](int64_t begin, int64_t end) {
      std::vector<float> room(count * width + 16);
      float* near = room.data() + (-reinterpret_cast<uintptr_t>(room.data()) % 64) / sizeof(float);
      WithWidth(width, [&](auto width) {
        for (int64_t s = begin; s < end; ++s) {
          for (int i = 0; i < count; ++i) {
            CopyRow(near + i * width, data[i] + s * width, width);
            if (s + 1 < end) PrefetchRow(data[i] + (s + 1) * width, width);
          }
          body(s, near, width);
        }
      });
    });
  }

  const int count, pairs;
  std::vector<const float*> data;
  int64_t samples = 0;
  int width = 0;
  bool valid;
};

// Sixteen floats, in as many registers as this CPU needs for them.
using Lanes = float __attribute__((vector_size(64), aligned(4), may_alias));

inline Lanes LoadLanes(const float* from) { return *reinterpret_cast<const Lanes*>(from); }

template <typename Width>
inline float Dot(const float* a, const float* b, Width width) {
  float sum = 0;
  int k = 0;
  if (width >= 16) {
    Lanes lanes = LoadLanes(a) * LoadLanes(b);
    for (k = 16; k + 16 <= width; k += 16) lanes += LoadLanes(a + k) * LoadLanes(b + k);
    using Half = float __attribute__((vector_size(32)));
    using Quarter = float __attribute__((vector_size(16)));
    Half halves[2];
    Quarter quarters[2];
    std::memcpy(halves, &lanes, sizeof(lanes));
    const Half half = halves[0] + halves[1];
    std::memcpy(quarters, &half, sizeof(half));
    const Quarter quarter = quarters[0] + quarters[1];
    sum = (quarter[0] + quarter[2]) + (quarter[1] + quarter[3]);
  }
  for (; k < width; ++k) sum += a[k] * b[k];
  return sum;
}

DENSEDEMO_OP(PairDots).Input("vectors: count * float").Output("dots: float").Attr("count: int >= 1");

class PairDotsOp : public OpKernel {
 public:
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* ctx) override {
    const Vectors in(ctx, ctx->num_inputs());
    OP_REQUIRES(ctx, in.valid, Mismatch());
    Tensor* out;
    OP_REQUIRES_OK(ctx, ctx->allocate_output(0, {in.samples, in.pairs}, &out));
    float* dots = out->flat<float>().data();
    in.ForSamples(ctx, [&](int64_t sample, const float* __restrict x, auto width) {
      float* __restrict next = dots + sample * in.pairs;
      for (int i = 1; i < in.count; ++i) {
        for (int j = 0; j < i; ++j) *next++ = Dot(x + i * width, x + j * width, width);
      }
    });
  }
};

DENSEDEMO_OP(PairDotsGrad)
    .Input("vectors: count * float")
    .Input("upstream: float")
    .Output("gradients: count * float")
    .Attr("count: int >= 1");

class PairDotsGradOp : public OpKernel {
 public:
  using OpKernel::OpKernel;
  void Compute(OpKernelContext* ctx) override {
    const Vectors in(ctx, ctx->num_inputs() - 1);
    const auto upstream = ctx->input(in.count).flat<float>();
    OP_REQUIRES(ctx, in.valid && upstream.size() == in.samples * in.pairs, Mismatch());
    std::vector<float*> gradients;
    for (int i = 0; i < in.count; ++i) {
      Tensor* out;
      OP_REQUIRES_OK(ctx, ctx->allocate_output(i, ctx->input(i).shape(), &out));
      gradients.push_back(out->flat<float>().data());
    }
    in.ForSamples(ctx, [&](int64_t sample, const float* x, auto width) {
      const float* slopes = upstream.data() + sample * in.pairs;
      for (int i = 0; i < in.count; ++i) {
        float* out = gradients[i] + sample * width;
        int k = 0;
        for (; k + 64 <= width; k += 64) {
          Lanes a = {}, b = {}, c = {}, d = {};
          ForPartners(slopes, i, in.count, [&](int j, float slope) {
            const float* from = x + j * width + k;
            a += slope * LoadLanes(from), b += slope * LoadLanes(from + 16);
            c += slope * LoadLanes(from + 32), d += slope * LoadLanes(from + 48);
          });
          Lanes* to = reinterpret_cast<Lanes*>(out + k);
          to[0] = a, to[1] = b, to[2] = c, to[3] = d;
        }
        for (; k + 16 <= width; k += 16) {
          Lanes sum = {};
          ForPartners(slopes, i, in.count, [&](int j, float slope) { sum += slope * LoadLanes(x + j * width + k); });
          *reinterpret_cast<Lanes*>(out + k) = sum;
        }
        if (k == width) continue;
        std::fill(out + k, out + width, 0.0f);
        ForPartners(slopes, i, in.count, [&](int j, float slope) { AddRow(out + k, x + j * width + k, slope, width - k); });
      }
    });
  }

 private:
  // Calls add(j, the slope of the pair of i and j) for all j but i.
  template <typename Add>
  __attribute__((always_inline)) static inline void ForPartners(const float* slopes, int i, int count, Add add) {
    for (int j = 0; j < i; ++j) add(j, slopes[i * (i - 1) / 2 + j]);
    for (int j = i + 1, at = i * (i + 1) / 2 + i; j < count; at += j++) add(j, slopes[at]);
  }
};

}  // namespace densedemo
