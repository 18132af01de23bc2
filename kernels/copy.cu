// Runs a plan (kvconn/cache/plan.py): every descriptor of a route, for every run of tokens.
//
// Each run of each descriptor is cut into tiles of TILE_BYTES. One warp moves one tile at a time,
// so small pages keep the GPU as busy as large ones do.
//
// kvconn/copy/kernel.py launches these kernels, and defines TILE_BYTES, THREADS, SLOTS and
// INLINE_RUNS.

typedef unsigned int u32;
typedef unsigned long long u64;

// Operand and CopyDescriptor mirror the records of the same names in kvconn/cache/plan.py.
struct Operand {
  u64 address, page_stride, head_stride, token_stride, page_tokens;
};

struct CopyDescriptor {
  Operand source, dest;
  u64 heads, width, unit;
};

// Consecutive tokens that lie within one page at both ends. `source` and `dest` are slots.
struct Run {
  u32 source, dest, tokens;
};

// The parameter of one launch, which Launcher in kvconn/copy/kernel.py packs.
struct Job {
  const CopyDescriptor* descriptors;
  const Run* uploaded;  // This is null if the runs are few enough to be in `runs`.
  u64 buffer, buffer_size, *sums;  // The buffer that copy_and_sum checksums, and its results.
  u32 num_runs, tiles_per_run, num_tiles, unused;
  Run runs[INLINE_RUNS];
};

constexpr u32 WARP = 32, WARPS = THREADS / WARP;

// Returns the address of a slot's first head.
__device__ __forceinline__ char* locate(const Operand& operand, u32 slot) {
  const u32 page_tokens = operand.page_tokens;
  return (char*)operand.address + slot / page_tokens * operand.page_stride +
         slot % page_tokens * operand.token_stride;
}

// Finds element i of a run that has no gaps at either end.
struct Flat {
  template <class T>
  __device__ __forceinline__ u64 offset(const Operand&, u32 i) const {
    return i * sizeof(T);
  }
};

// Finds element i of a run that is rows of `row_bytes`, ordered by token and then by head.
struct Rows {
  u32 row_bytes, heads;

  template <class T>
  __device__ __forceinline__ u64 offset(const Operand& operand, u32 i) const {
    const u32 byte = i * (u32)sizeof(T), row = byte / row_bytes;
    return row / heads * operand.token_stride + row % heads * operand.head_stride +
           byte % row_bytes;
  }
};

struct NoChecksum {
  template <class T>
  __device__ __forceinline__ void add(T, const char*, const char*) {}
};

// One thread's part of the checksum of a buffer (kvconn/copy/checksum.py). It is taken from the
// very values that the thread moves. The buffer is either the copy's source or its destination.
struct Checksum {
  u64 buffer, size, total;

  static __device__ __forceinline__ u64 key(u32 index) {
    u64 x = (index + 1) * 0x9E3779B97F4A7C15ull;
    x = (x ^ x >> 32) * 0xD6E8FEB86659FD93ull;
    return (x ^ x >> 32) | 1;
  }
  // Returns what a value at offset `byte` of a row adds to that row's sum.
  static __device__ __forceinline__ u64 weigh(u32 value, u32 byte) {
    return (value << byte % 4 * 8) * key(byte / 4);
  }
  static __device__ __forceinline__ u64 weigh(uint2 value, u32 byte) {
    return weigh(value.x, byte & ~3) + weigh(value.y, (byte & ~3) + 4);
  }
  static __device__ __forceinline__ u64 weigh(uint4 value, u32 byte) {
    return weigh(make_uint2(value.x, value.y), byte) +
           weigh(make_uint2(value.z, value.w), byte + 8);
  }

  template <class T>
  __device__ __forceinline__ void add(T value, const char* source, const char* dest) {
    constexpr u32 COLUMNS = 1024, ROW_BYTES = 4 * COLUMNS;
    const u32 byte = (u64)((u64)dest - buffer < size ? dest : source) - buffer;
    total += weigh(value, byte % ROW_BYTES) * key(COLUMNS + byte / ROW_BYTES);
  }
};

// Moves bytes `begin` to `end` of a run, in accesses of type T.
// It issues DEPTH loads before the first store, because the bytes in flight set the speed.
// The streaming hints keep the copy from pushing the model's data out of L2.
template <class T, u32 DEPTH, class Shape, class Sum>
__device__ __forceinline__ void move(const CopyDescriptor& descriptor, const Run& run, Shape shape,
                                     u32 begin, u32 end, Sum& sum) {
  const char* source = locate(descriptor.source, run.source);
  char* dest = locate(descriptor.dest, run.dest);
  const u32 stop = end / sizeof(T);
  for (u32 first = begin / sizeof(T) + threadIdx.x % WARP; first < stop; first += WARP * DEPTH) {
    T held[DEPTH];
#pragma unroll
    for (u32 n = 0; n < DEPTH; ++n) {
      const u32 i = first + n * WARP;
      if (i < stop)
        held[n] = __ldcs((const T*)(source + shape.template offset<T>(descriptor.source, i)));
    }
#pragma unroll
    for (u32 n = 0; n < DEPTH; ++n) {
      const u32 i = first + n * WARP;
      if (i < stop) {
        char* to = dest + shape.template offset<T>(descriptor.dest, i);
        __stcs((T*)to, held[n]);
        sum.add(held[n], source + shape.template offset<T>(descriptor.source, i), to);
      }
    }
  }
}

// Each warp takes its share of the job's tiles, and moves them with the widest access that fits.
template <class Sum>
__device__ __forceinline__ void move_tiles(const Job& job, Sum& sum) {
  const u32 num_runs = job.num_runs, tiles_per_run = job.tiles_per_run;
  for (u32 tile = blockIdx.x * WARPS + threadIdx.x / WARP; tile < job.num_tiles;
       tile += gridDim.x * WARPS) {
    const u32 run_index = tile / tiles_per_run;  // This counts the runs of all descriptors.
    const CopyDescriptor descriptor = job.descriptors[run_index / num_runs];
    Run run;
    if (job.uploaded)
      run = job.uploaded[run_index % num_runs];
    else
      run = job.runs[run_index % num_runs];
    const u32 bytes = (u32)descriptor.heads * (u32)descriptor.width * run.tokens;
    const u32 begin = tile % tiles_per_run * TILE_BYTES, end = min(begin + TILE_BYTES, bytes);
    if (begin >= end) continue;  // Every run gets as many tiles as the largest one needs.

    // Tokens that adjoin at both ends count as one long row.
    Rows rows = {(u32)descriptor.width, (u32)descriptor.heads};
    if (descriptor.source.token_stride == descriptor.width &&
        descriptor.dest.token_stride == descriptor.width)
      rows.row_bytes *= run.tokens;

    if (descriptor.unit == 16 && rows.row_bytes == bytes)
      move<uint4, TILE_BYTES / WARP / 16>(descriptor, run, Flat{}, begin, end, sum);
    else if (descriptor.unit == 16)
      move<uint4, 4>(descriptor, run, rows, begin, end, sum);
    else if (descriptor.unit == 8)
      move<uint2, 4>(descriptor, run, rows, begin, end, sum);
    else if (descriptor.unit == 4)
      move<u32, 4>(descriptor, run, rows, begin, end, sum);
    else if (descriptor.unit == 2)
      move<unsigned short, 4>(descriptor, run, rows, begin, end, sum);
    else
      move<unsigned char, 4>(descriptor, run, rows, begin, end, sum);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) copy_plan(const __grid_constant__ Job job) {
  NoChecksum none;
  move_tiles(job, none);
}

// Returns, in a block's first thread, the sum of all its threads' totals. Every thread calls this.
__device__ __forceinline__ u64 sum_of_block(u64 total) {
  __shared__ u64 warps[WARPS];
  for (u32 step = WARP / 2; step; step /= 2) total += __shfl_down_sync(~0u, total, step);
  if (threadIdx.x % WARP == 0) warps[threadIdx.x / WARP] = total;
  __syncthreads();
  if (threadIdx.x == 0)
    for (u32 warp = 1; warp < WARPS; ++warp) total += warps[warp];
  return total;
}

// Copies as copy_plan does. Each block also adds its part of the checksum to its own word of
// `sums`, which is in host memory.
extern "C" __global__ void __launch_bounds__(THREADS)
    copy_and_sum(const __grid_constant__ Job job) {
  Checksum sum = {job.buffer, job.buffer_size, 0};
  move_tiles(job, sum);
  const u64 total = sum_of_block(sum.total);
  if (threadIdx.x == 0) job.sums[blockIdx.x] += total;
}

// The parameter of sum_slots, which launch_sum in kvconn/copy/kernel.py fills in.
struct Slots {
  u64 address, stride, results, sizes[SLOTS];
};

// Computes the same checksum of a bounce buffer's slots, with one row of the grid for each slot.
// A block reads whole rows of the checksum, so a thread's column keys never change. Each block
// writes one word of `results`, and the host adds up a slot's words.
extern "C" __global__ void __launch_bounds__(THREADS) sum_slots(const Slots slots) {
  constexpr u32 COLUMNS = 1024, ROW_BYTES = 4 * COLUMNS;
  static_assert(THREADS * sizeof(uint4) == ROW_BYTES);
  const unsigned char* data = (const unsigned char*)slots.address + blockIdx.y * slots.stride;
  const u32 size = slots.sizes[blockIdx.y], rows = size / ROW_BYTES;
  const u32 column = threadIdx.x * sizeof(uint4);
  u64 total = 0;
#pragma unroll 4
  for (u32 row = blockIdx.x; row < rows; row += gridDim.x)
    total += Checksum::weigh(*(const uint4*)(data + row * ROW_BYTES + column), column) *
             Checksum::key(COLUMNS + row);
  if (blockIdx.x == 0)
    for (u32 byte = threadIdx.x; byte < size % ROW_BYTES; byte += THREADS)
      total += Checksum::weigh(data[rows * ROW_BYTES + byte], byte) * Checksum::key(COLUMNS + rows);

  total = sum_of_block(total);
  if (threadIdx.x == 0) ((u64*)slots.results)[blockIdx.y * gridDim.x + blockIdx.x] = total;
}
