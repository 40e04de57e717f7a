// The entry point that Paddle calls, and the devices themselves.
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <numeric>

#include "standin.h"

namespace standin {

double setting(const char* name, double otherwise) {
  const char* value = getenv(name);
  return value ? atof(value) : otherwise;
}

void die(const std::string& why) {
  fprintf(stderr, "stand-in: %s\n", why.c_str());
  _exit(70);
}

namespace {

std::atomic<int> current_device;

size_t device_count() { return setting("STANDIN_DEVICES", 4); }

template <class... Arguments>
C_Status do_nothing(Arguments...) {
  return C_SUCCESS;
}

void install_devices(C_DeviceInterface& device) {
  device.initialize = device.finalize = do_nothing;
  device.init_device = device.deinit_device = do_nothing;
  device.set_device = [](C_Device chosen) {
    current_device = chosen->id;
    return C_SUCCESS;
  };
  device.get_device = [](C_Device result) {
    result->id = current_device;
    return C_SUCCESS;
  };
  device.get_device_count = [](size_t* count) {
    *count = device_count();
    return C_SUCCESS;
  };
  device.get_device_list = [](size_t* ids) {
    std::iota(ids, ids + device_count(), 0);
    return C_SUCCESS;
  };
  device.is_float16_supported = device.is_bfloat16_supported = [](C_Device, bool* supported) {
    *supported = true;
    return C_SUCCESS;
  };
}

void install_profiler(C_DeviceInterface& device) {
  device.profiler_initialize = do_nothing;
  device.profiler_finalize = device.profiler_prepare_tracing = do_nothing;
  device.profiler_start_tracing = device.profiler_stop_tracing = do_nothing;
  device.profiler_collect_trace_data = do_nothing;
}

}  // namespace
}  // namespace standin

extern "C" void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  const char* name = getenv("STANDIN_NAME");
  params->device_type = strdup(name ? name : "standin");
  params->sub_device_type = strdup("v1");
  C_DeviceInterface& device = *params->interface;
  device = {};
  device.size = sizeof device;
  standin::install_devices(device);
  standin::install_profiler(device);
  standin::install_memory(device);
  standin::install_streams(device);
  standin::install_collectives(device);
  standin::install_kernels(params->device_type);
}
