//! The steps that use memory on streams and in graphs, and that release it.

use crate::gpu::{self, LANES, cu};
use crate::memory::Stretch;
use crate::model::{Graph, Kind, Model, Thing, Waits};
use pinned::ffi::*;

/// A handle that the simulated driver refuses.
const NO_STREAM: usize = 0xBAD;

impl Model<'_> {
    pub fn pick_lane(&mut self) -> (usize, pinned_stream_t) {
        let lane = self.dice.below(LANES);
        self.note((lane, self.lanes[lane].held_up, self.lanes[lane].capture));
        (lane, self.lanes[lane].stream as _)
    }

    pub unsafe fn hold_up_or_finish(&mut self) {
        let (lane, stream) = self.pick_lane();
        if self.lanes[lane].held_up {
            self.finish(lane);
        } else if self.lanes[lane].capture.is_none() {
            gpu::shut(lane, stream as usize);
            self.lanes[lane].held_up = true;
        }
    }

    pub unsafe fn finish(&mut self, place: usize) {
        if gpu::is_shut(place) {
            self.things.iter().filter(|thing| thing.lanes >> place & 1 == 1).for_each(|thing| thing.check());
        }
        let lane = &mut self.lanes[place];
        gpu::open(place);
        gpu::synchronize(lane.stream);
        (lane.held_up, lane.may_use_a_block) = (false, false);
        lane.expected.drain(..).for_each(|copy| assert!(copy.is_intact(), "the GPU got wrong bytes at {copy:x?}"));
        self.things.iter_mut().for_each(|thing| thing.lanes &= !(1 << place));
        self.forget_the_finished();
    }

    /// A lane that is not held up is finished at once, so the model always knows how far the GPU is.
    pub unsafe fn settle(&mut self, lane: usize) {
        if !self.lanes[lane].held_up && self.lanes[lane].capture.is_none() {
            self.finish(lane);
        }
    }

    pub fn add_use(&mut self, range: Stretch, lane: usize) {
        for thing in self.things.iter_mut().filter(|thing| thing.out && thing.bytes.overlaps(range)) {
            match self.lanes[lane].capture {
                // With the driver failing, the library may not even learn of the capture.
                Some(_) if self.lost_for_good => {}
                Some(graph) => thing.graphs |= 1 << graph,
                None => thing.lanes |= 1 << lane,
            }
        }
    }

    pub unsafe fn record_use(&mut self) {
        let Some(thing) = self.pick_thing(|it| it.out) else { return };
        let ((lane, stream), last) = (self.pick_lane(), thing.bytes.end() - 1);
        self.succeed(Waits::Never, || match thing.kind {
            Kind::DeviceBuffer => pinned_device_record_use(last as _, stream),
            _ => pinned_record_use(last as _, stream),
        });
        self.add_use(thing.bytes, lane);
        self.settle(lane);
    }

    pub unsafe fn release(&mut self) {
        let ((lane, _), way) = (self.pick_lane(), self.dice.below(32));
        for _ in 0..self.dice.pick(&[1, 1, 1, 1, 2, 3, 8, 70]) {
            match self.pick_thing(|it| it.out) {
                Some(thing) if thing.kind == Kind::Registration => self.unregister(thing),
                Some(thing) => self.give_up(thing, lane, way),
                None => return,
            }
        }
    }

    /// Among the blocks there may be NULLs, and a pointer that is no block. The blocks are consumed all the same.
    pub unsafe fn release_many(&mut self) {
        let ((lane, stream), mut things) = (self.pick_lane(), Vec::new());
        for _ in 0..self.dice.pick(&[1, 2, 3, 16, 70]) {
            let Some(thing) = self.pick_thing(|it| it.out && matches!(it.kind, Kind::Block(_))) else { break };
            thing.check();
            self.now(thing).out = false;
            things.push(thing);
        }
        let mut pointers: Vec<_> = things.iter().map(|thing| thing.bytes.address).collect();
        let stranger = self.dice.pick(&[0, 0, 1, usize::MAX]);
        pointers.insert(self.dice.below(pointers.len() + 1), stranger);
        let status =
            self.call(Waits::Never, || pinned_free_many_after(pointers.as_ptr().cast(), pointers.len(), stream));
        assert!(self.shaken || status == if stranger == 0 { PINNED_OK } else { PINNED_ERR_UNKNOWN_POINTER });
        for thing in things {
            self.now(thing).out = true;
            self.add_use(thing.bytes, lane);
            self.now(thing).out = false;
        }
        self.settle(lane);
        self.forget_the_finished();
    }

    pub unsafe fn give_up(&mut self, thing: Thing, lane: usize, way: usize) {
        thing.check();
        let (block, mut stream) = (thing.bytes.address as _, self.lanes[lane].stream as _);
        let pool = if let Kind::Block(Some(place)) = thing.kind { self.pools[place].handle } else { 0 as _ };
        let (on_stream, by_pool) = (way >= 12, way % 2 == 1 && !pool.is_null());
        if way == 31 {
            (stream, self.shaken) = (NO_STREAM as _, true);
        }
        // The block may be gone before the call returns, so the model lets go first.
        self.now(thing).out = false;
        let synchronous = way == 2 && thing.kind != Kind::DeviceBuffer;
        let may_wait = synchronous || (!on_stream && thing.kind == Kind::Block(None));
        let done = self.succeed(if may_wait { Waits::Maybe } else { Waits::Never }, || {
            match (thing.kind, on_stream, by_pool) {
                _ if synchronous => pinned_free_sync(block),
                (Kind::DeviceBuffer, false, _) => pinned_device_free(block),
                (Kind::DeviceBuffer, true, _) => pinned_device_free_after(block, stream),
                (_, false, false) => pinned_free(block),
                (_, false, true) => pinned_pool_release(pool, block),
                (_, true, false) => pinned_free_after(block, stream),
                (_, true, true) => pinned_pool_release_after(pool, block, stream),
            }
        });
        assert!(!(synchronous && done) || self.lanes.iter().all(|lane| !lane.held_up), "it did not wait for all work");
        if on_stream && way != 31 {
            self.now(thing).out = true;
            self.add_use(thing.bytes, lane);
            self.now(thing).out = false;
            self.settle(lane);
        }
        self.forget_the_finished();
    }

    unsafe fn unregister(&mut self, thing: Thing) {
        // Under a graph the call takes a quarter of a second to give up.
        if (thing.graphs != 0 || self.lost_for_good) && !self.dice.one_in(256) {
            return;
        }
        match self.call(Waits::Maybe, || pinned_unregister(thing.bytes.address as _)) {
            PINNED_OK => {
                assert!(!self.now(thing).is_used(), "a range was unpinned under a use");
                self.now(thing).out = false;
                self.forget_the_finished();
            }
            _ => assert!(self.shaken || !self.graphs.is_empty()),
        }
    }

    /// The capture is in global mode, where most calls that the library makes would ruin it if they were unguarded.
    pub unsafe fn capture(&mut self) {
        let (lane, stream) = self.pick_lane();
        if self.lanes[lane].capture.is_some() {
            self.end_capture(lane);
        } else if self.graphs.len() < u64::BITS as usize {
            self.finish(lane);
            cu!(cuStreamBeginCapture_v2, stream, 0);
            self.lanes[lane].capture = Some(self.graphs.len());
            self.graphs.push(Graph::default());
        }
    }

    pub unsafe fn end_capture(&mut self, lane: usize) {
        let Some(place) = self.lanes[lane].capture.take() else { return };
        let (mut graph, mut executable) = (0usize, 0usize);
        if gpu::invoke("cuStreamEndCapture", &[self.lanes[lane].stream, &raw mut graph as usize]) as i32 == 0 {
            cu!(cuGraphInstantiateWithFlags, &raw mut executable, graph, 0);
            cu!(cuGraphDestroy, graph);
            self.graphs[place].executable = Some(executable);
        } else {
            assert!(self.shaken, "a capture was ruined");
        }
        if executable == 0 || self.lost_for_good {
            self.destroy_graph(place);
        }
    }

    pub unsafe fn replay_or_destroy(&mut self) {
        let ((lane, stream), place) = (self.pick_lane(), self.dice.below(self.graphs.len().max(1)));
        let Some(executable) = self.graphs.get(place).and_then(|graph| graph.executable) else { return };
        if self.dice.one_in(2) {
            return self.destroy_graph(place);
        }
        // The copies of two replays would race, and the kernel belongs to the first GPU.
        if self.lanes[lane].capture.is_none() && lane == 0 {
            cu!(cuGraphLaunch, executable, stream);
            self.lanes[lane].expected.extend(&self.graphs[place].expected);
            self.things.iter_mut().for_each(|thing| thing.lanes |= (thing.graphs >> place & 1) << lane);
            self.settle(lane);
        }
    }

    pub unsafe fn destroy_graph(&mut self, place: usize) {
        if let Some(executable) = self.graphs[place].executable.take() {
            cu!(cuGraphExecDestroy, executable);
        }
        self.things.iter_mut().for_each(|thing| thing.graphs &= !(1 << place));
        self.forget_the_finished();
    }
}
