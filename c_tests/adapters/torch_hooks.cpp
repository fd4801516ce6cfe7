// Memory history and host pools, with the caching allocator of PyTorch's header as the one that is replaced.
#include "graph.hpp"

#if PINNED_TORCH_HAS_HISTORY

namespace {

using namespace c10::CachingDeviceAllocator;

// No copy uses its memory here, so it need not be pinned, and has no events.
struct Caching final : at::CachingHostAllocatorImpl<c10::Stream, int> {
  void allocate_host_memory(size_t size, void **block) override { *block = std::malloc(size); }
  void free_block(at::HostBlock<c10::Stream> *block) override { std::free(block->ptr_); }
  void record_stream(std::optional<std::vector<int>> &, c10::Stream) override {}
  c10::Stream get_current_stream() const override { return current_stream(); }
  bool stream_is_capturing(c10::Stream stream) const override { return stream.id() != 0; }
};

void free_original(void *context);
auto &original() {
  static auto *allocator = new at::CachingHostAllocatorInterface<Caching, free_original>;
  return *allocator;
}
void free_original(void *context) { original().free(context); }

at::HostAllocator &installed_over_the_original() {
  at::setHostAllocator(at::kCUDA, &original(), 0);
  return installed();
}

struct Stack final : c10::GatheredContext {
  int line = 0;
};
int current_line = 0;

// Another thread uses the allocator meanwhile, as one that has Python's lock may while this one waits for it.
std::shared_ptr<c10::GatheredContext> gather_stack() {
  std::thread([] { at::getHostAllocator(at::kCUDA)->get_segments(); }).join();
  auto stack = std::make_shared<Stack>();
  stack->line = current_line;
  return stack;
}

int line_of(const std::shared_ptr<c10::GatheredContext> &stack) {
  return stack ? static_cast<const Stack &>(*stack).line : 0;
}

void record_history(at::HostAllocator &allocator, bool enabled) {
  allocator.record_history(enabled, gather_stack, 100, RecordContext::ALL, false);
}

std::vector<TraceEntry> traces_of(at::HostAllocator &allocator, TraceEntry::Action action) {
  std::vector<TraceEntry> found;
  for (const TraceEntry &entry : allocator.get_traces())
    if (entry.action_ == action) found.push_back(entry);
  return found;
}

HostSegmentInfo segment_at(at::HostAllocator &allocator, const void *address) {
  std::vector<HostSegmentInfo> found;
  for (const HostSegmentInfo &segment : allocator.get_segments())
    if (reinterpret_cast<size_t>(address) - segment.address < segment.size) found.push_back(segment);
  CHECK_EQ(found.size(), 1);
  return found[0];
}

} // namespace

TEST(the_history_has_each_tensor_with_its_stacks, CUDA) {
  auto &allocator = installed_over_the_original();
  allocator.allocate(KiB);
  CHECK(!allocator.is_history_enabled());
  record_history(allocator, true);
  CHECK(allocator.is_history_enabled());
  current_line = 1;
  at::DataPtr data = allocator.allocate(1000);
  const auto address = reinterpret_cast<size_t>(data.get());
  CHECK_EQ(line_of(segment_at(allocator, data.get()).context_when_allocated), 1);
  current_line = 2;
  data.clear();
  record_history(allocator, false);
  allocator.allocate(KiB);
  for (auto [action, line] :
       {std::pair(TraceEntry::ALLOC, 1), {TraceEntry::FREE_REQUESTED, 2}, {TraceEntry::FREE_COMPLETED, 1}}) {
    const std::vector<TraceEntry> found = traces_of(allocator, action);
    CHECK_EQ(found.size(), 1);
    CHECK(found[0].addr_ == address && found[0].size_ == 1000 && line_of(found[0].context_) == line);
  }
}

TEST(a_history_may_begin_before_the_installation_and_end_before_a_free, CUDA) {
  record_history(original(), true);
  auto &allocator = installed_over_the_original();
  at::DataPtr data = allocator.allocate(MiB);
  CHECK_EQ(traces_of(allocator, TraceEntry::ALLOC).size(), 1);
  record_history(allocator, false);
  data.clear();
  allocator.empty_cache();
  CHECK(allocator.get_segments().empty());
}

TEST(memory_that_others_pin_is_in_the_history, CUDA) {
  auto &allocator = installed_over_the_original();
  record_history(allocator, true);
  char memory[100] = {};
  allocator.record_external_register(memory, sizeof memory);
  CHECK_EQ(segment_at(allocator, memory).size, sizeof memory);
  allocator.record_external_unregister(memory);
  CHECK(allocator.get_segments().empty());
  CHECK_EQ(traces_of(allocator, TraceEntry::FREE_COMPLETED).size(), 1);
}

TEST(the_segments_cover_all_memory_once, CUDA) {
  const at::DataPtr from_before = original().allocate(MiB);
  auto &allocator = installed_over_the_original();
  std::vector<at::DataPtr> tensors;
  for (size_t size : {size_t(8), 5 * KiB, MiB, 3 * MiB + 1, 40 * MiB, MiB, size_t(1000)}) {
    record_history(allocator, tensors.size() % 2);
    tensors.push_back(allocator.allocate(size));
  }
  void *const idle = tensors[2].get();
  tensors[2].clear();
  size_t bytes = 0, allocated = 0;
  for (const HostSegmentInfo &segment : allocator.get_segments()) bytes += segment.size, allocated += segment.allocated;
  CHECK_EQ(bytes, process_stats().held_bytes + MiB);
  CHECK_EQ(allocated, 7);
  CHECK(!segment_at(allocator, idle).active && segment_at(allocator, from_before.get()).active);
  const HostSegmentInfo last = segment_at(allocator, tensors.back().get());
  CHECK(last.allocated && last.active && last.size == 1024);
#if PINNED_TORCH_VERSION >= 216
  CHECK_EQ(last.requested_size, 1000);
#endif
}

TEST(a_segment_names_its_graph_pool, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  auto &allocator = installed_over_the_original();
  Graph graph(allocator, lane);
  const at::DataPtr kept = allocator.allocate(MiB);
  void *const spare = allocator.allocate(MiB).get();
  graph.end();
  for (void *block : {kept.get(), spare}) {
    const HostSegmentInfo segment = segment_at(allocator, block);
    CHECK(segment.owner_private_pool_id == graph.id && segment.allocated == (block != spare));
  }
}

#endif
#if PINNED_TORCH_HAS_HOST_POOLS

static constexpr c10::MempoolId_t host_pool{0, 1}, inner_pool{0, 2}, default_pool{0, 0};

static c10::MempoolId_t pool_of_a_new_tensor(at::HostAllocator &allocator) {
  return segment_at(allocator, allocator.allocate(MiB).get()).owner_private_pool_id;
}

static bool is_ours(const at::DataPtr &data) {
  pinned_info_t found = PINNED_INIT(pinned_info_t);
  return pinned_query(data.get(), &found) == PINNED_OK;
}

TEST(a_host_pool_serves_only_the_threads_that_are_routed_to_it, CUDA) {
  auto &allocator = installed_over_the_original();
  for (c10::MempoolId_t pool : {host_pool, inner_pool}) {
    allocator.create_pool(pool);
    allocator.begin_allocate_current_thread_to_pool(pool);
    CHECK(pool_of_a_new_tensor(allocator) == pool);
  }
  std::thread([&] { CHECK(is_ours(allocator.allocate(MiB))); }).join();
  CHECK(throws<c10::Error>([&] { allocator.end_allocate_current_thread_to_pool(host_pool); }, "innermost"));
  allocator.end_allocate_current_thread_to_pool(inner_pool);
  CHECK(pool_of_a_new_tensor(allocator) == host_pool);
  allocator.end_allocate_current_thread_to_pool(host_pool);
  CHECK(throws<c10::Error>([&] { allocator.begin_allocate_current_thread_to_pool({0, 3}); }, "HostMemPool"));
  CHECK(is_ours(allocator.allocate(MiB)) && pool_of_a_new_tensor(allocator) == default_pool);
}

TEST(a_route_from_before_the_installation_can_be_ended, CUDA) {
  original().create_pool(host_pool);
  original().begin_allocate_current_thread_to_pool(host_pool);
  auto &allocator = installed_over_the_original();
  allocator.end_allocate_current_thread_to_pool(host_pool);
  allocator.begin_allocate_current_thread_to_pool(host_pool);
  CHECK(pool_of_a_new_tensor(allocator) == host_pool);
  allocator.end_allocate_current_thread_to_pool(host_pool);
  CHECK(is_ours(allocator.allocate(MiB)));
}

TEST(a_host_pool_is_counted_and_goes_with_its_last_user, CUDA) {
  auto &allocator = installed_over_the_original();
  allocator.allocate(16 * MiB);
  allocator.empty_cache();
  allocator.reset_accumulated_stats();
  CHECK(!allocator.is_host_mem_pool(host_pool) && !allocator.retain_pool(host_pool));
  allocator.create_pool(host_pool);
  allocator.begin_allocate_current_thread_to_pool(host_pool);
  CHECK(allocator.is_host_mem_pool(host_pool) && allocator.retain_pool(host_pool));
  CHECK_EQ(allocator.get_pool_use_count(host_pool), 3);
  at::DataPtr data = allocator.allocate(MiB);
  allocator.end_allocate_current_thread_to_pool(host_pool);
  at::HostStats stats = allocator.get_stats();
  CHECK(stats.active_bytes.current == MiB && stats.active_requests.current == 1 && stats.num_host_alloc == 1);
  CHECK(stats.allocated_bytes.allocated == MiB && stats.allocated_bytes.peak == 16 * MiB);
  data.clear();
  for (size_t held : {MiB, size_t(0)}) {
    allocator.release_pool(host_pool);
    CHECK_EQ(allocator.get_stats().allocated_bytes.current, held);
  }
  CHECK_EQ(allocator.get_stats().num_host_free, 1);
  allocator.reset_peak_stats();
  allocator.reset_accumulated_stats();
  stats = allocator.get_stats();
  CHECK(stats.active_bytes.peak == 0 && stats.active_bytes.allocated == 0 && stats.num_host_alloc == 0);
}

TEST(the_newer_of_a_capture_and_a_route_gets_the_tensor, CUDA) {
  CHECK(cu::use_gpu());
  Lane lane;
  auto &allocator = installed_over_the_original();
  allocator.create_pool(host_pool);
  CHECK(throws<c10::Error>([&] { allocator.begin_allocate_to_pool(host_pool, nullptr); }, "HostMemPool"));
  allocator.begin_allocate_current_thread_to_pool(host_pool);
  Graph graph(allocator, lane);
  CHECK(pool_of_a_new_tensor(allocator) == graph.id);
  allocator.begin_allocate_current_thread_to_pool(host_pool);
  CHECK(pool_of_a_new_tensor(allocator) == host_pool);
  CHECK(record(allocator, allocator.allocate(MiB), lane));
  graph.end();
}

#endif
