# `make fuzz` runs each of FUZZERS for DURATION seconds. What they learn, and any input that fails, stay in build/fuzz.
FUZZERS ?= calls settings system dump page safetensors
FUZZ_HOST = $(shell rustc -vV | sed -n 's/^host: //p')
FUZZ_COVERAGE := level=4 inline-8bit-counters pc-table trace-compares
FUZZ_RUSTFLAGS := -Cpasses=sancov-module $(FUZZ_COVERAGE:%=-Cllvm-args=-sanitizer-coverage-%) --cfg fuzzing

FUZZ_OPTIONS_calls := -max_len=400 -len_control=0
FUZZ_OPTIONS_settings := -max_len=64
FUZZ_OPTIONS_dump := c_tests/fixtures
FUZZ_OPTIONS_page := -len_control=0

.PHONY: fuzz always
fuzz: $(FUZZERS:%=fuzz-%)

fuzz-calls: sim

fuzz-%: build/fuzz/bin/%
	@mkdir -p build/fuzz/corpus/$*
	@RUST_BACKTRACE=0 SIM_DIR="$(CURDIR)/build/sim" $< build/fuzz/corpus/$* $(wildcard tools/fuzz/seeds/$*) $(FUZZ_OPTIONS_$*) \
		-max_total_time=$(or $(DURATION),60) -timeout=60 -artifact_prefix=build/fuzz/$*- >build/fuzz/$*.log 2>&1 || \
		{ grep -v '^#[0-9]*	' build/fuzz/$*.log | tail -n 60; false; }
	@echo "$*: $$(grep DONE build/fuzz/$*.log)"

# Naming the target keeps the flags away from build scripts and macros.
.PRECIOUS: build/fuzz/bin/%
build/fuzz/bin/%: always
	@RUSTFLAGS="$(FUZZ_RUSTFLAGS)" cargo build --quiet --locked --jobs $(JOBS) --manifest-path tools/fuzz/Cargo.toml \
		--target-dir target/fuzz --target $(FUZZ_HOST) --bin $*
	@install -D target/fuzz/$(FUZZ_HOST)/debug/$* $@

build/fuzz/bin/safetensors: tools/fuzz/safetensors.cpp examples/safetensors.hpp
	@mkdir -p $(@D) && clang++ -std=c++17 -O1 -g -Wall -Wextra -fsanitize=fuzzer,address,undefined \
		-fno-sanitize-recover=all -Iexamples $< -o $@
