//! What the library has handed out, what the GPU still uses, and the checks of both.

use crate::arguments::{Arguments, MIB, init};
use crate::gpu::{self, Fault, LANES, cu};
use crate::memory::{self, Stretch};
use pinned::ffi::*;
use pinned_fuzz::Dice;
use std::ffi::CStr;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

/// The size of the caller's own memory, and of the GPU's.
pub const ARENA: usize = 8 * MIB;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// With its place in `pools`, unless it is from `pinned_alloc`.
    Block(Option<usize>),
    Registration,
    DeviceBuffer,
}

/// Memory that is out, or that is released and still has a use.
#[derive(Clone, Copy, Debug)]
pub struct Thing {
    pub bytes: Stretch,
    pub kind: Kind,
    pub out: bool,
    /// A bit for each lane that is held up in front of a use.
    pub lanes: u64,
    /// A bit for each graph that uses it.
    pub graphs: u64,
}

#[derive(Default)]
pub struct Lane {
    pub stream: usize,
    pub held_up: bool,
    /// Whether it is held up in front of a copy from a pageable block, which the library may count as a use.
    pub may_use_a_block: bool,
    /// Its place in `graphs`.
    pub capture: Option<usize>,
    /// What has to be on the GPU once the stream is through.
    pub expected: Vec<Stretch>,
}

#[derive(Default)]
pub struct Graph {
    pub executable: Option<usize>,
    pub expected: Vec<Stretch>,
}

pub struct Pool {
    /// NULL once it is destroyed.
    pub handle: *mut pinned_pool_t,
    pub config: pinned_pool_config_t,
    pub closed: bool,
    pub served: u64,
}

/// Whether the header lets a call wait for the GPU.
#[derive(Clone, Copy, PartialEq)]
pub enum Waits {
    Never,
    ToUndo,
    Maybe,
}

pub struct Model<'a> {
    pub dice: Dice<'a>,
    /// The value of `PINNED_LIMIT`.
    limit: usize,
    pub things: Vec<Thing>,
    pub pools: Vec<Pool>,
    pub lanes: [Lane; LANES],
    pub graphs: Vec<Graph>,
    pub copier: *mut pinned_copier_t,
    pub arena: Stretch,
    /// What is left of the GPU's memory. Each copy gets a part of its own.
    pub device: std::ops::Range<usize>,
    /// For the next call.
    fault: Option<Fault>,
    elsewhere: bool,
    /// Whether the driver failed in the latest call, and in any.
    pub struck: bool,
    pub shaken: bool,
    /// The driver failed during a capture, so a block may be in quarantine for good.
    pub lost_for_good: bool,
    trace: bool,
}

type Step<'a> = (&'static str, unsafe fn(&mut Model<'a>));

/// Each is listed as often as its weight says.
fn steps<'a>() -> Vec<Step<'a>> {
    macro_rules! weighted {
        ($($weight:literal $name:ident),*) => { [$(vec![(stringify!($name), Model::$name as _); $weight]),*].concat() };
    }
    weighted![
        6 compare, 12 acquire, 5 allocate, 14 release, 6 record_use, 6 hold_up_or_finish, 3 create_pool, 4 tend_pool,
        2 tend_process, 3 capture, 3 replay_or_destroy, 3 register, 2 inspect, 2 misuse, 8 copy, 1 replace_copier,
        2 device_buffer, 1 share, 1 dump, 5 arm_fault, 4 move_elsewhere,
        3 copy_blocks, 3 release_many
    ]
}

pub unsafe fn run(mut dice: Dice) {
    // Touching memory takes most of the time, so few inputs get enough for a dedicated region.
    let limit = if dice.one_in(128) { 320 * MIB } else { 24 * MIB };
    for (variable, value) in [
        ("PINNED_LIMIT", limit),
        ("PINNED_CHECK", dice.one_in(4).into()),
        ("SIM_HOST_PAGE_TABLES", dice.one_in(8).into()),
        ("SIM_DEVICES", 2),
    ] {
        std::env::set_var(variable, value.to_string());
    }
    gpu::load(dice.pick(&["modern", "modern", "old"]));
    let (mut model, steps) = (Model::new(dice, limit), steps());
    while !model.dice.0.is_empty() {
        let (name, step) = model.dice.pick(&steps);
        model.note(name);
        step(&mut model);
    }
    model.note("end");
    model.end();
}

impl Thing {
    pub fn is_used(&self) -> bool {
        self.lanes | self.graphs != 0
    }

    pub unsafe fn check(&self) {
        assert!(self.bytes.ends().iter().all(|end| end.is_intact()), "{self:x?} was overwritten");
    }
}

impl<'a> Model<'a> {
    unsafe fn new(dice: Dice<'a>, limit: usize) -> Self {
        let (mut lanes, mut device) = (<[Lane; LANES]>::default(), 0usize);
        // The last lane is on another GPU.
        for (place, lane) in lanes.iter_mut().enumerate().rev() {
            gpu::use_device((place == LANES - 1).into());
            cu!(cuStreamCreate, &raw mut lane.stream, 1);
        }
        cu!(cuMemAlloc_v2, &raw mut device, ARENA);
        // A fault while the library loads the driver would leave it without one.
        assert_eq!(pinned_device_stats(0, &mut init()), PINNED_OK);
        Self {
            dice,
            limit,
            things: Vec::new(),
            pools: Vec::new(),
            lanes,
            graphs: Vec::new(),
            copier: std::ptr::null_mut(),
            arena: Stretch { address: memory::map(ARENA, libc::MAP_PRIVATE), size: ARENA, phase: 0 },
            device: device..device + ARENA,
            fault: None,
            elsewhere: false,
            struck: false,
            shaken: false,
            lost_for_good: false,
            trace: std::env::var_os("TRACE").is_some(),
        }
    }

    pub fn note(&self, what: impl std::fmt::Debug) {
        if self.trace {
            eprintln!("{what:x?}");
        }
    }

    /// Makes a call, with the fault and on the thread that earlier steps chose.
    pub unsafe fn call(&mut self, waits: Waits, work: impl FnOnce() -> pinned_status_t) -> pinned_status_t {
        struct Anywhere<T>(T);
        // SAFETY: this thread waits while the other has the closure.
        unsafe impl<T> Send for Anywhere<T> {}

        // On such a GPU, or with no memory of any kind, a wait for all work may ruin open captures.
        let fault = self.fault.take();
        let starved = fault.is_some_and(|fault| fault.count > 2 && matches!(fault.code, 2 | 801));
        if waits == Waits::Maybe && (starved || std::env::var("SIM_HOST_PAGE_TABLES").unwrap() == "1") {
            (0..LANES).for_each(|lane| self.end_capture(lane));
        }
        let work = Anywhere(|| {
            let (status, struck) = match fault {
                Some(fault) => fault.during(work),
                None => (work(), false),
            };
            (status, struck, CStr::from_ptr(pinned_last_error()).to_str().unwrap().to_owned())
        });
        let here = || { work }.0();
        let elsewhere = std::mem::take(&mut self.elsewhere);
        let run = || match elsewhere {
            true => std::thread::scope(|scope| scope.spawn(|| (gpu::use_device(0), here()).1).join().unwrap()),
            false => here(),
        };
        let may_wait = waits == Waits::Maybe || (waits == Waits::ToUndo && fault.is_some());
        let (status, struck, message) = if may_wait { gpu::without_deadlock(run) } else { run() };

        self.note((CStr::from_ptr(pinned_status_name(status)), struck, (status != PINNED_OK).then_some(&message)));
        assert!((PINNED_OK..PINNED_ERR_INTERNAL).contains(&status), "status {status}: {message}");
        assert!(status == PINNED_OK || !message.is_empty());
        self.struck = struck;
        self.shaken |= struck;
        self.lost_for_good |= struck && self.lanes.iter().any(|lane| lane.capture.is_some());
        for lane in 0..LANES {
            if self.lanes[lane].held_up && !gpu::is_shut(lane) {
                self.finish(lane);
            }
        }
        status
    }

    /// For a call that only the driver can fail.
    pub unsafe fn succeed(&mut self, waits: Waits, work: impl FnOnce() -> pinned_status_t) -> bool {
        let status = self.call(waits, work);
        assert!(status == PINNED_OK || self.shaken, "status {status}");
        status == PINNED_OK
    }

    fn arm_fault(&mut self) {
        let prefixes = [c"cu", c"cuMem", c"cuMemHost", c"cuMemUnmap", c"cuMemcpy", c"cuEvent", c"cuStream", c"cuCtx"];
        self.fault = Some(Fault {
            prefix: self.dice.pick(&prefixes),
            skip: self.dice.pick(&[0, 0, 0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16]),
            count: self.dice.pick(&[1, 2, usize::MAX]),
            // Out of memory, invalid value, not supported, unknown, and one from the future.
            code: self.dice.pick(&[2, 1, 801, 999, 12345]),
        });
        self.note(self.fault);
    }

    fn move_elsewhere(&mut self) {
        self.elsewhere = true;
    }

    /// Takes memory that the library has just handed out.
    pub unsafe fn admit(&mut self, bytes: Stretch, kind: Kind) {
        self.note((kind, bytes));
        if let Some(other) = self.things.iter().find(|thing| thing.bytes.overlaps(bytes)) {
            panic!("{bytes:x?} was handed out over {other:x?}");
        }
        bytes.ends().iter().for_each(|end| end.fill());
        self.things.push(Thing { bytes, kind, out: true, lanes: 0, graphs: 0 });
    }

    pub fn forget_the_finished(&mut self) {
        self.things.retain(|thing| thing.out || thing.is_used());
    }

    pub fn pick_thing(&mut self, wanted: impl Fn(&Thing) -> bool) -> Option<Thing> {
        let choices: Vec<_> = self.things.iter().copied().filter(wanted).collect();
        let thing = (!choices.is_empty()).then(|| self.dice.pick(&choices));
        self.note(thing);
        thing
    }

    pub fn now(&mut self, thing: Thing) -> &mut Thing {
        self.things.iter_mut().find(|it| it.bytes.address == thing.bytes.address).unwrap()
    }

    /// Those of the process, for NULL.
    pub unsafe fn stats(&self, pool: *mut pinned_pool_t) -> pinned_stats_t {
        let mut it: pinned_stats_t = init();
        assert_eq!(if pool.is_null() { pinned_stats(&mut it) } else { pinned_pool_stats(pool, &mut it) }, PINNED_OK);
        assert_eq!(it.held_bytes, it.in_use_bytes + it.cached_bytes + it.pending_bytes + it.quarantined_bytes);
        assert!(it.requested_bytes <= it.in_use_bytes && it.in_use_bytes <= it.peak_in_use_bytes);
        assert!(it.largest_free_bytes <= it.cached_bytes && it.graph_bytes <= it.pending_bytes);
        assert!(it.held_bytes <= it.peak_held_bytes && it.peak_held_bytes <= self.limit as u64);
        assert!(self.shaken || it.quarantined_bytes == 0);
        it
    }

    fn sum(&self, wanted: impl Fn(&Thing) -> bool, of: impl Fn(&Thing) -> usize) -> u64 {
        self.things.iter().filter(|thing| wanted(thing)).map(of).sum::<usize>() as u64
    }

    unsafe fn compare_blocks(&self, stats: &pinned_stats_t, among: impl Fn(Kind) -> bool) {
        let (out, released) = (|it: &Thing| among(it.kind) && it.out, |it: &Thing| among(it.kind) && !it.out);
        assert_eq!(stats.in_use_blocks, self.sum(out, |_| 1));
        assert_eq!(stats.requested_bytes, self.sum(out, |it| it.bytes.size));
        let waiting = self.sum(released, |it| it.bytes.size);
        assert!(stats.pending_bytes + stats.quarantined_bytes >= waiting);
        let may_be_pending = waiting > 0 || self.shaken || self.lanes.iter().any(|lane| lane.may_use_a_block);
        assert!(may_be_pending || stats.pending_bytes == stats.graph_bytes, "a block has not come back");
    }

    unsafe fn compare(&mut self) {
        self.things.iter().for_each(|thing| thing.check());
        for (place, pool) in self.pools.iter().enumerate().filter(|(_, pool)| !pool.handle.is_null()) {
            let stats = self.stats(pool.handle);
            self.compare_blocks(&stats, |kind| kind == Kind::Block(Some(place)));
            assert_eq!(stats.hits + stats.misses, pool.served);
            assert!(pool.config.max_bytes == 0 || stats.peak_held_bytes <= pool.config.max_bytes as u64);
        }
        let mut stats = self.stats(std::ptr::null_mut());
        assert_eq!(stats.registered_bytes, self.sum(|it| it.kind == Kind::Registration, |it| it.bytes.size));
        let admitted = stats.held_bytes + stats.registered_bytes - stats.pageable_bytes;
        // A small host-alloc region has a page of padding, for its alignment, that is not counted.
        let pinned = gpu::count(c"pinned_bytes").saturating_sub(4096 * gpu::count(c"pins"));
        assert!(pinned <= admitted, "{pinned} bytes are pinned, and {admitted} are counted");
        // A copier's staging counts as in use, and so can a table that a graph or a quarantine keeps.
        if self.copier.is_null() && !self.shaken && self.graphs.is_empty() {
            self.compare_blocks(&stats, |kind| matches!(kind, Kind::Block(_)));
        }
        assert_eq!(pinned_device_stats(0, &mut stats), PINNED_OK);
        self.compare_blocks(&stats, |kind| kind == Kind::DeviceBuffer);
    }

    /// `pinnedctl` refuses a dump whose blocks, regions and statistics disagree.
    unsafe fn dump(&mut self) {
        let file = pinned_fuzz::scratch_file();
        if self.succeed(Waits::Never, || pinned_dump_fd(file.as_raw_fd())) {
            pinned_fuzz::report(file).expect("the dump is sound");
        }
    }

    unsafe fn tend_process(&mut self) {
        let (size, limit) = (self.dice.size_or_default(), self.limit);
        match self.dice.below(4) {
            0 => self.succeed(Waits::Never, || pinned_set_limit(size.min(limit))),
            1 => self.succeed(Waits::Maybe, || pinned_invalidate()),
            _ => self.succeed(Waits::Maybe, || pinned_trim(size, std::ptr::null_mut())),
        };
    }

    /// Gives everything back, after which nothing may be held.
    unsafe fn end(&mut self) {
        (self.fault, self.elsewhere) = (None, false);
        self.compare();
        for lane in 0..LANES {
            self.end_capture(lane);
            self.finish(lane);
        }
        (0..self.graphs.len()).for_each(|graph| self.destroy_graph(graph));
        assert_eq!(pinned_copier_destroy(self.copier), PINNED_OK);
        self.pools.iter().for_each(|pool| assert_eq!(pinned_pool_destroy(pool.handle), PINNED_OK));
        assert_eq!(pinned_invalidate(), PINNED_OK);
        for Thing { bytes, kind, .. } in &self.things {
            let status = match kind {
                Kind::Block(_) => pinned_free(bytes.address as _),
                Kind::Registration => pinned_unregister(bytes.address as _),
                Kind::DeviceBuffer => pinned_device_free(bytes.address as _),
            };
            assert!(status == PINNED_OK || self.lost_for_good, "{:?}", CStr::from_ptr(pinned_last_error()));
        }
        if self.lost_for_good {
            return;
        }
        // The driver tells from another thread that a graph is gone.
        let deadline = Instant::now() + Duration::from_secs(5);
        loop {
            assert_eq!(pinned_trim(0, std::ptr::null_mut()), PINNED_OK);
            let stats = self.stats(std::ptr::null_mut());
            if stats.held_bytes + stats.registered_bytes == 0 {
                return assert_eq!(gpu::count(c"pinned_bytes"), 0);
            }
            assert!(Instant::now() < deadline, "{} bytes are held in the end", stats.held_bytes);
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}
