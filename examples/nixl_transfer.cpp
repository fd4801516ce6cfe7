// Moves KV blocks from a prefill process to a decode process with NIXL, over UCX on loopback, and checks every byte.
//
//   pip install --no-deps --target nixl nixl-cu12==1.5.2
//   LD_LIBRARY_PATH=nixl/.nixl_cu12.mesonpy.libs ./nixl_transfer
#include "driver.hpp"
#include "nixl.hpp"

#include <csignal>
#include <cstring>
#include <iterator>
#include <pinned.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>
#include <vector>

namespace {

// The first request outgrows the initial region. The second follows a trim, so all its regions are new.
constexpr size_t MiB = 1 << 20, block_size = MiB, initial_blocks = 96, request_blocks[] = {128, 6};
constexpr unsigned deadline_seconds = 60;

using Blocks = std::vector<pinned_descriptor_t>;

const char *role = "prefill";

void require(bool holds, const char *otherwise) {
  if (holds) return;
  std::fprintf(stderr, "%s: %s\n", role, otherwise);
  std::_Exit(1);
}

void check(pinned_status_t status) {
  if (status != PINNED_OK) require(false, pinned_last_error());
}

uint64_t *words(const pinned_descriptor_t &block) { return reinterpret_cast<uint64_t *>(block.address); }

// No two words of a request are alike, so a block that lands in the wrong place is noticed.
std::vector<uint64_t> contents(size_t request, size_t block) {
  std::vector<uint64_t> result(block_size / sizeof(uint64_t));
  for (size_t i = 0; i < result.size(); i++) result[i] = ~(request << 48 | block << 32 | i) * 0x9e3779b97f4a7c15;
  return result;
}

// The side channel, which stands in for an engine's RPC. Each message is one packet.
template <class Item> void send_items(int peer, const Item *items, size_t count) {
  require(send(peer, items, count * sizeof(Item), MSG_NOSIGNAL) > 0, "cannot send to the other process");
}

template <class Item> std::vector<Item> receive_items(int peer) {
  const ssize_t size = recv(peer, nullptr, 0, MSG_PEEK | MSG_TRUNC);
  require(size > 0, "the other process has gone");
  std::vector<Item> items(size / sizeof(Item));
  require(recv(peer, items.data(), items.size() * sizeof(Item), 0) == size, "a message was cut short");
  return items;
}

// Keeps NIXL's registrations equal to the pool's regions.
int32_t follow_region(uint32_t event, const pinned_descriptor_t *region, void *agent) {
  const bool added = event == PINNED_REGION_ADDED;
  nixl::Handle list = nullptr;
  NIXL(create_reg_dlist(region->memory_type, &list));
  NIXL(reg_dlist_add_desc(list, region->address, region->length, region->device_id, nullptr, 0));
  // If NIXL refuses a new region, so do we, and the call that needed it fails.
  const int status = added ? nixl::register_mem(agent, list, nullptr) : NIXL(deregister_mem(agent, list, nullptr));
  NIXL(destroy_reg_dlist(list));
  if (status == 0) std::printf("%s: %s %zu MiB\n", role, added ? "registered" : "deregistered", region->length / MiB);
  return status;
}

// One descriptor for each block. NIXL refuses one that spans two regions, even if they are adjacent.
nixl::Handle transfer_list(const Blocks &blocks) {
  nixl::Handle list = nullptr;
  NIXL(create_xfer_dlist(PINNED_MEMORY_DRAM, &list));
  for (const auto &block : blocks) NIXL(xfer_dlist_add_desc(list, block.address, block.length, block.device_id));
  return list;
}

// Fills the blocks, and keeps them until the other process has read them: the pool cannot see NIXL's uses.
void offer(nixl::Handle agent, int peer, size_t request, const Blocks &blocks) {
  for (size_t i = 0; i < blocks.size(); i++) std::memcpy(words(blocks[i]), contents(request, i).data(), block_size);
  // The metadata lists the regions as they are now, so it is taken after the pool has grown.
  void *metadata = nullptr;
  size_t size = 0;
  NIXL(get_local_md(agent, &metadata, &size));
  send_items(peer, static_cast<char *>(metadata), size);
  std::free(metadata);
  send_items(peer, blocks.data(), blocks.size());
  receive_items<char>(peer);
}

// Reads the other process's blocks into ours.
void fetch(nixl::Handle agent, int peer, const Blocks &blocks) {
  const auto metadata = receive_items<char>(peer);
  char *owner = nullptr;
  NIXL(load_remote_md(agent, metadata.data(), metadata.size(), &owner));
  nixl::Handle ours = transfer_list(blocks), theirs = transfer_list(receive_items<pinned_descriptor_t>(peer));
  nixl::Handle transfer = nullptr;
  NIXL(create_xfer_req(agent, nixl::operation_read, ours, theirs, owner, &transfer, nullptr));
  NIXL(post_xfer_req(agent, transfer, nullptr));
  while (NIXL(get_xfer_status(agent, transfer)) == nixl::in_progress) usleep(100);
  NIXL(release_xfer_req(agent, transfer));
  NIXL(destroy_xfer_req(transfer));
  NIXL(destroy_xfer_dlist(ours));
  NIXL(destroy_xfer_dlist(theirs));
  // The owner is about to trim, and we must not keep the keys of regions that are gone.
  NIXL(invalidate_remote_md(agent, owner));
  std::free(owner);
  send_items(peer, "done", 4);
}

// With a GPU, it checks what arrives there: the block that NIXL wrote is ready for CUDA as it is.
void verify(size_t request, const Blocks &blocks) {
  cu::DevicePointer device = 0;
  if (cu::use_gpu()) CU(MemAlloc(&device, block_size));
  std::vector<uint64_t> seen(block_size / sizeof(uint64_t));
  for (size_t i = 0; i < blocks.size(); i++) {
    if (device) {
      CU(MemcpyHtoDAsync(device, words(blocks[i]), block_size, nullptr));
      CU(MemcpyDtoHAsync(seen.data(), device, block_size, nullptr));
      CU(StreamSynchronize(nullptr));
    } else {
      std::memcpy(seen.data(), words(blocks[i]), block_size);
    }
    require(seen == contents(request, i), "a block arrived with wrong bytes");
  }
  std::printf("%s: every byte of %zu blocks is right on the %s\n", role, blocks.size(), device ? "GPU" : "CPU");
  if (device) CU(MemFree(device));
}

size_t count_regions(const pinned_pool_t *pool) {
  size_t count = 0;
  check(pinned_pool_regions(pool, nullptr, 0, &count));
  return count;
}

void run(int peer, bool is_prefill) {
  nixl::Handle agent = nullptr, parameters = nullptr, backend = nullptr;
  NIXL(create_agent(role, &agent));
  NIXL(create_params(&parameters));
  NIXL(create_backend(agent, "UCX", parameters, &backend));
  NIXL(destroy_params(parameters));

  // The backend comes first, since creating the pool already registers a region.
  pinned_pool_config_t config = PINNED_INIT(pinned_pool_config_t);
  config.name = role;
  config.flags = PINNED_TRANSPORT;
  config.block_size = block_size;
  config.initial_blocks = initial_blocks;
  config.region_callback = follow_region;
  config.region_data = agent;
  pinned_pool_t *pool = nullptr;
  check(pinned_pool_create(&config, &pool));

  for (size_t request = 0; request < std::size(request_blocks); request++) {
    Blocks blocks(request_blocks[request]);
    for (auto &block : blocks) {
      void *slot = nullptr;
      check(pinned_pool_acquire(pool, block_size, &slot));
      check(pinned_describe(slot, &block));
    }
    // NIXL has each region whole, while CUDA has one above 64 MiB in chunks of whole slots.
    pinned_info_t first = PINNED_INIT(pinned_info_t);
    check(pinned_query(words(blocks[0]), &first));
    std::printf("%s: %zu blocks lie in %zu regions, the first block in a chunk of %zu MiB\n", role, blocks.size(),
                count_regions(pool), first.region_size / MiB);

    if (is_prefill) {
      offer(agent, peer, request, blocks);
    } else {
      fetch(agent, peer, blocks);
      verify(request, blocks);
    }

    for (const auto &block : blocks) check(pinned_pool_release(pool, words(block)));
    check(pinned_pool_trim(pool, 0, nullptr));
    std::printf("%s: a trim left %zu regions\n", role, count_regions(pool));
  }

  // The pool goes first, since its callback needs the agent.
  check(pinned_pool_destroy(pool));
  NIXL(destroy_backend(backend));
  NIXL(destroy_agent(agent));
}

// One deadline for every wait of the process, those inside NIXL too.
void set_deadline() {
  std::signal(SIGALRM, [](int) {
    constexpr char message[] = "the deadline passed\n";
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, message, sizeof message - 1);
    std::_Exit(1);
  });
  alarm(deadline_seconds);
}

} // namespace

int main() {
  // TCP on loopback, without UCX's modules for CUDA and RDMA. Between machines, leave these out.
  // Shared memory is excluded, since beside a GPU NIXL refuses a list of transports that lacks CUDA's.
  setenv("UCX_TLS", "^sm", 1);
  setenv("UCX_NET_DEVICES", "lo", 1);
  setenv("UCX_MODULES", "", 1);
  std::setvbuf(stdout, nullptr, _IOLBF, 0);

  // A child forked after the first call could use neither pinned nor CUDA.
  int ends[2];
  require(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0, "cannot make a socket pair");
  const pid_t child = fork();
  require(child >= 0, "cannot fork");
  const bool is_prefill = child != 0;
  if (!is_prefill) role = "decode";
  close(ends[!is_prefill]);
  set_deadline();
  run(ends[is_prefill], is_prefill);

  int status = 0;
  if (is_prefill) require(waitpid(child, &status, 0) == child && status == 0, "the other process failed");
}
