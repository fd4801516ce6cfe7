# Needs Rust, a C and C++ compiler, make and Python. Other tools are fetched into .tools, and all else goes to build/.
# With PREBUILT=1 it needs no Rust, and uses the build/prefix and build/sim that `make package sim` made elsewhere.
# It then tests with the NIXL that `make stage-nixl` put in build/nixl, or that was fetched before, if there is one,
# and with python3's own safetensors and numpy, if it has them.

JOBS ?= $(shell nproc)
PREFIX := $(CURDIR)/build/prefix
TOOLS := $(CURDIR)/.tools
RELEASE := pinned-$(shell sed -n '/^version = /{s/.*"\(.*\)"/\1/p;q}' Cargo.toml)-linux-$(shell uname -m)
ARCHIVE := build/dist/$(RELEASE).tar.gz
export PATH := $(TOOLS)/cmake/cmake/data/bin:$(PATH)
MAKEFLAGS += --no-print-directory

.PHONY: demo test rust-test c-test bench package dist sim nixl stage-nixl safetensors header ptx chart lint cmake clean
.NOTPARALLEL:

# $(call fetch,folder,packages) installs from PyPI, without root. A Python without pip usually still has venv.
fetch = test -d "$(TOOLS)/$1" || { pip="python3 -m pip"; \
	$$pip --version >/dev/null 2>&1 || { python3 -m venv "$(TOOLS)/venv" && pip="$(TOOLS)/venv/bin/pip"; } && \
	echo "Fetching $2" && PIP_ROOT_USER_ACTION=ignore $$pip install --quiet --disable-pip-version-check \
	--target "$(TOOLS)/$1" $2; }

# $(call consumer,folder) builds a project that knows only the installed package.
consumer = cmake -S $1 -B build/$1 -DCMAKE_PREFIX_PATH="$(PREFIX)" -DCMAKE_BUILD_TYPE=Release --log-level=NOTICE $2 && \
	cmake --build build/$1 --parallel $(JOBS) -- --quiet

# $(call run_tests,folder)
run_tests = cd $1 && ctest --parallel $(JOBS) --output-on-failure $(if $(TESTS),-R '$(TESTS)')

demo: package
	@$(call consumer,examples)
	@build/examples/demo

test: rust-test c-test

rust-test:
	cargo test --locked

# Where NIXL's wheel keeps its libraries.
NIXL_LIB := .nixl_cu12.mesonpy.libs
NIXL_DIR := $(TOOLS)/nixl/$(NIXL_LIB)
ifdef PREBUILT
NIXL_DIR := $(shell for folder in "$(CURDIR)/build/nixl/$(NIXL_LIB)" "$(NIXL_DIR)"; do \
	test -d "$$folder" && echo "$$folder" && break; done)
endif

# Each adds to TEST_TOOLS, which c-test makes first, and to TEST_OPTIONS, which it passes to CMake.
include $(wildcard c_tests/*/tools.mk)
include tools/fuzz/rules.mk

# Tests that need a GPU are skipped without one. TESTS is a regular expression, such as ^gpu.
c-test: dist sim nixl safetensors $(TEST_TOOLS)
	@$(call consumer,c_tests,-DSIM_DIR="$(CURDIR)/build/sim" -DCARGO_TARGET_DIR="$(CURDIR)/target" \
		-DARCHIVE="$(CURDIR)/$(ARCHIVE)" \
		-DNIXL_DIR="$(NIXL_DIR)" -DSAFETENSORS_DIR="$(if $(PREBUILT),,$(TOOLS)/safetensors)" $(TEST_OPTIONS))
	$(call run_tests,build/c_tests)

include checks.mk

bench: package
	@$(call consumer,bench)
	@build/bench/bench $(ROWS)

# The package is installed in one place and used from another, which shows that it is relocatable.
package: cmake
ifndef PREBUILT
	@cmake -S . -B build/library -DPINNED_CARGO_TARGET_DIR="$(CURDIR)/target" --log-level=NOTICE && \
		cmake --build build/library -- --quiet && rm -rf "$(PREFIX)" && \
		cmake --install build/library --prefix build/staging >/dev/null && mv build/staging "$(PREFIX)"
endif

# The same files always give the same archive.
dist: package
	@mkdir -p build/dist && tar --create --gzip --file "$(ARCHIVE)" --directory "$(PREFIX)" --transform 's|^\.|$(RELEASE)|S' \
		--exclude __pycache__ --sort=name --owner=0 --group=0 --numeric-owner --mode=go=rX --mtime=@$${SOURCE_DATE_EPOCH:-0} .
	@cd build/dist && sha256sum "$(RELEASE).tar.gz" >"$(RELEASE).tar.gz.sha256" && echo "Made $(ARCHIVE)"

# $(call build_sim,folder,options) takes the library's path from cargo's messages, since its settings can move it.
build_sim = mkdir -p build/sim/$1 && cargo build --quiet --locked -p pinned-sim --profile sim $2 \
	--message-format=json-render-diagnostics >build/sim.json && \
	install "$$(sed -n 's|.*"\([^"]*/libcuda_sim\.so\)".*|\1|p' build/sim.json)" build/sim/$1/libcuda.so.1

sim:
ifndef PREBUILT
	@$(call build_sim,old,--no-default-features)
	@$(call build_sim,modern)
	@# cudarc tries this name first.
	@ln -sf libcuda.so.1 build/sim/old/libcuda.so && ln -sf libcuda.so.1 build/sim/modern/libcuda.so
endif

# Only the example and its tests use NIXL. The wheel's dependencies, PyTorch among them, serve its Python API.
nixl:
ifndef PREBUILT
	@$(call fetch,nixl,--no-deps nixl-cu12==1.5.2)
endif

# Copies the part of the wheel that the example loads: the C API, the UCX plug-in and the libraries that they link.
stage-nixl: nixl
	@rm -rf build/nixl && mkdir -p build/nixl && cd "$(TOOLS)/nixl" && \
		roots="$(NIXL_LIB)/libnixl_capi.so $(NIXL_LIB)/plugins/libplugin_UCX.so" && \
		linked=$$(ldd $$roots | sed -n 's|.* => .*/\($(NIXL_LIB)/.*\) (0x.*|\1|p') && \
		cp --parents $$(realpath --relative-to=. $$roots $$linked | sort -u) "$(CURDIR)/build/nixl"

# The tests of the safetensors example write their files with this package, and compare with what it reads.
safetensors:
ifndef PREBUILT
	@$(call fetch,safetensors,'safetensors==0.8.*' numpy)
endif

header:
	REWRITE_HEADER=1 cargo test --test header drifted

# The oldest NVRTC with wheels for both architectures, so that drivers from CUDA 11.8 on can load its PTX.
NVRTC := $(TOOLS)/nvrtc/nvidia/cuda_nvrtc/lib
compile_kernel = { $(call fetch,nvrtc,nvidia-cuda-nvrtc-cu11==11.8.89); } && mkdir -p build && \
	LD_LIBRARY_PATH="$(NVRTC)" python3 kernels/compile.py "$(NVRTC)/libnvrtc.so.11.2" kernels/gather.cu >build/gather.ptx

ptx:
	@$(compile_kernel)
	cp build/gather.ptx kernels/gather.ptx

chart:
	@mkdir -p build && python3 bench/chart.py >build/performance.svg
	cp build/performance.svg docs/performance.svg

lint:
	@$(call fetch,clang-format,'clang-format==23.*')
	@$(call fetch,python-lint,ruff mypy)
	cargo fmt --all --check
	cargo fmt --check --manifest-path tools/fuzz/Cargo.toml
	cargo clippy --locked --manifest-path tools/fuzz/Cargo.toml --target-dir target/lint -- -D warnings
	cargo clippy --locked --workspace --all-targets -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --quiet --locked --no-deps -p pinned
	cargo clippy --locked -p pinned-sim --no-default-features -- -D warnings
	find bench c_tests examples tools include kernels python ! -name pinned.h -name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cu' | \
		xargs "$(TOOLS)/clang-format/clang_format/data/bin/clang-format" $(if $(FIX),-i,--dry-run --Werror)
	"$(TOOLS)/python-lint/bin/ruff" check --no-cache .
	"$(TOOLS)/python-lint/bin/ruff" format --no-cache $(if $(FIX),,--check) .
	PYTHONPATH="$(TOOLS)/python-lint" python3 -m mypy --strict --ignore-missing-imports --cache-dir build/mypy \
		$$(find bench c_tests examples kernels python -name '*.py')
	@$(compile_kernel)
	@cmp -s build/gather.ptx kernels/gather.ptx || { echo 'kernels/gather.ptx is stale; run `make ptx`'; false; }
	@python3 bench/chart.py | cmp -s - docs/performance.svg || { echo 'docs/performance.svg is stale; run `make chart`'; false; }

cmake:
	@cmake --version 2>/dev/null | grep -Eq 'version (3\.[2-9][0-9]|[4-9]\.)' || { $(call fetch,cmake,'cmake==4.*'); }

clean:
	rm -rf build target .tools
