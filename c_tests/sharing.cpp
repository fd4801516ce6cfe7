// Memory that other processes see: exports and imports, forked children, and pools that feed a transport.
#include "support/gpu.hpp"

#include <csignal>
#include <fcntl.h>
#include <fstream>
#include <map>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

namespace {

constexpr size_t block = 3 * MiB + 100, blocks = 30;

pinned_export_t exported(const void *pointer) {
  pinned_export_t out = PINNED_INIT(pinned_export_t);
  OK(pinned_export(pointer, &out));
  return out;
}

char *import(const pinned_export_t &from, uint32_t flags = 0) {
  pinned_register_options_t options = PINNED_INIT(pinned_register_options_t);
  options.block_size = from.block_size, options.flags = flags;
  void *memory = nullptr;
  size_t size = 0;
  OK(pinned_import(from.fd, &options, &memory, &size));
  CHECK_EQ(size, from.size);
  return static_cast<char *>(memory);
}

// A process that is forked before any use of the library, and a socket to it.
class Rank {
public:
  explicit Rank(const std::function<void(const Rank &)> &body) {
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
    pid = fork();
    socket_ = ends[pid == 0], close(ends[pid != 0]);
    if (pid == 0) alarm(60), body(*this), std::_Exit(0);
  }
  void send(pinned_export_t what) const { pass(what, true); }
  pinned_export_t receive() const {
    pinned_export_t what;
    return pass(what, false), what;
  }
  void meet() const {
    char byte = 0;
    CHECK(write(socket_, &byte, 1) == 1 && read(socket_, &byte, 1) == 1);
  }
  int end() const {
    int status = -1;
    return waitpid(pid, &status, 0), status;
  }
  pid_t pid;

private:
  void pass(pinned_export_t &what, bool out) const {
    iovec data{&what, sizeof what};
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
    msghdr message{};
    message.msg_iov = &data, message.msg_iovlen = 1, message.msg_control = control,
    message.msg_controllen = sizeof control;
    cmsghdr *rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_level = SOL_SOCKET, rights->cmsg_type = SCM_RIGHTS, rights->cmsg_len = CMSG_LEN(sizeof(int));
    if (out) std::memcpy(CMSG_DATA(rights), &what.fd, sizeof(int));
    CHECK_EQ(out ? sendmsg(socket_, &message, 0) : recvmsg(socket_, &message, 0), sizeof what);
    out ? void(close(what.fd)) : void(std::memcpy(&what.fd, CMSG_DATA(rights), sizeof(int)));
  }
  int socket_;
};

// Keeps the regions that a pool has announced, as a transport would.
struct Transport {
  static int32_t tell(uint32_t event, const pinned_descriptor_t *region, void *data) {
    Transport &self = *static_cast<Transport *>(data);
    CHECK(region->memory_type == PINNED_MEMORY_DRAM && region->device_id == 0);
    CHECK_EQ(driver_has_pinned(reinterpret_cast<void *>(region->address)), has_cuda());
    if (self.also) self.also();
    if (event == PINNED_REGION_ADDED)
      return self.refuse || (CHECK(self.regions.emplace(region->address, region->length).second), false);
    CHECK(event == PINNED_REGION_REMOVED && self.regions[region->address] == region->length);
    return self.regions.erase(region->address), 0;
  }
  void attach(pinned_pool_config_t &config) {
    config.flags |= PINNED_TRANSPORT, config.region_callback = tell, config.region_data = this;
  }
  bool knows(const void *pointer) const {
    pinned_descriptor_t it;
    OK(pinned_describe(pointer, &it));
    auto region = regions.upper_bound(it.address);
    return region-- != regions.begin() && it.address + it.length <= region->first + region->second;
  }
  void check_list(const Pool &pool) const {
    std::vector<pinned_descriptor_t> listed(regions.size() + 1);
    size_t count = 0, place = 0;
    OK(pinned_pool_regions(pool, listed.data(), listed.size(), &count));
    CHECK_EQ(count, regions.size());
    for (auto [address, length] : regions) CHECK(listed[place].address == address && listed[place++].length == length);
  }

  std::map<size_t, size_t> regions;
  bool refuse = false;
  std::function<void()> also;
};

} // namespace

TEST(another_process_maps_and_pins_a_pools_blocks, ANY) {
  const Rank other([](const Rank &first) {
    const pinned_export_t region = first.receive();
    char *memory = import(region);
    close(region.fd);
    CHECK(process_stats().registered_bytes == region.size && process_stats().held_bytes == 0);
    CHECK(holds(memory + region.offset, block, 1));
    for (size_t i = 0; i < blocks; i++) round_trip(memory + i * region.block_size, block);
    first.meet(), first.meet();
    CHECK(holds(memory, block, block));
    OK(pinned_unregister(memory));
    CHECK(msync(memory, 1, MS_ASYNC) != 0);
  });
  {
    Pool pool([](auto &it) { it.flags = PINNED_SHAREABLE, it.block_size = block, it.initial_blocks = blocks; });
    std::vector<char *> slots;
    while (slots.size() < blocks) slots.push_back(pool.acquire(block));
    fill(slots[7], block, 1);
    other.send(exported(slots[7] + 5));
    other.meet();
    for (char *slot : slots) CHECK(holds(slot, block, block)), pool.release(slot);
  }
  other.meet();
  CHECK_EQ(other.end(), 0);
}

TEST(killed_processes_leave_nothing_behind, ANY) {
  const size_t named = entries_of("/dev/shm"), size = 100 * MiB;
  const Rank owner([&](const Rank &test) { test.send(exported(allocate(size, PINNED_SHAREABLE))), pause(); });
  const Rank user([](const Rank &test) { import(test.receive()), test.meet(), pause(); });
  pinned_export_t region = owner.receive();
  struct stat status;
  CHECK(fstat(region.fd, &status) == 0 && status.st_nlink == 0 && size_t(status.st_blocks) * 512 == size);
  const std::string file = " " + std::to_string(status.st_ino) + " ";
  auto maps_it = [&](pid_t pid) {
    std::ifstream maps("/proc/" + std::to_string(pid) + "/maps");
    return std::string(std::istreambuf_iterator<char>(maps), {}).find(file) != std::string::npos;
  };
  user.send(region), user.meet();
  // A file with no name lasts only while a process holds it, and these two are the only ones.
  CHECK(entries_of("/dev/shm") <= named + 2 && !maps_it(getpid()));
  for (const Rank *rank : {&owner, &user}) {
    CHECK(maps_it(rank->pid));
    kill(rank->pid, SIGKILL);
    CHECK_EQ(rank->end(), SIGKILL);
  }
  CHECK_LE(entries_of("/dev/shm"), named);
}

TEST(a_shareable_block_has_a_file_of_its_own_that_goes_with_it, ANY) {
  OK(pinned_free(allocate(1))), OK(pinned_trim(0, nullptr));
  OK(pinned_free(allocate(1, PINNED_SHAREABLE)));
  const size_t open_files = entries_of("/proc/self/fd");
  char *first = allocate(1000, PINNED_SHAREABLE), *second = allocate(1000, PINNED_SHAREABLE);
  const pinned_export_t region = exported(second);
  CHECK(region.offset == 0 && region.size == size_t(getpagesize()) && fcntl(region.fd, F_GETFD) == FD_CLOEXEC);
  CHECK(ftruncate(region.fd, 0) != 0);
  char *again = import(region, PINNED_READ_ONLY);
  fill(second, 1000, 2);
  OK(pinned_free(first)), OK(pinned_free(second));
  char *next = allocate(1000, PINNED_SHAREABLE);
  fill(next, 1000, 3);
  CHECK(holds(again, 1000, 2) && (query(again).flags & PINNED_READ_ONLY));
  OK(pinned_free(next)), OK(pinned_unregister(again)), close(region.fd);
  CHECK_EQ(entries_of("/proc/self/fd"), open_files);
  check_nothing_is_held();
}

TEST(what_cannot_be_shared_safely_is_refused, ANY) {
  pinned_export_t out = PINNED_INIT(pinned_export_t);
  REFUSED(pinned_export(allocate(1), &out), INVALID_ARGUMENT, "PINNED_SHAREABLE");
  REFUSED(pinned_export(&out, &out), UNKNOWN_POINTER, "no block");
  void *memory = &out;
  size_t size = 1;
  REFUSED(pinned_import(-1, nullptr, &memory, &size), INVALID_ARGUMENT, "Bad file descriptor");
  CHECK(memory == nullptr && size == 0);
  const int unsealed = memfd_create("unsealed", MFD_ALLOW_SEALING);
  CHECK(ftruncate(unsealed, MiB) == 0);
  for (int fd : {unsealed, open("/proc/self/exe", O_RDONLY), open("/dev/null", O_RDWR)})
    REFUSED(pinned_import(fd, nullptr, &memory, nullptr), INVALID_ARGUMENT, "F_SEAL_SHRINK");
  CHECK(fcntl(unsealed, F_ADD_SEALS, F_SEAL_SHRINK) == 0);
  const int read_only = open(("/proc/self/fd/" + std::to_string(unsealed)).c_str(), O_RDONLY);
  REFUSED(pinned_import(read_only, nullptr, &memory, nullptr), INVALID_ARGUMENT, "Permission denied");
  CHECK_EQ(process_stats().registered_bytes, 0);
  OK(pinned_import(unsealed, nullptr, &memory, nullptr));
  REFUSED(pinned_free(memory), UNKNOWN_POINTER, "pinned_unregister");
}

TEST(a_forked_child_reads_a_region_only_if_asked, ANY) {
  const size_t size = 100 * MiB;
  for (uint32_t flags : {uint32_t{PINNED_INHERIT}, uint32_t{PINNED_INHERIT | PINNED_SHAREABLE}, 0u}) {
    char *memory = allocate_with(size, [&](auto &it) { it.flags = flags, it.block_size = MiB; });
    fill(memory, size, 4);
    passes_in_child([&] {
      flags || !has_cuda() ? CHECK(holds(memory, size, 4)) : CHECK(msync(memory, 1, MS_ASYNC) != 0), std::_Exit(0);
    });
    round_trip(memory, MiB);
    OK(pinned_free(memory));
  }
}

TEST(a_transport_knows_every_region_before_its_blocks_and_until_a_trim, ANY) {
  for (size_t slot : {size_t{0}, 300 * KiB}) {
    Transport transport;
    {
      Pool pool([&](auto &it) { transport.attach(it), it.block_size = slot, it.initial_bytes = 3 * MiB; });
      CHECK_EQ(transport.regions.size(), 1);
      std::mt19937 random(2);
      std::vector<char *> live;
      for (int i = 0; i < 300; i++) {
        live.push_back(pool.acquire(1 + random() % (i % 50 ? 300 * KiB : 5 * MiB)));
        CHECK(transport.knows(live.back()));
      }
      transport.check_list(pool);
      const auto all = transport.regions;
      CHECK(all.size() > 2 && all.size() < 25);
      for (size_t i = 1; i < live.size(); i++) pool.release(live[i]);
      OK(pinned_set_limit(process_stats().held_bytes));
      void *none = nullptr;
      REFUSED(pinned_alloc(MiB, 0, &none), OUT_OF_MEMORY, "pinned_trim would free");
      OK(pinned_set_limit(0));
      CHECK(transport.regions == all);
      pool.trim();
      transport.check_list(pool);
      CHECK(transport.regions.size() == 1 && transport.knows(live[0]));
      pool.release(live[0]);
    }
    CHECK(transport.regions.empty());
  }
}

TEST(a_transport_can_refuse_a_region_but_cannot_deadlock_its_pool, ANY) {
  Transport transport;
  Pool pool([&](auto &it) { transport.attach(it); });
  void *memory = nullptr;
  transport.refuse = true;
  REFUSED(pinned_pool_acquire(pool, 1, &memory), CANCELLED, "region callback refused");
  check_nothing_is_held();
  transport.refuse = false;
  transport.also = [&] {
    pool.stats(), REFUSED(pinned_pool_acquire(pool, 1, &memory), INVALID_ARGUMENT, "its own callback");
  };
  pool.release(pool.acquire(1));
  transport.also = nullptr;
  REFUSED(try_create([&](auto &it) { transport.attach(it), it.keep_bytes = MiB; }), INVALID_ARGUMENT, "keep_bytes");
  REFUSED(try_create([&](auto &it) { transport.attach(it), it.flags = 0; }), INVALID_ARGUMENT, "add PINNED_TRANSPORT");
  size_t count = 0;
  REFUSED(pinned_pool_regions(pool, nullptr, 1, &count), INVALID_ARGUMENT, "NULL");
  REFUSED(pinned_pool_regions(pool, nullptr, 0, nullptr), INVALID_ARGUMENT, "NULL");
}

TEST(a_region_that_a_transport_has_let_go_is_never_handed_out_again, SIMS) {
  Transport transport;
  Pool pool([&](auto &it) { transport.attach(it), it.initial_bytes = MiB; });
  sim::fail("cuMemHostUnregister", cu::unknown);
  REFUSED(pinned_pool_trim(pool, 0, nullptr), CUDA, "could not give back");
  sim::heal();
  CHECK(transport.regions.empty());
  char *next = pool.acquire(1);
  CHECK(transport.knows(next));
  pool.release(next);
  OK(pinned_trim(0, nullptr));
  check_nothing_is_held();
}
