use crate::support::*;
use pinned::{Backing, Buffer, Copier, DeviceBuffer, ErrorKind::*, Registrar};
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::sync::Arc;

const LEN: usize = MIB / 4;

/// Elements whose drop can be seen in a count of references.
struct Watched(Vec<u32>, #[expect(dead_code, reason = "it is only counted")] Arc<()>);

impl AsMut<[u32]> for Watched {
    fn as_mut(&mut self) -> &mut [u32] {
        &mut self.0
    }
}

fn registered_bytes() -> usize {
    pinned::stats().unwrap().registered_bytes
}

#[test]
#[ignore = "needs a process of its own"]
fn owned_memory_is_pinned_in_place_until_it_is_taken_back_or_dropped() -> Outcome {
    let (elements, alive) = (pattern(LEN, 1), Arc::new(()));
    let address = elements.as_ptr();
    let buffer = Registrar::new().register(Watched(elements, alive.clone()))?;
    assert_eq!((buffer.as_ptr(), registered_bytes()), (address, MIB));
    let owner = buffer.into_inner()?;
    assert_eq!((owner.0.as_ptr(), registered_bytes(), Arc::strong_count(&alive)), (address, 0, 2));
    let bytes = Registrar::new().register(owner)?.into_bytes()?;
    assert_eq!((bytes.as_ptr(), registered_bytes()), (address.cast(), MIB));
    drop(bytes);
    assert_eq!((registered_bytes(), Arc::strong_count(&alive)), (0, 1));
    Ok(())
}

#[test]
fn an_owner_that_holds_its_elements_inline_or_has_none_works() -> Outcome {
    let mut inline = Box::new(Registrar::new().register([1u16; 100])?);
    inline.as_mut_slice()?[99] = 2;
    assert_eq!(inline.into_inner()?[98..], [1, 2]);
    assert!(Registrar::new().register(Vec::<u64>::new())?.as_mut_slice()?.is_empty());
    assert_eq!(Registrar::new().register_read_only(vec![(); 3])?.into_inner()?.len(), 3);
    assert!(Registrar::new().scoped(&mut [0u32; 0], |buffer| buffer.as_slice().unwrap().is_empty())?);
    Ok(())
}

#[test]
fn memory_that_is_pinned_already_is_refused_and_given_back() -> Outcome {
    let shared: Arc<[u32]> = pattern(100, 1).into();
    let _first = Registrar::new().register_read_only(shared.clone())?;
    let refused = Registrar::new().register_read_only(shared.clone()).unwrap_err();
    assert!(refused.error.kind() == AlreadyPinned && Arc::ptr_eq(&refused.value, &shared));
    assert_fails(Registrar::new().scoped(Buffer::<u8>::zeroed(10)?.as_mut_slice()?, |_| ()), AlreadyPinned, "");
    assert_fails(Registrar::new().block_size(0).register([0u8; 10]), InvalidArgument, "block_size is 0");
    assert_fails(Registrar::new().block_size(11).register([0u8; 10]), InvalidArgument, "block_size is 11");
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_forgotten_registration_keeps_its_memory_under_a_copy() -> Outcome {
    let (stream, alive) = (new_stream(), Arc::new(()));
    let mut on_gpu = stream.alloc_zeros(LEN)?;
    let buffer = Registrar::new().gpu(0).require_cuda().register(Watched(pattern(LEN, 1), alive.clone()))?;
    assert_eq!(buffer.backing()?, Some(Backing::Registered));
    HoldUp::new(&stream).end_soon();
    stream.memcpy_htod(&buffer, &mut on_gpu)?;
    std::mem::forget(buffer);
    assert_eq!((stream.clone_dtoh(&on_gpu)?, Arc::strong_count(&alive), registered_bytes()), (pattern(LEN, 1), 2, MIB));
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_scope_waits_for_its_copies_even_after_a_panic() -> Outcome {
    let (stream, copier) = (new_stream(), Copier::new()?);
    let source = stream.clone_htod(&pattern(LEN, 1))?;
    for (by_cudarc, panics) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut elements = vec![0; LEN];
        let scope = || {
            Registrar::new().scoped(&mut elements, |buffer| {
                HoldUp::new(&stream).end_soon();
                match by_cudarc {
                    true => stream.memcpy_dtoh(&source, buffer).unwrap(),
                    false => copier.download(&source, buffer, &stream).unwrap(),
                }
                if panics {
                    std::panic::resume_unwind(Box::new(()));
                }
            })
        };
        assert_eq!(catch_unwind(AssertUnwindSafe(scope)).map(Result::unwrap).is_err(), panics);
        assert_eq!((elements, registered_bytes()), (pattern(LEN, 1), 0));
    }
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn read_only_memory_is_uploaded_and_never_written() -> Outcome {
    let (stream, copier) = (new_stream(), Copier::new()?);
    let (elements, mut on_gpu) = (pattern(LEN, 1), stream.alloc_zeros(LEN)?);
    Registrar::new().scoped_read_only(&elements, |buffer| copier.upload(buffer, &mut on_gpu, &stream))??;
    assert_eq!(stream.clone_dtoh(&on_gpu)?, elements);
    let mut fixed = Registrar::new().register_read_only(vec![0; LEN])?;
    assert!(catch_unwind(AssertUnwindSafe(|| stream.memcpy_dtoh(&on_gpu, &mut fixed))).is_err());
    stream.synchronize()?;
    assert_eq!(fixed.into_inner()?, vec![0; LEN]);
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_graph_cannot_capture_borrowed_memory() -> Outcome {
    let (stream, copier) = (new_stream(), Copier::new()?);
    // SAFETY: the test uses one stream.
    unsafe { stream.context().disable_event_tracking() };
    let mut on_gpu = stream.alloc_zeros::<u32>(LEN)?;
    Ok(Registrar::new().scoped(&mut pattern(LEN, 1), |buffer| {
        begin_capture(&stream);
        stream.memset_zeros(&mut on_gpu).unwrap();
        assert_fails(copier.download(&on_gpu, buffer, &stream), Unsupported, "a graph would outlive the borrow");
        assert_fails(buffer.record_read(&stream), Unsupported, "a graph would outlive the borrow");
        assert!(catch_unwind(AssertUnwindSafe(|| stream.memcpy_dtoh(&on_gpu, buffer))).is_err());
        end_capture(&stream).launch().unwrap();
        stream.synchronize().unwrap();
        assert_eq!(buffer.as_slice().unwrap(), pattern(LEN, 1));
    })?)
}

#[test]
#[ignore = "needs CUDA"]
fn an_owner_that_a_graph_uses_is_neither_given_back_nor_freed() -> Outcome {
    let (stream, copier, alive) = (new_stream(), Copier::new()?, Arc::new(()));
    let mut on_gpu = DeviceBuffer::zeroed(LEN, &stream)?;
    let buffer = Registrar::new().register(Watched(pattern(LEN, 1), alive.clone()))?;
    begin_capture(&stream);
    copier.upload(&buffer, &mut on_gpu, &stream)?;
    let graph = end_capture(&stream);
    let Err(refused) = buffer.into_inner() else { panic!("the owner was given back") };
    assert!(refused.to_string().contains("a CUDA graph uses it"));
    drop(refused);
    graph.launch()?;
    assert_eq!((copier.download_vec(&on_gpu, &stream)?, Arc::strong_count(&alive)), (pattern(LEN, 1), 2));
    Ok(())
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_scope_whose_use_is_lost_waits_for_the_whole_gpu() -> Outcome {
    let (stream, copier, mut elements) = (new_stream(), Copier::new()?, vec![0; LEN]);
    let source = stream.clone_htod(&pattern(LEN, 1))?;
    // SAFETY: the test uses one stream.
    unsafe { stream.context().disable_event_tracking() };
    Registrar::new().scoped(&mut elements, |buffer| {
        HoldUp::new(&stream).end_soon();
        fail(c"cuEventRecord", 1, 999);
        assert_fails(copier.download(&source, buffer, &stream), Cuda, "cannot be recorded");
    })?;
    assert_eq!(elements, pattern(LEN, 1));
    Ok(())
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_scope_never_ends_with_its_memory_pinned() -> Outcome {
    const NAME: &str = "registration::a_scope_never_ends_with_its_memory_pinned";
    if std::env::var_os("FAIL_FOR_GOOD").is_some() {
        return Ok(Registrar::new().scoped(&mut [0u8; 8], |_| fail(c"cuMemHostUnregister", u64::MAX, 999))?);
    }
    Registrar::new().scoped(&mut [0u8; 8], |_| fail(c"cuMemHostUnregister", 1, 999))?;
    assert_eq!(registered_bytes(), 0);
    let child = Command::new(std::env::current_exe()?).args(["--ignored", NAME]).env("FAIL_FOR_GOOD", "1").output()?;
    assert_eq!(child.status.signal(), Some(libc::SIGABRT));
    assert!(String::from_utf8(child.stderr)?.contains("the GPU may still use memory whose borrow ends"));
    Ok(())
}
