// Runs a plan (kvconn/cache/plan.py): every strip of a route, for every run of tokens.
// One warp moves one tile at a time, so small pages keep all lanes as busy as large ones.
// TILE_BYTES, THREADS, SLOTS and INLINE_RUNS come from the launcher.

typedef unsigned int u32;
typedef unsigned long long u64;

struct Side {
  u64 address, page_stride, head_stride, token_stride, page_tokens;
};

struct Strip {
  Side source, dest;
  u64 heads, width, unit;
};

struct Run {
  u32 source, dest, tokens;
};

struct Job {
  const Strip* strips;
  const Run* uploaded;  // null if the runs are few enough for `runs`
  u64 chunk, chunk_size, *sums;
  u32 num_runs, tiles_per_run, num_tiles, unused;
  Run runs[INLINE_RUNS];
};

constexpr u32 WARP = 32, WARPS = THREADS / WARP;

__device__ __forceinline__ char* locate(const Side& side, u32 slot) {
  const u32 page_tokens = side.page_tokens;
  return (char*)side.address + slot / page_tokens * side.page_stride +
         slot % page_tokens * side.token_stride;
}

// Where element i of a run lies, when the run is one stretch of memory.
struct Flat {
  template <class T>
  __device__ __forceinline__ u64 offset(const Side&, u32 i) const {
    return i * sizeof(T);
  }
};

// The same when it is rows of `row_bytes`, ordered by token and then by head.
struct Rows {
  u32 row_bytes, heads;

  template <class T>
  __device__ __forceinline__ u64 offset(const Side& side, u32 i) const {
    const u32 byte = i * (u32)sizeof(T), row = byte / row_bytes;
    return row / heads * side.token_stride + row % heads * side.head_stride + byte % row_bytes;
  }
};

struct NoChecksum {
  template <class T>
  __device__ __forceinline__ void add(T, const char*, const char*) {}
};

// One thread's part of the checksum of a chunk (kvconn/copy/checksum.py), from the very values
// that it moves. The chunk is either the source or the destination.
struct Checksum {
  u64 chunk, size, total;

  static __device__ __forceinline__ u64 key(u32 index) {
    u64 x = (index + 1) * 0x9E3779B97F4A7C15ull;
    x = (x ^ x >> 32) * 0xD6E8FEB86659FD93ull;
    return (x ^ x >> 32) | 1;
  }
  // What a value at `byte` of a row adds to that row.
  static __device__ __forceinline__ u64 weigh(u32 value, u32 byte) {
    return (value << byte % 4 * 8) * key(byte / 4);
  }
  static __device__ __forceinline__ u64 weigh(uint2 value, u32 byte) {
    return weigh(value.x, byte & ~3) + weigh(value.y, (byte & ~3) + 4);
  }
  static __device__ __forceinline__ u64 weigh(uint4 value, u32 byte) {
    return weigh(make_uint2(value.x, value.y), byte) + weigh(make_uint2(value.z, value.w), byte + 8);
  }

  template <class T>
  __device__ __forceinline__ void add(T value, const char* source, const char* dest) {
    constexpr u32 COLUMNS = 1024, ROW_BYTES = 4 * COLUMNS;
    const u32 byte = (u64)((u64)dest - chunk < size ? dest : source) - chunk;
    total += weigh(value, byte % ROW_BYTES) * key(COLUMNS + byte / ROW_BYTES);
  }
};

// Issues DEPTH loads before the first store: bytes in flight are what set the speed.
// The streaming hints keep the copy from pushing the model's data out of L2.
template <class T, u32 DEPTH, class Shape, class Sum>
__device__ __forceinline__ void move(const Strip& strip, const Run& run, Shape shape, u32 begin,
                                     u32 end, Sum& sum) {
  const char* source = locate(strip.source, run.source);
  char* dest = locate(strip.dest, run.dest);
  const u32 stop = end / sizeof(T);
  for (u32 first = begin / sizeof(T) + threadIdx.x % WARP; first < stop; first += WARP * DEPTH) {
    T held[DEPTH];
#pragma unroll
    for (u32 n = 0; n < DEPTH; ++n) {
      const u32 i = first + n * WARP;
      if (i < stop) held[n] = __ldcs((const T*)(source + shape.template offset<T>(strip.source, i)));
    }
#pragma unroll
    for (u32 n = 0; n < DEPTH; ++n) {
      const u32 i = first + n * WARP;
      if (i < stop) {
        char* to = dest + shape.template offset<T>(strip.dest, i);
        __stcs((T*)to, held[n]);
        sum.add(held[n], source + shape.template offset<T>(strip.source, i), to);
      }
    }
  }
}

template <class Sum>
__device__ __forceinline__ void move_tiles(const Job& job, Sum& sum) {
  const u32 num_runs = job.num_runs, tiles_per_run = job.tiles_per_run;
  for (u32 tile = blockIdx.x * WARPS + threadIdx.x / WARP; tile < job.num_tiles;
       tile += gridDim.x * WARPS) {
    const u32 piece = tile / tiles_per_run;
    const Strip strip = job.strips[piece / num_runs];
    Run run;
    if (job.uploaded)
      run = job.uploaded[piece % num_runs];
    else
      run = job.runs[piece % num_runs];
    const u32 bytes = (u32)strip.heads * (u32)strip.width * run.tokens;
    const u32 begin = tile % tiles_per_run * TILE_BYTES, end = min(begin + TILE_BYTES, bytes);
    if (begin >= end) continue;

    Rows rows = {(u32)strip.width, (u32)strip.heads};
    if (strip.source.token_stride == strip.width && strip.dest.token_stride == strip.width)
      rows.row_bytes *= run.tokens;

    if (strip.unit == 16 && rows.row_bytes == bytes)
      move<uint4, TILE_BYTES / WARP / 16>(strip, run, Flat{}, begin, end, sum);
    else if (strip.unit == 16)
      move<uint4, 4>(strip, run, rows, begin, end, sum);
    else if (strip.unit == 8)
      move<uint2, 4>(strip, run, rows, begin, end, sum);
    else if (strip.unit == 4)
      move<u32, 4>(strip, run, rows, begin, end, sum);
    else if (strip.unit == 2)
      move<unsigned short, 4>(strip, run, rows, begin, end, sum);
    else
      move<unsigned char, 4>(strip, run, rows, begin, end, sum);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) copy_plan(const __grid_constant__ Job job) {
  NoChecksum none;
  move_tiles(job, none);
}

// Each warp adds its part of the checksum to its own word of `sums`, in host memory.
extern "C" __global__ void __launch_bounds__(THREADS)
    copy_and_sum(const __grid_constant__ Job job) {
  Checksum sum = {job.chunk, job.chunk_size, 0};
  move_tiles(job, sum);
  for (u32 step = WARP / 2; step; step /= 2) sum.total += __shfl_down_sync(~0u, sum.total, step);
  if (threadIdx.x % WARP == 0) job.sums[blockIdx.x * WARPS + threadIdx.x / WARP] += sum.total;
}

struct Slots {
  u64 address, stride, results, sizes[SLOTS];
};

// The same checksum of slots on this GPU, a row of the grid for each. A block reads whole rows of
// the checksum, so a thread's column keys never change, and writes one word of `results`.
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

  __shared__ u64 warps[WARPS];
  for (u32 step = WARP / 2; step; step /= 2) total += __shfl_down_sync(~0u, total, step);
  if (threadIdx.x % WARP == 0) warps[threadIdx.x / WARP] = total;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (u32 warp = 1; warp < WARPS; ++warp) total += warps[warp];
    ((u64*)slots.results)[blockIdx.y * gridDim.x + blockIdx.x] = total;
  }
}
