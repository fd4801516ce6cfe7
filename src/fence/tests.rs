//! Tests of polling, of [`Uses`] and of [`ReclaimQueue`], on timelines that need no driver.

use super::event_queue::EventQueue;
use super::graph::Graph;
use super::timeline::STATE_READS;
use super::{Fence, ReclaimQueue, Reclaimable, State, Timeline, Totals, Uses};
use crate::base::error::error;
use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Release};

thread_local! {
    static ITEM_READS: Cell<usize> = const { Cell::new(0) };
}

/// An item's size also identifies it.
struct Item(usize);

impl Reclaimable for Item {
    fn bytes(&self) -> usize {
        ITEM_READS.set(ITEM_READS.get() + 1);
        self.0
    }
}

/// Returns how many times `action` looks at an item or at a timeline.
fn work_of(action: impl FnOnce()) -> usize {
    let before = ITEM_READS.get() + STATE_READS.get();
    action();
    ITEM_READS.get() + STATE_READS.get() - before
}

fn timelines(count: usize, events: u64) -> Vec<Arc<Timeline>> {
    (0..count).map(|_| Timeline::manual(events)).collect()
}

fn graph(capture_id: u64) -> (Fence, Arc<AtomicBool>) {
    let destroyed = Arc::new(AtomicBool::new(false));
    (Fence::Graph(Graph::new(capture_id, destroyed.clone())), destroyed)
}

fn uses_of(fences: impl IntoIterator<Item = Fence>) -> Uses {
    let mut uses = Uses::default();
    fences.into_iter().for_each(|fence| uses.add(fence));
    uses
}

/// Runs a poll and its follow-ups, and returns the items that are done. `query` stands in for the driver.
fn poll_with(queue: &mut ReclaimQueue<Item>, limit: usize, mut query: impl FnMut(&Timeline)) -> Vec<usize> {
    let (mut done, mut next) = (Vec::new(), Some(queue.start_poll(limit)));
    while let Some(poll) = next {
        poll.timelines().iter().for_each(|timeline| query(timeline));
        next = queue.finish_poll(poll, |item| done.push(item.0));
    }
    done.sort();
    done
}

fn poll(queue: &mut ReclaimQueue<Item>, limit: usize) -> Vec<usize> {
    poll_with(queue, limit, |_| {})
}

/// Returns a queue in which each event is its own number.
fn event_queue(events: u64) -> EventQueue<u64> {
    let queue = EventQueue::new();
    for number in 1..=events {
        queue.reserve(number);
        queue.count_record();
    }
    queue
}

/// Polls a stream that has completed `completed` events, and returns the number of queries.
fn queries_to_find(queue: &EventQueue<u64>, completed: u64) -> u32 {
    let queries = Cell::new(0);
    let query = |event| {
        queries.set(queries.get() + 1);
        Ok::<_, ()>(event <= completed)
    };
    queue.poll(query).unwrap();
    assert_eq!(queue.completed(), completed);
    queries.get()
}

#[test]
fn a_poll_finds_exactly_the_completed_events() {
    for events in 0..80 {
        for completed in 0..=events {
            queries_to_find(&event_queue(events), completed);
            let stalled = event_queue(events);
            queries_to_find(&stalled, 0);
            queries_to_find(&stalled, completed);
        }
    }
}

#[test]
fn an_idle_or_stalled_stream_takes_one_query_and_a_slow_one_a_few() {
    assert_eq!(queries_to_find(&event_queue(10_000), 10_000), 1);
    let queue = event_queue(10_000);
    assert_eq!([0, 0, 0].map(|completed| queries_to_find(&queue, completed)), [2, 1, 1]);
    for completed in 1..100 {
        assert!(queries_to_find(&queue, completed) <= 5);
    }
    assert!(queries_to_find(&queue, 9000) <= 25);
}

#[test]
fn a_use_is_extended_but_never_shortened() {
    let timeline = Timeline::manual(3);
    let uses = uses_of([1, 3, 2].map(|count| Fence::Stream(timeline.clone(), count)));
    assert_eq!(Arc::strong_count(&timeline), 2);
    timeline.complete_up_to(2);
    assert_eq!(uses.state(), State::Busy);
    timeline.complete_up_to(3);
    assert_eq!(uses.state(), State::Done);
}

#[test]
fn adding_a_use_takes_constant_work_at_any_number_of_busy_streams() {
    let (timelines, mut uses) = (timelines(2000, 2), Uses::default());
    let work = work_of(|| {
        for timeline in &timelines {
            assert!(uses.add_and_start_poll(&Fence::Stream(timeline.clone(), 1)).timelines().len() <= 2);
        }
        for timeline in &timelines {
            assert!(uses.add_and_start_poll(&Fence::Stream(timeline.clone(), 2)).is_empty());
        }
    });
    assert!(work <= 5 * timelines.len(), "{work}");
    assert!(timelines.iter().all(|timeline| Arc::strong_count(timeline) == 2));
}

#[test]
fn finished_uses_are_dropped_even_behind_stalled_ones() {
    let (stalled, idle, mut uses) = (timelines(20, 2), timelines(5000, 1), Uses::default());
    stalled.iter().for_each(|timeline| uses.add(Fence::Stream(timeline.clone(), 2)));
    for timeline in &idle {
        let poll = uses.add_and_start_poll(&Fence::Stream(timeline.clone(), 1));
        poll.timelines().iter().for_each(|timeline| timeline.complete_up_to(1));
    }
    assert!(idle.iter().filter(|timeline| Arc::strong_count(timeline) > 1).count() <= 25);
    assert_eq!(uses.state(), State::Busy);
}

#[test]
fn an_item_waits_for_every_use_and_is_counted_under_the_worst() {
    let (streams, (in_graph, destroyed)) = (timelines(2, 1), graph(1));
    let on = |index: usize| Fence::Stream(streams[index].clone(), 1);
    let mut queue = ReclaimQueue::default();
    queue.push_all(Item(1), uses_of([on(0), on(1), in_graph.clone()]));
    queue.push_all(Item(2), uses_of([on(0), in_graph, Fence::Lost(None, error!(Cuda, "lost"))]));
    queue.push_after(Item(4), on(1));
    queue.push_all(Item(8), Uses::default());
    assert_eq!(queue.totals(), Totals { count: 4, pending_bytes: 13, graph_bytes: 1, quarantined_bytes: 2 });
    let states: BTreeSet<_> = queue.states().map(|(item, state)| (item.0, state)).collect();
    assert_eq!(states, [(1, State::InGraph), (2, State::Unknown), (4, State::Busy), (8, State::Done)].into());

    assert_eq!(poll(&mut queue, 1), [8]);
    streams[1].complete_up_to(1);
    assert_eq!(poll(&mut queue, 1), [4]);
    destroyed.store(true, Release);
    assert_eq!(poll(&mut queue, 1), [0; 0]);
    assert_eq!(queue.totals(), Totals { count: 2, pending_bytes: 1, graph_bytes: 0, quarantined_bytes: 2 });
    streams[0].complete_up_to(1);
    assert_eq!(poll(&mut queue, 1), [1]);
    assert!(!queue.is_empty() && queue.fault().is_none());
}

#[test]
fn a_failing_timeline_quarantines_its_items_until_it_recovers() {
    let (timeline, mut queue) = (Timeline::manual(1), ReclaimQueue::default());
    queue.push(Item(1), &timeline, 1);
    timeline.set_failure(Some(error!(Cuda, "broken")));
    assert_eq!((queue.totals().quarantined_bytes, queue.fault().unwrap().to_string()), (1, "broken".into()));
    queue.start_poll(1).run();
    assert!(queue.totals().quarantined_bytes == 0 && queue.fault().is_none());
}

#[test]
fn a_bounded_poll_takes_constant_work_whatever_the_queue_holds() {
    let (timelines, mut queue) = (timelines(1000, 10), ReclaimQueue::default());
    for (id, timeline) in (0..).zip(&timelines) {
        for count in (1..=10).rev() {
            assert!(work_of(|| queue.push(Item(1), timeline, count)) <= 1);
        }
        let (in_graph, destroyed) = graph(id);
        queue.push_after(Item(1), in_graph);
        destroyed.store(true, Release);
        queue.push_after(Item(1), Fence::Lost(None, error!(Cuda, "lost")));
    }
    let mut queried = BTreeSet::new();
    for _ in 0..250 {
        let query = |timeline: &Timeline| assert!(queried.insert(timeline.id()));
        // Only the graphs are done, so what comes back shows how many of them were checked.
        assert!(work_of(|| assert_eq!(poll_with(&mut queue, 4, query).len(), 4)) <= 16);
    }
    assert_eq!(queried.len(), 1000);
}

#[test]
fn new_timelines_do_not_keep_an_old_one_from_its_turn() {
    let (old, mut queue) = (Timeline::manual(1), ReclaimQueue::default());
    queue.push(Item(1), &old, 1);
    let mut turns = 0;
    for timeline in timelines(1000, 1) {
        queue.push(Item(2), &timeline, 1);
        poll_with(&mut queue, 1, |polled| turns += usize::from(polled.id() == old.id()));
    }
    assert!(turns >= 8, "{turns}");
}

#[test]
fn follow_ups_query_only_where_items_moved_and_keep_to_the_limit() {
    for (limit, expected_queries) in [(3, 1 + 3), (usize::MAX, 100)] {
        let (timelines, mut queue) = (timelines(100, 1), ReclaimQueue::default());
        for size in [1, 2] {
            queue.push_all(Item(size), uses_of(timelines.iter().map(|timeline| Fence::Stream(timeline.clone(), 1))));
        }
        let stalled = Timeline::manual(2);
        queue.push(Item(4), &stalled, 2);
        let mut queries = 0;
        let done = poll_with(&mut queue, limit, |timeline| {
            queries += 1;
            timeline.complete_up_to(1);
        });
        assert_eq!((queries, done.len()), (expected_queries + 1, if limit == 3 { 0 } else { 2 }));
    }
}

#[test]
fn appending_and_summing_visit_no_item() {
    let timelines = timelines(2, 1000);
    let (mut pool, mut cache) = (ReclaimQueue::default(), ReclaimQueue::default());
    for count in 1..=1000 {
        pool.push(Item(1), &timelines[0], count);
        cache.push(Item(2), &timelines[1], count);
    }
    assert_eq!(work_of(|| pool.append(&mut cache)), 0);
    assert_eq!(work_of(|| assert_eq!(pool.totals().pending_bytes, 3000)), 2);
    assert!(cache.is_empty() && cache.totals() == Totals::default());
}

/// Two queues are pushed to, appended to each other and polled at random, with the polls overlapping.
#[test]
fn random_operations_hand_over_each_item_once_and_never_early() {
    for seed in 0..50 {
        let mut random = fastrand::Rng::with_seed(seed);
        let timelines = timelines(6, 50);
        let graphs = [graph(1), graph(2)];
        let mut queues = [ReclaimQueue::default(), ReclaimQueue::default()];
        let (mut waiting, mut polls) = (std::collections::BTreeMap::<usize, Vec<Fence>>::new(), Vec::new());
        for step in 1..600 {
            let side = random.usize(..2);
            let mut hand_over = |item: Item| {
                assert!(waiting.remove(&item.0).unwrap().iter().all(|fence| fence.state() == State::Done));
            };
            match random.u8(..12) {
                0 => {
                    let [first, second] = &mut queues;
                    if side == 0 { first.append(second) } else { second.append(first) }
                }
                1 | 2 => polls.push((side, queues[side].start_poll([1, 2, usize::MAX][random.usize(..3)]))),
                3 | 4 if !polls.is_empty() => {
                    let (side, poll) = polls.swap_remove(random.usize(..polls.len()));
                    polls.extend(queues[side].finish_poll(poll, hand_over).map(|poll| (side, poll)));
                }
                5 | 6 => timelines[random.usize(..6)].complete_up_to(random.u64(..=step as u64 / 12)),
                7 if step > 300 => graphs[side].1.store(true, Release),
                8 => {
                    let poll = queues[side].start_poll(usize::MAX);
                    queues[side].finish_poll(poll, &mut hand_over);
                    queues[1 - side].take_done(hand_over);
                    assert!(waiting.values().all(|fences| fences.iter().any(|fence| fence.state() != State::Done)));
                }
                _ => {
                    let mut fences = Vec::new();
                    for _ in 0..random.u8(..4) {
                        fences.push(match timelines.get(random.usize(..7)) {
                            Some(timeline) => Fence::Stream(timeline.clone(), random.u64(1..=50)),
                            None => graphs[random.usize(..2)].0.clone(),
                        });
                    }
                    queues[side].push_all(Item(step), uses_of(fences.clone()));
                    waiting.insert(step, fences);
                }
            }
            let [first, second] = queues.each_ref().map(ReclaimQueue::totals);
            assert_eq!(first.count + second.count, waiting.len());
            assert_eq!(first.pending_bytes + second.pending_bytes, waiting.keys().sum::<usize>());
        }
    }
}

/// The C library has a global allocator of its own.
#[cfg(not(feature = "c-library"))]
mod allocations {
    use super::*;
    use std::alloc::{GlobalAlloc, Layout, System};

    thread_local! {
        static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    }

    struct Counting;

    #[global_allocator]
    static ALLOCATOR: Counting = Counting;

    // SAFETY: every request is passed on to the system's allocator.
    unsafe impl GlobalAlloc for Counting {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            ALLOCATIONS.set(ALLOCATIONS.get() + 1);
            // SAFETY: passed on to the caller.
            unsafe { System.alloc(layout) }
        }

        unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
            // SAFETY: passed on to the caller.
            unsafe { System.dealloc(memory, layout) }
        }
    }

    #[test]
    fn a_steady_flow_on_one_stream_allocates_nothing() {
        let (timeline, mut queue) = (Timeline::manual(640), ReclaimQueue::default());
        for batch in 0..10 {
            let (before, newest) = (ALLOCATIONS.get(), 64 * (batch + 1));
            for count in newest - 63..=newest {
                queue.push(Item(1), &timeline, count);
            }
            assert_eq!(ALLOCATIONS.get() > before, batch == 0);

            timeline.complete_up_to(newest);
            let before = ALLOCATIONS.get();
            queue.take_done(drop);
            assert_eq!(ALLOCATIONS.get(), before);
            assert!(queue.is_empty());
        }
    }
}
