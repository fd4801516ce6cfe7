# The PyTorch adapter's tests need PyTorch's headers and libc10.so, and no more of its wheel is kept. With PREBUILT=1
# they use python3's own PyTorch, if it has one.
TORCH_VERSION := 2.11.0
TORCH_DIR := $(TOOLS)/torch-$(TORCH_VERSION)
TEST_TOOLS += torch-headers
TEST_OPTIONS += -DTORCH_DIR="$(if $(PREBUILT),,$(TORCH_DIR))"

.PHONY: torch-headers
torch-headers:
ifndef PREBUILT
	@test -d "$(TORCH_DIR)" || { rm -rf "$(TOOLS)/torch-wheel" && \
		{ $(call fetch,torch-wheel,--no-deps --no-compile --no-cache-dir torch==$(TORCH_VERSION)); } && \
		cd "$(TOOLS)/torch-wheel" && mkdir -p kept/lib && mv torch/include kept && mv torch/lib/libc10.so kept/lib && \
		mv kept "$(TORCH_DIR)" && rm -rf "$(TOOLS)/torch-wheel"; }
endif
