// Stubs that candle needs in addition to tests/mock-driver to open a CUDA device. It can then
// allocate and copy memory, but not launch its kernels.
#include <stdio.h>
#include <stdlib.h>

// Opening a device creates these handles, but never dereferences them.
#define SUCCESS_STUB(name) \
  int name() { return 0; }
SUCCESS_STUB(cublasCreate_v2)
SUCCESS_STUB(cublasSetStream_v2)
SUCCESS_STUB(cublasDestroy_v2)
SUCCESS_STUB(curandCreateGenerator)
SUCCESS_STUB(curandSetPseudoRandomGeneratorSeed)
SUCCESS_STUB(curandSetStream)
SUCCESS_STUB(curandDestroyGenerator)

// The dynamic linker requires these symbols, but the tests never call them.
#define ABORT_STUB(name)                                             \
  int name() {                                                       \
    fputs("the mock driver does not implement " #name "\n", stderr); \
    abort();                                                         \
  }
ABORT_STUB(cuMemcpyPeerAsync)
ABORT_STUB(cuModuleLoad)
