# Run by scripts/build-mock-driver, which sets OUT and CUDA_INCLUDE. The target `pytorch` also needs
# TORCH, the directory of an installed torch, and TORCH_OUT, the output directory for that version.

CXXFLAGS := -std=c++17 -O2 -g1 -Wall -Wextra -Werror -fPIC -fvisibility=hidden -MMD -MP -I. -I../..
# Exact arithmetic, and the type punning and pragmas that the GPU compilers accept.
KERNEL_FLAGS := -ffp-contract=off -mfma -mf16c -fno-math-errno -fno-strict-aliasing \
  -Wno-unknown-pragmas
LDFLAGS := -pthread -Wl,-T,shared.ld
# nodelete: a program may probe for the library by opening and closing it.
LIBRARY_FLAGS := -shared -Wl,-z,defs,-z,nodelete

objects = $(1:%=$(OUT)/objects/%.o)
CORE := $(call objects,call capture device event fiber grid memory module queue stream transfer)

.PHONY: cuda hip self-test pytorch
cuda: $(OUT)/libcuda.so
hip: $(OUT)/libamdhip64.so.5
self-test: $(OUT)/self-test
pytorch: $(TORCH_OUT)/operators.so $(TORCH_OUT)/accelerator.so $(OUT)/runtime.so cuda

$(OUT)/libcuda.so: $(OUT)/libcuda.so.1
	ln -sf $(<F) $@

$(OUT)/libcuda.so.1: cuda.map $(call objects,cuda)
$(OUT)/libamdhip64.so.5: hip.map $(call objects,hip)
$(OUT)/libcuda.so.1 $(OUT)/libamdhip64.so.5: $(CORE) $(call objects,kernels) shared.ld
	$(CXX) $(LDFLAGS) $(LIBRARY_FLAGS) -Wl,-soname,$(@F),--version-script,$(filter %.map,$^) \
	  -o $@ $(filter %.o,$^)

$(OUT)/self-test: $(CORE) $(call objects,self-test/main self-test/kernels) shared.ld
	$(CXX) $(LDFLAGS) -o $@ $(filter %.o,$^)

$(OUT)/runtime.so: $(call objects,pytorch/runtime) $(OUT)/libcuda.so.1
	$(CXX) $(LIBRARY_FLAGS) -o $@ $^

# Their runtime and driver symbols are resolved in the process that loads them.
$(TORCH_OUT)/operators.so $(TORCH_OUT)/accelerator.so: %.so: %.o
	$(CXX) -shared -o $@ $^ -L$(TORCH)/lib -lc10 -lc10_cuda -ltorch_cpu

# torch's headers take half as long to compile without optimization.
$(TORCH_OUT)/%.o: pytorch/%.cpp Makefile
	mkdir -p $(@D)
	$(CXX) $(CXXFLAGS) -std=c++20 -O0 -g0 -isystem $(TORCH)/include -isystem $(CUDA_INCLUDE) -c -o $@ $<

$(call objects,kernels self-test/kernels): CXXFLAGS += $(KERNEL_FLAGS)
$(call objects,cuda pytorch/runtime): CXXFLAGS += -isystem $(CUDA_INCLUDE)
$(OUT)/objects/%.o: %.cpp Makefile
	mkdir -p $(@D)
	$(CXX) $(CXXFLAGS) -c -o $@ $<

-include $(wildcard $(OUT)/objects/*.d $(OUT)/objects/*/*.d $(TORCH_OUT)/*.d)
