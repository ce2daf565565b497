// Causal self-attention over ragged sequences. cpu/layers/self_attention.h describes the operands.
//
// A warp takes one head of one item. Each lane weighs one of 32 other items, and then the lanes share the columns of
// the weighted sum. No weight is stored, and every sum has one owner, so a rerun is equal bit for bit.
#pragma once

#include "../common/layers.h"
#include "../common/sequences.h"
#include "runtime/stream.cuh"

namespace densedemo {

constexpr int kWarpBits = 5, kWarp = 1 << kWarpBits;

// What a softmax knows of a query's whole row: the logarithm of its divisor, and the mean gradient of its weights.
struct RowSummary {
  float log_sum, mean_slope;
};

// A pair's weight, and the gradient of its score.
struct Weighed {
  float weight, slope;
};

template <bool kSoftmax>
struct SelfAttention {
  DD_DEVICE int64_t Offset(int item, int head) const { return (int64_t{item} * heads + head) * width; }

  // The two ends of an item's sequence. They stay within the items, whatever the splits are.
  DD_DEVICE int FirstOf(int item) const { return int(Min<uint64_t>(splits[SampleOf(item)], item)); }
  DD_DEVICE int EndOf(int item) const { return int(Min<uint64_t>(splits[SampleOf(item) + 1], items)); }
  DD_DEVICE int SampleOf(int item) const {
    return PartitionPoint(samples - 1, [=, ends = splits + 1](int sample) { return ends[sample] <= item; });
  }

  DD_DEVICE float Dot(const float* left, int i, const float* right, int j, int head) const {
    const float *const a = left + Offset(i, head), *const b = right + Offset(j, head);
    float sum = 0;
    for (int k = 0; k < width; ++k) sum += a[k] * b[k];
    return sum;
  }

  DD_DEVICE int DistanceSlot(int i, int j) const { return Min(i - j, longest - 1); }

  DD_DEVICE float Score(int i, int j, int head) const {
    const float product = Dot(queries, i, keys, j, head);
    if constexpr (kSoftmax) return product * scale;
    return product + of_distance[DistanceSlot(i, j)] + (of_time ? of_time[TimeBucket(integers[i], integers[j])] : 0);
  }

  // Weighs key j for query i, whose sequence starts at `first`. `of_weight` is the weight's gradient.
  DD_DEVICE Weighed Weigh(int i, int j, int head, int first, RowSummary row, float of_weight = 0) const {
    const float score = Score(i, j, head);
    if constexpr (kSoftmax) {
      const float share = expf(score - row.log_sum);
      const bool is_kept = !integers || mask.Keeps(integers[i * heads + head], uint32_t(j - first));
      const float weight = is_kept ? share * mask.scale : 0;
      return {weight, scale * (weight * of_weight - share * row.mean_slope)};
    }
    const float sigmoid = 1 / (1 + expf(-score)), value = score * sigmoid;
    return {scale * value, scale * of_weight * (sigmoid + value * (1 - sigmoid))};
  }

  DD_DEVICE float LogSum(const Team& team, int i, int head, int first) const {
    if constexpr (!kSoftmax) return 0;
    float highest = -3e38f, sum = 0;
    for (int j = first + team.lane; j <= i; j += kWarp) {
      const float score = Score(i, j, head), higher = score > highest ? score : highest;
      sum = sum * expf(highest - higher) + expf(score - higher);
      highest = higher;
    }
    const float of_all = team.Max(highest);
    return of_all + logf(team.Sum(sum * expf(highest - of_all)));
  }

  // Adds `count` rows from item `first` on to one row of `out`, each times one lane's factor.
  DD_DEVICE void AddRows(const Team& team, float* out, const float* rows, int first, int count, int head,
                         float factor) const {
    for (int start = 0; start < width; start += kWarp) {
      const int column = Min(start + team.lane, width - 1);
      float sum = 0;
      for (int n = 0; n < count; ++n) sum += team.FromLane(factor, n) * rows[Offset(first + n, head) + column];
      if (start + team.lane < width) out[column] += sum;
    }
  }

  const float *queries, *keys, *values, *of_distance, *of_time;
  const int64_t *splits, *integers;
  int samples, items, heads, width, longest;
  float scale;
  DropoutMask mask;
};

DD_DEVICE Team WarpOfLaunch() { return Team(int(blockIdx.x), int(gridDim.x), kWarpBits); }

template <bool kSoftmax>
DD_KERNEL_OF(3)
Attend(SelfAttention<kSoftmax> in, float* out) {
  const Team team = WarpOfLaunch();
  for (int query = team.first; query < in.items * in.heads; query += team.stride) {
    const int i = query / in.heads, head = query % in.heads, first = in.FirstOf(i);
    const RowSummary row{in.LogSum(team, i, head, first), 0};
    for (int start = first; start <= i; start += kWarp) {
      const float weight = in.Weigh(i, Min(start + team.lane, i), head, first, row).weight;
      in.AddRows(team, out + in.Offset(i, head), in.values, start, Min(kWarp, i + 1 - start), head, weight);
    }
  }
}

// Gives the queries' gradients. A softmax also gives its `rows`. HSTU adds the gradients of its biases to the warp's
// own row of `bias_sums`, in which each lane owns every 32nd number.
template <bool kSoftmax>
DD_KERNEL_OF(2)
QueryGradients(SelfAttention<kSoftmax> in, const float* upstream, const float* output, float* of_queries,
               RowSummary* rows, float* bias_sums) {
  const Team team = WarpOfLaunch();
  for (int query = team.first; query < in.items * in.heads; query += team.stride) {
    const int i = query / in.heads, head = query % in.heads, first = in.FirstOf(i);
    RowSummary row{};
    if constexpr (kSoftmax) {
      row = {in.LogSum(team, i, head, first), in.Dot(upstream, i, output, i, head)};
      if (!team.lane) rows[query] = row;
    }
    for (int start = first; start <= i; start += kWarp) {
      const int j = Min(start + team.lane, i), count = Min(kWarp, i + 1 - start);
      const float slope = in.Weigh(i, j, head, first, row, in.Dot(upstream, i, in.values, j, head)).slope;
      in.AddRows(team, of_queries + in.Offset(i, head), in.keys, start, count, head, slope);
      for (int n = 0; !kSoftmax && n < count; ++n) {
        float* const sums = bias_sums + int64_t{team.first} * (in.longest + kTimeBuckets);
        const float of_pair = team.FromLane(slope, n);
        const int distance = in.DistanceSlot(i, start + n);
        if (distance % kWarp == team.lane) sums[distance] += of_pair;
        const int bucket = in.of_time ? TimeBucket(in.integers[i], in.integers[start + n]) : -1;
        if (bucket % kWarp == team.lane) sums[in.longest + bucket] += of_pair;
      }
    }
  }
}

template <bool kSoftmax>
DD_KERNEL_OF(2)
KeyGradients(SelfAttention<kSoftmax> in, const float* upstream, const RowSummary* rows, float* of_keys,
             float* of_values) {
  const Team team = WarpOfLaunch();
  for (int key = team.first; key < in.items * in.heads; key += team.stride) {
    const int j = key / in.heads, head = key % in.heads, first = in.FirstOf(j), end = in.EndOf(j);
    for (int start = j; start < end; start += kWarp) {
      const int i = Min(start + team.lane, end - 1), count = Min(kWarp, end - start);
      const RowSummary row = kSoftmax ? rows[i * in.heads + head] : RowSummary{};
      const Weighed pair = in.Weigh(i, j, head, first, row, in.Dot(upstream, i, in.values, j, head));
      in.AddRows(team, of_keys + in.Offset(j, head), in.queries, start, count, head, pair.slope);
      in.AddRows(team, of_values + in.Offset(j, head), upstream, start, count, head, pair.weight);
    }
  }
}

// A warp sums one column of a matrix.
DD_KERNEL SumColumns(const float* matrix, int rows, int pitch, int columns, float* sums) {
  const Team team = WarpOfLaunch();
  for (int column = team.first; column < columns; column += team.stride) {
    float sum = 0;
    for (int64_t row = team.lane; row < rows; row += kWarp) sum += matrix[row * pitch + column];
    sum = team.Sum(sum);
    if (!team.lane) sums[column] = sum;
  }
}

// Checks a call's operands, which start at `first_operand`, and launches its kernels.
template <bool kSoftmax>
class AttentionCall {
 public:
  AttentionCall(Stream& stream, const LayerCall& call, int64_t first_operand)
      : stream_(stream), call_(call), first_(first_operand), in_(Checked(call, first_operand)) {}

  void Forward() { stream_.LaunchBlocks(Attend<kSoftmax>, Blocks(kMostBlocks), 0, in_, ZerosLike(0)); }

  void Backward() {
    const LayerTensor &upstream = call_.operands[0], &output = call_.operands[1];
    RequireFit(AreAlike(upstream, call_.operands[first_]) && AreAlike(upstream, output));
    float *const of_queries = ZerosLike(0), *const of_keys = ZerosLike(1), *const of_values = ZerosLike(2);
    const int slots = kSoftmax ? 0 : in_.longest + kTimeBuckets;
    const int blocks = Blocks(DivideUp(kMostBiasSums, kWarpsInBlock * (slots + 1))), warps = blocks * kWarpsInBlock;
    float* const sums = stream_.FillBytes(stream_.Scratch<float>(int64_t{warps} * slots), 0, int64_t{warps} * slots);
    RowSummary* const rows = stream_.Scratch<RowSummary>(kSoftmax ? in_.items * in_.heads : 0);
    const float *const slopes = upstream.values, *const outputs = output.values;
    stream_.LaunchBlocks(QueryGradients<kSoftmax>, blocks, 0, in_, slopes, outputs, of_queries, rows, sums);
    stream_.LaunchBlocks(KeyGradients<kSoftmax>, Blocks(kMostBlocks), 0, in_, slopes,
                         static_cast<const RowSummary*>(rows), of_keys, of_values);
    for (int64_t bias = 3, start = 0; first_ + bias < call_.count; ++bias, start += in_.longest) {
      const int columns = int(call_.operands[first_ + bias].columns);
      stream_.LaunchBlocks(SumColumns, int(DivideUp(columns, kWarpsInBlock)), 0,
                           static_cast<const float*>(sums + start), warps, slots, columns, ResultLike(bias));
    }
  }

 private:
  static constexpr int kWarpsInBlock = kBlock / kWarp, kMostBlocks = 8192, kMostBiasSums = 1 << 22;

  static bool AreAlike(const LayerTensor& a, const LayerTensor& b) {
    return a.rows == b.rows && a.columns == b.columns;
  }

  static SelfAttention<kSoftmax> Checked(const LayerCall& call, int64_t first) {
    const LayerTensor* const given = call.operands + first;
    const int64_t biases = call.count - first - 3, heads = int64_t(call.option);
    RequireFit(kSoftmax ? biases == 0 : biases == 1 || biases == 2);
    const int64_t items = given[0].rows, longest = biases ? given[3].columns : 1;
    RequireFit(heads > 0 && given[0].columns > 0 && given[0].columns % heads == 0 && AreAlike(given[0], given[1]) &&
               AreAlike(given[0], given[2]) && call.split_count > (items > 0) && longest > 0);
    RequireFit((biases < 1 || given[3].rows == 1) && (biases < 2 || AreAlike(given[4], {nullptr, 1, kTimeBuckets})));
    RequireFit(call.integer_count == (biases == 2 ? items : kSoftmax && call.rate ? items * heads : 0));
    Require(items * heads < 1 << 30 && call.split_count < 1 << 30, "attention takes under 2^30 items on a GPU");
    const int width = int(given[0].columns / heads);
    // clang-format off
    return {given[0].values, given[1].values, given[2].values,
            biases ? given[3].values : nullptr, biases == 2 ? given[4].values : nullptr,
            call.splits, call.integer_count ? call.integers : nullptr,
            int(call.split_count - 1), int(items), int(heads), width, int(longest),
            kSoftmax ? 1 / std::sqrt(float(width)) : 1.0f / longest, DropoutMask(call.rate)};
    // clang-format on
  }

  int Blocks(int64_t most) const {
    return int(Min(DivideUp(in_.items * in_.heads, kWarpsInBlock), Min<int64_t>(most, kMostBlocks)));
  }

  float* ResultLike(int64_t operand) const {
    LayerTensor result = call_.operands[first_ + operand];
    if (call_.allocate(call_.context, first_ + operand, &result)) return result.values;
    throw Error(Status::kOutOfMemory, "the GPU has no room for the results of attention");
  }

  float* ZerosLike(int64_t operand) const {
    return stream_.FillBytes(ResultLike(operand), 0, int64_t{in_.items} * in_.heads * in_.width);
  }

  Stream& stream_;
  const LayerCall& call_;
  const int64_t first_;
  const SelfAttention<kSoftmax> in_;
};

}  // namespace densedemo
