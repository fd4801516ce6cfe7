# The wheels that the tests of pinned/cccl.hpp build against. With PREBUILT=1 they are those that `make stage-rmm` put
# in build/cccl, or that were fetched before. If there are none, the tests are skipped.
.PHONY: rmm stage-rmm

RMM_WHEELS := $(TOOLS)
ifdef PREBUILT
RMM_WHEELS := $(shell for folder in "$(CURDIR)/build/cccl" "$(TOOLS)"; do \
	test -d "$$folder/cccl" && test -d "$$folder/rmm" && echo "$$folder" && break; done)
endif

TEST_TOOLS += rmm
TEST_OPTIONS += -DRMM_WHEELS="$(RMM_WHEELS)"

# CUDA 13.0's CCCL has the old concepts, and RMM brings a later one. Only their C++ is used, so any Python will do.
rmm:
ifndef PREBUILT
	@$(call fetch,cccl,--no-deps nvidia-cuda-cccl==13.0.85 nvidia-cuda-runtime==13.0.96 nvidia-cuda-crt==13.0.88)
	@$(call fetch,rmm,--no-deps --ignore-requires-python librmm-cu13==26.10.0 rapids-logger==0.3.0)
endif

# Copies the headers and shared libraries, without CUB and Thrust, which no test includes.
stage-rmm: rmm
	@rm -rf build/cccl && mkdir -p build/cccl && cd "$(TOOLS)" && \
		find cccl/nvidia/cu13/include cccl/nvidia/cu13/lib/libcudart.so.13 rmm/*/include rmm/*/lib64/*.so \
		\( -name cub -o -name thrust \) -prune -o -type f -print0 | xargs -0 cp --parents -t "$(CURDIR)/build/cccl"
