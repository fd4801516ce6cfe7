//! The steps of `pinned_copy_2d`.

use crate::arguments::Arguments;
use crate::memory::Stretch;
use crate::model::{Model, Waits};
use pinned::ffi::*;

/// The rows at one end of a copy, and the bytes between them.
#[derive(Clone, Copy, Debug)]
struct Rows {
    span: Stretch,
    width: usize,
    pitch: usize,
    height: usize,
}

impl Rows {
    fn rows(self) -> impl Iterator<Item = Stretch> {
        (0..self.height).map(move |row| self.span.part(row * self.pitch, self.width))
    }

    fn gaps(self) -> impl Iterator<Item = Stretch> {
        (1..self.height).map(move |row| self.span.part((row - 1) * self.pitch + self.width, self.pitch - self.width))
    }

    /// Its rows, as a copy from `source` leaves them.
    fn rows_from(self, source: Self) -> impl Iterator<Item = Stretch> {
        self.rows().zip(source.rows()).map(|(row, from)| Stretch { phase: from.phase, ..row })
    }
}

unsafe fn copy_rows(copier: *mut pinned_copier_t, to: Rows, from: Rows, stream: pinned_stream_t) -> pinned_status_t {
    let (dst, src) = (to.span.address as _, from.span.address as _);
    pinned_copy_2d(copier, dst, to.pitch, src, from.pitch, to.width, to.height, stream)
}

impl Model<'_> {
    /// Returns the host's end and the GPU's, which is filled with other bytes.
    unsafe fn pick_rows(&mut self) -> Option<(Rows, Rows)> {
        let (span, height) = (self.host_range(), self.dice.pick(&[1, 2, 3, 4, 5, 16, 100]));
        let pitch = span.size / height;
        let width = if self.dice.one_in(4) { pitch } else { self.dice.size().min(pitch) };
        let device_pitch = width + self.dice.pick(&[0, 0, 1, 256, 4096]);
        let size = (height - 1) * device_pitch + width;
        let device = self.device_range(Stretch { size, phase: span.phase + 1, ..span })?;
        device.fill();
        let host = Rows { span, width, pitch, height };
        self.note((host, device, device_pitch));
        Some((host, Rows { span: device, pitch: device_pitch, ..host }))
    }

    pub unsafe fn upload_rows(&mut self, lane: usize, stream: pinned_stream_t) {
        let (Some((host, device)), copier) = (self.pick_rows(), self.copier) else { return };
        let (sources, results) = (host.rows().collect::<Vec<_>>(), device.rows_from(host).chain(device.gaps()));
        self.upload_by(lane, &sources, results, || copy_rows(copier, device, host, stream));
    }

    pub unsafe fn download_rows(&mut self, lane: usize, stream: pinned_stream_t) {
        let (Some((host, device)), copier) = (self.pick_rows(), self.copier) else { return };
        if !self.clear_for_overwriting(host.span) {
            return;
        }
        host.span.fill();
        let done = self.succeed(Waits::Maybe, || copy_rows(copier, host, device, stream));
        self.finish(lane);
        assert!(!done || host.rows_from(device).all(|row| row.is_intact()), "a download brought wrong rows");
        assert!(host.gaps().all(|gap| gap.is_intact()), "a download wrote between its rows");
        host.span.fill();
    }
}
