// A Paddle plugin device whose memory is the host's, with counters. Every call is synchronous.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <numeric>
#include <string>
#include <vector>

#include "paddle/phi/backends/device_ext.h"

// `Counters` in __init__.py has the same fields.
struct Counters {
  long live, peak, capacity, host_copies, host_bytes;
} counters;

void add_collectives(C_DeviceInterface& device);

namespace {
constexpr size_t kDeviceCount = 8;
constexpr size_t kAlignment = 256;
constexpr size_t kReportedMemory = 80UL << 30;

std::mutex counting;
thread_local int current_device = 0;

template <class... Ignored>
C_Status succeed(Ignored...) {
  return C_SUCCESS;
}

// Streams and events have no state, but Paddle tells them apart by address.
template <class Handle>
C_Status create(C_Device, Handle* handle) {
  *handle = reinterpret_cast<Handle>(new char);
  return C_SUCCESS;
}

template <class Handle>
C_Status destroy(C_Device, Handle handle) {
  delete reinterpret_cast<char*>(handle);
  return C_SUCCESS;
}

C_Status allocate(C_Device, void** address, size_t size) {
  std::lock_guard lock(counting);
  if (counters.capacity && counters.live + long(size) > counters.capacity) return C_FAILED;
  if (!(*address = aligned_alloc(kAlignment, size))) return C_FAILED;
  memset(*address, 0xff, size);  // NaN, because a GPU does not clear new memory either.
  counters.live += size;
  counters.peak = std::max(counters.peak, counters.live);
  return C_SUCCESS;
}

C_Status release(C_Device, void* address, size_t size) {
  std::lock_guard lock(counting);
  counters.live -= size;
  free(address);
  return C_SUCCESS;
}

C_Status copy(C_Device, void* to, const void* from, size_t size) {
  memmove(to, from, size);
  return C_SUCCESS;
}

C_Status copy_to_host(C_Device device, void* to, const void* from, size_t size) {
  std::lock_guard lock(counting);
  counters.host_copies += 1;
  counters.host_bytes += size;
  return copy(device, to, from, size);
}

template <auto synchronous>
C_Status on_stream(C_Device device, C_Stream, void* to, const void* from, size_t size) {
  return synchronous(device, to, from, size);
}

void add_devices(C_DeviceInterface& device) {
  device.initialize = device.finalize = succeed;
  device.init_device = device.deinit_device = device.synchronize_device = succeed;
  device.set_device = [](C_Device chosen) {
    current_device = chosen->id;
    return C_SUCCESS;
  };
  device.get_device = [](C_Device found) {
    found->id = current_device;
    return C_SUCCESS;
  };
  device.get_device_count = [](size_t* count) {
    *count = kDeviceCount;
    return C_SUCCESS;
  };
  device.get_device_list = [](size_t* ids) {
    std::iota(ids, ids + kDeviceCount, 0);
    return C_SUCCESS;
  };
}

void add_streams(C_DeviceInterface& device) {
  device.create_stream = create;
  device.destroy_stream = destroy;
  device.create_event = create;
  device.destroy_event = destroy;
  device.query_stream = device.synchronize_stream = succeed;
  device.query_event = device.synchronize_event = succeed;
  device.record_event = device.stream_wait_event = succeed;
}

void add_memory(C_DeviceInterface& device) {
  device.device_memory_allocate = allocate;
  device.device_memory_deallocate = release;
  device.memory_copy_h2d = device.memory_copy_d2d = copy;
  device.memory_copy_d2h = copy_to_host;
  device.async_memory_copy_h2d = device.async_memory_copy_d2d = on_stream<copy>;
  device.async_memory_copy_d2h = on_stream<copy_to_host>;
  device.device_memory_set = [](C_Device, void* address, unsigned char value, size_t size) {
    memset(address, value, size);
    return C_SUCCESS;
  };
  device.device_memory_stats = [](C_Device, size_t* total, size_t* available) {
    *total = counters.capacity ? counters.capacity : kReportedMemory;
    *available = *total - counters.live;
    return C_SUCCESS;
  };
  device.device_min_chunk_size = [](C_Device, size_t* size) {
    *size = kAlignment;
    return C_SUCCESS;
  };
  device.device_extra_padding_size = [](C_Device, size_t* size) {
    *size = 0;
    return C_SUCCESS;
  };
}
}  // namespace

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  static std::vector<std::string> no_passes;
  params->device_type = getenv("PADDLE_XCCL_BACKEND");
  params->sub_device_type = const_cast<char*>("simulated");
  params->pir_default_passes = &no_passes;
  C_DeviceInterface& device = *params->interface;
  memset(static_cast<void*>(&device), 0, sizeof device);
  add_devices(device);
  add_streams(device);
  add_memory(device);
  add_collectives(device);
}
