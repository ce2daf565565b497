// Sums the outputs' gradients for each vector of the reply, on the asking worker.
#pragma once

#include "gather.h"

namespace densedemo {

// Rows to add up: row `sources[i]` (or i) of `values`, times `weights[i]` (or 1), goes to the
// row that starts at `offsets[i]`.
struct Addends {
  int64_t count;
  const int32_t* offsets;
  const float* values;
  int64_t pitch;
  const int32_t* sources;
  const float* weights;

  const float* Source(int64_t i) const { return values + (sources ? sources[i] : i) * pitch; }
  float Weight(int64_t i) const { return weights ? weights[i] : 1; }
};

template <typename Width>
inline void AddRange(const Addends in, int64_t begin, int64_t end, Width width, float* sums) {
  for (int64_t i = begin; i < end; ++i) {
    if (width >= 16 && i + kAhead < end) {
      PrefetchRow(sums + in.offsets[i + kAhead], width);
      if (in.pitch > width) PrefetchRow(in.Source(i + kAhead), width);
    }
    AddRow(sums + in.offsets[i], in.Source(i), in.Weight(i), width);
  }
}

// Adds the rows whose target hashes to `part`.
template <typename Width>
inline void AddPart(const Addends in, uint64_t part, uint64_t parts, Width width, float* sums) {
  constexpr int64_t kBlock = 2048;
  int64_t mine[kBlock];
  for (int64_t start = 0; start < in.count; start += kBlock) {
    int64_t found = 0;
    for (int64_t i = start; i < std::min(start + kBlock, in.count); ++i) {
      const uint64_t hash = uint32_t(in.offsets[i]) * 0x9E3779B97F4A7C15ull >> 32;
      mine[found] = i;
      found += (hash * parts >> 32) == part;
    }
    for (int64_t k = 0; k < found; ++k) {
      if (k + kAhead / 2 < found) {
        PrefetchRow(sums + in.offsets[mine[k + kAhead / 2]], width);
        PrefetchRow(in.Source(mine[k + kAhead / 2]), width);
      }
      AddRow(sums + in.offsets[mine[k]], in.Source(mine[k]), in.Weight(mine[k]), width);
    }
  }
}

// Adds the inputs into `sums`, which holds `size` floats. The order of additions depends on the
// inputs alone, so the rounding is the same in every run and on any number of threads.
inline void SumRows(const Threads& threads, const std::vector<Addends>& inputs, int row_width, float* sums,
                    int64_t size) {
  int64_t floats = 0;
  for (const Addends& in : inputs) floats += in.count * row_width;

  // Many inputs to few rows: a fixed number of runs of the input each get sums of their own.
  constexpr int kRuns = 16;
  if (floats >= std::max<int64_t>(size, 8192) * 4 * kRuns) {
    std::vector<float> partial(kRuns * size);
    threads.Ranges(kRuns, floats / kRuns, [&](int64_t first, int64_t last) {
      WithWidth(row_width, [&](auto width) {
        for (int64_t run = first; run < last; ++run) {
          for (const Addends& in : inputs) {
            AddRange(in, in.count * run / kRuns, in.count * (run + 1) / kRuns, width, &partial[run * size]);
          }
        }
      });
    });
    // Other tables' sums lie in between, and other threads may be writing them.
    for (int64_t i = 0; i < kRuns * size; i += size) {
      for (int64_t j = 0; j < size; ++j) {
        if (partial[i + j] != 0) sums[j] += partial[i + j];
      }
    }
    return;
  }

  // Otherwise one thread sums each row. Rows narrower than a cache line would have every thread
  // read all the input, so one thread takes them all.
  const int parts = row_width < 16 ? 1 : threads.For(floats);
  threads.Each(parts, [&](int part) {
    WithWidth(row_width, [&](auto width) {
      for (const Addends& in : inputs) {
        parts == 1 ? AddRange(in, 0, in.count, width, sums) : AddPart(in, part, parts, width, sums);
      }
    });
  });
}

inline void ReduceGradients(const Threads& all, const TableSpec* tables, const FeaturesByTable& batch,
                            const Segments& segments, float* sums) {
  all.Ranges(segments.floats, 1, [&](int64_t begin, int64_t end) { std::fill(sums + begin, sums + end, 0.0f); });
  std::vector<int64_t> work;
  for (int t = 0; t < batch.tables(); ++t) work.push_back(batch.keys[t] * tables[t].width);
  all.Tasks(work, [&](int t, const Threads& threads) {
    std::vector<Addends> addends;
    std::deque<std::vector<int32_t>> all_numbers;
    std::deque<std::vector<float>> all_factors;
    for (const Feature& feature : batch.features[t]) {
      Addends& in = addends.emplace_back(Addends{feature.count, feature.positions, feature.vectors,
                                                 PitchOf(feature, tables[t].width), nullptr, nullptr});
      if (!IsPooled(feature)) continue;
      RequireInt32(feature.bags);
      int32_t* offsets = all_numbers.emplace_back(feature.count).data();
      int32_t* bags = all_numbers.emplace_back(feature.count).data();
      float* factors = ScalesGradients(feature) ? all_factors.emplace_back(feature.count).data() : nullptr;
      int64_t count = 0;
      ForEachKey(feature, [&](int64_t i, int64_t bag, float factor) {
        offsets[count] = feature.positions[i];
        bags[count] = int32_t(bag);
        if (factors) factors[count] = factor;
        count += feature.positions[i] != kInSum;
      });
      in = {count, offsets, in.values, in.pitch, bags, factors};
    }
    SumRows(threads, addends, int(tables[t].width), sums, segments.floats);
  });
}

inline void Densify(const Threads& threads, const DenseLayout& layout, const FeaturesByTable& batch, float* dense) {
  threads.Ranges(layout.floats, 1, [&](int64_t begin, int64_t end) { std::fill(dense + begin, dense + end, 0.0f); });
  for (int t = 0; t < batch.tables(); ++t) {
    const DenseLayout::Part part = layout.parts[t];
    for (const Feature& feature : batch.features[t]) {
      threads.Ranges(part.rows ? feature.count : 0, part.width, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          const int64_t row = part.RowOf(feature.keys[i]);
          if (row == kNoRow) continue;
          CopyRow(dense + part.first_float + row * part.width, feature.vectors + i * part.width, part.width);
          dense[part.first_flag + row] = 1;
        }
      });
    }
  }
}

}  // namespace densedemo
