// The simulated link. A rank has one, which all its communicators share. It sends and receives at once, each at the
// full bandwidth, and transfers in one direction take turns. Latency delays a transfer but holds up no other.
#include <algorithm>
#include <chrono>
#include <thread>

#include "standin.h"

namespace standin {
namespace {

std::mutex& link_mutex = *new std::mutex;
uint64_t sending_until, receiving_until, busy_until;  // On the clock of now_ns().

}  // namespace

void Link::carry(Traffic traffic) const {
  Lock lock(link_mutex);
  uint64_t now = now_ns();
  auto take_turn = [&](uint64_t& until, uint64_t bytes) {
    if (!bytes || !bytes_per_ns) return now;
    return until = std::max(until, now) + static_cast<uint64_t>(bytes / bytes_per_ns);
  };
  uint64_t end = std::max(take_turn(sending_until, traffic.sent), take_turn(receiving_until, traffic.received));
  end += static_cast<uint64_t>(latency_ns);
  uint64_t counted = std::max(busy_until, now);  // Time in which several transfers are under way counts once.
  busy_until = std::max(counted, end);
  tally("link_busy_ns", busy_until - counted);
  tally("link_sent", traffic.sent);
  tally("link_received", traffic.received);
  lock.unlock();
  std::this_thread::sleep_for(std::chrono::nanoseconds(end - now));
}

}  // namespace standin
