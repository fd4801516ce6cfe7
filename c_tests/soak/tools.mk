.PHONY: soak

# It builds the soak alone, so it needs none of the other tests' tools.
soak: package
	@cmake -S c_tests/soak -B build/soak -DCMAKE_PREFIX_PATH="$(PREFIX)" -DCMAKE_BUILD_TYPE=Release --log-level=NOTICE && \
		cmake --build build/soak --parallel $(JOBS) -- --quiet
	@build/soak/soak $(or $(DURATION),300)
