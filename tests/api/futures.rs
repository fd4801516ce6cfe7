use crate::support::*;
use futures_lite::future::{block_on, poll_once};
use pinned::{Acquire, Block, Buffer, ErrorKind::*, Pool};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

fn one_slot() -> (Pool, Block) {
    let pool = Pool::builder().block_size(4096).max_blocks(1).build().unwrap();
    let held = pool.acquire(1).unwrap();
    (pool, held)
}

/// A future that has been polled, and waits.
fn waiting(pool: &Pool, size: usize) -> Acquire {
    let mut future = pool.acquire_async(size);
    assert!(block_on(poll_once(&mut future)).is_none());
    future
}

fn await_waits(pool: &Pool, count: u64) {
    eventually(|| pool.stats().unwrap().waits == count);
}

fn our_threads() -> usize {
    let name = |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("comm")).unwrap_or_default();
    std::fs::read_dir("/proc/self/task").unwrap().flatten().map(name).filter(|name| name == "pinned-acquire\n").count()
}

#[test]
fn a_free_block_is_ready_at_the_first_poll() -> Outcome {
    let pool = Pool::builder().initial_bytes(2 * MIB).build()?;
    for size in [0, 1000, 1000, MIB] {
        assert_eq!(block_on(poll_once(pool.acquire_async(size))).unwrap()?.len(), size);
    }
    Ok(())
}

#[test]
fn a_long_block_that_another_thread_keeps_is_ready_at_the_first_poll() -> Outcome {
    let pool = Pool::new()?;
    (0..3).try_for_each(|_| pool.acquire(16 * MIB).map(drop))?;
    let is_ready = || block_on(poll_once(pool.acquire_async(16 * MIB))).is_some_and(|block| block.is_ok());
    assert!(std::thread::scope(|scope| scope.spawn(is_ready).join()).unwrap());
    Ok(())
}

#[test]
fn growth_is_left_to_the_thread() -> Outcome {
    assert_eq!(block_on(waiting(&Pool::new()?, 3 * MIB))?.len(), 3 * MIB);
    Ok(())
}

#[test]
fn a_future_fails_where_a_wait_would() {
    let pool = Pool::builder().max_bytes(MIB).build().unwrap();
    let _stuck = (pool.acquire(MIB), waiting(&pool, 1));
    assert_fails(block_on(pool.acquire_async(2 * MIB)), TooLarge, "max_bytes");
    assert_fails(block_on(pool.acquire_async(usize::MAX)), TooLarge, "more than any machine has");
    let (pool, _held) = one_slot();
    let futures = [waiting(&pool, 1), waiting(&pool, 1)];
    pool.close().unwrap();
    futures.into_iter().for_each(|future| assert_fails(block_on(future), Cancelled, "closed"));
}

#[test]
#[ignore = "needs a process of its own"]
fn a_thousand_futures_are_served_in_order_by_one_thread_that_then_ends() -> Outcome {
    let (pool, held) = one_slot();
    let futures: Vec<_> = (1..=1000).map(|size| waiting(&pool, size)).collect();
    await_waits(&pool, 1);
    assert_eq!(our_threads(), 1);
    drop(held);
    // There is one slot, so any other order would never end.
    for (index, future) in futures.into_iter().enumerate() {
        assert_eq!(block_on(future)?.len(), index + 1);
    }
    eventually(|| our_threads() == 0);
    Ok(())
}

#[test]
fn a_dropped_future_holds_nobody_up() -> Outcome {
    let pool = Pool::builder().initial_bytes(4 * MIB).max_bytes(4 * MIB).build()?;
    let _held = pool.acquire(2 * MIB)?;
    let (first, second, small) = (waiting(&pool, 3 * MIB), waiting(&pool, 3 * MIB), waiting(&pool, MIB));
    await_waits(&pool, 1);
    assert_fails(pool.acquire(1), Exhausted, "earlier requests are waiting");
    drop((second, first));
    assert_eq!((block_on(small)?.len(), pool.acquire(1)?.len()), (MIB, 1));
    Ok(())
}

#[test]
fn a_future_that_is_dropped_at_any_moment_loses_no_block() -> Outcome {
    let (pool, mut held) = one_slot();
    for round in 0..300 {
        let future = waiting(&pool, 1);
        drop(held);
        (0..round * 100).for_each(|_| std::hint::spin_loop());
        drop(future);
        held = block_on(pool.acquire_async(1))?;
    }
    assert_eq!(pool.stats()?.in_use_blocks, 1);
    Ok(())
}

#[test]
fn an_oversize_request_does_not_wait_behind_one_for_a_slot() -> Outcome {
    let (pool, _held) = one_slot();
    let _stuck = waiting(&pool, 1);
    assert_eq!(block_on(pool.acquire_async(MIB))?.len(), MIB);
    Ok(())
}

#[test]
fn a_forgotten_future_keeps_only_its_block() -> Outcome {
    let pool = Pool::builder().block_size(4096).max_blocks(2).build()?;
    let held = [pool.acquire(1)?, pool.acquire(1)?];
    std::mem::forget(waiting(&pool, 1));
    drop(held);
    let _next = block_on(pool.acquire_async(1))?;
    assert_eq!(pool.stats()?.in_use_blocks, 2);
    Ok(())
}

#[test]
fn a_waker_that_panics_strands_no_other_future() -> Outcome {
    struct Faulty;
    impl Wake for Faulty {
        fn wake(self: Arc<Self>) {
            std::panic::resume_unwind(Box::new(()));
        }
    }
    let (pool, held) = one_slot();
    let mut first = pool.acquire_async(1);
    assert!(Pin::new(&mut first).poll(&mut Context::from_waker(&Waker::from(Arc::new(Faulty)))).is_pending());
    let second = waiting(&pool, 2);
    await_waits(&pool, 1);
    drop(held);
    await_waits(&pool, 2);
    drop(first);
    assert_eq!(block_on(second)?.len(), 2);
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_future_is_woken_when_the_gpu_gives_a_block_back() -> Outcome {
    let (stream, pool) = (new_stream(), Pool::builder().block_size(4096).max_blocks(1).build()?);
    let (buffer, mut on_gpu) = (Buffer::from_slice_in(&pattern(1024, 1), &pool)?, stream.alloc_zeros(1024)?);
    let hold = HoldUp::new(&stream);
    stream.memcpy_htod(&buffer, &mut on_gpu)?;
    drop(buffer);
    let future = waiting(&pool, 4096);
    hold.end_soon();
    std::thread::spawn(|| block_on(future)).join().unwrap()?.into_zeroed::<u32>()?;
    assert_eq!(stream.clone_dtoh(&on_gpu)?, pattern(1024, 1));
    Ok(())
}
