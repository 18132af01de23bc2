// The codec of docs/format.md. It works between two sets of slots on this GPU: one holds KV, and
// the other holds the compressed streams. kvconn/copy/codec/format.py explains the terms, and
// writes the same bytes with NumPy.
//
// Each row of the grid works on one slot, and each block on one tile at a time. Encoding takes
// three launches, because a block can place its output only once it knows how much the blocks
// before it will write. kvconn/copy/codec/cuda.py launches them, and defines THREADS and SLOTS.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 WARP = 32, WARPS = THREADS / WARP;
constexpr u32 TILE = 4096, HELD = TILE / THREADS;  // The values in a tile, and in one thread.
constexpr u32 HEAD_BYTES = 32, ESCAPE = 7, RARE = ESCAPE + 15;  // Ranks from RARE on have no code.
static_assert(THREADS == 256, "one thread for each exponent, and 16 bits of a plane for each");

// What the three steps of encoding pass on to each other, for one slot.
struct Scratch {
  u8 ranks[256];  // The rank of each exponent.
  u32 nibble_bytes[THREADS], rare[THREADS];  // The bytes that each block will write.
};

// The parameter of every kernel here. For encoding, `stored` is the most bytes that a stream may
// take. For decoding, it is the bytes that the stream has.
struct Slots {
  u64 kv, streams, stride, scratch, results, sizes[SLOTS], stored[SLOTS];
};

// The slot that this block works on, and the places of its stream's sections.
struct Slot {
  u8 *kv, *stream;
  Scratch* scratch;
  u32 size, stored, tiles;
  u32 first, stop;  // The tiles of this block.

  __device__ explicit Slot(const Slots& slots)
      : kv((u8*)slots.kv + blockIdx.y * slots.stride),
        stream((u8*)slots.streams + blockIdx.y * slots.stride),
        scratch((Scratch*)slots.scratch + blockIdx.y),
        size(slots.sizes[blockIdx.y]),
        stored(slots.stored[blockIdx.y]),
        tiles(size / (2 * TILE)),
        first(tiles * blockIdx.x / gridDim.x),
        stop(tiles * (blockIdx.x + 1) / gridDim.x) {}

  // These three return this thread's part of a tile.
  __device__ uint4* values(u32 tile) const {
    return (uint4*)kv + 2 * (tile * THREADS + threadIdx.x);
  }
  __device__ uint4* fractions(u32 tile) const {
    return (uint4*)(stream + HEAD_BYTES) + tile * THREADS + threadIdx.x;
  }
  __device__ u16* plane(u32 bit, u32 tile) const {
    return (u16*)(stream + HEAD_BYTES + tiles * TILE) + (bit * tiles + tile) * THREADS +
           threadIdx.x;
  }

  __device__ u32 directory() const { return HEAD_BYTES + tiles * (TILE + 3 * TILE / 8); }
  __device__ uint2* offsets(u32 tile) const { return (uint2*)(stream + directory()) + tile; }
  __device__ u32 tail() const { return directory() + tiles * sizeof(uint2); }
  __device__ u32 tail_bytes() const { return size % (2 * TILE); }
  __device__ u32 fixed_bytes() const { return tail() + tail_bytes(); }

  // An offset that was read from a stream may be damaged, so it is followed only through this.
  __device__ u32 byte(u32 offset) const { return offset < stored ? stream[offset] : 0; }
};

struct Scan {
  u32 before, total;
};

// Returns the sum of `value` over the threads before this one, and over the whole block.
// It is also a barrier.
__device__ __forceinline__ Scan scan(u32 value) {
  __shared__ u32 warps[WARPS];
  const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  u32 sum = value;
  for (u32 step = 1; step < WARP; step *= 2) {
    const u32 other = __shfl_up_sync(~0u, sum, step);
    if (lane >= step) sum += other;
  }
  __syncthreads();
  if (lane == WARP - 1) warps[warp] = sum;
  __syncthreads();
  Scan result = {sum - value, 0};
  for (u32 other = 0; other < WARPS; ++other) {
    if (other < warp) result.before += warps[other];
    result.total += warps[other];
  }
  return result;
}

// A thread's values, and the ranks of their exponents.
struct Held {
  u32 pairs[HELD / 2], ranks[HELD];
  u32 counts = 0;  // The low half counts escapes, and the high half counts rare exponents.

  __device__ __forceinline__ Held(const uint4* values, const u8* rank_of) {
    const uint4 a = values[0], b = values[1];
    pairs[0] = a.x, pairs[1] = a.y, pairs[2] = a.z, pairs[3] = a.w;
    pairs[4] = b.x, pairs[5] = b.y, pairs[6] = b.z, pairs[7] = b.w;
#pragma unroll
    for (u32 i = 0; i < HELD; ++i) {
      ranks[i] = rank_of[exponent(i)];
      counts += (ranks[i] >= ESCAPE) + ((ranks[i] == RARE) << 16);
    }
  }
  __device__ __forceinline__ u32 exponent(u32 i) const {
    return pairs[i / 2] >> (i % 2 * 16 + 7) & 255;
  }
  // Returns the signs and fractions of values 4i to 4i + 3, a byte for each.
  __device__ __forceinline__ u32 fractions(u32 i) const {
    const u32 low = __byte_perm(pairs[2 * i], pairs[2 * i + 1], 0x6420);
    const u32 high = __byte_perm(pairs[2 * i], pairs[2 * i + 1], 0x7531);
    return (low & 0x7F7F7F7F) | (high & 0x80808080);
  }
};

// Step 1 of encoding ranks the exponents of a sample, most common first. A slot has one block.
extern "C" __global__ void __launch_bounds__(THREADS) rank_exponents(const Slots slots) {
  const Slot slot(slots);
  if (!slot.tiles) return;
  __shared__ u32 seen[256];
  seen[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll
  for (u32 i = 0; i < HELD; ++i) {
    const u32 place = (i * THREADS + threadIdx.x) * 2654435761u % (slot.tiles * TILE);
    atomicAdd(&seen[((const u16*)slot.kv)[place] >> 7 & 255], 1);
  }
  __syncthreads();
  const u32 own = seen[threadIdx.x];
  u32 rank = 0;
  for (u32 other = 0; other < 256; ++other) rank += seen[other] + (other < threadIdx.x) > own;
  slot.scratch->ranks[threadIdx.x] = min(rank, RARE);
  if (rank < HEAD_BYTES) slot.stream[rank] = rank < RARE ? threadIdx.x : 0;
}

// Step 2 counts the bytes that each block's nibbles and rare exponents will take.
extern "C" __global__ void __launch_bounds__(THREADS) count_escapes(const Slots slots) {
  const Slot slot(slots);
  if (!slot.tiles) return;
  __shared__ u8 rank_of[256];
  rank_of[threadIdx.x] = slot.scratch->ranks[threadIdx.x];
  __syncthreads();
  u32 nibble_bytes = 0, rare = 0;
  for (u32 tile = slot.first; tile < slot.stop; ++tile) {
    const u32 counts = scan(Held(slot.values(tile), rank_of).counts).total;
    nibble_bytes += ((counts & 0xFFFF) + 1) / 2;
    rare += counts >> 16;
  }
  if (threadIdx.x == 0) {
    slot.scratch->nibble_bytes[blockIdx.x] = nibble_bytes;
    slot.scratch->rare[blockIdx.x] = rare;
  }
}

// Step 3 writes the streams, on the same grid as step 2. A slot's result is the size of its stream,
// or the size of its KV if the stream would be too long and was not written.
extern "C" __global__ void __launch_bounds__(THREADS) write_streams(const Slots slots) {
  const Slot slot(slots);
  __shared__ u8 rank_of[256], nibbles[TILE];
  __shared__ u32 starts[2];
  const bool has_counts = slot.tiles && threadIdx.x < gridDim.x;
  const Scan all_nibbles = scan(has_counts ? slot.scratch->nibble_bytes[threadIdx.x] : 0);
  const Scan all_rare = scan(has_counts ? slot.scratch->rare[threadIdx.x] : 0);
  const u32 total = slot.fixed_bytes() + all_nibbles.total + all_rare.total;
  const bool fits = slot.tiles && total <= slot.stored;
  if (blockIdx.x == 0 && threadIdx.x == 0)
    ((u32*)slots.results)[blockIdx.y] = fits ? total : slot.size;
  if (!fits) return;

  rank_of[threadIdx.x] = slot.scratch->ranks[threadIdx.x];
  if (threadIdx.x == blockIdx.x) {
    starts[0] = slot.fixed_bytes() + all_nibbles.before;
    starts[1] = slot.fixed_bytes() + all_nibbles.total + all_rare.before;
  }
  __syncthreads();
  uint2 at = make_uint2(starts[0], starts[1]);
  for (u32 tile = slot.first; tile < slot.stop; ++tile) {
    const Held held(slot.values(tile), rank_of);
    const Scan counts = scan(held.counts);
    u32 nibble = counts.before & 0xFFFF, rare = at.y + (counts.before >> 16), planes[3] = {};
#pragma unroll
    for (u32 i = 0; i < HELD; ++i) {
      const u32 rank = held.ranks[i], code = min(rank, ESCAPE);
#pragma unroll
      for (u32 bit = 0; bit < 3; ++bit) planes[bit] |= (code >> bit & 1) << i;
      if (rank >= ESCAPE) nibbles[nibble++] = rank - ESCAPE;
      if (rank == RARE) slot.stream[rare++] = held.exponent(i);
    }
    *slot.fractions(tile) =
        make_uint4(held.fractions(0), held.fractions(1), held.fractions(2), held.fractions(3));
#pragma unroll
    for (u32 bit = 0; bit < 3; ++bit) *slot.plane(bit, tile) = planes[bit];
    if (threadIdx.x == 0) *slot.offsets(tile) = at;
    __syncthreads();
    const u32 escapes = counts.total & 0xFFFF;
    for (u32 i = 2 * threadIdx.x; i < escapes; i += 2 * THREADS)
      slot.stream[at.x + i / 2] = nibbles[i] | (i + 1 < escapes ? nibbles[i + 1] << 4 : 0);
    at.x += (escapes + 1) / 2;
    at.y += counts.total >> 16;
  }
  for (u32 i = blockIdx.x * THREADS + threadIdx.x; i < slot.tail_bytes(); i += gridDim.x * THREADS)
    slot.stream[slot.tail() + i] = slot.kv[slot.tiles * 2 * TILE + i];
}

// Decodes the streams. Where it writes depends only on `sizes`, so a damaged stream can do no more
// than give wrong KV, which the checksum then finds.
extern "C" __global__ void __launch_bounds__(THREADS) read_streams(const Slots slots) {
  const Slot slot(slots);
  if (slot.stored >= slot.size || slot.stored < slot.fixed_bytes()) return;
  __shared__ u8 table[HEAD_BYTES];
  if (threadIdx.x < HEAD_BYTES) table[threadIdx.x] = slot.stream[threadIdx.x];
  for (u32 tile = slot.first; tile < slot.stop; ++tile) {
    const uint2 at = *slot.offsets(tile);
    const uint4 packed = *slot.fractions(tile);
    const u32 planes[3] = {*slot.plane(0, tile), *slot.plane(1, tile), *slot.plane(2, tile)};
    const u32 escapes = __popc(planes[0] & planes[1] & planes[2]), first = scan(escapes).before;
    u64 nibbles = 0;
    u32 rare = 0;
    for (u32 i = first + escapes; i-- > first;) {
      const u32 nibble = slot.byte(at.x + i / 2) >> i % 2 * 4 & 15;
      nibbles = nibbles << 4 | nibble;
      rare += nibble == RARE - ESCAPE;
    }
    rare = at.y + scan(rare).before;

    const u32 fractions[4] = {packed.x, packed.y, packed.z, packed.w};
    u32 pairs[HELD / 2];
#pragma unroll
    for (u32 i = 0; i < HELD; ++i) {
      u32 rank = (planes[0] >> i & 1) | (planes[1] >> i & 1) << 1 | (planes[2] >> i & 1) << 2;
      if (rank == ESCAPE) rank += nibbles & 15, nibbles >>= 4;
      const u32 exponent = rank == RARE ? slot.byte(rare++) : table[rank];
      if (i % 2 == 0)
        pairs[i / 2] = __byte_perm(fractions[i / 4], 0, i % 4 ? 0x3322 : 0x1100) & 0x807F807F;
      pairs[i / 2] |= exponent << (i % 2 * 16 + 7);
    }
    slot.values(tile)[0] = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    slot.values(tile)[1] = make_uint4(pairs[4], pairs[5], pairs[6], pairs[7]);
  }
  for (u32 i = blockIdx.x * THREADS + threadIdx.x; i < slot.tail_bytes(); i += gridDim.x * THREADS)
    slot.kv[slot.tiles * 2 * TILE + i] = slot.stream[slot.tail() + i];
}
