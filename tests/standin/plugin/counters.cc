// Counts of what the process has asked of the device. Python reads them through ctypes.
#include <chrono>
#include <map>

#include "standin.h"

namespace standin {
namespace {

struct Counter {
  uint64_t calls, amount;
};

std::mutex& counters_mutex = *new std::mutex;
auto& counters = *new std::map<std::string, Counter>;
void (*observer)(const char* kind, size_t bytes);

}  // namespace

void tally(const std::string& kind, uint64_t amount) {
  Lock lock(counters_mutex);
  Counter& counter = counters[kind];
  counter.calls += 1;
  counter.amount += amount;
}

void tally_and_tell(const char* kind, uint64_t bytes) {
  tally(kind, bytes);
  if (auto tell = observer) tell(kind, bytes);
}

uint64_t now_ns() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

// A line of "kind calls amount" for each counter. It is valid until this thread's next call.
extern "C" const char* standin_counts() {
  static thread_local std::string text;
  Lock lock(counters_mutex);
  text.clear();
  for (auto& [kind, counter] : counters) {
    text += kind + " " + std::to_string(counter.calls) + " " + std::to_string(counter.amount) + "\n";
  }
  return text.c_str();
}

extern "C" void standin_observe(decltype(observer) callback) { observer = callback; }

}  // namespace standin
