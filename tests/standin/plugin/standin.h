// What the plugin's files share. Long-lived objects are made with `new` and never freed, because the streams'
// threads still run while the process exits.
#pragma once

#include <immintrin.h>

#include <condition_variable>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "paddle/phi/backends/device_ext.h"

namespace standin {

using Lock = std::unique_lock<std::mutex>;

// plugin.cc

// A number from the environment. Settings are read at each use, so a test may change them as it goes.
double setting(const char* name, double otherwise = 0);
// For faults in a stream's thread, where there is no caller to return an error to.
[[noreturn]] void die(const std::string& why);

// counters.cc

void tally(const std::string& kind, uint64_t amount = 0);
// Also tells Python's observer, if there is one. Only for the thread that Paddle called.
void tally_and_tell(const char* kind, uint64_t bytes = 0);
uint64_t now_ns();

// memory.cc

// A device address is a host address with this bit set. It is not canonical, so the host faults if it reads there.
constexpr uint64_t kDeviceBit = 1ull << 62;
inline bool on_device(const void* address) { return reinterpret_cast<uint64_t>(address) & kDeviceBit; }
inline char* to_host(const void* address) {
  return reinterpret_cast<char*>(reinterpret_cast<uint64_t>(address) & ~kDeviceBit);
}
// Whether this is the fork of a process that had used the device. As with CUDA, it cannot use it.
bool lost_in_fork();
void install_memory(C_DeviceInterface& device);

// streams.cc

using Job = std::function<void()>;
// A null stream is the default one.
void enqueue(C_Stream stream, Job job);
// Runs the job at once if the stream is idle, which spares a switch of threads.
void run_in_order(C_Stream stream, Job job);
void wait_for(C_Stream stream);
void wait_for_all_streams();
void install_streams(C_DeviceInterface& device);

// link.cc

struct Link {
  struct Traffic {
    uint64_t sent, received;
  };
  double latency_ns = 1e3 * setting("STANDIN_LATENCY_US");
  double bytes_per_ns = setting("STANDIN_BANDWIDTH_GB_S");  // 0 is unlimited.
  // Sleeps for as long as the traffic would take.
  void carry(Traffic traffic) const;
};

// sockets.cc

// What both ends of a transfer must agree on.
struct Header {
  char collective[16];
  uint64_t type, bytes;
};
struct Timeout {
  double seconds = setting("STANDIN_TIMEOUT", 90);  // 0 is never.
  bool hangs = setting("STANDIN_HANG");             // Whether a peer that has gone looks like one that is late.
};
struct Transfer {
  C_CCLComm communicator;
  size_t peer;
  bool sends;
  char* data;
  Header header;
  Timeout timeout;
};
constexpr size_t kIdBytes = 32;
C_CCLComm connect_ranks(const std::string& id, size_t rank, size_t size);
// Makes all the transfers side by side, and returns when they are done.
void exchange(const std::vector<Transfer>& transfers);

// collectives.cc, kernels.cc

void install_collectives(C_DeviceInterface& device);
void install_kernels(const char* device_name);

// The half types. Both round to the nearest value, as a GPU does.

struct Float16 {
  uint16_t bits;
  __attribute__((target("f16c"))) Float16(float value) : bits(_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT)) {}
  __attribute__((target("f16c"))) operator float() const { return _cvtsh_ss(bits); }
};

// The nearest float whose lowest `dropped` bits are zero.
inline uint32_t rounded_bits(float value, int dropped) {
  if (value != value) return 0x7fc00000;
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  uint32_t half = 1u << (dropped - 1), odd = bits >> dropped & 1;
  return (bits + half - 1 + odd) >> dropped << dropped;
}

inline float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

struct BFloat16 {
  uint16_t bits;
  BFloat16(float value) : bits(rounded_bits(value, 16) >> 16) {}
  operator float() const { return from_bits(uint32_t{bits} << 16); }
};

}  // namespace standin

// Paddle declares this, and leaves its content to the plugin.
struct C_CCLComm_st {
  size_t rank, size;
  std::vector<int> outgoing, incoming;  // A socket for each peer and direction.
};
