// The device's communication library. A message is a file in $SIMULATED_DEVICE_MAILBOX, so a send never blocks.
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#include "paddle/phi/backends/device_ext.h"
#include "paddle/phi/common/bfloat16.h"
#include "paddle/phi/common/float16.h"

namespace {
constexpr long kEveryRank = -1;
constexpr size_t kIdLength = 16;
constexpr useconds_t kShortestWait = 100, kLongestWait = 10000;

// Takes a piece of a message, its offset and its size.
using Consumer = std::function<void(const char*, size_t, size_t)>;

class Communicator {
 public:
  Communicator(std::string id, size_t rank, size_t size) : rank(rank), size(size), id_(id), sent_(size), received_(size) {}

  const size_t rank, size;

  bool send(size_t to, const void* data, size_t bytes) {
    std::string name = path(rank, to, sent_[to]++), draft = name + ".draft";
    std::ofstream file(draft, std::ios::binary);
    file.write(static_cast<const char*>(data), bytes);
    file.close();
    return file && rename(draft.c_str(), name.c_str()) == 0;
  }

  // It waits without a limit: whoever started the ranks ends them.
  bool receive(size_t from, size_t bytes, const Consumer& consume) {
    std::string name = path(from, rank, received_[from]++);
    for (auto wait = kShortestWait; access(name.c_str(), F_OK); wait = std::min(2 * wait, kLongestWait)) usleep(wait);
    if (size_t found = std::filesystem::file_size(name); found != bytes) {
      std::cerr << "Rank " << rank << " expected " << bytes << " bytes from rank " << from << ", not " << found << "\n";
      return false;
    }
    std::ifstream file(name, std::ios::binary);
    alignas(16) char piece[1 << 16];
    for (size_t offset = 0; offset < bytes; offset += sizeof piece) {
      size_t count = std::min(sizeof piece, bytes - offset);
      if (!file.read(piece, count)) return false;
      consume(piece, offset, count);
    }
    return std::filesystem::remove(name);
  }

  bool receive(size_t from, void* data, size_t bytes) {
    return receive(from, bytes, [=](const char* piece, size_t offset, size_t count) {
      memcpy(static_cast<char*>(data) + offset, piece, count);
    });
  }

 private:
  std::string path(size_t from, size_t to, long number) const {
    return std::string(getenv("SIMULATED_DEVICE_MAILBOX")) + "/" + id_ + "-" + std::to_string(from) + "-" +
           std::to_string(to) + "-" + std::to_string(number);
  }

  std::string id_;
  std::vector<long> sent_, received_;
};

// Between group_start and group_end, receives wait until all sends have gone out.
thread_local int open_groups = 0;
thread_local std::vector<std::function<bool()>> deferred_receives;

Communicator& of(C_CCLComm handle) { return *reinterpret_cast<Communicator*>(handle); }
C_Status status(bool good) { return good ? C_SUCCESS : C_FAILED; }

size_t size_of(C_DataType type) {
  switch (type) {
    case BOOL: case UINT8: case INT8: return 1;
    case UINT16: case INT16: case FLOAT16: case BFLOAT16: return 2;
    case UINT32: case INT32: case FLOAT32: return 4;
    case COMPLEX128: return 16;
    default: return 8;
  }
}

template <class T, class Wide = T>
void accumulate(void* total, const void* piece, size_t bytes, C_CCLReduceOp op, int divisor) {
  for (size_t i = 0; i < bytes / sizeof(T); ++i) {
    T& result = static_cast<T*>(total)[i];
    Wide a = Wide(result), b = Wide(static_cast<const T*>(piece)[i]);
    switch (op) {
      case MAX: result = T(std::max(a, b)); break;
      case MIN: result = T(std::min(a, b)); break;
      case PRODUCT: result = T(a * b); break;
      default: result = T((a + b) / divisor);
    }
  }
}

decltype(&accumulate<float>) accumulator_for(C_DataType type) {
  switch (type) {
    case FLOAT16: return accumulate<phi::dtype::float16, float>;
    case BFLOAT16: return accumulate<phi::dtype::bfloat16, float>;
    case FLOAT32: return accumulate<float>;
    case FLOAT64: return accumulate<double>;
    case BOOL: case UINT8: return accumulate<uint8_t>;
    case INT8: return accumulate<int8_t>;
    case INT32: return accumulate<int32_t>;
    case INT64: return accumulate<int64_t>;
    default: return nullptr;
  }
}

// Rank r is sent the part of `in` at `r * stride`, and adds up in rank order, so that all get the same bits.
C_Status reduce(void* in, void* out, size_t count, C_DataType type, C_CCLReduceOp op, Communicator& group,
                long root, size_t stride) {
  size_t bytes = count * size_of(type);
  auto add = accumulator_for(type);
  bool good = add != nullptr;
  for (size_t to = 0; to < group.size; ++to) {
    if (root == kEveryRank || long(to) == root) good = good && group.send(to, (char*)in + to * stride, bytes);
  }
  if (root != kEveryRank && long(group.rank) != root) return status(good);
  good = good && group.receive(0, out, bytes);
  for (size_t from = 1; from < group.size; ++from) {
    int divisor = op == AVG && from + 1 == group.size ? group.size : 1;
    good = good && group.receive(from, bytes, [&](const char* piece, size_t offset, size_t size) {
      add((char*)out + offset, piece, size, op, divisor);
    });
  }
  return status(good);
}

C_Status broadcast(void* data, size_t count, C_DataType type, size_t root, C_CCLComm handle, C_Stream) {
  Communicator& group = of(handle);
  if (group.rank != root) return status(group.receive(root, data, count * size_of(type)));
  bool good = true;
  for (size_t to = 0; to < group.size; ++to) {
    if (to != root) good = good && group.send(to, data, count * size_of(type));
  }
  return status(good);
}

C_Status all_gather(void* in, void* out, size_t count, C_DataType type, C_CCLComm handle, C_Stream) {
  Communicator& group = of(handle);
  size_t bytes = count * size_of(type);
  bool good = true;
  for (size_t to = 0; to < group.size; ++to) good = good && group.send(to, in, bytes);
  for (size_t from = 0; from < group.size; ++from) good = good && group.receive(from, (char*)out + from * bytes, bytes);
  return status(good);
}

C_Status receive(void* data, size_t count, C_DataType type, size_t from, C_CCLComm handle, C_Stream) {
  auto work = [=] { return of(handle).receive(from, data, count * size_of(type)); };
  if (!open_groups) return status(work());
  deferred_receives.push_back(work);
  return C_SUCCESS;
}

C_Status end_group() {
  if (--open_groups) return C_SUCCESS;
  bool good = true;
  for (auto& work : deferred_receives) good = good && work();
  deferred_receives.clear();
  return status(good);
}
}  // namespace

void add_collectives(C_DeviceInterface& device) {
  device.xccl_get_unique_id_size = [](size_t* size) {
    *size = kIdLength;
    return C_SUCCESS;
  };
  device.xccl_get_unique_id = [](C_CCLRootId* id) {
    std::random_device random;
    std::generate_n((char*)id->data, id->sz, [&] { return 'a' + random() % 26; });
    return C_SUCCESS;
  };
  device.xccl_comm_init_rank = [](size_t size, C_CCLRootId* id, size_t rank, C_CCLComm* handle) {
    *handle = reinterpret_cast<C_CCLComm>(new Communicator({(char*)id->data, id->sz}, rank, size));
    return status(getenv("SIMULATED_DEVICE_MAILBOX"));
  };
  device.xccl_destroy_comm = [](C_CCLComm) { return C_SUCCESS; };
  device.xccl_all_reduce = [](void* in, void* out, size_t count, C_DataType type, C_CCLReduceOp op, C_CCLComm handle,
                              C_Stream) { return reduce(in, out, count, type, op, of(handle), kEveryRank, 0); };
  device.xccl_reduce = [](void* in, void* out, size_t count, C_DataType type, C_CCLReduceOp op, size_t root,
                          C_CCLComm handle, C_Stream) { return reduce(in, out, count, type, op, of(handle), root, 0); };
  device.xccl_reduce_scatter = [](void* in, void* out, size_t count, C_DataType type, C_CCLReduceOp op,
                                  C_CCLComm handle, C_Stream) {
    return reduce(in, out, count, type, op, of(handle), kEveryRank, count * size_of(type));
  };
  device.xccl_broadcast = broadcast;
  device.xccl_all_gather = all_gather;
  device.xccl_send = [](void* data, size_t count, C_DataType type, size_t to, C_CCLComm handle, C_Stream) {
    return status(of(handle).send(to, data, count * size_of(type)));
  };
  device.xccl_recv = receive;
  device.xccl_group_start = [] {
    ++open_groups;
    return C_SUCCESS;
  };
  device.xccl_group_end = end_group;
}
