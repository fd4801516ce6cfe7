// Copies many small blocks between pinned host memory and the GPU. `make ptx` compiles it to gather.ptx.
//
// A warp copies one tile at a time, and touches no byte outside it. Reads over the link take microseconds, so each lane
// starts several before it uses the first result.

using Address = unsigned long long;

struct Tile {
  Address to, from, size;
};

constexpr unsigned lanes = 32, in_flight = 8;

template <class Word, class Read> __device__ void copy_words(Word *to, unsigned count, unsigned lane, Read read) {
  for (unsigned first = lane; first < count; first += lanes * in_flight) {
    Word words[in_flight];
#pragma unroll
    for (unsigned i = 0; i < in_flight; i++)
      if (first + i * lanes < count) words[i] = read(first + i * lanes);
#pragma unroll
    for (unsigned i = 0; i < in_flight; i++)
      if (first + i * lanes < count) to[first + i * lanes] = words[i];
  }
}

__device__ void copy_tile(char *to, const char *from, unsigned size, unsigned lane) {
  const bool in_step = (Address(to) ^ Address(from)) % 16 == 0;
  // If the two ends are aligned differently, each word is assembled from two aligned reads. Those reach up to 7 bytes
  // to either side of it, so the head and the tail, which are copied byte by byte, grow by a margin.
  const unsigned margin = in_step ? 0 : 8;
  const unsigned head = min(size, unsigned(-Address(to) % 16) + margin);
  const unsigned body = (size - min(size, head + margin)) / 16 * 16, tail = head + body;
  const bool in_head = lane < head, in_tail = tail + lane < size;
  const char first = in_head ? from[lane] : 0, last = in_tail ? from[tail + lane] : 0;
  if (in_step) {
    const uint4 *words = reinterpret_cast<const uint4 *>(from + head);
    copy_words(reinterpret_cast<uint4 *>(to + head), body / 16, lane, [=](unsigned i) { return words[i]; });
  } else {
    const unsigned skew = Address(from + head) % 8;
    const Address *words = reinterpret_cast<const Address *>(from + head - skew);
    copy_words(reinterpret_cast<Address *>(to + head), body / 8, lane,
               [=](unsigned i) { return words[i] >> 8 * skew | words[i + 1] << (63 - 8 * skew) << 1; });
  }
  if (in_head) to[lane] = first;
  if (in_tail) to[tail + lane] = last;
}

extern "C" __global__ void pinned_gather(const Tile *tiles, unsigned count) {
  const unsigned warps = gridDim.x * blockDim.x / lanes, lane = threadIdx.x % lanes;
  unsigned place = (blockIdx.x * blockDim.x + threadIdx.x) / lanes;
  if (place >= count) return;
  // The table is in host memory too, so the next entry is fetched while this one is copied.
  for (Tile next = tiles[place]; place < count; place += warps) {
    const Tile tile = next;
    if (place + warps < count) next = tiles[place + warps];
    copy_tile(reinterpret_cast<char *>(tile.to), reinterpret_cast<const char *>(tile.from), tile.size, lane);
  }
}
