// Copies the blocks of a layout by number. `make ptx` compiles it to blocks.ptx. src/copy/layout/launch.rs fills `Job`.
//
// A pair is one host block and one device block. Its planes are counted in words of 16 bytes, one plane after another,
// and the pairs follow each other likewise. A warp takes `unit` consecutive words of that sequence at a time, so it is
// as busy with short planes as with long ones. Words lie on 16-byte boundaries of the host, where an access costs most.
// So the first and last word of an unaligned block are partial, or empty.

using Address = unsigned long long;

struct alignas(16) Plane {
  Address host, host_stride, device, device_stride, size;
  Address first_word; // The number of words in the planes before it. Only the low half of a difference is used.
};

struct Ids {
  Address start;
  unsigned stride, size; // In bytes. The size is 4 or 8.
  long long limit;       // At most 2^31.
};

struct Job {
  const Plane *planes;       // In host memory.
  Address *out_of_range_ids; // Null if they are not to be counted.
  Ids host_ids, device_ids;
  Address pairs;
  unsigned plane_count; // At most max_planes.
  unsigned pair_words;  // Less than 2^31.
  unsigned plane_words; // 0 unless it is the same for all planes.
  unsigned unit;        // It spans no more pairs than a warp has lanes.
  unsigned upload;
  unsigned aligned; // Whether every address, stride and size is a multiple of 16.
};

constexpr unsigned lanes = 32, all_lanes = ~0u, threads = 512, word_size = 16, max_planes = 512;
constexpr unsigned skipped = ~0u;

// An id as it was read. Widening it at once would wait for the read.
struct RawId {
  unsigned low = ~0u, high = ~0u;
};

// A unit, as one lane sees it. Lane n holds the ids of the unit's nth pair.
struct Unit {
  unsigned begin, end; // In words, from the start of its first pair.
  RawId host_id, device_id;
};

// What a lane copies in one step.
struct Word {
  Address to, from;
  unsigned size;
};

template <class T> __device__ T *pointer(Address address) { return reinterpret_cast<T *>(address); }

__device__ RawId read_id(const Ids &ids, Address pair) {
  const unsigned *halves = pointer<unsigned>(ids.start + pair * ids.stride);
  return {halves[0], ids.size == 8 ? halves[1] : 0};
}

__device__ long long widen(const Ids &ids, RawId id) {
  return ids.size == 8 ? static_cast<long long>(Address(id.high) << 32 | id.low) : int(id.low);
}

// Returns the unit that starts at `position`. It is empty past the last pair.
__device__ Unit read_unit(const Job &job, Address position, unsigned lane) {
  const Address total = job.pairs * job.pair_words;
  if (position >= total) return {0, 0, {}, {}};
  const Address pair = position / job.pair_words;
  const unsigned begin = position - pair * job.pair_words, end = begin + min(total - position, Address(job.unit));
  if (Address(lane) * job.pair_words >= end) return {begin, end, {}, {}};
  return {begin, end, read_id(job.host_ids, pair + lane), read_id(job.device_ids, pair + lane)};
}

// Returns whether this lane's pair is to be copied. The unit in which a pair begins counts its bad ids.
__device__ bool check_ids(const Job &job, const Unit &unit, unsigned lane) {
  const long long host_id = widen(job.host_ids, unit.host_id), device_id = widen(job.device_ids, unit.device_id);
  if (host_id < 0 || device_id < 0) return false;
  const Address bad = (host_id >= job.host_ids.limit) + (device_id >= job.device_ids.limit);
  if (bad > 0 && job.out_of_range_ids && (lane > 0 || unit.begin == 0)) atomicAdd(job.out_of_range_ids, bad);
  return bad == 0;
}

// Returns the plane that holds word `index` of a pair, and makes the index relative to that plane.
__device__ const Plane &find_plane(const Job &job, const Plane *planes, unsigned &index) {
  if (job.plane_words > 0) {
    const unsigned plane = index / job.plane_words;
    index -= plane * job.plane_words;
    return planes[plane];
  }
  const unsigned first_word = planes->first_word;
  for (unsigned left = job.plane_count; left > 1; left -= left / 2)
    if (unsigned(planes[left / 2].first_word) - first_word <= index) planes += left / 2;
  index -= unsigned(planes->first_word) - first_word;
  return *planes;
}

template <bool aligned>
__device__ Word locate(const Job &job, const Plane *planes, unsigned host_id, unsigned device_id, unsigned index) {
  const Plane &plane = find_plane(job, planes, index);
  Address host = plane.host + host_id * plane.host_stride, device = plane.device + device_id * plane.device_stride;
  Address offset = Address(index) * word_size;
  unsigned size = word_size;
  if (!aligned) {
    const Address skew = host % word_size, end = min(offset + word_size - skew, plane.size);
    offset = max(offset, skew) - skew;
    size = max(end, offset) - offset;
  }
  host += offset, device += offset;
  return job.upload ? Word{device, host, size} : Word{host, device, size};
}

template <bool aligned> __device__ uint4 load(Address from, unsigned size) {
  if (aligned || (size == word_size && from % word_size == 0)) return *pointer<uint4>(from);
  unsigned parts[4] = {};
  if ((from | size) % 4 == 0) {
#pragma unroll
    for (unsigned i = 0; i < 4; i++)
      if (4 * i < size) parts[i] = pointer<unsigned>(from)[i];
  } else {
#pragma unroll
    for (unsigned i = 0; i < word_size; i++)
      if (i < size) parts[i / 4] |= unsigned(pointer<unsigned char>(from)[i]) << i % 4 * 8;
  }
  return {parts[0], parts[1], parts[2], parts[3]};
}

template <bool aligned> __device__ void store(Address to, unsigned size, uint4 value) {
  const unsigned parts[4] = {value.x, value.y, value.z, value.w};
  if (aligned || (size == word_size && to % word_size == 0)) {
    *pointer<uint4>(to) = value;
  } else if ((to | size) % 4 == 0) {
#pragma unroll
    for (unsigned i = 0; i < 4; i++)
      if (4 * i < size) pointer<unsigned>(to)[i] = parts[i];
  } else {
#pragma unroll
    for (unsigned i = 0; i < word_size; i++)
      if (i < size) pointer<unsigned char>(to)[i] = parts[i / 4] >> i % 4 * 8;
  }
}

// Reads over the link take microseconds, so each lane starts `in_flight` of them before it uses the first result.
template <bool aligned, unsigned in_flight>
__device__ void copy_unit(const Job &job, const Plane *planes, const Unit &unit, unsigned lane) {
  const unsigned own_host_id = check_ids(job, unit, lane) ? unit.host_id.low : skipped;
  if (__all_sync(all_lanes, own_host_id == skipped)) return;
  for (unsigned first = unit.begin; first < unit.end; first += lanes * in_flight) {
    Word words[in_flight];
    uint4 values[in_flight];
#pragma unroll
    for (unsigned i = 0; i < in_flight; i++) {
      const unsigned index = first + i * lanes + lane, pair = index / job.pair_words;
      const unsigned host_id = __shfl_sync(all_lanes, own_host_id, pair % lanes);
      const unsigned device_id = __shfl_sync(all_lanes, unit.device_id.low, pair % lanes);
      words[i] = locate<aligned>(job, planes, host_id, device_id, index - pair * job.pair_words);
      if (index >= unit.end || host_id == skipped) words[i].size = 0;
    }
#pragma unroll
    for (unsigned i = 0; i < in_flight; i++)
      if (words[i].size > 0) values[i] = load<aligned>(words[i].from, words[i].size);
#pragma unroll
    for (unsigned i = 0; i < in_flight; i++)
      if (words[i].size > 0) store<aligned>(words[i].to, words[i].size, values[i]);
  }
}

extern "C" __global__ void __launch_bounds__(threads) pinned_blocks(const Job job) {
  const unsigned lane = threadIdx.x % lanes;
  const Address step = Address(gridDim.x * blockDim.x / lanes) * job.unit;
  // Neighbouring units go to different multiprocessors, so that a short job, or one that is mostly padding, uses all.
  Address position = Address(threadIdx.x / lanes * gridDim.x + blockIdx.x) * job.unit;
  Unit next = read_unit(job, position, lane);

  __shared__ Plane planes[max_planes];
  for (unsigned i = threadIdx.x; i < job.plane_count; i += blockDim.x) planes[i] = job.planes[i];
  __syncthreads();

  // The ids may be in host memory, so the next unit's are fetched while this one is copied.
  while (next.end > 0) {
    const Unit unit = next;
    position += step;
    next = read_unit(job, position, lane);
    if (job.aligned)
      copy_unit<true, 8>(job, planes, unit, lane);
    else
      copy_unit<false, 4>(job, planes, unit, lane);
  }
}
