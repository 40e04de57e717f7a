// Moving bytes between the ranks of one machine, over Unix sockets that have no file.
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cmath>
#include <map>
#include <thread>

#include "standin.h"

namespace standin {
namespace {

std::string rank_name(size_t peer) { return "rank " + std::to_string(peer) + " of the group"; }

[[noreturn]] void give_up_on(size_t peer, bool has_gone, Timeout timeout) {
  if (has_gone && !timeout.hangs) die(rank_name(peer) + " has gone");
  if (has_gone) {
    while (!timeout.seconds) pause();
    std::this_thread::sleep_for(std::chrono::duration<double>(timeout.seconds));
  }
  die("timed out waiting for " + rank_name(peer));
}

// On failure errno is EAGAIN for a timeout.
bool move_bytes(int socket, void* data, size_t bytes, bool writes) {
  for (char* next = static_cast<char*>(data); bytes;) {
    errno = 0;
    ssize_t moved = writes ? send(socket, next, bytes, MSG_NOSIGNAL) : recv(socket, next, bytes, 0);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) return false;
    next += moved;
    bytes -= moved;
  }
  return true;
}

int with_timeout(int socket, double seconds) {
  timeval limit{static_cast<time_t>(seconds), static_cast<suseconds_t>(std::fmod(seconds, 1) * 1e6)};
  for (int option : {SO_RCVTIMEO, SO_SNDTIMEO}) setsockopt(socket, SOL_SOCKET, option, &limit, sizeof limit);
  return socket;
}

int socket_of(const Transfer& transfer) {
  return (transfer.sends ? transfer.communicator->outgoing : transfer.communicator->incoming)[transfer.peer];
}

std::string describe(const Header& header) {
  return std::string(header.collective) + " of " + std::to_string(header.bytes) + " bytes of type " +
         std::to_string(header.type);
}

// The receiver speaks first, so no send ends before its receive is posted, however small it is.
void perform(const Transfer& transfer) {
  int socket = with_timeout(socket_of(transfer), transfer.timeout.seconds);
  auto move = [&](void* data, size_t bytes, bool writes) {
    if (move_bytes(socket, data, bytes, writes)) return;
    give_up_on(transfer.peer, errno != EAGAIN, transfer.timeout);
  };
  Header receivers = transfer.header;
  move(&receivers, sizeof receivers, !transfer.sends);
  if (memcmp(&receivers, &transfer.header, sizeof receivers)) {
    die("ranks disagree: " + describe(transfer.header) + " here, " + describe(receivers) + " on " +
        rank_name(transfer.peer));
  }
  move(transfer.data, transfer.header.bytes, transfer.sends);
}

int new_socket(double timeout) { return with_timeout(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), timeout); }

sockaddr_un address_of(const std::string& id, size_t rank) {
  sockaddr_un address{AF_UNIX, {}};
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "standin-%s-%zu", id.c_str(), rank);
  return address;
}

void call(C_CCLComm_st& communicator, const std::string& id, size_t peer, Timeout timeout) {
  int socket = communicator.outgoing[peer] = new_socket(timeout.seconds);
  sockaddr_un address = address_of(id, peer);
  for (uint64_t start = now_ns(); connect(socket, reinterpret_cast<sockaddr*>(&address), sizeof address);) {
    if (timeout.seconds && now_ns() - start > 1e9 * timeout.seconds) give_up_on(peer, false, timeout);
    usleep(2000);
  }
  if (!move_bytes(socket, &communicator.rank, sizeof communicator.rank, true)) give_up_on(peer, true, timeout);
}

void answer(C_CCLComm_st& communicator, int listener, Timeout timeout) {
  int socket;
  do socket = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
  while (socket < 0 && errno == EINTR);
  size_t peer;
  if (socket < 0 || !move_bytes(with_timeout(socket, timeout.seconds), &peer, sizeof peer, false)) {
    die("a rank never joined the group");
  }
  communicator.incoming.at(peer) = socket;
}

}  // namespace

C_CCLComm connect_ranks(const std::string& id, size_t rank, size_t size) {
  std::vector<int> none(size, -1);
  auto communicator = new C_CCLComm_st{rank, size, none, none};
  Timeout timeout;
  int listener = new_socket(timeout.seconds);
  sockaddr_un address = address_of(id, rank);
  if (bind(listener, reinterpret_cast<sockaddr*>(&address), sizeof address) || listen(listener, SOMAXCONN)) {
    die(std::string("cannot listen on a Unix socket: ") + strerror(errno));
  }
  for (size_t peer = 0; peer < size; peer++) {
    if (peer != rank) call(*communicator, id, peer, timeout);
  }
  for (size_t answered = 1; answered < size; answered++) answer(*communicator, listener, timeout);
  close(listener);
  return communicator;
}

void exchange(const std::vector<Transfer>& transfers) {
  std::map<int, std::vector<Transfer>> by_socket;
  for (const Transfer& transfer : transfers) by_socket[socket_of(transfer)].push_back(transfer);
  std::vector<std::thread> threads;
  for (auto& entry : by_socket) {
    auto in_turn = [&entry] {
      for (const Transfer& transfer : entry.second) perform(transfer);
    };
    if (threads.size() + 1 < by_socket.size()) {
      threads.emplace_back(in_turn);
    } else {
      in_turn();  // The last needs no thread of its own.
    }
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace standin
