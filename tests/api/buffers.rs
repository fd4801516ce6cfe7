use crate::support::*;
use pinned::bytemuck::{Pod, Zeroable};
use pinned::{Backing, Block, Buffer, ErrorKind::*, Memory, Pool, ffi};
use std::alloc::Layout;

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C, align(8192))]
struct Wide([u8; 8192]);
// SAFETY: it is bytes, with no padding.
unsafe impl Zeroable for Wide {}
// SAFETY: as above.
unsafe impl Pod for Wide {}

#[test]
fn a_buffer_never_shows_what_its_block_held_before() -> Outcome {
    let pool = Pool::builder().block_size(4096).max_blocks(1).build()?;
    let dirty = || pool.acquire(4096).unwrap().into_filled(0xabu8).unwrap().as_ptr();
    let address = dirty();
    let zeroed = Buffer::<u8>::zeroed_in(4096, &pool)?;
    assert_eq!((zeroed.as_ptr(), zeroed.as_slice()?), (address, &[0; 4096][..]));
    drop(zeroed);
    dirty();
    assert_eq!(pool.acquire(4096)?.into_zeroed::<u64>()?.as_slice()?, [0; 512]);
    dirty();
    assert_eq!(Buffer::from_slice_in(&[1u8, 2], &pool)?.as_slice()?, [1, 2]);
    Ok(())
}

#[test]
fn zero_lengths_and_zero_sized_types_take_no_memory() -> Outcome {
    let pool = Pool::new()?;
    let (mut empty, mut units) = (Buffer::<Wide>::zeroed_in(0, &pool)?, Buffer::<()>::zeroed_in(usize::MAX, &pool)?);
    assert!(empty.is_empty() && empty.as_mut_slice()?.is_empty() && empty.as_ptr().is_aligned());
    assert_eq!((units.as_mut_slice()?.len(), units.backing()?, units.device_ptr()?), (usize::MAX, None, None));
    assert_eq!(Buffer::from_slice_in(&[[0u64; 0]; 3], &pool)?.as_slice()?.len(), 3);
    assert!(pool.acquire(0)?.into_zeroed::<u32>()?.into_bytes()?.is_empty());
    assert!(pool.acquire(0)?.into_filled(())?.is_empty() && pool.acquire(0)?.into_raw().is_null());
    assert!(pool.acquire(0)?.as_uninit_mut().is_empty() && units.into_bytes()?.is_empty());
    assert_eq!(pool.stats()?.held_bytes, 0);
    Ok(())
}

#[test]
fn a_length_that_overflows_is_refused() {
    assert_fails(Buffer::<u64>::zeroed(usize::MAX / 8 + 2), TooLarge, "u64");
    assert_fails(Buffer::<u8>::zeroed(usize::MAX), TooLarge, "more than any machine has");
    assert_fails(Block::new(usize::MAX), TooLarge, "more than any machine has");
}

#[test]
fn a_type_gets_its_alignment() -> Outcome {
    let pool = Pool::new()?;
    let mut kept = Vec::new();
    for _ in 0..8 {
        let spacer = pool.acquire(4096)?;
        let (zeroed, copied) = (Buffer::<Wide>::zeroed_in(1, &pool)?, Buffer::from_slice(&[Wide([7; 8192])])?);
        let raw = Block::new_in(Layout::new::<Wide>(), &pool)?.into_zeroed::<Wide>()?;
        assert!([&zeroed, &copied, &raw].iter().all(|buffer| buffer.as_ptr().is_aligned()));
        kept.push((spacer, zeroed, copied, raw));
    }
    Ok(())
}

#[test]
fn a_block_that_does_not_fit_a_type_is_refused_and_kept() -> Outcome {
    let pool = Pool::builder().block_size(3 * 4096).initial_blocks(2).build()?;
    let mut blocks = vec![pool.acquire(8192)?, pool.acquire(8192)?];
    let odd = blocks.iter_mut().position(|block| !block.as_uninit_mut().as_ptr().cast::<Wide>().is_aligned());
    let mut block = blocks.swap_remove(odd.unwrap());
    block.as_uninit_mut().fill(std::mem::MaybeUninit::new(5));
    let misaligned = block.into_zeroed::<Wide>().unwrap_err();
    assert!(misaligned.to_string().contains("not aligned to the 8192 bytes"));
    let ragged = misaligned.value.into_filled([0u8; 3]).unwrap_err();
    assert!(ragged.to_string().contains("8192 bytes are not a whole number of [u8; 3]"));
    let block = ragged.value.into_zeroed::<()>().unwrap_err().value;
    // SAFETY: it was filled above.
    let bytes = unsafe { block.assume_init::<u8>() }?.cast::<[u8; 5]>().unwrap_err().value;
    assert_eq!(bytes.cast::<u16>()?.as_slice()?, [0x0505; 4096]);
    Ok(())
}

#[test]
fn bytes_share_the_block_and_return_it_with_the_last_clone() -> Outcome {
    let pool = Pool::new()?;
    let buffer = Buffer::from_slice_in(&[1u8, 2, 3, 4], &pool)?;
    let address = buffer.as_ptr();
    let bytes = buffer.into_bytes()?;
    let tail = bytes.slice(2..);
    assert_eq!(bytes.as_ptr(), address);
    drop(bytes);
    assert_eq!((&tail[..], pool.stats()?.in_use_blocks), (&[3, 4][..], 1));
    std::thread::spawn(move || drop(tail)).join().unwrap();
    assert_eq!(pool.stats()?.in_use_blocks, 0);
    Ok(())
}

#[test]
fn blocks_pass_to_and_from_the_c_functions() -> Outcome {
    let (pool, mut raw) = (Pool::new()?, std::ptr::null_mut());
    // SAFETY: the handle is live, and the block has one owner at a time.
    unsafe {
        assert_eq!(ffi::pinned_pool_acquire(pool.as_raw(), 1000, &mut raw), ffi::PINNED_OK);
        assert_fails(Block::from_raw(raw.cast::<u8>().add(256)), InnerPointer, "256 bytes into the block");
        assert_fails(Block::from_raw([0u8; 1].as_mut_ptr()), UnknownPointer, "no block of this library");
        let block = Block::from_raw(raw.cast())?;
        assert_eq!(block.len(), 1000);
        assert_eq!(ffi::pinned_pool_release(pool.as_raw(), block.into_raw().cast()), ffi::PINNED_OK);
    }
    assert_eq!(pool.stats()?.in_use_blocks, 0);
    Ok(())
}

#[test]
fn a_named_backing_is_what_the_buffer_has() -> Outcome {
    let buffer = Buffer::<u8>::zeroed_in(100, &Memory::new().backing(Backing::Pageable))?;
    assert_eq!((buffer.backing()?, buffer.device_ptr()?), (Some(Backing::Pageable), None));
    let contradiction = Memory::new().backing(Backing::OsLocked).require_cuda();
    assert_fails(Buffer::<u8>::zeroed_in(1, &contradiction), InvalidArgument, "contradicts");
    assert_fails(Buffer::<u8>::zeroed_in(1, &Memory::new().numa_node(usize::MAX)), InvalidArgument, "no NUMA");
    assert!(Buffer::<u8>::zeroed_in(1, &Memory::new().numa_node(usize::MAX).numa_anywhere()).is_ok());
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_buffer_is_pinned_on_the_chosen_gpu() -> Outcome {
    let buffer = Buffer::<u32>::zeroed_in(MIB, &Memory::new().gpu(0).require_cuda())?;
    assert!(buffer.backing()?.is_some_and(Backing::needs_cuda) && buffer.device_ptr()?.is_some());
    let combined = Buffer::<u8>::zeroed_in(1, &Memory::new().write_combined())?;
    assert_eq!(combined.backing()?, Some(Backing::HostAlloc));
    for absent in [99, 1 << 32] {
        assert_fails(Buffer::<u8>::zeroed_in(1, &Memory::new().gpu(absent)), InvalidArgument, "there is no GPU");
    }
    Ok(())
}

#[test]
#[ignore = "needs the simulated driver"]
fn only_the_chosen_gpu_gets_a_context() -> Outcome {
    // SAFETY: the process has one test, and has not loaded the driver.
    unsafe { std::env::set_var("SIM_DEVICES", "3") };
    let _buffer = Buffer::<u8>::zeroed_in(1, &Memory::new().gpu(1).backing(Backing::Registered))?;
    let _registered = pinned::Registrar::new().gpu(1).register([0u8; 8])?;
    let is_active = |gpu| {
        let (mut flags, mut active) = (0, 0);
        // SAFETY: both pointers are to live integers.
        unsafe { pinned::cudarc::driver::sys::cuDevicePrimaryCtxGetState(gpu, &mut flags, &mut active) };
        active != 0
    };
    assert_eq!([0, 1, 2].map(is_active), [false, true, false]);
    Ok(())
}

/// A dependency with an `impl PartialEq<Its> for u8`, as `serde_json` has, would keep this from compiling.
#[test]
fn elements_can_be_compared_with_an_empty_array_of_no_named_type() -> Outcome {
    assert_eq!(Buffer::<u8>::zeroed(0)?.as_slice()?, []);
    Ok(())
}
