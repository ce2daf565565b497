// The C interface of a core. A core is a library with the kernels for one kind of processor, and knows no framework.
//
// `cpu/` and `cuda/` each implement all of it. `ops/` calls a core from TensorFlow. tools/gpu_check/ctypes_core.py,
// which mirrors these structures, calls one on NumPy's or CuPy's arrays.
//
// Pointers are to the core's own memory (a GPU's, for CUDA) unless their names start with `host`. The structures below
// are always on the host. A CUDA call only queues work on its stream. It waits for the stream only to return a result
// to the host, in dd_insert_missing when memory is short, in dd_update during a snapshot, and for a cache. A call that
// changes a shard must not overlap with any other call on that shard.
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

enum class Status : int { kOk, kInvalidArgument, kOutOfMemory, kWrongState, kInternal, kCacheFailed };
enum class Combiner : int64_t { kSum, kMean, kSqrtn };
enum class Placement : int64_t { kRows, kHashed, kWhole, kReplicated };
enum class WireType : int64_t { kFloat16, kBfloat16 };
enum class Storage : int64_t { kFloat32, kFloat16, kBfloat16 };  // of a table's values
// What a batch is for. It matters only to tables with lifetimes: see lifetime.h.
enum class Purpose : int64_t { kReading, kTraining, kLoading, kLoadingWaiting };
// What a shard with lifetimes counts, summed over steps. `Turnover` in kernels/core_shard.py describes each.
enum CounterIndex { kSeen, kMissed, kAdmitted, kExpired, kEvicted, kCounters };
enum Refusal { kTableFull, kNoMemory, kRefusals };  // why rows were not created
// What a shard's cache counts. `CacheTraffic` in kernels/caches.py describes each.
enum CacheCounter { kMisses, kBytesFetched, kBytesWrittenBack, kDiskBytesRead, kDiskBytesWritten, kCacheCounters };

class Shard;  // one worker's rows of one table

// Allocates memory in the stream's order: a block may be released while queued work still uses it.
struct Allocator {
  void* context;
  // Returns null if there is no room. `lasting` memory belongs to a shard; the rest is one call's scratch.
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

// Describes a table, and one worker's shard of it.
struct TableSpec {
  int64_t width, workers;
  Placement placement;
  // The consecutive workers that divide the table. For a replicated table, that is the asking worker alone.
  int64_t first_owner, owners;
  int64_t lowest_key, highest_key;  // of the whole table
  int64_t vector_bytes;             // what a vector and its gradient take on the wire; 0 if owners must not pool
  // The rest describes one worker's shard, and is not needed to route keys.
  int64_t worker;
  int64_t first_key;   // at which a fixed shard's first row starts
  int64_t fixed_rows;  // -1 if it grows
  int64_t max_rows;    // if it grows
  int64_t seed;        // of the initial values
  Storage storage;
  int64_t admit_after;   // the steps that must see a key before it gets a row; 0 if the table has no lifetimes
  int64_t expire_after;  // the steps that an unseen key keeps its row; 0 for ever
  int64_t by_count;      // 1 if eviction goes by a key's count, and 0 if by its last step
  int64_t max_alive;     // set by the core: the caller's `max_rows`, which with lifetimes caps only the live rows
  int64_t clock;         // set by the core: the number of updates so far
  int64_t normal;        // 1 if initial values are bell-shaped, 0 if uniform
  float unit;            // the step between possible initial values
};

// Says that only some of a shard's rows are in the core's own memory, and where the others are.
struct CacheSpec {
  int64_t number;      // Shards with the same number share the sizes below.
  int64_t bytes;       // of the core's own memory; 0 for those of each latest batch
  int64_t host_bytes;  // of a second cache, between a GPU and a disk
  const char* folder;  // on the disk, or empty if a GPU's other rows are all in host memory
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

// The features of one call.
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

// The calls on one shard.
//
// A shard's rows lie in numbered matrices. Matrix 0 holds the values, and the optimizer state follows. Values of any
// storage type are read and written as floats. The two matrices below hold each key's AccessStats as the bits of two
// floats, for the keys with rows and for those that wait for admission. A `width` must be that of its matrix.
constexpr int64_t kStats = -1, kWaitingStats = -2;
DD_EXPORT Status dd_create(const Call*, const TableSpec*, const CacheSpec* or_null, Shard** shard);
DD_EXPORT void dd_destroy(Shard*);
// Replaces the optimizer state by matrices of these widths, filled with `fill`.
DD_EXPORT Status dd_reset_state(const Call*, Shard*, const int64_t* host_widths, int64_t matrices, float fill);
// Returns the shard to its untrained state.
DD_EXPORT Status dd_clear(const Call*, Shard*);
// Changes the initial values of keys without a row, and of the rows that dd_clear resets.
DD_EXPORT Status dd_reseed(const Call*, Shard*, int64_t seed, float unit);
DD_EXPORT Status dd_row_count(const Call*, Shard*, int64_t* host_count);
// Reads consecutive rows of a matrix, and their keys.
DD_EXPORT Status dd_read(const Call*, Shard*, int64_t matrix, int64_t width, int64_t first_row, int64_t count,
                         int64_t* keys, float* values);
// Says which keys are stored, and reads their rows of a matrix. The values of the others are left unwritten.
DD_EXPORT Status dd_find(const Call*, Shard*, int64_t matrix, int64_t width, const int64_t* keys, int64_t count,
                         bool* found, float* values);
// Writes the given rows of a matrix, passing over row -1.
DD_EXPORT Status dd_write(const Call*, Shard*, int64_t matrix, int64_t width, const int64_t* rows, int64_t count,
                          const float* values);
// Removes those of the keys that have rows. The last rows move into the gaps, so row numbers change.
// Unless `found` is null, only the keys go for which dd_lookup found no row: that undoes dd_insert_missing.
DD_EXPORT Status dd_erase(const Call*, Shard*, const int64_t* keys, const int64_t* found, int64_t count);

// The lifetimes of keys, which lifetime.h describes. The first two calls never wait for the stream.
constexpr int kDigitBits = 12, kDigits = 1 << kDigitBits;
DD_EXPORT Status dd_clock(const Call*, Shard*, int64_t* host_clock);
DD_EXPORT Status dd_set_clock(const Call*, Shard*, int64_t clock);
// Makes the shard keep AccessStats from now on. One with lifetimes always does.
DD_EXPORT Status dd_track_access(const Call*, Shard*);
// Writes each counter of CounterIndex since dd_clear, and then the number of rows of kWaitingStats.
DD_EXPORT Status dd_counters(const Call*, Shard*, int64_t* host_counters);
// Counts, for each digit, the live keys whose Rank has that digit at `place` and agrees with `host_rank` before it.
// Two more counts follow: the expired keys, and all absent ones. `waiting` chooses the keys that wait for admission.
DD_EXPORT Status dd_histogram(const Call*, Shard*, bool waiting, int64_t place, const int64_t* host_rank,
                              int64_t* host_counts);
// Evicts the keys whose Rank is below `host_rank`, and frees the memory of all absent keys. Unless that rank is 0, it
// also halves the counts of a table that evicts by count.
DD_EXPORT Status dd_evict(const Call*, Shard*, bool waiting, const int64_t* host_rank);

// Begins a snapshot, which keeps the wanted rows as they are now until they have been read. With no rows, it ends one.
// While a snapshot lasts, only steps and evictions may change the shard. `budget` is the bytes that the copies of all
// shards may take before dd_await_writer waits.
DD_EXPORT Status dd_snapshot(const Call*, Shard*, const bool* host_wanted, int64_t rows, int64_t piece_rows,
                             int64_t budget);
// Reads up to `piece_rows` of the snapshot's rows. Those that steps have had to copy come first. `host_values` has each
// matrix in turn, with room for `piece_rows`.
DD_EXPORT Status dd_read_snapshot(const Call*, Shard*, bool only_copies, int64_t piece_rows, int64_t floats_per_row,
                                  int64_t* host_count, int64_t* host_rows, int64_t* host_keys, float* host_values);
// Waits until the snapshots' copies are within their budget. Call it before dd_update, with no shard locked.
DD_EXPORT void dd_await_writer();

// Reorders keys from [samples, the sum of the bag sizes] to one feature's keys after another's.
DD_EXPORT Status dd_unpack_keys(const Call*, const int64_t* packed, int64_t samples, const int64_t* host_bag_sizes,
                                int64_t features, int64_t* keys);

// The asking worker's side of an exchange. Exchanged buffers are ordered by worker, then by table, and
// `counts` [workers, 2, tables] says how many words of keys and how many vectors each part has. segments.h
// describes the words.
//
// `bounds` [tables, 2] receives each table's smallest and largest key. Keys that are valid for the
// table may be left out of it, and without any keys the two are INT64_MAX and INT64_MIN.

// Groups the features' `keys` by owner into `words`, and writes their `positions`. `words` needs room for all the keys,
// and twice that where owners may pool. Describe weighted bags as single keys, because owners pool without weights.
DD_EXPORT Status dd_route(const Call*, const TableSpec*, const Batch*, int64_t* words, int64_t* counts,
                          int64_t* bounds);
// Copies or pools the owners' reply into the features' `vectors`, by their `positions`.
DD_EXPORT Status dd_expand(const Call*, const TableSpec*, const Batch*, const float* reply, int64_t floats);
// Computes the gradient of dd_expand: sums the features' `vectors`, by their `positions`, for each vector of the reply.
DD_EXPORT Status dd_reduce_gradients(const Call*, const TableSpec*, const Batch*, const int64_t* host_counts,
                                     float* sums);
// Scatters the `vectors` of distinct `keys` into gradients for all rows of the replicated tables, table after table.
// After those comes a 1 for each row that was asked for, and a 0 for each other. Other tables are passed over.
DD_EXPORT Status dd_densify(const Call*, const TableSpec*, const Batch*, float* dense);

// The owner's side, which is all that a lone worker needs.

// Finds the `rows` of the features' `keys`, and writes their `vectors`. A key with no row reads its initial value.
// `bounds` may be null.
DD_EXPORT Status dd_lookup(const Call*, Shard* const*, const Batch*, int64_t* bounds);
// Starts to read, from the disk, those rows of the `keys` that a later dd_lookup would miss in their caches.
DD_EXPORT Status dd_prefetch(const Call*, Shard* const*, const Batch*);
// Fails if the rows of a step did not fit in the shard's cache. Otherwise the next dd_lookup for training does.
DD_EXPORT Status dd_check_cache(const Call*, Shard*);
// Creates rows for the `keys` that were not `found`, and writes every key's row to `rows`. A table creates all of its
// missing rows or none. If none, the reason is set to 1 in `refusals` [tables, kRefusals].
DD_EXPORT Status dd_insert_missing(const Call*, Shard* const*, const Batch*, float* refusals);
// Steps each of the features' `rows` once, by `scale` times the sum of its gradients in `vectors`, and advances the
// shards' clocks. It needs the `keys` too. A scale of 0 skips the step, so a host can queue it before the verdict is
// known. The clocks advance all the same.
DD_EXPORT Status dd_update(const Call*, Shard* const*, const Optimizer*, const Batch*, const float* scale);
// Writes two sums for each shard, over its updates since the last call: the rows that had a gradient, and the squares
// of those gradients, scale included.
DD_EXPORT Status dd_take_update_sums(const Call*, Shard* const*, int64_t count, double* host_sums);
// Writes each CacheCounter for each shard, since the last call. They are 0 without a cache.
DD_EXPORT Status dd_take_cache_counts(const Call*, Shard* const*, int64_t count, int64_t* host_counts);

// Writes the factor by which the combiner multiplies each bag's weighted sum.
DD_EXPORT Status dd_bag_factors(const Call*, const Feature*, float* factors);
// These two convert between float32 and a 16-bit type.
DD_EXPORT Status dd_narrow(const Call*, WireType, const float* values, int64_t count, uint16_t* bits);
DD_EXPORT Status dd_widen(const Call*, WireType, const uint16_t* bits, int64_t count, float* values);

struct Floats {
  const float* values;
  int64_t count;
};
// Writes 0, or NaN if a value is not finite or is so large that a sum of such values may not be.
DD_EXPORT Status dd_all_finite(const Call*, const Floats*, int64_t arrays, float* verdict);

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
struct StepChecks {
  const Floats* gradients;  // which overflow if dd_all_finite says so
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
enum VerdictField { kScale, kOverflowed, kStopped, kSquares, kVerdictFields };
// Decides whether a step is taken. `scale` turns the gradients of the summed loss into those of its mean, or is 0 if
// the step must be skipped. `verdict` receives each VerdictField and then the summary, so that the host learns
// everything from one copy. kSquares is the sum of the gradients' squares, which decides nothing.
DD_EXPORT Status dd_check_step(const Call*, const StepChecks*, float* scale, float* verdict);

struct DenseWeight {
  float *values, *first_state, *second_state;  // as many states as the rule has
  const float* gradient;
  int64_t count;
};
// Steps all weights by `scale` times their gradients. A scale of 0 skips the step.
DD_EXPORT Status dd_step_dense(const Call*, const Optimizer*, int64_t states, const DenseWeight*, int64_t weights,
                               const float* scale);

// A matrix [samples, width], with `pitch` floats from one sample to the next.
struct Columns {
  float* values;
  int64_t pitch;
};
// The inputs of PairwiseDots: `count` matrices, of which each sample has one vector each.
struct VectorList {
  const Columns* matrices;
  int64_t count, samples, width;
};
DD_EXPORT Status dd_pairwise_dots(const Call*, const VectorList*, float* dots);
DD_EXPORT Status dd_pairwise_dots_gradient(const Call*, const VectorList*, const float* upstream,
                                           const Columns* gradients);

DD_EXPORT bool dd_on_gpu();
DD_EXPORT const char* dd_last_error();  // of the calling thread

// CUDA only. `host_totals` receives this process's launches, copies to the host and waits so far.
DD_EXPORT void dd_activity(int64_t* host_totals);
DD_EXPORT Status dd_synchronize(const Call*);

}  // namespace densedemo
