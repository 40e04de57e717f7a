// The collectives. Each is queued on its stream and returns at once. Ranks send to each other directly, but the link
// is charged what a ring would carry, since that is what NCCL sends.
#include <unistd.h>

#include <algorithm>
#include <map>
#include <memory>
#include <random>

#include "standin.h"

namespace standin {
namespace {

constexpr size_t kEveryRank = SIZE_MAX;

size_t width_of(C_DataType type) {
  switch (type) {
    case BOOL: case UINT8: case INT8: return 1;
    case UINT16: case INT16: case FLOAT16: case BFLOAT16: return 2;
    case UINT32: case INT32: case FLOAT32: return 4;
    case UINT64: case INT64: case FLOAT64: case COMPLEX64: return 8;
    case COMPLEX128: return 16;
    default: die("a collective got a type that it does not know");
  }
}

Header header_of(const char* collective, size_t count, C_DataType type) {
  Header header{{}, static_cast<uint64_t>(type), count * width_of(type)};
  strncpy(header.collective, collective, sizeof header.collective - 1);
  return header;
}

char* buffer(const void* address, size_t count) {
  if (count && !on_device(address)) die("a collective got host memory");
  return to_host(address);
}

// `parts` holds each rank's `count` values, one rank after the other. All ranks add them in the same order.
template <class Stored, class Wide = Stored>
void reduce_as(const char* parts, size_t ranks, size_t count, C_CCLReduceOp op, char* result) {
  auto values = reinterpret_cast<const Stored*>(parts);
  for (size_t index = 0; index < count; index++) {
    Wide total = values[index];
    for (size_t rank = 1; rank < ranks; rank++) {
      Wide value = values[rank * count + index];
      switch (op) {
        case MAX: total = std::max(total, value); break;
        case MIN: total = std::min(total, value); break;
        case PRODUCT: total *= value; break;
        default: total += value;
      }
    }
    reinterpret_cast<Stored*>(result)[index] = Stored(op == AVG ? total / Wide(ranks) : total);
  }
}

auto reducer_of(C_DataType type) {
  switch (type) {
    case FLOAT16: return reduce_as<Float16, float>;
    case BFLOAT16: return reduce_as<BFloat16, float>;
    case FLOAT32: return reduce_as<float>;
    case FLOAT64: return reduce_as<double>;
    case INT8: return reduce_as<int8_t>;
    case INT32: return reduce_as<int32_t>;
    case INT64: return reduce_as<int64_t>;
    case BOOL: case UINT8: return reduce_as<uint8_t>;
    default: die("there is no reduction for type " + std::to_string(type));
  }
}

struct Work {
  std::vector<Transfer> transfers;
  Job afterwards;
};

// The link's time starts when the peers have arrived, and the stream is busy until it is over.
C_Status launch(C_Stream stream, Link::Traffic traffic, Work work) {
  enqueue(stream, [=, link = Link(), delay = setting("STANDIN_DELAY_US")] {
    if (delay) usleep(delay);
    exchange(work.transfers);
    if (work.afterwards) work.afterwards();
    link.carry(traffic);
  });
  return C_SUCCESS;
}

Link::Traffic both_ways(uint64_t bytes) { return {bytes, bytes}; }

Link::Traffic traffic_of(const std::vector<Transfer>& transfers) {
  Link::Traffic traffic{};
  for (const Transfer& transfer : transfers) {
    (transfer.sends ? traffic.sent : traffic.received) += transfer.header.bytes;
  }
  return traffic;
}

// A broadcast or a reduce passes its bytes along the ring, from the rank `first` to the one before it.
Link::Traffic along_ring(C_CCLComm group, size_t first, uint64_t bytes) {
  bool is_last = (group->rank + 1) % group->size == first;
  return {is_last ? 0 : bytes, group->rank == first ? 0 : bytes};
}

// Rank r is sent the part at `from + r * stride`, and what it sends lands in part r of `to`.
Work gather(C_CCLComm group, Header header, char* from, size_t stride, char* to, size_t root = kEveryRank) {
  std::vector<Transfer> transfers;
  for (size_t peer = 0; peer < group->size; peer++) {
    if (peer == group->rank) continue;
    if (root == kEveryRank || root == peer) transfers.push_back({group, peer, true, from + peer * stride, header});
    if (root == kEveryRank || root == group->rank) {
      transfers.push_back({group, peer, false, to + peer * header.bytes, header});
    }
  }
  return {transfers, [=] { memmove(to + group->rank * header.bytes, from + group->rank * stride, header.bytes); }};
}

Work reduction(C_CCLComm group, Header header, void* from, size_t stride, void* to, C_CCLReduceOp op, size_t root) {
  auto type = static_cast<C_DataType>(header.type);
  bool keeps = root == kEveryRank || root == group->rank;
  char *input = buffer(from, header.bytes), *output = keeps ? buffer(to, header.bytes) : nullptr;
  std::shared_ptr<char[]> parts(new char[header.bytes * group->size]);
  Work gathering = gather(group, header, input, stride, parts.get(), root);
  Job reduce_parts = [=, add_own_part = gathering.afterwards, reducer = reducer_of(type)] {
    add_own_part();
    if (keeps) reducer(parts.get(), group->size, header.bytes / width_of(type), op, output);
  };
  return {gathering.transfers, reduce_parts};
}

C_Status all_reduce(void* from, void* to, size_t count, C_DataType type, C_CCLReduceOp op, C_CCLComm group,
                    C_Stream stream) {
  Header header = header_of("all_reduce", count, type);
  tally_and_tell(header.collective, header.bytes);
  Link::Traffic traffic = both_ways(2 * header.bytes * (group->size - 1) / group->size);
  return launch(stream, traffic, reduction(group, header, from, 0, to, op, kEveryRank));
}

C_Status reduce(void* from, void* to, size_t count, C_DataType type, C_CCLReduceOp op, size_t root, C_CCLComm group,
                C_Stream stream) {
  Header header = header_of("reduce", count, type);
  tally_and_tell(header.collective, header.bytes);
  Link::Traffic traffic = along_ring(group, (root + 1) % group->size, header.bytes);
  return launch(stream, traffic, reduction(group, header, from, 0, to, op, root));
}

C_Status reduce_scatter(void* from, void* to, size_t count, C_DataType type, C_CCLReduceOp op, C_CCLComm group,
                        C_Stream stream) {
  Header header = header_of("reduce_scatter", count, type);
  tally_and_tell(header.collective, header.bytes * group->size);
  Link::Traffic traffic = both_ways(header.bytes * (group->size - 1));
  return launch(stream, traffic, reduction(group, header, from, header.bytes, to, op, kEveryRank));
}

C_Status all_gather(void* from, void* to, size_t count, C_DataType type, C_CCLComm group, C_Stream stream) {
  Header header = header_of("all_gather", count, type);
  tally_and_tell(header.collective, header.bytes * group->size);
  char *input = buffer(from, count), *output = buffer(to, count);
  return launch(stream, both_ways(header.bytes * (group->size - 1)), gather(group, header, input, 0, output));
}

C_Status broadcast(void* data, size_t count, C_DataType type, size_t root, C_CCLComm group, C_Stream stream) {
  Header header = header_of("broadcast", count, type);
  tally_and_tell(header.collective, header.bytes);
  bool is_root = group->rank == root;
  std::vector<Transfer> transfers;
  for (size_t peer = 0; peer < group->size; peer++) {
    if (is_root ? peer != root : peer == root) transfers.push_back({group, peer, is_root, buffer(data, count), header});
  }
  return launch(stream, along_ring(group, root, header.bytes), {transfers});
}

C_Status all_to_all(const void** from, const size_t* send_counts, const C_DataType* send_types, void** to,
                    const size_t* receive_counts, const C_DataType* receive_types, size_t rank, size_t size,
                    C_CCLComm group, C_Stream stream) {
  auto part = [&](size_t peer, bool sends) {
    size_t count = (sends ? send_counts : receive_counts)[peer];
    Header header = header_of("all_to_all", count, (sends ? send_types : receive_types)[peer]);
    return Transfer{group, peer, sends, buffer(sends ? from[peer] : to[peer], count), header};
  };
  std::vector<Transfer> transfers;
  for (size_t peer = 0; peer < size; peer++) {
    if (peer != rank) transfers.insert(transfers.end(), {part(peer, true), part(peer, false)});
  }
  Transfer kept = part(rank, true), landing = part(rank, false);
  if (memcmp(&kept.header, &landing.header, sizeof(Header))) die("all_to_all: a rank's two parts for itself differ");
  Link::Traffic traffic = traffic_of(transfers);
  tally_and_tell("all_to_all", traffic.sent + kept.header.bytes);
  return launch(stream, traffic, {transfers, [=] { std::copy_n(kept.data, kept.header.bytes, landing.data); }});
}

// Sends and receives between group_start and group_end proceed together, so their order cannot deadlock.
thread_local int batch_depth;
thread_local std::map<C_Stream, std::vector<Transfer>> batched;

C_Status launch_batch() {
  if (batch_depth) return C_SUCCESS;
  for (auto& [stream, transfers] : batched) launch(stream, traffic_of(transfers), {transfers});
  batched.clear();
  return C_SUCCESS;
}

template <bool sends>
C_Status point_to_point(void* data, size_t count, C_DataType type, size_t peer, C_CCLComm group, C_Stream stream) {
  if (peer == group->rank || peer >= group->size) die("a send or a receive must name another rank of its group");
  Header header = header_of("send/recv", count, type);
  tally_and_tell(sends ? "send" : "recv", header.bytes);
  batched[stream].push_back({group, peer, sends, buffer(data, count), header});
  return launch_batch();
}

void install_communicators(C_DeviceInterface& device) {
  device.xccl_get_unique_id_size = [](size_t* bytes) {
    *bytes = kIdBytes;
    return C_SUCCESS;
  };
  device.xccl_get_unique_id = [](C_CCLRootId* id) {
    std::random_device random;
    std::generate_n(static_cast<char*>(id->data), id->sz, [&] { return 'a' + random() % 26; });
    return C_SUCCESS;
  };
  device.xccl_comm_init_rank = [](size_t size, C_CCLRootId* id, size_t rank, C_CCLComm* group) {
    *group = connect_ranks(std::string(static_cast<char*>(id->data), kIdBytes), rank, size);
    tally("communicator");
    return C_SUCCESS;
  };
  device.xccl_destroy_comm = [](C_CCLComm) { return C_SUCCESS; };  // A stream may still use it.
  device.xccl_get_comm_name = [](C_CCLComm, char* name) {
    strcpy(name, "standin");
    return C_SUCCESS;
  };
}

}  // namespace

void install_collectives(C_DeviceInterface& device) {
  install_communicators(device);
  device.xccl_all_reduce = all_reduce;
  device.xccl_reduce = reduce;
  device.xccl_reduce_scatter = reduce_scatter;
  device.xccl_all_gather = all_gather;
  device.xccl_broadcast = broadcast;
  device.xccl_all_to_all = all_to_all;
  device.xccl_send = point_to_point<true>;
  device.xccl_recv = point_to_point<false>;
  device.xccl_group_start = [] {
    batch_depth++;
    return C_SUCCESS;
  };
  device.xccl_group_end = [] {
    batch_depth--;
    return launch_batch();
  };
}

}  // namespace standin
