// The C interface of a core: the kernels of one kind of processor, with no framework in them.
//
// `cpu/` and `cuda/` each implement all of it. `ops/` drives a core from TensorFlow, and
// `ctypes_core.py`, which mirrors these structures, from NumPy or CuPy.
//
// Pointers are to the core's own memory (a GPU's, for CUDA) unless marked `host`. Descriptors, which
// are the structures below, are always on the host. A CUDA call only queues work on its stream, and
// none waits for it but dd_row_count, dd_synchronize, dd_claim when memory is short, and dd_update in a snapshot. Calls
// that change a shard must not overlap with any other call on that shard.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define DD_INLINE __host__ __device__ __forceinline__
#else
#define DD_INLINE inline
#endif
#define DD_EXPORT extern "C" __attribute__((visibility("default")))

namespace densedemo {

enum class Status : int { kOk, kInvalidArgument, kOutOfMemory, kWrongState, kInternal };
enum class Combiner : int64_t { kSum, kMean, kSqrtn };
enum class Placement : int64_t { kRows, kHashed, kWhole, kReplicated };
enum class WireType : int64_t { kFloat16, kBfloat16 };
enum class Storage : int64_t { kFloat32, kFloat16, kBfloat16 };  // of a table's values
// What a batch is for. It matters only to tables whose keys come and go: see lifetime.h.
enum class Purpose : int64_t { kReading, kTraining, kLoading, kLoadingWaiting };
enum Tally { kSeen, kMissed, kAdmitted, kExpired, kEvicted, kTallies };  // keys, summed over steps
enum Refusal { kTableFull, kNoMemory, kRefusals };                       // why rows were not created

class Shard;  // one worker's rows of one table

// Memory that is ordered by the stream: a block may be released while queued work still uses it.
struct Allocator {
  void* context;
  // Null if there is no room. `lasting` memory belongs to a shard; the rest is one call's scratch.
  void* (*allocate)(void* context, size_t bytes, bool lasting);
  void (*release)(void* context, void* block);
};

struct ThreadPool {
  void* context;
  int64_t threads;
  // Calls task(argument, part) for each part, and returns when all are done.
  void (*run)(void* context, int parts, void (*task)(void* argument, int part), void* argument);
};

// What the caller lends to a call. Null functions stand for the core's own defaults.
struct Call {
  void* stream;         // CUDA
  Allocator allocator;  // CUDA
  ThreadPool pool;      // CPU
};

struct TableSpec {
  int64_t width, workers;
  Placement placement;
  int64_t first_owner,
      owners;  // the consecutive workers that divide the table; for a replicated one, the asking worker
  int64_t lowest_key, highest_key;  // of the whole table
  int64_t vector_bytes;             // what a vector and its gradient take on the wire; 0 if owners must not pool
  // The rest describes one worker's shard, and is not needed to route keys.
  int64_t worker;
  int64_t first_key;   // at which a fixed shard's first row starts
  int64_t fixed_rows;  // -1 if it grows
  int64_t max_rows;    // if it grows
  int64_t seed;        // of the initial values
  Storage storage;
  int64_t admit_after;   // steps, from 1; or 0 if keys have rows for ever
  int64_t expire_after;  // steps, or 0
  int64_t by_count;      // 1 if cuts go by a key's count, and 0 if by its last step
  int64_t most_alive;    // the core's own, as is the next: `max_rows` of a table whose keys come and go
  int64_t clock;         // the updates so far
  int64_t normal;        // 1 if they are bell-shaped, 0 if uniform
  float unit;            // the step between possible initial values
};

// Keys of one table, in bags that each give one vector. It is either a model's feature, or the keys
// that one worker has sent to their owner. Each call says which of the last five arrays it uses.
struct Feature {
  int64_t table;     // its place in the call's tables
  int64_t count;     // of keys
  int64_t bags;      // as many as keys, without pooling
  int64_t bag_size;  // without `splits`, every bag has this many keys
  Combiner combiner;
  int64_t distinct;       // 1 promises that no key repeats
  const int64_t* splits;  // [bags + 1], or null
  const float* weights;   // [count], or null

  const int64_t* keys;   // [count]
  int32_t* positions;    // [count]: the float at which each key's vector starts in the owners' reply, or kInSum
  const int64_t* found;  // [count]: `rows` as dd_lookup left them
  int64_t* rows;         // [count]: each key's row, or -1
  float* vectors;        // [bags, width]: the vectors, or their gradients
  int64_t pitch;         // floats from one bag's vector to the next, if other features' lie between; else 0
};

struct Batch {
  const Feature* features;
  int64_t feature_count, table_count;
  Purpose purpose;
};

// How one table is stepped, or all dense weights.
struct Optimizer {
  const char* rule;       // host: a name in rules.h
  const float* settings;  // host: what StepFrom in rules.h takes
};

// Shards. Matrix 0 holds the values, and the optimizer state follows; `width` must be the matrix's.
// Values of any storage are read and written as floats. Two more matrices have the bits of a Mark as two floats.
constexpr int64_t kMarks = -1, kWaitingMarks = -2;
DD_EXPORT Status dd_create(const Call*, const TableSpec*, Shard** shard);
DD_EXPORT void dd_destroy(Shard*);
DD_EXPORT Status dd_reset_state(const Call*, Shard*, const int64_t* host_widths, int64_t matrices, float fill);
DD_EXPORT Status dd_clear(const Call*, Shard*);
// Changes the initial values of keys without a row, and of the rows that dd_clear resets.
DD_EXPORT Status dd_reseed(const Call*, Shard*, int64_t seed, float unit);
DD_EXPORT Status dd_row_count(const Call*, Shard*, int64_t* host_count);
DD_EXPORT Status dd_read(const Call*, Shard*, int64_t matrix, int64_t width, int64_t first_row, int64_t count,
                         int64_t* keys, float* values);
DD_EXPORT Status dd_write(const Call*, Shard*, int64_t matrix, int64_t width, const int64_t* rows, int64_t count,
                          const float* values);
// Removes those of the keys that have rows. The last rows move into the gaps, so row numbers change.
// Unless `found` is null, only the keys go for which dd_lookup found no row: that undoes dd_claim.
DD_EXPORT Status dd_erase(const Call*, Shard*, const int64_t* keys, const int64_t* found, int64_t count);

// The lifetime of keys. Each takes a few words and gives a few, all on the host, and may wait for the stream.
using ShardCall = Status(const Call*, Shard*, const int64_t* host_words, int64_t* host_result);
constexpr int kDigitBits = 12, kDigits = 1 << kDigitBits;
// [the new clock, or -1; 1 to keep marks from now on] -> [the clock]. It does not wait.
DD_EXPORT ShardCall dd_clock;
// [] -> each Tally since dd_clear, and then the rows of kWaitingMarks.
DD_EXPORT ShardCall dd_tally;
// [1 for the waiting keys, a place, the two halves of a Rank] -> for each digit, the keys whose ranks have it in that
// place and agree in all before; and then those that have expired, and all that are absent.
DD_EXPORT ShardCall dd_histogram;
// [1 for the waiting keys, the two halves of a Rank] -> []. Evicts the keys below that, and frees what is absent.
// Unless the rank is 0, it halves the counts of a table that goes by them.
DD_EXPORT ShardCall dd_cut;

// Keeps the `wanted` rows as they are now until they are taken. No rows end a snapshot. While one lasts, only steps and
// cuts may change the shard. `budget` is the bytes that the copies of all shards may take before dd_await_writer waits.
DD_EXPORT Status dd_snapshot(const Call*, Shard*, const bool* host_wanted, int64_t rows, int64_t piece_rows,
                             int64_t budget);
// Gives up to `piece_rows` of them: those that steps have had to copy first, or only those. `values` has each
// matrix in turn, with room for `piece_rows`.
DD_EXPORT Status dd_take(const Call*, Shard*, bool only_copies, int64_t piece_rows, int64_t floats_per_row,
                         int64_t* host_count, int64_t* host_rows, int64_t* host_keys, float* host_values);
DD_EXPORT void dd_await_writer();  // before dd_update, and with no shard locked

// From [samples, the sum of the bag sizes] to one feature's keys after another's.
DD_EXPORT Status dd_unpack_keys(const Call*, const int64_t* packed, int64_t samples, const int64_t* host_bag_sizes,
                                int64_t features, int64_t* keys);

// The asking worker's side of an exchange. Exchanged buffers are ordered by worker, then by table, and
// `counts` [workers, 2, tables] says how many words of keys and how many vectors each part has. segments.h
// describes the words.
//
// `bounds` [tables, 2] receives each table's smallest and largest key. Keys that are valid for the
// table may be left out of it, and without any keys the two are INT64_MAX and INT64_MIN.

// keys -> positions. `words` needs room for all the keys, and twice that where owners may pool. Describe
// weighted bags as single keys, because owners pool without weights.
DD_EXPORT Status dd_route(const Call*, const TableSpec*, const Batch*, int64_t* words, int64_t* counts,
                          int64_t* bounds);
// positions -> vectors.
DD_EXPORT Status dd_expand(const Call*, const TableSpec*, const Batch*, const float* reply, int64_t floats);
// positions, vectors -> the gradient of the reply.
DD_EXPORT Status dd_collapse(const Call*, const TableSpec*, const Batch*, const int64_t* host_counts, float* sums);
// keys, vectors -> the gradients of all rows of the replicated tables, table after table; and then 1 or 0 for
// each row, by whether it was asked for. Keys are distinct. Other tables' features are passed over.
DD_EXPORT Status dd_densify(const Call*, const TableSpec*, const Batch*, float* dense);

// The owner's side, which is all that a lone worker needs.

// keys -> rows, vectors. A key with no row reads its initial value. `bounds` may be null.
DD_EXPORT Status dd_lookup(const Call*, Shard* const*, const Batch*, int64_t* bounds);
// keys, found -> rows. Creates all of a table's missing rows or none, and then sets the reason in
// `refusals` [tables, kRefusals] to 1.
DD_EXPORT Status dd_claim(const Call*, Shard* const*, const Batch*, float* refusals);
// keys, rows, vectors. Steps each row once, by `scale` times the sum of its gradients, and advances the shards' clocks.
// A scale of 0 skips the step, so a host can queue it before the verdict is known. The clocks advance all the same.
DD_EXPORT Status dd_update(const Call*, Shard* const*, const Optimizer*, const Batch*, const float* scale);

// What each bag's weighted sum is multiplied by.
DD_EXPORT Status dd_bag_factors(const Call*, const Feature*, float* factors);
DD_EXPORT Status dd_narrow(const Call*, WireType, const float* values, int64_t count, uint16_t* bits);
DD_EXPORT Status dd_widen(const Call*, WireType, const uint16_t* bits, int64_t count, float* values);

struct Floats {
  const float* values;
  int64_t count;
};
// Writes 0, or NaN if a value is not finite or is so large that a sum of such values may not be.
DD_EXPORT Status dd_probe(const Call*, const Floats*, int64_t arrays, float* verdict);

// The dense half of a step.

struct Piece {
  const float* from;  // null for zeros
  float* to;
  int64_t count;
};
// Copies the pieces. `last` may be null, and otherwise is one more whose `from` is on the host.
DD_EXPORT Status dd_copy(const Call*, const Piece*, int64_t pieces, const Piece* last);

struct Flags {
  const bool* values;
  int64_t count;
};
// All that decides whether a step is taken.
struct Evidence {
  const Floats* gradients;  // which overflow if dd_probe says so
  int64_t gradient_count;
  const Flags* checks;  // any that is true stops the step
  int64_t check_count;
  // Sums over all workers. First come `totals` numbers that overflow unless they are finite, then `stops` numbers
  // that stop the step if they are above 0, then the count of samples, and then whatever else the host wants to know.
  Floats summary;
  int64_t totals, stops;
  int64_t halted;     // 1 if the host has found a reason to stop
  float loss_factor;  // by which the loss was multiplied
};
enum VerdictField { kScale, kOverflowed, kStopped, kVerdictFields };
// `scale` turns the gradients of the summed loss into those of its mean, or is 0 if the step must be skipped.
// `verdict` receives each VerdictField and then the summary, so that the host learns everything from one copy.
DD_EXPORT Status dd_judge(const Call*, const Evidence*, float* scale, float* verdict);

struct DenseWeight {
  float *values, *first_state, *second_state;  // as many states as the rule has
  const float* gradient;
  int64_t count;
};
// Steps all weights by `scale` times their gradients. A scale of 0 skips the step.
DD_EXPORT Status dd_step_dense(const Call*, const Optimizer*, int64_t states, const DenseWeight*, int64_t weights,
                               const float* scale);

// [samples, width], with `pitch` floats from one sample to the next.
struct Columns {
  float* values;
  int64_t pitch;
};
// `count` matrices, and the dot products of all their pairs, as in PairwiseDots.
struct VectorList {
  const Columns* matrices;
  int64_t count, samples, width;
};
DD_EXPORT Status dd_pair_dots(const Call*, const VectorList*, float* dots);
DD_EXPORT Status dd_pair_dots_gradient(const Call*, const VectorList*, const float* upstream, const Columns* gradients);

DD_EXPORT bool dd_on_gpu();
DD_EXPORT const char* dd_last_error();  // of the calling thread

// CUDA only. `host_totals` receives this process's launches, copies to the host and waits so far.
DD_EXPORT void dd_activity(int64_t* host_totals);
DD_EXPORT Status dd_synchronize(const Call*);

}  // namespace densedemo
