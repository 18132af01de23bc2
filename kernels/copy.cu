// Runs a plan (kvconn/cache/plan.py): every strip of a route, for every run of tokens.
// One warp moves one tile at a time, so small pages keep all lanes as busy as large ones.
// TILE_BYTES and THREADS come from the launcher.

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

constexpr u32 WARP = 32;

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

// Issues DEPTH loads before the first store: bytes in flight are what set the speed.
// The streaming hints keep the copy from pushing the model's data out of L2.
template <class T, u32 DEPTH, class Shape>
__device__ __forceinline__ void move(const Strip& strip, const Run& run, Shape shape, u32 begin,
                                     u32 end) {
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
      if (i < stop) __stcs((T*)(dest + shape.template offset<T>(strip.dest, i)), held[n]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    copy_plan(const Strip* __restrict__ strips, const Run* __restrict__ runs, u32 num_runs,
              u32 tiles_per_run, u32 num_tiles) {
  constexpr u32 WARPS = THREADS / WARP;
  for (u32 tile = blockIdx.x * WARPS + threadIdx.x / WARP; tile < num_tiles;
       tile += gridDim.x * WARPS) {
    const u32 piece = tile / tiles_per_run;
    const Strip strip = strips[piece / num_runs];
    const Run run = runs[piece % num_runs];
    const u32 bytes = (u32)strip.heads * (u32)strip.width * run.tokens;
    const u32 begin = tile % tiles_per_run * TILE_BYTES, end = min(begin + TILE_BYTES, bytes);
    if (begin >= end) continue;

    Rows rows = {(u32)strip.width, (u32)strip.heads};
    if (strip.source.token_stride == strip.width && strip.dest.token_stride == strip.width)
      rows.row_bytes *= run.tokens;

    if (strip.unit == 16 && rows.row_bytes == bytes)
      move<uint4, TILE_BYTES / WARP / 16>(strip, run, Flat{}, begin, end);
    else if (strip.unit == 16)
      move<uint4, 4>(strip, run, rows, begin, end);
    else if (strip.unit == 8)
      move<uint2, 4>(strip, run, rows, begin, end);
    else if (strip.unit == 4)
      move<u32, 4>(strip, run, rows, begin, end);
    else if (strip.unit == 2)
      move<unsigned short, 4>(strip, run, rows, begin, end);
    else
      move<unsigned char, 4>(strip, run, rows, begin, end);
  }
}
