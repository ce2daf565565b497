// What the code in common/ needs from the CUDA core.
#pragma once

#include "shard.cuh"

namespace densedemo {

using Executor = Stream;
constexpr bool kOnCpu = false;

DD_DEVICE uint32_t Exchange(uint32_t* word, uint32_t value) { return atomicExch(word, value); }
DD_DEVICE void Add(Counter* counter, Counter amount) { atomicAdd(counter, amount); }

inline ShardView ViewOf(const Shard& shard) { return shard.View(); }

// Jobs are too large for registers, so the kernel reads them in place.
template <typename Job>
DD_KERNEL_OF(2)
RunJobs(Grid<int> grid, const Job* jobs) {
  const auto [number, team] = grid.Mine();
  const Job& job = jobs[number];
  CounterSums sums{};
  for (int64_t i = team.first; i < job.count; i += team.stride) job(i, sums);
  DD_UNROLL
  for (int k = 0; k < kCounters; ++k) {
    if (job.counters && sums.at[k]) Add(job.counters + k, sums.at[k]);
  }
}

// Runs all jobs in one launch.
template <typename Job>
void ForEach(Stream& stream, const std::vector<Job>& jobs) {
  JobList<int> numbers;
  for (size_t i = 0; i < jobs.size(); ++i) numbers.Add(int(i), Spread::Threads(jobs[i].count));
  if (numbers.blocks) stream.Launch(RunJobs<Job>, stream.Upload(numbers), stream.Upload(jobs));
}

}  // namespace densedemo
