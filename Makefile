# Aliases for the presets and targets of CMake. docs/testing.md describes them and their variables.
# They need Rust, a C and C++ compiler, make and Python. Other tools are fetched into .tools, and all else goes to build.

JOBS ?= $(shell nproc)
export PATH := $(CURDIR)/.tools/cmake/cmake/data/bin:$(PATH)
MAKEFLAGS += --no-print-directory

SETTINGS := PREBUILT JOBS ROWS FIX DURATION FUZZERS COMPUTE_SANITIZER
TARGETS := demo bench bench-preload soak compatibility package dist sim rust-programs rust-test header abi \
	ptx chart lint fuzz nixl rmm safetensors torch-headers stage-nixl stage-rmm
CHECKERS := asan asan-short tsan valgrind compute-sanitizer

# $(call build,preset,target) and $(call run_tests,preset)
build = cmake --preset $1 $(foreach name,$(SETTINGS),-DPINNED_$(name)='$($(name))') >/dev/null && \
	cmake --build --preset $1 --target $2
run_tests = ctest --preset $1 --parallel $(JOBS) $(if $(TESTS),-R '$(TESTS)',--no-tests=error)

.PHONY: $(TARGETS) $(CHECKERS) test test-all c-test framework-test slow-package-test aarch64 cmake clean
.NOTPARALLEL:

$(TARGETS): cmake
	@$(call build,default,$@)

test: $(if $(PREBUILT),,rust-test) c-test

test-all: test $(if $(PREBUILT),,framework-test)

# With PREBUILT=1 nothing is fetched, and this also tests with the frameworks that the machine has.
c-test: cmake
	@$(call build,default,$(if $(PREBUILT),all-tests,tests))
	$(call run_tests,default)

framework-test: cmake
	@$(call build,default,all-tests)
	$(call run_tests,frameworks)

slow-package-test: cmake
	@$(call build,default,slow-package-tests)
	$(call run_tests,slow-packages)

$(CHECKERS): cmake
	@$(call build,$@,tests)
	$(call run_tests,$@)

aarch64: cmake
	@python3 tools/fetch.py rust-aarch64
	@$(call build,$@,tests)
	$(call run_tests,$@)

%-tools: cmake
	@$(call build,$*,checker-tools)

fuzz-%: cmake
	@$(call build,default,$@)

cmake:
	@cmake --version 2>/dev/null | grep -Eq 'version (3\.[2-9][0-9]|[4-9]\.)' || python3 tools/fetch.py cmake

clean:
	rm -rf build target .tools
