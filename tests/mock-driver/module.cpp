#include "module.h"

#include <algorithm>
#include <cstring>

#include "capture.h"
#include "device.h"

namespace mock_driver {
namespace {

// Keys of a launch's `extra` list, the same in CUDA and HIP.
constexpr uintptr_t kBufferPointer = 1;
constexpr uintptr_t kBufferSize = 2;

struct Module {
  int device;
};

struct Function {
  Handle module;
  const Kernel* kernel;
};

HandleTable<Module> modules("module");
HandleTable<Function> functions("function");

const void* find_argument(const LaunchConfig& launch, const Kernel& kernel) {
  if (!launch.parameters == !launch.extra) {
    raise_fault("exactly one of `kernelParams` and `extra` must be non-null");
  }
  if (launch.parameters) return launch.parameters[0];
  const void* buffer = nullptr;
  size_t size = 0;
  for (void** entry = launch.extra; *entry != launch.extra_end; entry += 2) {
    const auto key = reinterpret_cast<uintptr_t>(entry[0]);
    if (key == kBufferPointer) {
      buffer = entry[1];
    } else if (key == kBufferSize) {
      size = *static_cast<const size_t*>(entry[1]);
    } else {
      raise_fault("`extra` has the unknown key %p", entry[0]);
    }
  }
  if (!buffer || size != kernel.argument_size) {
    raise_fault("%s takes %zu bytes of arguments, not %zu", kernel.name, kernel.argument_size,
                size);
  }
  return buffer;
}

void check_dimensions(const LaunchConfig& launch) {
  const auto [grid, block] = std::pair(launch.grid, launch.block);
  if (grid.y != 1 || grid.z != 1 || block.y != 1 || block.z != 1 || launch.dynamic_shared_bytes) {
    raise_fault("only one-dimensional launches without dynamic shared memory are implemented");
  }
  if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > kMaxBlockThreads) {
    raise_fault("grid.x must be in 1..%d and block.x in 1..%d, but they are %u and %u", INT32_MAX,
                kMaxBlockThreads, grid.x, block.x);
  }
}

}  // namespace

Handle load_module(const void* image, std::initializer_list<std::string_view> magics) {
  const int device = require_current_device();
  check_capture_mode();
  const auto starts_with = [&](std::string_view magic) {
    return std::strncmp(static_cast<const char*>(image), magic.data(), magic.size()) == 0;
  };
  if (get_machine_config() == MachineConfig::kOldDriver ||
      std::none_of(magics.begin(), magics.end(), starts_with)) {
    reject_call(Status::kInvalidImage);
  }
  if (get_machine_config() == MachineConfig::kUnsupportedGpu) reject_call(Status::kNoBinaryForGpu);
  ++counts.modules;
  return modules.add({device});
}

void unload_module(Handle module) {
  // CUDA does not guarantee a wait here, so a launch that is still queued faults when it runs.
  modules.remove(module);
  --counts.modules;
}

Handle find_function(Handle module, const char* name) {
  modules[module];  // faults unless it is loaded
  for (const Kernel* kernel = kKernels; kernel->name; ++kernel) {
    if (std::strcmp(kernel->name, name) == 0) return functions.add({module, kernel});
  }
  reject_call(Status::kNotFound);
}

void launch_kernel(const LaunchConfig& launch) {
  const Function function = functions[launch.function];
  const Kernel& kernel = *function.kernel;
  Stream& stream = find_stream(launch.stream);
  if (modules[function.module].device != stream.device) {
    raise_fault("%s was loaded on device %d, but is launched on a stream of device %d", kernel.name,
                modules[function.module].device, stream.device);
  }
  check_dimensions(launch);
  const auto* bytes = static_cast<const std::byte*>(find_argument(launch, kernel));
  enqueue_work(stream, [function, argument = std::vector(bytes, bytes + kernel.argument_size),
                        block_count = launch.grid.x, thread_count = launch.block.x] {
    // Look up the module again, because a queued launch or a graph can outlive it.
    run_grid(*function.kernel, argument.data(), block_count, thread_count,
             modules[function.module].device);
  });
  ++counts.launches;
}

}  // namespace mock_driver
