.PHONY: rust-programs
TEST_TOOLS += rust-programs
TEST_OPTIONS += -DRUST_DIR="$(CURDIR)/build/rust"

# $(call install_programs,cargo's messages,folder,options)
install_programs = sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' $1 | while read -r program; do \
	install -D $3 "$$program" "$2/$$(basename "$$program" | cut -d- -f1)" || exit; done

# They are copied out of cargo's folder, so that a machine without Rust can run them.
rust-programs:
ifndef PREBUILT
	@mkdir -p build/rust && cargo build --quiet --locked --test api --example copies \
		--message-format=json-render-diagnostics >build/cargo.json
	@$(call install_programs,build/cargo.json,build/rust,--strip)
endif
