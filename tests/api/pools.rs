use crate::support::*;
use futures_lite::future::{block_on, poll_once};
use pinned::{Backing, Buffer, ErrorKind::*, LogLevel, Memory, Pool, ffi};
use std::sync::{Arc, Mutex};
use std::time::Duration;

#[test]
fn a_pool_counts_trims_and_closes() -> Outcome {
    let pool = Pool::builder().name("loader").initial_bytes(2 * MIB).max_bytes(4 * MIB).build()?;
    assert_eq!((pool.stats()?.held_bytes, format!("{pool:?}")), (2 * MIB, r#"pool "loader""#.into()));
    assert_fails(pool.acquire(5 * MIB), TooLarge, "loader");
    drop(pool.acquire(1000)?);
    let stats = pool.stats()?;
    assert_eq!((stats.hits, stats.failures, stats.served_bytes), (1, 1, 1000));
    pool.reset_peaks()?;
    pool.reserve(4 * MIB)?;
    assert_eq!((stats.peak_in_use_bytes, pool.stats()?.peak_in_use_bytes, pool.trim(0)?), (1024, 0, 4 * MIB));
    pool.close()?;
    assert_fails(pool.acquire(1), Cancelled, "closed");
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_pool_for_other_code_is_not_of_mapped_memory() -> Outcome {
    let pool = Pool::builder().memory(Memory::new().device_map()).build()?;
    assert_eq!(Buffer::<u8>::zeroed_in(1, &pool)?.backing()?, Some(Backing::Registered));
    Ok(())
}

#[test]
fn a_full_pool_gives_pageable_memory_if_asked() -> Outcome {
    let pool = Pool::builder().max_bytes(2 * MIB).memory(Memory::new().pageable_at_limit()).build()?;
    let (within, beyond) = (Buffer::<u8>::zeroed_in(2 * MIB, &pool)?, Buffer::<u8>::zeroed_in(MIB, &pool)?);
    assert_ne!(within.backing()?, Some(Backing::Pageable));
    assert_eq!(beyond.backing()?, Some(Backing::Pageable));
    Ok(())
}

#[test]
fn a_pool_with_spare_bytes_fills_itself() -> Outcome {
    let (pool, start) = (Pool::builder().spare_bytes(4 * MIB).build()?, std::time::Instant::now());
    while pool.stats()?.cached_bytes < 4 * MIB {
        assert!(start.elapsed() < Duration::from_secs(10));
        std::thread::sleep(Duration::from_millis(1));
    }
    drop(pool.acquire(MIB)?);
    assert_eq!(pool.stats()?.misses, 0);
    Ok(())
}

#[test]
fn settings_that_cannot_be_right_are_refused() {
    assert_fails(Pool::builder().max_blocks(4).build(), InvalidArgument, "block_size is 0");
    assert_fails(Pool::builder().no_oversize().build(), InvalidArgument, "block_size is 0");
    assert_fails(Pool::builder().block_size(0).build(), InvalidArgument, "block_size is 0");
    assert_fails(Pool::builder().block_size(1).max_blocks(0).build(), InvalidArgument, "max_blocks is 0");
    assert_fails(Pool::builder().max_bytes(0).build(), InvalidArgument, "less than one page");
    assert_fails(Pool::builder().block_size(usize::MAX).build(), InvalidArgument, "more than any machine has");
    assert_fails(Pool::builder().block_size(64).no_oversize().build().unwrap().acquire(65), TooLarge, "64 bytes");
}

#[test]
fn a_dump_names_the_pool_or_the_writers_failure() -> Outcome {
    let (_pool, mut json) = (Pool::builder().name("dumped").build()?, Vec::new());
    pinned::dump(&mut json)?;
    assert!(String::from_utf8(json)?.contains(r#""dumped""#));
    assert_fails(pinned::dump(&mut [0; 10][..]), Io, "cannot write the dump");
    Ok(())
}

#[test]
fn c_gives_the_same_statistics_for_a_pools_handle() -> Outcome {
    let (pool, mut raw) = (Pool::new()?, ffi::pinned_stats_t::default());
    drop(pool.acquire(MIB)?);
    let _held = [pool.acquire(1000)?, pool.acquire(24)?];
    // SAFETY: the handle is live, and the struct is as large as it says.
    assert_eq!(unsafe { ffi::pinned_pool_stats(pool.as_raw(), &mut raw) }, ffi::PINNED_OK);
    let stats = pool.stats()?;
    assert_eq!((stats.requested_bytes, raw.requested_bytes, raw.struct_size), (1024, 1024, size_of_val(&raw)));
    assert_eq!((stats.hits, stats.misses, stats.driver_ns), (raw.hits, raw.misses, raw.driver_ns));
    Ok(())
}

#[test]
#[ignore = "needs a process of its own"]
fn invalidating_a_pool_leaves_the_others_alone() -> Outcome {
    let reserved = || Pool::builder().initial_bytes(2 * MIB).build();
    let (pool, other) = (reserved()?, reserved()?);
    pool.invalidate()?;
    assert_eq!((pool.stats()?.held_bytes, other.stats()?.held_bytes), (0, 2 * MIB));
    Ok(())
}

#[test]
fn a_buffer_outlives_its_pool() -> Outcome {
    let mut buffer = Buffer::from_slice_in(&pattern(MIB, 1), &Pool::new()?)?;
    buffer.as_mut_slice()?[0] = 1;
    assert_eq!(buffer.as_slice()?, pattern(MIB, 1));
    Ok(())
}

#[test]
fn a_wait_ends_with_a_release_or_at_its_deadline() -> Outcome {
    let pool = Pool::builder().block_size(4096).max_blocks(1).build()?;
    let held = pool.acquire(1)?;
    assert_fails(pool.acquire_timeout(1, Duration::from_millis(20)), Timeout, "all 1 slots are taken");
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| pool.acquire_timeout(7, Duration::MAX));
        eventually(|| pool.stats().unwrap().waits == 2);
        drop(held);
        assert_eq!(waiter.join().unwrap()?.len(), 7);
        Ok(())
    })
}

#[test]
#[ignore = "needs a process of its own"]
fn the_process_is_counted_limited_logged_and_trimmed() -> Outcome {
    let lines = Arc::new(Mutex::new(Vec::new()));
    let heard = lines.clone();
    pinned::set_log_callback(move |level, line| heard.lock().unwrap().push((level, line.to_owned())))?;
    pinned::set_limit(Some(8 * MIB))?;
    let buffer = Buffer::<u8>::zeroed(4 * MIB)?;
    assert!(lines.lock().unwrap().iter().any(|(level, line)| *level == LogLevel::Info && line.contains("default")));
    assert_fails(Buffer::<u8>::zeroed(6 * MIB), OutOfMemory, "8 MiB");
    drop(Pool::builder().initial_bytes(2 * MIB).build()?);
    assert_eq!(pinned::stats()?.held_bytes, 4 * MIB);
    drop(buffer);
    assert_eq!((pinned::trim(0)?, pinned::stats()?.held_bytes), (4 * MIB, 0));
    Ok(())
}

#[test]
#[ignore = "needs a process of its own"]
fn a_log_callback_may_own_a_pool_until_it_is_removed() -> Outcome {
    let pool = Pool::builder().initial_bytes(2 * MIB).build()?;
    pinned::set_log_callback(move |_, _| _ = pool.as_raw())?;
    assert_eq!(pinned::stats()?.held_bytes, 2 * MIB);
    pinned::remove_log_callback()?;
    assert_eq!(pinned::stats()?.held_bytes, 0);
    Ok(())
}

#[test]
#[ignore = "needs a process of its own"]
fn a_forked_child_is_refused_and_its_drops_do_nothing() -> Outcome {
    let pool = Pool::builder().block_size(64).max_blocks(1).build()?;
    let (buffer, mut future) = (Buffer::from_slice_in(&[1u8], &pool)?, pool.acquire_async(1));
    assert!(block_on(poll_once(&mut future)).is_none());
    let registered = pinned::Registrar::new().register(vec![0u8; 100])?;
    // SAFETY: the child only drops, and leaves without unwinding.
    unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            let failures = [pool.acquire(1).err(), buffer.as_slice().err(), block_on(future).err()];
            let refused = failures.iter().all(|error| error.as_ref().is_some_and(|error| error.kind() == Forked));
            drop((buffer, registered));
            drop(pool);
            libc::_exit(i32::from(!refused));
        }
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
    assert_eq!(buffer.as_slice()?, [1]);
    Ok(())
}
