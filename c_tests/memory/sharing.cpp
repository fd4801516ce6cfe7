// Memory that other processes see: exports and imports, and forked children.
#include "support/gpu.hpp"

#include <csignal>
#include <fcntl.h>
#include <fstream>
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

bool is_unmapped(void *page) {
  unsigned char present = 0;
  return mincore(page, 1, &present) != 0 && errno == ENOMEM;
}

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
    CHECK(is_unmapped(memory));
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

TEST(an_import_stays_mapped_through_a_device_reset, CUDA) {
  char *own = allocate(MiB, PINNED_SHAREABLE), *imported = import(exported(own));
  fill(own, MiB, 1);
  CU(DevicePrimaryCtxReset(0));
  OK(pinned_invalidate());
  REFUSED(pinned_register(imported, MiB, 0), INVALID_ARGUMENT, "import it again");
  CHECK(holds(imported, MiB, 1) && query(imported).backing == PINNED_BACKING_PAGEABLE);
  OK(pinned_unregister(imported));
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
    passes_in_child(
        [&] { flags || !has_cuda() ? CHECK(holds(memory, size, 4)) : CHECK(is_unmapped(memory)), std::_Exit(0); });
    round_trip(memory, MiB);
    OK(pinned_free(memory));
  }
}
