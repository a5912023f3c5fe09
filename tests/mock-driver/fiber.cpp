#include "fiber.h"

#include <sys/mman.h>

#include <cstddef>

#include "call.h"

#ifndef __x86_64__
#error "switch_fiber is written for x86-64"
#endif

// The compiler treats this as an ordinary call, so it saves only the callee-saved registers.
asm(R"(
    .pushsection .text
    .globl switch_fiber
    .hidden switch_fiber
    .type switch_fiber, @function
switch_fiber:
    .irp register, rbx, rbp, r12, r13, r14, r15
    push %\register
    .endr
    mov %rsp, (%rdi)
    mov (%rsi), %rsp
    .irp register, r15, r14, r13, r12, rbp, rbx
    pop %\register
    .endr
    ret
    .size switch_fiber, . - switch_fiber
    .popsection
)");

namespace mock_driver {

Fiber make_fiber(void (*entry)()) {
  constexpr size_t kPageBytes = 4096;
  constexpr size_t kStackBytes = 16 * kPageBytes;
  constexpr size_t kSavedRegisterCount = 6;

  void* stack =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (stack == MAP_FAILED || mprotect(stack, kPageBytes, PROT_NONE) != 0) {
    raise_fault("cannot map a fiber stack of %zu bytes", kStackBytes);
  }

  // Page-aligned stacks would all map to the same few cache sets.
  static size_t stack_offset = 0;
  stack_offset = (stack_offset + 7 * 64) % kPageBytes;
  auto* stack_top =
      reinterpret_cast<void**>(static_cast<std::byte*>(stack) + kStackBytes - stack_offset);

  *--stack_top = nullptr;  // the slot for `entry`'s return address
  *--stack_top = reinterpret_cast<void*>(entry);
  return {stack_top - kSavedRegisterCount};
}

}  // namespace mock_driver
