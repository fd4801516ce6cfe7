# The library's tests under tools that watch memory and threads. Each tool has its own build, in build/TOOL.
# c_tests/checks.cmake links the C and C++ side, and names the tests that are left out.

.PHONY: asan tsan valgrind compute-sanitizer asan-tools tsan-tools valgrind-tools

rust_host = $(shell rustc -vV | sed -n 's/^host: //p')
rust_version = $(shell rustc -vV | sed -n 's/^release: //p')

# One process can have only one runtime. It is rustc's, which C and C++ compilers of any age can call.
sanitizer_runtime = $(wildcard $(shell rustc --print target-libdir)/librustc*_rt.$1.a)
need_runtime = test -n "$(call sanitizer_runtime,$1)" || \
	{ echo "make $1 needs Rust's sanitizer runtimes, which this toolchain lacks. Those of rustup have them." >&2; false; }

# ThreadSanitizer has to see inside the standard library's locks, so that is built from its source.
RUST_SRC := lib/rustlib/src/rust/library
own_rust_src = $(shell rustc --print sysroot)/$(RUST_SRC)
fetched_rust_src = $(TOOLS)/rust-src-$(rust_version)

# RUSTC_BOOTSTRAP lets a stable toolchain take these options. Cargo has no other way to be told where the source is.
asan: cargo_environment = RUSTC_BOOTSTRAP=1 RUSTFLAGS="-Zsanitizer=address -Cforce-frame-pointers=yes"
tsan: cargo_environment = RUSTC_BOOTSTRAP=1 RUSTFLAGS=-Zsanitizer=thread \
	__CARGO_TESTS_ONLY_SRC_ROOT="$$(test -d "$(own_rust_src)" && echo "$(own_rust_src)" || echo "$(fetched_rust_src)/$(RUST_SRC)")"
tsan: cargo_options = -Zbuild-std

# With --target, the flags do not reach build scripts and macros.
checked_cargo = $(cargo_environment) cargo $1 --quiet --locked --jobs $(JOBS) --profile checked --target $(rust_host) \
	--target-dir build/$@/cargo $(cargo_options)
# A program exports its sanitizer's runtime to the simulated driver.
checked_program = $(call checked_cargo,rustc) $1 --message-format=json-render-diagnostics -- -Clink-arg=-rdynamic \
	>build/$@/cargo.json && $(call install_programs,build/$@/cargo.json,build/$@/rust)
checked_output = build/$@/cargo/$(rust_host)/checked

asan tsan valgrind: %: %-tools cmake
	@echo "Building the Rust code for $@"
	@$(call checked_cargo,build) -p pinned-sim --no-default-features
	@install -CD $(checked_output)/libcuda_sim.so build/$@/sim/old/libcuda.so.1
	@$(call checked_cargo,build) -p pinned-sim
	@install -CD $(checked_output)/libcuda_sim.so build/$@/sim/modern/libcuda.so.1
	@ln -sf libcuda.so.1 build/$@/sim/old/libcuda.so && ln -sf libcuda.so.1 build/$@/sim/modern/libcuda.so
	@$(call checked_program,--test api)
	@$(call checked_program,--example copies)
	@$(call checked_cargo,build) --lib
	@install -CD $(checked_output)/libpinned.so build/$@/lib/libpinned.so.0
	@install -CD $(checked_output)/libpinned.a build/$@/lib/libpinned.a
	@echo "Building the C and C++ code for $@"
	@cmake -S c_tests -B build/$@/c_tests -DCMAKE_BUILD_TYPE=Release --log-level=NOTICE -DCHECKER=$@ \
		-DRUNTIME="$(call sanitizer_runtime,$@)" -DLIB_DIR="$(CURDIR)/build/$@/lib" -DSIM_DIR="$(CURDIR)/build/$@/sim" \
		-DRUST_DIR="$(CURDIR)/build/$@/rust"
	@cmake --build build/$@/c_tests --parallel $(JOBS) -- --quiet
	$(call run_tests,build/$@/c_tests) --no-tests=error -E '^gpu\.'

asan-tools:
	@$(call need_runtime,asan)

tsan-tools:
	@$(call need_runtime,tsan)
	@test -d "$(own_rust_src)" || test -d "$(fetched_rust_src)/$(RUST_SRC)" || { echo "Fetching rust-src $(rust_version)"; \
		{ command -v micromamba >/dev/null && micromamba create --quiet --yes --prefix "$(fetched_rust_src)" \
			--override-channels --channel conda-forge rust-src=$(rust_version); } || rustup component add rust-src; } || \
		{ echo "make tsan needs the source of Rust $(rust_version)'s library: rustup component add rust-src" >&2; false; }

valgrind-tools:
	@command -v valgrind >/dev/null || { echo "make valgrind needs valgrind, from the system's packages" >&2; false; }

COMPUTE_SANITIZER ?= $(firstword $(shell command -v compute-sanitizer) $(or $(CUDA_HOME),/usr/local/cuda)/bin/compute-sanitizer)

# This one needs a GPU, and tests the ordinary package.
compute-sanitizer: package
	@command -v "$(COMPUTE_SANITIZER)" >/dev/null || \
		{ echo "make $@ needs the CUDA toolkit's compute-sanitizer; put it on PATH or set COMPUTE_SANITIZER" >&2; false; }
	@cmake -S c_tests -B build/$@ -DCMAKE_BUILD_TYPE=Release --log-level=NOTICE -DCHECKER=$@ \
		-DRUNTIME="$(COMPUTE_SANITIZER)" -DCMAKE_PREFIX_PATH="$(PREFIX)"
	@cmake --build build/$@ --target tests --parallel $(JOBS) -- --quiet
	@build/$@/tests --find-gpu || { echo "make $@ needs a GPU" >&2; false; }
	$(call run_tests,build/$@) --no-tests=error -E '^(sim|old|hollow|none)\.'
