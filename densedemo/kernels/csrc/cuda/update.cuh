// Sums each row's gradients over features, workers and lookups, and steps the row once.
#pragma once

#include <set>

#include "sums.cuh"

namespace densedemo {

struct RowTargets {
  DD_DEVICE int64_t operator()(const Feature& feature, int64_t i) const { return feature.rows[i]; }
};

// A table with its optimizer.
struct TableUpdate {
  ShardView shard;
  RuleChoice rule;
  Step step;  // its scale is read on the device
};

// Steps one row; the whole team calls it. gradient_at(column) is a quad of the row's summed gradient. Each lane
// adds the squares of its own columns to `all_squares`.
template <typename Rule, bool kMayBeNarrow, typename GradientAt>
DD_DEVICE void StepRow(const Team& team, const ShardView& shard, Step step, int64_t row, float& all_squares,
                       GradientAt gradient_at) {
  const int width = shard.width(), own = team.first_column();
  Quad gradient{};
  if constexpr (Rule::kRowState) {
    float* const state = shard.state[Rule::kColumnStates].Row(row);
    float held = team.lane == 0 ? *state : 0.0f, squares = 0;
    for (int column = own; column < width; column += team.column_stride()) {
      gradient = ScaleQuad(gradient_at(column), step.scale);
      const Quad values = step.twice_l2 ? shard.LoadValues<kMayBeNarrow>(row, column) : Quad{};
      DD_UNROLL
      for (int j = 0; j < kQuad; ++j) {
        const float slope = WithPenalty(step, gradient.at[j], values.at[j]);
        squares += slope * slope;
      }
    }
    step.rate = team.FromLane(Rule::StepRow(step, team.Sum(squares) / float(width), held), 0);
    if (team.lane == 0) *state = held;
  }
  const bool still_held = Rule::kRowState && width <= team.column_stride();
  for (int column = own; column < width; column += team.column_stride()) {
    Quad values = shard.LoadValues<kMayBeNarrow>(row, column), state[kMaxStates] = {};
    DD_UNROLL
    for (int i = 0; i < Rule::kColumnStates; ++i) state[i] = LoadQuad(shard.state[i].Row(row), column, width);
    if (!still_held) gradient = ScaleQuad(gradient_at(column), step.scale);
    DD_UNROLL
    for (int j = 0; j < kQuad; ++j) {
      all_squares += gradient.at[j] * gradient.at[j];
      StepWeight<Rule>(step, gradient.at[j], values.at[j], state[0].at[j], state[1].at[j]);
    }
    if (kMayBeNarrow && shard.IsNarrow()) {
      const Dither dither(shard.spec, shard.KeyOf(row));
      shard.StoreHalves(row, column, values,
                        [=](auto wire, float value, int j) { return wire.Round(value, dither[j]); });
    } else {
      StoreQuad(shard.values.Row(row), column, width, values);
    }
    DD_UNROLL
    for (int i = 0; i < Rule::kColumnStates; ++i) StoreQuad(shard.state[i].Row(row), column, width, state[i]);
  }
}

// There is a kernel for each rule, so that a light rule does not pay for a heavy one's registers.
// `touched` has a byte for each id, for rules that step every row.
template <typename Rule, bool kMayBeNarrow>
DD_KERNEL_OF(Rule::kColumnStates || Rule::kRowState || kMayBeNarrow ? 2 : 3)
StepRows(Grid<TableTerms> grid, SortedTerms terms, const TableUpdate* tables, int rule, const float* scale,
         uint8_t* touched) {
  const auto share = grid.Mine();
  const TableTerms& table = share.job;
  const Team& team = share.team;
  const TableUpdate& update = tables[table.table];
  Step step = update.step;
  if (update.rule.number != rule || !(step.scale = *scale)) return;
  if (team.first == 0 && team.lane == 0) {
    // Keys without a row sort last, as one run.
    const int64_t end = terms.EndRun(table);
    update.shard.update_sums->rows += end - terms.FirstRun(table) - (terms.RunAt(table, end - 1).id == table.targets);
  }
  float squares = 0;
  for (int64_t number = terms.FirstRun(table) + team.first, end = terms.EndRun(table); number < end;
       number += team.stride) {
    const Run run = terms.RunAt(table, number);
    if (run.id == table.targets) continue;
    StepRow<Rule, kMayBeNarrow>(team, update.shard, step, run.id, squares,
                                [&](int column) { return terms.Total(table, run, column); });
    if (Rule::kEveryRow && team.lane == 0) touched[table.first_id + run.id] = 1;
  }
  update.shard.update_sums->squares[blockIdx.x % UpdateSums::kSlots].AddOverBlock(squares);
}

template <typename Rule, bool kMayBeNarrow>
DD_KERNEL_OF(kMayBeNarrow ? 3 : 4)
StepUntouchedRows(Grid<TableTerms> grid, const TableUpdate* tables, int rule, const float* scale,
                  const uint8_t* touched) {
  const auto [table, team] = grid.Mine();
  const TableUpdate& update = tables[table.table];
  Step step = update.step;
  if (update.rule.number != rule || !(step.scale = *scale)) return;
  float unused = 0;
  for (int64_t row = team.first, rows = update.shard.RowCount(); row < rows; row += team.stride) {
    if (!touched[table.first_id + row])
      StepRow<Rule, kMayBeNarrow>(team, update.shard, step, row, unused, [](int) { return Quad{}; });
  }
}

inline void Update(Stream& stream, Shard* const* shards, const Optimizer* optimizers,
                   const std::vector<RuleChoice>& rules, const FeaturesByTable& batch, const float* scale) {
  std::vector<TargetSpace> spaces;
  std::vector<TableUpdate> updates;
  std::set<int> rules_in_use;
  for (int t = 0; t < batch.tables(); ++t) {
    spaces.push_back({shards[t]->row_bound(), shards[t]->spec.width});
    updates.push_back({shards[t]->View(), rules[t], StepFrom(optimizers[t].settings)});
    rules_in_use.insert(rules[t].number);
  }
  GradientSums sums(stream, batch, spaces);

  JobList<TableTerms> whole_tables;
  for (const TableTerms& table : sums.tables) {
    if (rules[table.table].every_row) whole_tables.Add(table, Spread::Rows(table.targets, table.width));
  }
  const Grid<TableTerms> by_row = stream.Upload(whole_tables);
  uint8_t* const touched = by_row.blocks ? stream.FillBytes(stream.Scratch<uint8_t>(sums.ids), 0, sums.ids) : nullptr;
  const TableUpdate* tables = stream.Upload(updates);
  sums.Sum(stream, RowTargets());
  const bool narrow = AnyIsNarrow(shards, batch.tables());

  // Nothing is allocated from here on, so all rows are stepped or none.
  for (int number : rules_in_use) {
    Rules::With(number, [&](auto rule) {
      using Rule = decltype(rule);
      stream.Launch(narrow ? StepRows<Rule, true> : StepRows<Rule, false>, sums.by_run, sums.terms, tables, number,
                    scale, touched);
      if constexpr (Rule::kEveryRow) {
        stream.Launch(narrow ? StepUntouchedRows<Rule, true> : StepUntouchedRows<Rule, false>, by_row, tables, number,
                      scale, touched);
      }
    });
  }
}

}  // namespace densedemo
