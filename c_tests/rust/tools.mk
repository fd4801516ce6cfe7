.PHONY: rust-programs
TEST_TOOLS += rust-programs
TEST_OPTIONS += -DRUST_DIR="$(CURDIR)/build/rust"

# They are copied out of cargo's folder, so that a machine without Rust can run them.
rust-programs:
ifndef PREBUILT
	@mkdir -p build/rust && cargo build --quiet --locked --test api --example copies \
		--message-format=json-render-diagnostics >build/cargo.json
	@sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' build/cargo.json | while read -r program; do \
		install --strip "$$program" "build/rust/$$(basename "$$program" | cut -d- -f1)" || exit; done
endif
