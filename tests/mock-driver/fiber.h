// Fibers: cooperatively scheduled stacks on one thread. `swapcontext` is too slow, because it makes
// a system call for each switch and a test run switches billions of times.
#pragma once

namespace mock_driver {

struct Fiber {
  void* stack_pointer = nullptr;
};

// Creates a fiber that starts in `entry`, which must not return. Its stack is never freed.
Fiber make_fiber(void (*entry)());

// Saves the current execution context in `from` and resumes `to`.
extern "C" void switch_fiber(Fiber* from, const Fiber* to);

}  // namespace mock_driver
