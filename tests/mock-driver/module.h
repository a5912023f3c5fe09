// Modules and kernel launches. The image is only validated: a host build of its source runs.
#pragma once

#include <initializer_list>
#include <string_view>

#include "grid.h"
#include "handles.h"

namespace mock_driver {

// `magics` lists the magic numbers with which a valid `image` can start.
Handle load_module(const void* image, std::initializer_list<std::string_view> magics);
void unload_module(Handle module);
Handle find_function(Handle module, const char* name);

struct LaunchConfig {
  Handle function;
  Dim3 grid;
  Dim3 block;
  unsigned dynamic_shared_bytes;
  Handle stream;
  void** parameters;
  void** extra;
  void* extra_end;  // the terminator of `extra`, which differs between CUDA and HIP
};
void launch_kernel(const LaunchConfig& launch);

}  // namespace mock_driver
