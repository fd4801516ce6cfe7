use super::class::{self, UNIT};
use super::{Extent, Heap, Need};
use crate::base::units::{GIB, KIB, MIB};
use std::ops::Range;

fn heap_of(spans: &[Range<usize>]) -> Heap {
    let mut heap = Heap::default();
    for span in spans {
        let extent = heap.add_span(span.clone());
        heap.free(extent);
    }
    heap
}

fn empty_range(len: usize) -> Heap {
    let mut heap = Heap::default();
    let extent = heap.add_span(0..len);
    heap.vacate(extent);
    heap
}

/// Takes `len` bytes, growing if needed. Also returns the growth.
fn take_or_grow(heap: &mut Heap, len: usize) -> (Extent, usize) {
    if let Some(extent) = heap.take(len, 4 * KIB) {
        return (extent, 0);
    }
    let plan = heap.plan(Need { len, alignment: 4 * KIB, at_least: 0 }, 2 * MIB, None).unwrap();
    let claim = heap.claim(plan);
    heap.end_claim(claim, true);
    (heap.take(len, 4 * KIB).unwrap(), plan.len)
}

#[test]
fn adjacent_spans_never_merge() {
    let mut heap = heap_of(&[0..MIB, MIB..2 * MIB]);
    assert_eq!((heap.free_bytes(), heap.largest_free()), (2 * MIB, MIB));
    assert_eq!(heap.take(MIB + UNIT, UNIT), None);
}

#[test]
fn a_fit_is_found_behind_many_near_misses_in_its_bin() {
    let spans: Vec<_> = (0..50).map(|i| i * GIB..i * GIB + MIB + if i == 0 { 4 * KIB } else { 0 }).collect();
    let mut heap = heap_of(&spans);
    let extent = heap.take(MIB + 4 * KIB, 4 * KIB).unwrap();
    assert_eq!(heap.range(extent), spans[0]);
}

#[test]
fn growth_adds_only_what_the_free_tail_lacks() {
    let mut heap = empty_range(GIB);
    let (first, _) = take_or_grow(&mut heap, 10 * MIB);
    heap.free(first);
    assert_eq!(take_or_grow(&mut heap, 13 * MIB).1, 4 * MIB);
}

#[test]
fn growth_bridges_a_hole_between_free_extents() {
    let mut heap = empty_range(GIB);
    let [left, hole, right, _end] = [8, 2, 8, 2].map(|mib| take_or_grow(&mut heap, mib * MIB).0);
    heap.vacate(hole);
    heap.free(left);
    heap.free(right);
    let (extent, added) = take_or_grow(&mut heap, 18 * MIB);
    assert_eq!((heap.range(extent), added), (0..18 * MIB, 2 * MIB));
}

#[test]
fn a_failed_growth_leaves_no_trace() {
    let mut heap = empty_range(GIB);
    take_or_grow(&mut heap, MIB);
    let plan = heap.plan(Need { len: 8 * MIB, alignment: UNIT, at_least: 0 }, 2 * MIB, None).unwrap();
    let claim = heap.claim(plan);
    assert_eq!(heap.take(UNIT, UNIT), None, "the free tail belongs to the claim");
    heap.end_claim(claim, false);
    assert_eq!(heap.free_bytes(), MIB);
    assert_eq!(take_or_grow(&mut heap, GIB - MIB).1, GIB - 2 * MIB, "the gap is whole again");
}

#[test]
fn a_claim_can_give_up_its_neighbours_and_one_for_no_block_has_none() {
    let mut heap = empty_range(GIB);
    take_or_grow(&mut heap, MIB);
    let ahead = heap.claim(heap.plan(Need { len: 0, alignment: UNIT, at_least: 8 * MIB }, 2 * MIB, None).unwrap());
    assert_eq!(heap.free_bytes(), MIB);
    heap.end_claim(ahead, false);

    let mut claim = heap.claim(heap.plan(Need { len: 8 * MIB, alignment: UNIT, at_least: 0 }, 2 * MIB, None).unwrap());
    heap.free_neighbours(&mut claim);
    assert!(heap.take(UNIT, UNIT).is_some());
    heap.end_claim(claim, true);
    assert_eq!((heap.free_bytes(), heap.free_extent_count()), (9 * MIB - UNIT, 1));
}

#[test]
fn the_largest_extent_and_the_free_slots_stay_exact_in_a_crowded_bin() {
    let mut random = fastrand::Rng::with_seed(2);
    let (mut heap, mut lens) = (Heap::with_slots(300 * KIB), Vec::new());
    for round in 0..3000 {
        if round % 1000 < 400 {
            let len = MIB + random.usize(..100) * UNIT;
            let span = heap.add_span(round * GIB..round * GIB + len);
            heap.free(span);
            lens.push(len);
        } else if let Some(longest) = lens.pop() {
            heap.take(longest, UNIT).unwrap();
        }
        lens.sort_unstable();
        assert_eq!((heap.largest_free(), heap.free_slots()), (lens.last().copied().unwrap_or(0), 3 * lens.len()));
    }
}

#[test]
fn random_work_agrees_with_a_map_of_units() {
    const UNITS: usize = 2048;
    for seed in 0..10 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut heap = heap_of(std::slice::from_ref(&(0..UNITS * UNIT)));
        let (mut taken, mut live) = ([false; UNITS], Vec::new());
        for _ in 0..1500 {
            if random.usize(..5) < 2 && !live.is_empty() {
                let extent = live.swap_remove(random.usize(..live.len()));
                let range = heap.range(extent);
                taken[range.start / UNIT..range.end / UNIT].fill(false);
                heap.free(extent);
            } else {
                let (units, step) = (random.usize(1..100), 1 << random.usize(..6));
                let is_free = |at: usize| !taken[at..at + units].contains(&true);
                let Some(extent) = heap.take(units * UNIT, step * UNIT) else {
                    assert!(!(0..=UNITS - units).step_by(step).any(is_free), "seed {seed}: a fit was missed");
                    continue;
                };
                let at = heap.range(extent).start / UNIT;
                assert!(at.is_multiple_of(step) && is_free(at), "seed {seed}");
                taken[at..at + units].fill(true);
                live.push(extent);
            }
            let runs = || taken.split(|&taken| taken).map(<[bool]>::len).filter(|&len| len > 0);
            let expected = (runs().sum::<usize>() * UNIT, runs().max().unwrap_or(0) * UNIT, runs().count());
            assert_eq!((heap.free_bytes(), heap.largest_free(), heap.free_extent_count()), expected, "seed {seed}");
        }
    }
}

#[test]
fn a_churn_of_mixed_sizes_wastes_little() {
    let waste = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut heap = empty_range(64 * GIB);
        let (mut slots, mut held, mut asked, mut peak) = ([None; 256], 0, 0, 0);
        for _ in 0..20_000 {
            let slot = &mut slots[random.usize(..256)];
            if let Some(old) = slot.take() {
                asked -= heap.range(old).len();
                heap.free(old);
            }
            let len = class::block_len((12.0 + 14.0 * random.f64()).exp2() as usize);
            let (extent, added) = take_or_grow(&mut heap, len);
            (*slot, held, asked) = (Some(extent), held + added, asked + len);
            peak = asked.max(peak);
        }
        held as f64 / peak as f64
    };
    let mut ratios: Vec<_> = (0..20).map(waste).collect();
    ratios.sort_by(f64::total_cmp);
    assert!(ratios[10] <= 1.25 && ratios[19] <= 1.40, "{ratios:?}");
}
