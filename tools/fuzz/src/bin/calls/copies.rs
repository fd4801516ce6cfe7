//! The steps of a copier.

use crate::arguments::{Arguments, MIB, init};
use crate::gpu::LANES;
use crate::memory::Stretch;
use crate::model::{Kind, Model, Waits};
use pinned::ffi::*;
use std::io::Write;
use std::os::fd::AsRawFd;

impl Model<'_> {
    pub unsafe fn replace_copier(&mut self) {
        let (old, mut new) = (std::mem::take(&mut self.copier), std::ptr::null_mut());
        if !old.is_null() {
            self.succeed(Waits::Maybe, || pinned_copier_destroy(old));
            return;
        }
        let mut config: pinned_copier_config_t = init();
        config.staging_bytes = self.dice.pick(&[MIB, 2 * MIB, 3 * MIB + 1, 4 * MIB, 1, usize::MAX]);
        config.flags = self.dice.flags(&[PINNED_NO_KERNEL, PINNED_CACHED_STORES, PINNED_STREAMING_STORES]);
        config.threads = self.dice.pick(&[1, 2]);
        let status = self.call(Waits::Maybe, || pinned_copier_create(&config, &mut new));
        assert_eq!(status == PINNED_OK, !new.is_null());
        self.copier = new;
    }

    /// Part of a block, or of the caller's memory with whatever registrations lie in it.
    pub fn host_range(&mut self) -> Stretch {
        let block =
            if self.dice.one_in(3) { None } else { self.pick_thing(|it| it.out && it.kind != Kind::DeviceBuffer) };
        let Some(bytes) = block.map(|thing| thing.bytes) else { return self.part_of_arena() };
        let offset = self.dice.size_or_default() % bytes.size;
        bytes.part(offset, self.dice.size().min(bytes.size - offset))
    }

    /// The part of the GPU's memory that is to mirror `host`.
    pub fn device_range(&mut self, host: Stretch) -> Option<Stretch> {
        let address = self.device.start;
        (host.size < self.device.len()).then(|| self.device.start += host.size)?;
        Some(Stretch { address, ..host })
    }

    /// The parts of `range` that CUDA has pinned. The rest is consumed before a call returns.
    unsafe fn pinned_parts(&self, range: Stretch) -> Vec<Stretch> {
        let pinned = |bytes: &Stretch| {
            let mut info: pinned_info_t = init();
            pinned_query(bytes.address as _, &mut info) == PINNED_OK && !info.device_ptr.is_null()
        };
        self.things.iter().map(|thing| thing.bytes).filter(|bytes| bytes.overlaps(range)).filter(pinned).collect()
    }

    pub unsafe fn copy(&mut self) {
        if self.copier.is_null() {
            return self.replace_copier();
        }
        let (lane, stream) = self.pick_lane();
        match self.dice.below(13) {
            0..3 => self.upload(lane, stream, 1),
            3..6 => {
                let count = 2 + self.dice.below(12);
                self.upload(lane, stream, count)
            }
            6 => self.download(lane, stream),
            7 => self.upload_file(lane, stream),
            8 | 9 => self.upload_rows(lane, stream),
            10 => self.download_rows(lane, stream),
            11 => self.read_files(lane),
            _ => self.write_files(lane),
        }
        self.settle(lane);
    }

    pub fn expect_copy(&mut self, status: pinned_status_t, lane: usize, copies: impl IntoIterator<Item = Stretch>) {
        let capture = self.lanes[lane].capture;
        match (status, capture) {
            (PINNED_OK, None) => self.lanes[lane].expected.extend(copies),
            (PINNED_OK, Some(graph)) => self.graphs[graph].expected.extend(copies),
            (PINNED_ERR_UNSUPPORTED, Some(_)) => {}
            _ => assert!(self.shaken, "a sound copy gave status {status}"),
        }
    }

    unsafe fn upload(&mut self, lane: usize, stream: pinned_stream_t, count: usize) {
        let mut pairs = Vec::new();
        for _ in 0..count {
            let host = self.host_range();
            pairs.extend(self.device_range(host).map(|device| (host, device)));
        }
        self.note(&pairs);
        let copy = |(host, device): &(Stretch, Stretch)| pinned_copy_t {
            dst: device.address as _,
            src: host.address as _,
            size: host.size,
        };
        let (copier, copies) = (self.copier, pairs.iter().map(copy).collect::<Vec<_>>());
        let (sources, results): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
        self.upload_by(lane, &sources, results, || match copies[..] {
            [one] => pinned_upload(copier, one.dst, one.src, one.size, stream),
            _ => pinned_copy_batch(copier, copies.as_ptr(), copies.len(), stream),
        });
    }

    /// Makes a call that uploads `sources`, and should leave `results` on the GPU.
    pub unsafe fn upload_by(
        &mut self,
        lane: usize,
        sources: &[Stretch],
        results: impl IntoIterator<Item = Stretch>,
        work: impl FnOnce() -> pinned_status_t,
    ) {
        sources.iter().for_each(|host| host.fill());
        let pinned: Vec<_> = sources.iter().map(|&host| (host, self.pinned_parts(host))).collect();
        let within = |host: &Stretch, part: &Stretch| part.address <= host.address && host.end() <= part.end();
        let all_pinned = pinned.iter().all(|(host, parts)| parts.iter().any(|part| within(host, part)));
        let status = self.call(if all_pinned { Waits::Never } else { Waits::Maybe }, work);
        self.expect_copy(status, lane, results);
        let is_in_a_block =
            |host| self.things.iter().any(|it| matches!(it.kind, Kind::Block(_)) && it.bytes.overlaps(host));
        let has_pageable_block = pinned.iter().any(|(host, parts)| parts.is_empty() && is_in_a_block(*host));
        self.lanes[lane].may_use_a_block |= has_pageable_block && self.lanes[lane].held_up;
        if status == PINNED_OK {
            pinned.into_iter().flat_map(|(_, parts)| parts).for_each(|part| self.add_use(part, lane));
        }
    }

    /// Finishes every copy that may be reading `host`. Returns false if a graph or a capture prevents that.
    pub unsafe fn clear_for_overwriting(&mut self, host: Stretch) -> bool {
        let in_graph = self.things.iter().any(|thing| thing.graphs != 0 && thing.bytes.overlaps(host));
        let capturing = self.lanes.iter().any(|lane| lane.capture.is_some());
        if in_graph || capturing {
            return false;
        }
        (0..LANES).for_each(|lane| self.finish(lane));
        true
    }

    unsafe fn download(&mut self, lane: usize, stream: pinned_stream_t) {
        let (host, copier) = (self.host_range(), self.copier);
        let Some(device) = self.device_range(host).filter(|_| self.clear_for_overwriting(host)) else { return };
        device.fill();
        (host.address as *mut u8).write_bytes(0, host.size);
        let work = || pinned_download(copier, host.address as _, device.address as _, host.size, stream);
        let status = self.call(Waits::Maybe, work);
        self.finish(lane);
        assert!(status != PINNED_OK || host.is_intact(), "a download brought wrong bytes");
        host.fill();
    }

    unsafe fn upload_file(&mut self, lane: usize, stream: pinned_stream_t) {
        let (contents, offset, copier) = (self.part_of_arena(), self.dice.size_or_default(), self.copier);
        let short = offset > contents.size || self.dice.one_in(8);
        let wanted =
            contents.part(offset.min(contents.size), contents.size.saturating_sub(offset) + usize::from(short));
        let Some(device) = self.device_range(wanted) else { return };
        let mut file = pinned_fuzz::scratch_file();
        contents.fill();
        file.write_all(std::slice::from_raw_parts(contents.address as _, contents.size)).unwrap();
        let work =
            || pinned_upload_file(copier, device.address as _, file.as_raw_fd(), offset as u64, device.size, stream);
        match self.call(Waits::Maybe, work) {
            status if short => assert_ne!(status, PINNED_OK),
            status => self.expect_copy(status, lane, [device]),
        }
    }
}
