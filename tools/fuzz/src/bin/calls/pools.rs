//! The steps that get memory, look at it and misuse it.

use crate::arguments::{Arguments, MIB, init};
use crate::memory::{PERIOD, Stretch};
use crate::model::{ARENA, Kind, Model, Pool, Waits};
use pinned::ffi::*;
use std::ffi::c_void;
use std::ptr::null_mut;

const MEMORY_FLAGS: [u32; 6] =
    [0, PINNED_WRITE_COMBINED, PINNED_ALLOW_PAGEABLE, PINNED_REQUIRE_CUDA, PINNED_SHAREABLE, PINNED_INHERIT];

impl Model<'_> {
    pub unsafe fn create_pool(&mut self) {
        let (dice, mut config) = (&mut self.dice, init::<pinned_pool_config_t>());
        if dice.one_in(3) {
            (config.block_size, config.initial_blocks, config.max_blocks) =
                (dice.size(), dice.below(4), dice.below(12));
        }
        config.max_bytes = dice.size_or_default().saturating_mul(dice.pick(&[1, 4, 64]));
        (config.initial_bytes, config.keep_bytes) = (dice.size_or_default(), dice.size_or_default());
        config.flags = dice.flags(&[&MEMORY_FLAGS[..], &[PINNED_NO_OVERSIZE, PINNED_TRANSPORT]].concat());
        (config.backing, config.huge_pages, config.numa_kind) = (dice.backing(), dice.kind(5), dice.kind(3));
        (config.gpu_kind, config.gpu) =
            if dice.one_in(8) { (dice.below(3) as u32, dice.below(3) as i32) } else { (0, 0) };
        (config.progress, config.progress_data) = dice.progress();
        config.name = dice.pick(&[c"".as_ptr(), c"<a \"b\"\\\n\xff".as_ptr(), std::ptr::null()]);
        config.struct_size = dice.struct_size::<pinned_pool_config_t>();
        self.note((config.block_size, config.max_blocks, config.max_bytes, config.keep_bytes, config.flags));
        let mut handle = std::ptr::dangling_mut();
        let status = self.call(Waits::Maybe, || pinned_pool_create(&config, &mut handle));
        assert_eq!(status == PINNED_OK, !handle.is_null());
        if status == PINNED_OK {
            self.pools.push(Pool { handle, config, closed: false, served: 0 });
        }
    }

    fn pick_pool(&mut self) -> Option<usize> {
        let live: Vec<_> = (0..self.pools.len()).filter(|&place| !self.pools[place].handle.is_null()).collect();
        (!live.is_empty()).then(|| self.dice.pick(&live))
    }

    pub unsafe fn tend_pool(&mut self) {
        let Some(place) = self.pick_pool() else { return };
        let (pool, size, way) = (self.pools[place].handle, self.dice.size_or_default(), self.dice.below(16));
        self.note((place, way, size));
        match way {
            0..6 => {
                let (before, mut released) = (self.stats(pool).held_bytes, 0);
                self.succeed(Waits::Maybe, || pinned_pool_trim(pool, size, &mut released));
                assert!(self.stats(pool).held_bytes + released as u64 <= before);
            }
            6..9 => {
                let status = self.call(Waits::ToUndo, || pinned_pool_reserve(pool, size));
                // It stops at the last whole granule, and slot, under `max_bytes`.
                let config = self.pools[place].config;
                let near_limit =
                    config.max_bytes > 0 && size.saturating_add(2 * (MIB + config.block_size)) > config.max_bytes;
                assert!(status != PINNED_OK || near_limit || self.stats(pool).held_bytes as usize >= size);
            }
            9..12 => _ = self.succeed(Waits::Maybe, || pinned_pool_invalidate(pool)),
            12 => _ = self.succeed(Waits::Never, || pinned_pool_reset_peaks(pool)),
            13 => self.pools[place].closed = self.succeed(Waits::Never, || pinned_pool_close(pool)),
            _ => {
                self.succeed(Waits::Maybe, || pinned_pool_destroy(pool));
                self.pools[place].handle = null_mut();
            }
        }
    }

    unsafe fn take_block(&mut self, block: *mut c_void, size: usize, alignment: usize, flags: u32, kind: Kind) {
        let bytes =
            Stretch { address: block as usize, size, phase: self.things.len() * 4099 + block as usize % PERIOD };
        assert!(bytes.address.is_multiple_of(alignment.max(if size < 4096 { 256 } else { 4096 })));
        assert!(flags & PINNED_ZERO == 0 || bytes.ends().iter().all(|end| end.is_zero()), "it is not zeroed");
        self.admit(bytes, kind);
    }

    pub unsafe fn acquire(&mut self) {
        let Some(place) = self.pick_pool() else { return self.create_pool() };
        let Pool { handle, config, closed, .. } = self.pools[place];
        let (dice, mut options) = (&mut self.dice, init::<pinned_acquire_options_t>());
        let size = if config.block_size > 0 && !dice.one_in(4) { config.block_size } else { dice.size() };
        let plain = !dice.one_in(3);
        if !plain {
            (options.alignment, options.flags) = (dice.alignment(), dice.flags(&[PINNED_ZERO]));
            (options.timeout_us, options.reserved) = (dice.pick(&[0, 1, 300]), dice.one_in(64).into());
            options.struct_size = dice.struct_size::<pinned_acquire_options_t>();
        }
        self.note((place, size, options.alignment, options.timeout_us));
        for _ in 0..self.dice.pick(&[1, 1, 1, 1, 2, 3, 8, 70]) {
            let mut block = std::ptr::dangling_mut();
            let status = self.call(Waits::ToUndo, || match plain {
                true => pinned_pool_acquire(handle, size, &mut block),
                false => pinned_pool_acquire_with(handle, size, &options, &mut block),
            });
            assert_eq!(status == PINNED_OK && size > 0, !block.is_null());
            assert!(status != PINNED_ERR_EXHAUSTED || config.max_bytes > 0 || config.max_blocks > 0);
            if block.is_null() {
                return;
            }
            assert!(!closed);
            self.pools[place].served += 1;
            let kind = Kind::Block(Some(place));
            self.take_block(block, size, options.alignment, options.flags, kind);
            let slots = self.things.iter().filter(|it| it.kind == kind && it.bytes.size <= config.block_size).count();
            assert!(config.max_blocks == 0 || slots <= config.max_blocks);
        }
    }

    pub unsafe fn allocate(&mut self) {
        let (dice, mut options) = (&mut self.dice, init::<pinned_alloc_options_t>());
        let (size, plain) = (dice.size(), !dice.one_in(2));
        options.flags = dice.flags(&[&MEMORY_FLAGS[..], &[PINNED_ZERO, PINNED_CURRENT_CONTEXT]].concat());
        if !plain {
            (options.alignment, options.block_size) = (dice.alignment(), dice.size_or_default());
            (options.backing, options.huge_pages, options.numa_kind) = (dice.backing(), dice.kind(5), dice.kind(3));
            (options.progress, options.progress_data) = dice.progress();
            options.struct_size = dice.struct_size::<pinned_alloc_options_t>();
        }
        self.note((size, options.flags, options.backing, options.alignment, options.block_size));
        let mut block = std::ptr::dangling_mut();
        // It may wait to free idle regions only where it would otherwise run out of memory.
        let waits = if self.has_room_for(size) { Waits::ToUndo } else { Waits::Maybe };
        let status = match plain {
            true => self.call(waits, || pinned_alloc(size, options.flags, &mut block)),
            false => self.call(Waits::Maybe, || pinned_alloc_with(size, &options, &mut block)),
        };
        assert_eq!(status == PINNED_OK && size > 0, !block.is_null());
        if !block.is_null() {
            self.take_block(block, size, options.alignment, options.flags, Kind::Block(None));
        }
    }

    /// Whether a new region for `size` bytes is sure to fit under the process's limit, however it is rounded.
    unsafe fn has_room_for(&self, size: usize) -> bool {
        let stats = self.stats(null_mut());
        let room = stats.limit_bytes.saturating_sub(stats.held_bytes + stats.registered_bytes);
        size.saturating_add(4 * MIB) as u64 <= room
    }

    pub fn part_of_arena(&mut self) -> Stretch {
        let offset = self.dice.size_or_default() % ARENA;
        self.arena.part(offset, self.dice.size().min(ARENA - offset))
    }

    pub unsafe fn register(&mut self) {
        let (bytes, mut options) = (self.part_of_arena(), init::<pinned_register_options_t>());
        options.flags =
            self.dice.flags(&[PINNED_READ_ONLY, PINNED_ALLOW_PAGEABLE, PINNED_REQUIRE_CUDA, PINNED_CURRENT_CONTEXT]);
        options.block_size = self.dice.size_or_default();
        (options.progress, options.progress_data) = self.dice.progress();
        self.note((bytes, options.flags));
        let status = self.call(Waits::Maybe, || pinned_register_with(bytes.address as _, bytes.size, &options));
        let taken = self.things.iter().any(|thing| thing.bytes.overlaps(bytes));
        assert!(taken || self.shaken || !matches!(status, PINNED_ERR_ALREADY_PINNED | PINNED_ERR_OVERLAP));
        if status == PINNED_OK && bytes.size > 0 {
            self.admit(bytes, Kind::Registration);
        }
    }

    pub unsafe fn device_buffer(&mut self) {
        let (size, keep) = (self.dice.size(), self.dice.size_or_default());
        match self.dice.below(8) {
            6 => _ = self.call(Waits::Never, || pinned_device_set_limits(0, size, keep)),
            7 => _ = self.succeed(Waits::Maybe, || pinned_device_trim(0, keep, null_mut())),
            _ => {
                let mut buffer: pinned_device_buffer_t = init();
                if self.call(Waits::Maybe, || pinned_device_alloc(0, size, &mut buffer)) == PINNED_OK && size > 0 {
                    self.admit(
                        Stretch { address: buffer.ptr as usize, size, phase: keep % PERIOD },
                        Kind::DeviceBuffer,
                    );
                }
            }
        }
    }

    pub unsafe fn inspect(&mut self) {
        let Some(thing) = self.pick_thing(|it| it.out && it.kind != Kind::DeviceBuffer) else { return };
        let (Stretch { address, size, .. }, mut info) = (thing.bytes, init::<pinned_info_t>());
        let inside = address + self.dice.size() % size;
        if !self.succeed(Waits::Never, || pinned_query(inside as _, &mut info)) {
            return;
        }
        assert!(info.base as usize == address && info.size >= size);
        assert!((info.region_base as usize..info.region_base as usize + info.region_size).contains(&inside));
        let (mut ends, mut count, mut descriptor) = ([0; 64], 0, std::mem::zeroed());
        assert_eq!(pinned_chunks(address as _, ends.as_mut_ptr(), ends.len(), &mut count), PINNED_OK);
        assert!(ends[..count].is_sorted() && ends[count - 1] == info.size);
        assert_eq!(pinned_describe(inside as _, &mut descriptor), PINNED_OK);
        assert_eq!((descriptor.address, descriptor.length), (address, info.size));
        assert_ne!(pinned_memset(address as _, 0, info.size + 1), PINNED_OK);

        let timeout = self.dice.pick(&[0, 200]);
        let status = self.call(Waits::Never, || pinned_wait(inside as _, timeout));
        let used = self.now(thing).is_used();
        assert!(status != PINNED_OK || !used, "a wait ended before the use");
        assert!(status == PINNED_OK || used || self.shaken || !self.graphs.is_empty());
    }

    /// Maps a shareable block a second time, as another process would.
    pub unsafe fn share(&mut self) {
        let Some(thing) = self.pick_thing(|it| it.out && it.kind != Kind::DeviceBuffer) else { return };
        let (mut export, mut mapped) = (init::<pinned_export_t>(), null_mut());
        if pinned_export(thing.bytes.address as _, &mut export) != PINNED_OK {
            return;
        }
        let status = self.call(Waits::Maybe, || pinned_import(export.fd, std::ptr::null(), &mut mapped, null_mut()));
        libc::close(export.fd);
        if status == PINNED_OK {
            let seen = Stretch { address: mapped as usize + export.offset, ..thing.bytes };
            assert!(seen.ends().iter().all(|end| end.is_intact()));
            assert!(self.succeed(Waits::Maybe, || pinned_unregister(mapped)));
        }
    }

    /// Each mistake has its own status, and changes nothing.
    pub unsafe fn misuse(&mut self) {
        let Some(thing) = self.pick_thing(|it| matches!(it.kind, Kind::Block(_))) else { return };
        let (block, stream) = (thing.bytes.address, self.lanes[0].stream);
        let other = self.pick_pool().filter(|&place| thing.kind != Kind::Block(Some(place)));
        let (pointer, pool, wanted) = match (thing.out, self.dice.below(3), other) {
            (false, ..) => (block, None, PINNED_ERR_DOUBLE_FREE),
            (_, 0, Some(place)) => (block, Some(self.pools[place].handle), PINNED_ERR_WRONG_POOL),
            (_, 1, _) if thing.bytes.size > 1 => (thing.bytes.end() - 1, None, PINNED_ERR_INNER_POINTER),
            _ => (self.dice.pick(&[1, self.device.start, usize::MAX]), None, PINNED_ERR_UNKNOWN_POINTER),
        };
        let on_stream = self.dice.one_in(2);
        let status = self.call(Waits::Never, || match (pool, on_stream) {
            (None, false) => pinned_free(pointer as _),
            (None, true) => pinned_free_after(pointer as _, stream as _),
            (Some(pool), false) => pinned_pool_release(pool, pointer as _),
            (Some(pool), true) => pinned_pool_release_after(pool, pointer as _, stream as _),
        });
        assert_eq!(status, wanted);
    }
}
