// Device memory, and copies to, from and within it.
#include <pthread.h>

#include <atomic>
#include <cstdlib>

#include "standin.h"

namespace standin {
namespace {

constexpr size_t kAlignment = 256;
std::atomic<size_t> bytes_in_use;
std::atomic<bool> has_allocated, was_forked;

size_t capacity() { return setting("STANDIN_MEMORY_MB", 4096) * (1 << 20); }

C_Status allocate_host(C_Device, void** address, size_t bytes) {
  return posix_memalign(address, kAlignment, bytes + 1) ? C_FAILED : C_SUCCESS;
}

C_Status allocate(C_Device device, void** address, size_t bytes) {
  if (lost_in_fork()) return C_ERROR;
  if (bytes_in_use + bytes > capacity() || allocate_host(device, address, bytes) != C_SUCCESS) return C_FAILED;
  memset(*address, 0xff, bytes);  // NaN, for whoever reads before writing.
  bytes_in_use += bytes;
  has_allocated = true;
  tally("allocate@" + std::to_string(device->id), bytes);
  *address = reinterpret_cast<void*>(reinterpret_cast<uint64_t>(*address) | kDeviceBit);
  return C_SUCCESS;
}

C_Status deallocate(C_Device, void* address, size_t bytes) {
  if (lost_in_fork()) return C_ERROR;
  wait_for_all_streams();  // As cudaFree does.
  bytes_in_use -= bytes;
  free(to_host(address));
  return C_SUCCESS;
}

struct Direction {
  const char* name;
  bool from_device, to_device;
};
constexpr Direction kUpload{"h2d", false, true}, kDownload{"d2h", true, false};
constexpr Direction kWithin{"d2d", true, true}, kAcross{"d2d_across", true, true};

C_Status copy(Direction direction, bool is_async, C_Stream stream, void* to, const void* from, size_t bytes) {
  if (lost_in_fork()) return C_ERROR;
  if (bytes && (on_device(from) != direction.from_device || on_device(to) != direction.to_device)) {
    die(std::string("a copy ") + direction.name + " got an address on the wrong side");
  }
  tally_and_tell(direction.name, bytes);
  auto move = [=] { memmove(to_host(to), to_host(from), bytes); };
  // As with CUDA and pageable memory, a copy that involves the host has ended on return.
  if (is_async && direction.from_device && direction.to_device) {
    run_in_order(stream, move);
  } else {
    wait_for(stream);
    move();
  }
  return C_SUCCESS;
}

// A copy across devices names two of them.
template <const Direction& direction, class... Devices>
C_Status copy_now(Devices..., void* to, const void* from, size_t bytes) {
  return copy(direction, false, nullptr, to, from, bytes);
}

template <const Direction& direction, class... Devices>
C_Status copy_on_stream(Devices..., C_Stream stream, void* to, const void* from, size_t bytes) {
  return copy(direction, true, stream, to, from, bytes);
}

}  // namespace

bool lost_in_fork() { return was_forked; }

void install_memory(C_DeviceInterface& device) {
  pthread_atfork(nullptr, nullptr, [] { was_forked = has_allocated.load(); });
  device.device_memory_allocate = allocate;
  device.device_memory_deallocate = deallocate;
  device.host_memory_allocate = allocate_host;
  device.host_memory_deallocate = [](C_Device, void* address, size_t) {
    free(address);
    return C_SUCCESS;
  };
  device.device_memory_set = [](C_Device, void* address, unsigned char value, size_t bytes) {
    memset(to_host(address), value, bytes);
    return C_SUCCESS;
  };
  device.device_memory_stats = [](C_Device, size_t* total, size_t* available) {
    *total = capacity();
    *available = *total - std::min<size_t>(*total, bytes_in_use);
    return C_SUCCESS;
  };
  device.device_min_chunk_size = [](C_Device, size_t* bytes) {
    *bytes = kAlignment;
    return C_SUCCESS;
  };
  device.memory_copy_h2d = copy_now<kUpload, C_Device>;
  device.memory_copy_d2h = copy_now<kDownload, C_Device>;
  device.memory_copy_d2d = copy_now<kWithin, C_Device>;
  device.memory_copy_p2p = copy_now<kAcross, C_Device, C_Device>;
  device.async_memory_copy_h2d = copy_on_stream<kUpload, C_Device>;
  device.async_memory_copy_d2h = copy_on_stream<kDownload, C_Device>;
  device.async_memory_copy_d2d = copy_on_stream<kWithin, C_Device>;
  device.async_memory_copy_p2p = copy_on_stream<kAcross, C_Device, C_Device>;
}

}  // namespace standin
