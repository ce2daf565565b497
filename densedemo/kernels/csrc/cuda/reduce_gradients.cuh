// Sums the outputs' gradients for each vector of the reply, on the asking worker.
#pragma once

#include "sums.cuh"

namespace densedemo {

// Numbers a table's vectors on across their owners, and converts to and from positions in the reply.
struct ReplyTargets {
  struct Part {
    int64_t first_target, first_float, width;
  };

  DD_DEVICE int64_t operator()(const Feature& feature, int64_t i) const {
    const int64_t position = feature.positions[i];
    if (position == kInSum) return -1;
    const Part part = LastPart(feature.table, [=](const Part& it) { return it.first_float <= position; });
    return part.first_target + int(position - part.first_float) / int(part.width);
  }

  DD_DEVICE int64_t PositionOf(int64_t table, int64_t target) const {
    const Part part = LastPart(table, [=](const Part& it) { return it.first_target <= target; });
    return part.first_float + (target - part.first_target) * part.width;
  }

  template <typename Predicate>
  DD_DEVICE Part LastPart(int64_t table, Predicate holds) const {
    const Part* const own = parts + table * workers;
    return own[PartitionPoint(workers - 1, [=](int i) { return holds(own[i + 1]); })];
  }

  const Part* parts;  // [tables, workers]
  int workers;
};

DD_KERNEL_OF(3) WriteSums(Grid<TableTerms> grid, SortedTerms terms, ReplyTargets targets, float* sums) {
  const auto [table, team] = grid.Mine();
  for (int64_t number = terms.FirstRun(table) + team.first, end = terms.EndRun(table); number < end;
       number += team.stride) {
    const Run run = terms.RunAt(table, number);
    if (run.id == table.targets) continue;
    float* const sum = sums + targets.PositionOf(table.table, run.id);
    for (int column = team.first_column(); column < table.width; column += team.column_stride()) {
      StoreQuad(sum, column, table.width, terms.Total(table, run, column));
    }
  }
}

inline void ReduceGradients(Stream& stream, const TableSpec* tables, const FeaturesByTable& batch,
                            const Segments& segments, float* sums) {
  const int workers = int(tables[0].workers);
  std::vector<TargetSpace> spaces;
  for (int t = 0; t < batch.tables(); ++t) spaces.push_back({0, tables[t].width});
  std::vector<ReplyTargets::Part> parts(segments.all.size());
  for (const Segment& segment : segments.all) {
    TargetSpace& space = spaces[segment.table];
    parts[segment.table * workers + segment.worker] = {space.count, segment.first_float, space.width};
    space.count += segment.size.vectors;
  }
  const ReplyTargets targets{stream.Upload(parts), workers};
  GradientSums gradients(stream, batch, spaces);
  gradients.Sum(stream, targets);
  stream.Launch(WriteSums, gradients.by_run, gradients.terms, targets, sums);
}

struct DensifyJob {
  Feature feature;
  DenseLayout::Part part;
};

DD_KERNEL ScatterRows(Grid<DensifyJob> grid, float* dense) {
  const auto [job, team] = grid.Mine();
  const int width = int(job.part.width);
  for (int64_t i = team.first; i < job.feature.count; i += team.stride) {
    const int64_t row = job.part.RowOf(job.feature.keys[i]);
    if (row == kNoRow) continue;
    for (int column = team.first_column(); column < width; column += team.column_stride()) {
      const Quad quad = LoadQuad(job.feature.vectors + i * width, column, width);
      StoreQuad(dense + job.part.first_float + row * width, column, width, quad);
    }
    if (team.lane == 0) dense[job.part.first_flag + row] = 1;
  }
}

inline void Densify(Stream& stream, const DenseLayout& layout, const FeaturesByTable& batch, float* dense) {
  JobList<DensifyJob> jobs;
  for (int t = 0; t < batch.tables(); ++t) {
    const DenseLayout::Part& part = layout.parts[t];
    for (const Feature& feature : batch.features[t]) {
      if (part.rows) jobs.Add({feature, part}, Spread::Rows(feature.count, part.width));
    }
  }
  stream.FillBytes(dense, 0, layout.floats);
  stream.Launch(ScatterRows, stream.Upload(jobs), dense);
}

}  // namespace densedemo
