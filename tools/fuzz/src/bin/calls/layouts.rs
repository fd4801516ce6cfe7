//! The step of a layout. It is destroyed within the step, and its queued and captured copies outlive it.

use crate::arguments::{Arguments, init};
use crate::gpu::LANES;
use crate::memory::Stretch;
use crate::model::{Kind, Model, Thing, Waits};
use pinned::ffi::*;

/// Planes with one piece for each block. The host's end is block-major, and the GPU's plane-major.
#[derive(Clone, Copy, Debug)]
struct Cache {
    host: Stretch,
    device: usize,
    planes: usize,
    blocks: usize,
    piece: usize,
}

impl Cache {
    fn plane(&self, index: usize) -> pinned_plane_t {
        pinned_plane_t {
            host: (self.host.address + index * self.piece) as _,
            host_stride: self.planes * self.piece,
            device: (self.device + index * self.blocks * self.piece) as _,
            device_stride: self.piece,
            size: self.piece,
        }
    }

    /// What a piece on the GPU holds after an upload from the host's block `from`.
    fn uploaded(&self, plane: usize, from: usize, to: usize) -> Stretch {
        let source = self.host.part((from * self.planes + plane) * self.piece, self.piece);
        Stretch { address: self.plane(plane).device as usize + to * self.piece, ..source }
    }
}

impl Model<'_> {
    pub unsafe fn copy_blocks(&mut self) {
        if self.copier.is_null() {
            self.replace_copier();
        }
        let is_on_host = |it: &Thing| it.out && it.kind != Kind::DeviceBuffer;
        if !self.things.iter().any(is_on_host) {
            self.allocate();
        }
        let Some(thing) = self.pick_thing(is_on_host) else { return };
        let (planes, blocks, offset) = (1 + self.dice.below(4), 1 + self.dice.below(8), self.dice.pick(&[0, 0, 1, 4]));
        let piece = self.dice.size().min(thing.bytes.size.saturating_sub(offset) / (planes * blocks));
        let host = thing.bytes.part(offset, planes * blocks * piece);
        let Some(device) = self.device_range(host).filter(|_| piece > 0) else { return };
        let cache = Cache { host, device: device.address, planes, blocks, piece };
        self.note(cache);

        let (all, copier): (Vec<_>, _) = ((0..planes).map(|index| cache.plane(index)).collect(), self.copier);
        let (mut config, mut layout) = (init::<pinned_layout_config_t>(), std::ptr::dangling_mut());
        (config.planes, config.plane_count) = (all.as_ptr(), planes);
        (config.host_blocks, config.device_blocks) = (blocks, blocks);
        config.struct_size = self.dice.struct_size::<pinned_layout_config_t>();
        let status = self.call(Waits::Maybe, || pinned_layout_create(copier, &config, &mut layout));
        assert_eq!(status == PINNED_OK, !layout.is_null());
        if status != PINNED_OK {
            return;
        }
        host.fill();
        if self.dice.one_in(8) {
            self.replace_copier();
        }
        let lane = self.upload_blocks(layout, cache, thing);
        if thing.kind == Kind::Registration {
            assert_ne!(self.call(Waits::Never, || pinned_unregister(thing.bytes.address as _)), PINNED_OK);
        } else if self.dice.one_in(4) {
            let way = self.dice.below(31);
            self.give_up(thing, lane, way);
        }
        self.succeed(if self.copier.is_null() { Waits::Maybe } else { Waits::Never }, || pinned_layout_destroy(layout));
        self.settle(lane);
    }

    /// Returns the lane of the upload.
    unsafe fn upload_blocks(&mut self, layout: *mut pinned_layout_t, cache: Cache, thing: Thing) -> usize {
        let (lane, stream) = self.pick_lane();
        let limit = cache.blocks as i64;
        let mut any_id = || {
            if self.dice.one_in(8) {
                self.dice.pick(&[-1, i64::MIN, limit, 1 << 32])
            } else {
                self.dice.below(cache.blocks) as i64
            }
        };
        let (from, to): (Vec<i64>, Vec<i64>) = ((0..limit).map(|_| any_id()).collect(), (0..limit).rev().collect());
        let mut blocks: pinned_blocks_t = init();
        (blocks.host_ids, blocks.device_ids, blocks.count) = (from.as_ptr().cast(), to.as_ptr().cast(), from.len());
        blocks.first_plane = self.dice.below(cache.planes);
        let room = Stretch { address: 0, size: 8 * (from.len() + 1), phase: 0 };
        let on_gpu = if self.dice.one_in(2) { self.device_range(room) } else { None };
        if let Some(room) = on_gpu {
            let ids = room.address.next_multiple_of(8) as *mut i64;
            ids.copy_from(from.as_ptr(), from.len());
            blocks.host_ids = ids.cast();
        }
        self.note((&from, on_gpu, blocks.first_plane));

        let status = self.call(Waits::ToUndo, || pinned_upload_blocks(layout, &blocks, stream));
        if on_gpu.is_none() && from.iter().any(|&id| id >= limit) {
            assert_ne!(status, PINNED_OK);
        } else if status != PINNED_OK {
            // Ids on the GPU need the kernel, which the last lane lacks, and pinned memory for the other ids.
            let lacks = matches!(status, PINNED_ERR_UNSUPPORTED | PINNED_ERR_OUT_OF_MEMORY) || lane == LANES - 1;
            assert!(self.shaken || (on_gpu.is_some() && lacks), "a sound copy gave status {status}");
        } else if on_gpu.is_some() || from.iter().any(|&id| id >= 0) {
            let pairs = from.iter().zip(&to).filter(|(from, _)| (0..limit).contains(from));
            let pieces = pairs.flat_map(|(&from, &to)| {
                (blocks.first_plane..cache.planes).map(move |plane| cache.uploaded(plane, from as usize, to as usize))
            });
            self.expect_copy(status, lane, pieces);
            self.add_use(thing.bytes, lane);
        }
        lane
    }
}
