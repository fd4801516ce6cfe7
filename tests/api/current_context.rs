use crate::support::*;
use pinned::cudarc::driver::sys;
use pinned::{Buffer, Copier, ErrorKind::*, Memory, Registrar};

fn has_primary_context() -> bool {
    let (mut flags, mut active) = (0, 0);
    // SAFETY: the call only writes its outputs.
    unsafe { sys::cuDevicePrimaryCtxGetState(0, &mut flags, &mut active) }.result().unwrap();
    active != 0
}

fn is_pinned(bytes: &[u8]) -> bool {
    let mut flags = 0;
    // SAFETY: the call only writes its output.
    unsafe { sys::cuMemHostGetFlags(&mut flags, bytes.as_ptr().cast_mut().cast()) }.result().is_ok()
}

#[test]
#[ignore = "needs CUDA"]
fn the_current_context_pins_and_no_primary_one_is_started() -> Outcome {
    let context = other_context();
    context.bind_to_thread()?;
    // SAFETY: the context is dropped last.
    let (memory, registrar, builder) = unsafe {
        (Memory::new().current_context(), Registrar::new().current_context(), Copier::builder().current_context())
    };
    let block = Buffer::<u8>::zeroed_in(MIB, &memory)?;
    let registered = registrar.register(vec![1u8; MIB])?;
    let _copier = builder.threads(1).staging_bytes(MIB).build()?;
    assert!(is_pinned(block.as_slice()?) && is_pinned(registered.as_slice()?));
    assert!(!has_primary_context());
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn the_current_context_has_to_exist_and_excludes_a_named_gpu() {
    // SAFETY: nothing is pinned.
    let (any, named) = unsafe { (Memory::new().current_context(), Memory::new().gpu(0).current_context()) };
    assert_fails(Buffer::<u8>::zeroed_in(1, &any), InvalidArgument, "no live context");
    assert_fails(Buffer::<u8>::zeroed_in(1, &named), InvalidArgument, "contradicts");
    // SAFETY: the same.
    let (registrar, builder) =
        unsafe { (Registrar::new().current_context().gpu(0), Copier::builder().current_context().gpu(0)) };
    assert_fails(registrar.register(vec![0u8; 8]), InvalidArgument, "contradicts");
    assert_fails(builder.build(), InvalidArgument, "contradicts");
}
