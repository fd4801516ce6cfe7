# Writes the baseline of the version in Cargo.toml. That of a version that is released never changes.
.PHONY: abi
abi:
	INCLUDE="$(CURDIR)/include" bash c_tests/abi/baseline.sh write $(word 2,$(subst -, ,$(RELEASE)))
